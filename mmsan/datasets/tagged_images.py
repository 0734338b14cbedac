"""The input of ``mmsan label``: images, and the classes that each one shows."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.duplicates import compute_copy_keys
from mmsan.datasets.formats import ClassDirectoriesFormat, Stl10Format, TagTableFormat
from mmsan.datasets.splits import get_pool_name, plan_splits
from mmsan.structures.annotations import Annotations, ImageRecord, match_classes
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

MAX_CLASSES = 200
MIN_IMAGES = 5  # With each class, and without it.
_BACKGROUND_NAME = re.compile(r"backgrounds?|negatives?|neg|none|others?|empty", re.IGNORECASE)
_NEGATIONS = ("no", "not", "non", "without")


class TaggedImages(NamedTuple):
    """The ``images`` below ``root``. ``tags`` has, for each, those of ``classes`` that it shows."""

    root: Path
    images: list[ImageRecord]
    tags: list[frozenset[str]]
    classes: list[str]


def read_tagged_images(data: Path, classes: Sequence[str] | None = None) -> TaggedImages:
    """Read the training and validation images of ``data``. Of a box, only the class is used.

    Args:
        data: Class directories, a CSV of image tags, or a dataset with boxes.
        classes: Those to keep. None keeps all, except names such as ``background`` or ``no_car``.

    Raises:
        UserError: The data has a fatal problem, a class is unknown, or it has too few images.
    """
    directory = _open_tags(data)
    plan = plan_splits(directory)
    splits = [plan[stage] for stage in ("train", "val") if stage in plan] or [plan["test"]]
    annotations = Annotations()
    for split in dict.fromkeys(map(get_pool_name, splits)):
        annotations.extend(directory.read(split))
    annotations.require_no_errors()
    paths = {image.path for image in annotations.images}
    directory.report_unused(paths, [get_pool_name(plan["test"])]).log_problems()

    spellings = annotations.get_class_names()
    selected = _select_classes(annotations.classes, classes, directory.format.has_boxes)
    # An image with two classes may have a copy in each class's directory.
    images = list({image.path: image for image in annotations.images}.values())
    has_copies = isinstance(directory.format, ClassDirectoriesFormat)
    keys = compute_copy_keys(images) if has_copies else [image.path for image in images]
    tags_by_key: dict[Hashable, set[str]] = defaultdict(set)
    for key, image in zip(keys, images, strict=True):
        tags_by_key[key].update(spellings[name] for name in image.list_positive_names())
    tags = [frozenset(tags_by_key[key].intersection(selected)) for key in keys]
    _require_enough_images(data, tags, selected)
    return TaggedImages(directory.root, images, tags, selected)


def _open_tags(data: Path) -> DataDirectory:
    directory = DataDirectory(data, need_boxes=False, skip_model_labels=True)
    if isinstance(directory.format, Stl10Format):
        raise UserError(f"{data} has STL-10's binary files. mmsan label needs image files.")
    if isinstance(directory.format, ClassDirectoriesFormat):
        tables = [data / file for file in TagTableFormat(directory.listing).recognize()]
        if len(tables) > 1:
            raise UserError(f"{tables[0]} and {tables[1]} both have image tags. Pass one as DATA.")
        if tables:
            logger.info(f"The tags are those of {tables[0]}, not the directory names.")
            return DataDirectory(tables[0], need_boxes=False)
    return directory


def _select_classes(
    available: list[str], requested: Sequence[str] | None, has_boxes: bool
) -> list[str]:
    if requested is not None:
        indices = match_classes(requested, available)
        if None in indices:
            raise UserError(
                f"--classes has {requested[indices.index(None)]!r}, which is not among the data's "
                f"classes: {', '.join(available)}."
            )
        return [name for index, name in enumerate(available) if index in indices]
    stems = {name.casefold().removesuffix("s") for name in available}
    negatives = [
        name
        for name in (() if has_boxes else available)
        if _BACKGROUND_NAME.fullmatch(name)
        or any(
            name.casefold().startswith(prefix)
            and name.casefold()[len(prefix) :].lstrip(" _-").removesuffix("s") in stems
            for prefix in _NEGATIONS
        )
    ]
    if negatives:
        logger.info(f"Read as the absence of objects, not as a class: {', '.join(negatives)}.")
    return [name for name in available if name not in negatives]


def _require_enough_images(data: Path, tags: list[frozenset[str]], classes: list[str]) -> None:
    if not 0 < len(classes) <= MAX_CLASSES:
        raise UserError(
            f"Expected 1 to {MAX_CLASSES} classes to label in {data}, got {len(classes)}. "
            "Select them with --classes."
        )
    for name in classes:
        count = sum(name in image_tags for image_tags in tags)
        if min(count, len(tags) - count) < MIN_IMAGES:
            raise UserError(
                f"{data} has {count} images with {name!r} and {len(tags) - count} without. A class "
                f"needs at least {MIN_IMAGES} of each, and usually 100. Add images, or select the "
                "other classes with --classes."
            )
