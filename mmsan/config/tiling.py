"""Applying a config's ``tile`` to training, validation and testing."""

import copy

from mmengine.config import Config

from mmsan.config.data import get_dataset_configs
from mmsan.datasets.training_tiles import select_training_tiles
from mmsan.structures.annotations import Annotations
from mmsan.structures.tiles import require_tile_size

_TILED_LOOPS = {"val_cfg": "TiledValLoop", "test_cfg": "TiledTestLoop"}


def configure_tiling(cfg: Config) -> Config:
    """Train on tiles and evaluate whole images in tiles if ``tile`` is set, and else do neither.

    Raises:
        UserError: ``tile`` is not a valid size.
    """
    require_tile_size(tile := cfg.get("tile"))
    cfg = copy.deepcopy(cfg)
    for dataset in get_dataset_configs(cfg, ["train"]):
        dataset.pop("tile", None)
        if tile:
            dataset.tile = tile
    for key, loop_type in _TILED_LOOPS.items():
        if (loop := cfg.get(key)) is not None and (tile or loop.get("type") == loop_type):
            loop.type = loop_type if tile else loop_type.removeprefix("Tiled")
    return cfg


def count_training_samples(cfg: Config, training_set: Annotations) -> int:
    """Return the length of an epoch: the number of training tiles, or else of images."""
    require_tile_size(tile := cfg.get("tile"))
    if not tile:
        return len(training_set.images)
    return sum(
        len(select_training_tiles(image.boxes[~image.ignore], image.width, image.height, tile))
        for image in training_set.images
    )
