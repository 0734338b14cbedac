"""Images that are labeled as a whole: by class directories, STL-10's files or any box format."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsan.datasets.directory import DataDirectory, SplitState
from mmsan.datasets.formats import stl10
from mmsan.datasets.hold_out import select_held_out
from mmsan.datasets.images import find_images, inspect_image, read_image
from mmsan.datasets.splits import HELD_OUT, KEPT, get_pool_name, open_directory, plan_splits
from mmsan.structures.annotations import ImageRecord, get_class_key
from mmsan.utils.errors import UserError
from mmsan.utils.sampling import sample_subset


class Example(NamedTuple):
    """An image and its classes, each as a ``get_class_key``.

    Attributes:
        ignored_classes: Classes whose only objects in the image are difficult or crowds.
        ground_truth: Its boxes, only in the test split of data that has boxes.
    """

    path: Path
    classes: frozenset[str]
    ignored_classes: frozenset[str] = frozenset()
    ground_truth: ImageRecord | None = None

    @property
    def name(self) -> str:
        return str(self.path)

    def read_pixels(self) -> np.ndarray:
        """Return the image as (H, W, 3) BGR uint8."""
        return read_labeled_pixels(self.path)


class OneClassSplit(NamedTuple):
    """The images with a class, those without it, and those with only ignored objects of it."""

    positives: list[Example]
    negatives: list[Example]
    ignored: list[Example]


def read_one_class(
    root: Path,
    split: str,
    positive: str,
    negatives: Sequence[str] | None,
    held_out: float,
    split_state: SplitState | None = None,
) -> OneClassSplit:
    """Divide the images of a split by whether they show one class.

    Args:
        root: The data.
        split: ``train``, ``val`` or ``test``.
        positive: The class.
        negatives: The classes of which a negative image must have one. None accepts any image.
        held_out: The fraction of ``train`` that becomes ``val``, if the data has no ``val``.
        split_state: What a checkpoint records of its splits.

    Raises:
        UserError: The split or a class is missing, or there are too few images.
    """
    directory = _open_labels(root, split_state)
    split_name = _choose_split(directory, split)
    records = _read_records(directory, split)
    examples, must_hold_out = list(records), split_name != get_pool_name(split_name)
    key, negative_keys = get_class_key(positive), set(map(get_class_key, negatives or ()))
    if key in negative_keys:
        raise UserError(f"{positive!r} is both the positive class and a negative one.")
    if missing := sorted({key, *negative_keys} - (classes := collect_classes(examples))):
        raise UserError(
            f"{root} has no {split} image of the class {missing[0]!r}. --positive and "
            f"--negatives choose among its classes: {', '.join(sorted(classes))}."
        )
    groups = [
        [example for example in examples if key in example.classes],
        [
            example
            for example in examples
            if key not in example.classes | example.ignored_classes
            and (not negative_keys or negative_keys & example.classes)
        ],
    ]
    if min(map(len, groups)) < 1 + must_hold_out:
        raise UserError(
            f"{root} has {len(groups[0])} {split} images with {positive!r} and {len(groups[1])} "
            f"without. Training needs at least {1 + must_hold_out} of each, and usually hundreds."
        )
    if must_hold_out:
        selected = _select_validation_examples(groups, records, held_out, directory.version)
        is_validation = split == "val"
        groups = [[e for e in group if (e in selected) == is_validation] for group in groups]
    if split == "train":
        stages = [stage for stage in ("val", "test") if directory.has_split(stage)]
        directory.report_unused({example.path for example in examples}, stages).log_problems()
    ignored = [example for example in examples if key in example.ignored_classes]
    return OneClassSplit(groups[0], groups[1], ignored)


def _select_validation_examples(
    groups: list[list[Example]], records: dict[Example, ImageRecord], fraction: float, version: int
) -> set[Example]:
    if not 0 < fraction <= 0.5:
        raise UserError(f"held_out must be in (0, 0.5], got {fraction}.")
    if version == 1:
        subsets = (sample_subset(group, max(round(fraction * len(group)), 1)) for group in groups)
        return {example for subset in subsets for example in subset}
    examples = [example for group in groups for example in group]
    strata = [index for index, group in enumerate(groups) for _ in group]
    held_out = select_held_out([records[example] for example in examples], fraction, strata)
    selected = {example for example in examples if records[example] in held_out}
    if any(selected.isdisjoint(group) for group in groups):
        raise UserError(
            f"The images are copies of each other, such as {examples[0].path}, so none can be held "
            "out for validation. Add other images, or a val split."
        )
    return selected


def read_labeled_pixels(path: Path) -> np.ndarray:
    """Decode the image of an ``ImageRecord.path``, which may be inside one of STL-10's files."""
    return stl10.read_stl10_image(path) if stl10.is_stl10_image(path) else read_image(path)


