"""Loading the models and the data that the analyses take."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsan.apis.loading import is_export, load
from mmsan.checkpoint.io import read_checkpoint
from mmsan.config.family import get_family
from mmsan.datasets.split_names import UNSPLIT
from mmsan.datasets.split_state import plan_test_split
from mmsan.datasets.splits import cache_annotations, open_directory, plan_splits, read_splits
from mmsan.inference.detector import Detector
from mmsan.models.box_family import BoxDetectorFamily
from mmsan.structures.annotations import Annotations
from mmsan.utils.errors import UserError
from mmsan.utils.sampling import sample_subset


def require_box_family(config: Mapping[str, Any], source: str | Path) -> None:
    """Raise ``UserError`` unless the model in ``config``, from ``source``, is trained on boxes."""
    if not isinstance(get_family(config["model"]), BoxDetectorFamily):
        raise UserError(f"This command takes detectors that are trained on boxes, got {source}.")


def load_box_detector(model: str | Path, device: str | None) -> tuple[Detector, Mapping[str, Any]]:
    """Load a checkpoint of a detector that is trained on boxes, and return its config too.

    Raises:
        UserError: ``model`` is an exported file, another kind of model, or cannot be read.
    """
    if is_export(model):
        raise UserError(f"This command takes a checkpoint, got the exported model {model}.")
    detector, config = load(model, device), read_checkpoint(model, memory_map=True).config or {}
    require_box_family(config, model)
    return detector, config


@cache_annotations()
def read_test_subset(
    data: str | Path, split: str | None, image_count: int, configs: Sequence[Mapping[str, Any]]
) -> tuple[str, Annotations]:
    """Read the images on which checkpoints are compared.

    Args:
        data: The dataset.
        split: By default, the split on which ``mmsan test`` evaluates the checkpoints.
        image_count: The size of a seeded subset, or 0 for all images.
        configs: The config of each checkpoint, which records its hold-out.

    Returns:
        The split's name, and the annotations of the subset.

    Raises:
        UserError: The split is missing, invalid or has no objects, or it differs by checkpoint.
    """
    root = Path(data)
    plans = [plan_test_split(root, config) for config in configs]
    names = [split or planned_split for planned_split, _ in plans]
    parts = [
        read_splits(root, [name], state) for name, (_, state) in zip(names, plans, strict=True)
    ]
    if len({frozenset(image.path for image in part.images) for part in parts}) > 1:
        raise UserError(
            f"These checkpoints were not trained with the same hold-out of {data}, so they have no "
            "common test images. Choose with --split."
        )
    parts[0].log_problems()
    return names[0], select_subset(parts[0], image_count, data)


def select_subset(annotations: Annotations, image_count: int, data: str | Path) -> Annotations:
    """Select ``image_count`` seeded images of the dataset ``data``, or all for 0.

    Raises:
        UserError: The selected images have no objects that are not ignored.
    """
    subset = replace(annotations, images=sample_subset(annotations.images, image_count or None))
    if all(image.ignore.all() for image in subset.images):
        raise UserError(f"The {len(subset.images)} selected images of {data} have no objects.")
    return subset


@cache_annotations()
def read_training_pool(data: str | Path, split: str | None) -> tuple[str, Annotations]:
    """Read ``split`` or, by default, all images that are available for training.

    Returns:
        The split's name and its annotations.

    Raises:
        UserError: The split is missing, invalid or has no objects.
    """
    directory = open_directory(Path(data))
    pools = (name for name in ("trainval", "train", UNSPLIT) if directory.has_split(name))
    split = split or next(pools, None) or plan_splits(directory)["test"]
    annotations = read_splits(Path(data), [split])
    annotations.log_problems()
    return split, select_subset(annotations, 0, data)
