"""Choosing the input size, the tile size and the anchors from the sizes of a dataset's objects."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config

from mmsan.config.overrides import configure_image_size
from mmsan.structures.annotations import Annotations
from mmsan.structures.boxes import compute_sizes
from mmsan.structures.tiles import require_tile_size
from mmsan.utils.logging import logger

_RARE_CLASS_RATIO = 0.1  # Of the mean count. A rarer class does not decide the input size.
_MIN_TILE_MAGNIFICATION = 1.5  # Over the largest input. Less does not repay the tiles' cost.
_MIN_SCALE_STEP, _MIN_RATIO_STEP = 1.25, 1.4  # Between neighboring anchors.
_ANCHOR_KEYS = ("scales", "ratios")


class _Objects(NamedTuple):
    """(n, 4) ``boxes`` in their images' pixels, with (n,) ``names`` and ``image_sides``."""

    boxes: np.ndarray
    names: np.ndarray
    image_sides: np.ndarray

    def compute_input_sizes(self, image_size: int, tile: int = 0) -> np.ndarray:
        """Return sqrt(w * h) after each image, or each tile, is resized to ``image_size``."""
        return compute_sizes(self.boxes) * image_size / self.image_sides.clip(0, tile or np.inf)

    def find_smallest_class(self, sizes: np.ndarray) -> tuple[float, str]:
        """Return the lowest of the classes' lower quartiles of (n,) ``sizes``, and that class."""
        names, counts = np.unique(self.names, return_counts=True)
        return min(
            (float(np.quantile(sizes[self.names == name], 0.25)), str(name))
            for name in names[counts >= _RARE_CLASS_RATIO * counts.mean()]
        )


def configure_geometry(cfg: Config, training_set: Annotations) -> Config:
    """Follow the config's ``auto_image_size`` and ``auto_anchors``, and log what they choose.

    An ``image_size``, a ``tile`` or anchors that the user has set stay, and so does everything in
    a resumed run.
    """
    if not cfg.get("auto_image_size") or cfg.get("resume"):
        return cfg
    images = training_set.images
    objects = _Objects(
        np.concatenate([image.boxes for image in images]),
        np.array([name for image in images for name in image.names]),
        np.array([max(image.width, image.height) for image in images for _ in image.names]),
    )
    is_counted = ~np.concatenate([image.ignore for image in images])
    if not is_counted.any():
        return cfg
    objects = _Objects(*(column[is_counted] for column in objects))
    cfg = _configure_input_size(cfg, objects)
    return _configure_anchors(cfg, objects) if _has_automatic_anchors(cfg) else cfg


def _configure_input_size(cfg: Config, objects: _Objects) -> Config:
    rule = cfg.auto_image_size
    candidates = [cfg.image_size] if cfg.get("image_size") else rule.candidates
    require_tile_size(tile := cfg.get("tile"))
    if tile is None:
        tile = _choose_tile_size(objects, rule, candidates[0]) if rule.get("tile_below") else 0
    fraction, name = objects.find_smallest_class(objects.compute_input_sizes(1, tile))
    sufficient = (side for side in candidates if side * fraction >= rule.min_object_size)
    image_size = candidates[0] if tile else next(sufficient, candidates[-1])
    logger.info(
        f"Image size {image_size}{f', in tiles of {tile} pixels' if tile else ''}, at which the "
        f"lower quartile of the smallest class, {name}, is {image_size * fraction:.0f} pixels. "
        f"--image-size sets another{', and --cfg-options tile=0 turns tiles off' if tile else ''}."
    )
    cfg = configure_image_size(cfg, image_size)
    cfg.tile = tile
    return cfg


def _choose_tile_size(objects: _Objects, rule: Any, image_size: int) -> int:
    """Return the side of tiles that are resized to ``image_size``, or 0 if none are needed."""
    largest_size = max(*rule.candidates, image_size)
    untiled, _ = objects.find_smallest_class(objects.compute_input_sizes(largest_size))
    original, _ = objects.find_smallest_class(compute_sizes(objects.boxes))
    tile = max(round(image_size * original / rule.tiled_object_size), image_size)
    tiled, _ = objects.find_smallest_class(objects.compute_input_sizes(image_size, tile))
    return tile if untiled < rule.tile_below and tiled >= _MIN_TILE_MAGNIFICATION * untiled else 0


def _configure_anchors(cfg: Config, objects: _Objects) -> Config:
    cfg = copy.deepcopy(cfg)
    anchors = cfg.model.rpn_head.anchor_generator
    sizes = objects.compute_input_sizes(cfg.image_size, cfg.tile).clip(max=cfg.image_size)
    widths, heights = (objects.boxes[:, 2:] - objects.boxes[:, :2]).T
    stride = anchors.strides[0]
    # Below one cell, most objects would lie between the anchors of neighboring cells.
    scales = (sizes / stride).clip(min=1)
    anchors.scales = _space_geometrically(scales, 0.02, len(anchors.scales), _MIN_SCALE_STEP)
    anchors.ratios = _space_geometrically(
        heights / widths, 0.1, len(anchors.ratios), _MIN_RATIO_STEP
    )
    logger.info(
        f"Anchors of {', '.join(f'{stride * scale:.0f}' for scale in anchors.scales)} pixels, "
        f"with height-to-width ratios of {', '.join(f'{ratio:g}' for ratio in anchors.ratios)}."
    )
    return cfg


def _space_geometrically(
    values: np.ndarray, tail: float, count: int, min_step: float
) -> list[float]:
    """Return ``count`` numbers that span ``values`` without the fraction ``tail`` at each end."""
    low, high = np.quantile(np.log(values), [tail, 1 - tail])
    step = max((high - low) / max(count - 1, 1), np.log(min_step))
    spaced = np.exp((low + high) / 2 + step * (np.arange(count) - (count - 1) / 2))
    return [float(f"{value:.3g}") for value in spaced]


def _has_automatic_anchors(cfg: Config) -> bool:
    if not (rule := cfg.get("auto_anchors")):
        return False
    anchors = cfg.model.rpn_head.anchor_generator
    return all(list(anchors.get(key) or ()) == list(rule[f"if_{key}"]) for key in _ANCHOR_KEYS)


def restore_geometry(cfg: Config, stored: Mapping[str, Any] | None) -> Config:
    """Give a recipe what ``configure_geometry`` chose in the run whose config is ``stored``."""
    if not cfg.get("auto_image_size") or not stored:
        return cfg
    cfg = copy.deepcopy(cfg)
    if not cfg.get("image_size"):
        cfg = configure_image_size(cfg, stored.get("image_size"))
    if cfg.get("tile") is None:
        cfg.tile = stored.get("tile")
    match stored:
        case {
            "model": {"rpn_head": {"anchor_generator": {"scales": [*scales], "ratios": [*ratios]}}}
        } if _has_automatic_anchors(cfg):
            _set_anchors(cfg, scales, ratios)
    return cfg


def reset_geometry(cfg: Config) -> Config:
    """Undo ``configure_geometry`` in a stored config, so that it fits other data anew."""
    cfg = copy.deepcopy(cfg)
    if cfg.get("auto_image_size"):
        cfg.update(image_size=None, tile=None)
        if rule := cfg.get("auto_anchors"):
            _set_anchors(cfg, rule.if_scales, rule.if_ratios)
    return cfg


def _set_anchors(cfg: Config, scales: Sequence[float], ratios: Sequence[float]) -> None:
    cfg.model.rpn_head.anchor_generator.update(scales=list(scales), ratios=list(ratios))