def collect_classes(examples: Collection[Example]) -> set[str]:
    """Return the key of every class that one of the ``examples`` shows."""
    return {name for example in examples for name in example.classes}


def read_examples(root: Path, split: str, split_state: SplitState | None = None) -> list[Example]:
    """Read ``train``, ``val`` or ``test`` of the data at ``root``, before any hold-out.

    Raises:
        UserError: The data or the split is missing, or has a fatal problem.
    """
    return list(_read_records(_open_labels(root, split_state), split))


def has_test_split(root: Path) -> bool:
    """Return whether ``read_examples`` finds a ``test`` split in the dataset ``root``."""
    return plan_splits(_open_labels(root, None)).get("test") == "test"


def _open_labels(root: Path, split_state: SplitState | None) -> DataDirectory:
    if not root.exists():
        raise UserError(
            f"There is no directory {root}. Pass --data DIR, with class directories, box "
            f"annotations, or STL-10 unpacked from {stl10.ARCHIVE}."
        )
    # Of a whole devkit, only VOC 2007 has a labeled test split.
    trees = (root / "VOC2007", root / "VOCdevkit/VOC2007")
    return open_directory(next(filter(Path.is_dir, trees), root), split_state, need_boxes=False)


def _choose_split(directory: DataDirectory, stage: str) -> str:
    """VOC's ``trainval`` is preferred, and validation images never substitute for test images."""
    if stage != "test" and directory.has_split("trainval"):
        return "trainval" + (KEPT if stage == "train" else HELD_OUT)
    plan = plan_splits(directory)
    if stage not in plan or (stage == "test" and plan["test"] != "test"):
        raise UserError(
            f"{directory.root} has no {stage} split. Expected class directories under "
            f"{directory.root / stage}, {stage}_X.bin, or ImageSets/Main/{stage}.txt."
        )
    return plan[stage]


def _read_records(directory: DataDirectory, stage: str) -> dict[Example, ImageRecord]:
    annotations = directory.read(get_pool_name(_choose_split(directory, stage)))
    annotations.require_no_errors()
    keeps_boxes = stage == "test" and directory.format.has_boxes
    images = annotations.images
    if keeps_boxes:  # The problems concern boxes, which the other stages do not use.
        annotations.log_problems()
        images = annotations.expand_ignore_regions(annotations.classes).images
    elif not directory.format.has_boxes:
        images = sorted(images, key=lambda image: image.path)
    records = {}
    for image in images:
        classes = frozenset(map(get_class_key, image.list_positive_names()))
        ignored_classes = frozenset(map(get_class_key, image.names)) - classes
        records[Example(image.path, classes, ignored_classes, image if keeps_boxes else None)] = (
            image
        )
    return records


def read_image_directory(directory: Path) -> list[Example]:
    """Return the images in and below ``directory``, without classes.

    Raises:
        UserError: An image cannot be decoded.
    """
    paths = find_images(directory)
    for path in paths:
        inspect_image(path)
    return [Example(path, frozenset()) for path in paths]
