"""Finding the split of the ground truth that a detections file was computed on."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.name_index import NameIndex, get_stem
from mmsan.datasets.split_names import UNSPLIT, get_split_role
from mmsan.datasets.split_sources import is_class_list
from mmsan.datasets.splits import HELD_OUT, plan_splits, read_split
from mmsan.structures.annotations import Annotations, ImageRecord
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

_ROLES = ("test", "val", "train", "trainval", UNSPLIT)  # In order of preference.


class SplitMatch(NamedTuple):
    """A split, and for each of its images the index of its name among the detections, or None."""

    split: str
    annotations: Annotations
    indices: list[int | None]

    def list_matched_images(self) -> list[ImageRecord]:
        """Return the split's images that have an entry in the detections."""
        pairs = zip(self.annotations.images, self.indices, strict=True)
        return [image for image, index in pairs if index is not None]

    def is_exact(self, name_count: int) -> bool:
        """Return whether the images and the ``name_count`` names correspond one to one."""
        return len(self.indices) == len(set(self.indices) - {None}) == name_count


def match_split_by_names(
    directory: DataDirectory, names: Sequence[str], split: str | None, may_be_held_out: bool
) -> SplitMatch:
    """Match the image names of a detections file to a split.

    Args:
        directory: The ground truth.
        names: The ``file_name`` of each image in the detections.
        split: By default the split with exactly these images, or else the only one with any.
        may_be_held_out: Whether mmsan wrote the file, so that it may cover only a hold-out.

    Raises:
        UserError: ``split`` is None and the names fit several splits, or it does not exist.
    """
    name_index = NameIndex((name, index) for index, name in enumerate(names))
    if split is not None:
        return _match_split(directory, split, name_index)
    stem_counts = Counter(get_stem(name).casefold() for name in directory.listing.images)
    has_unique_names = all(stem_counts[get_stem(name).casefold()] == 1 for name in names)
    matches = []
    for candidate in _list_candidate_splits(directory):
        matches.append(match := _match_split(directory, candidate, name_index))
        if has_unique_names and match.is_exact(len(names)):
            return match  # No other split can fit, and a training split may be slow to read.
    exact = [match for match in matches if match.is_exact(len(names))]
    fitting = [match for match in exact if _has_same_paths(match, names)] or exact
    fitting = fitting or [match for match in matches if match.list_matched_images()] or matches[:1]
    if len({frozenset(image.path for image in m.list_matched_images()) for m in fitting}) > 1:
        raise _build_ambiguity_error([match.split for match in fitting])
    match = min(fitting, key=lambda match: len(match.indices))  # Such as val, not trainval.
    if may_be_held_out and not exact:
        return _select_held_out(directory, match, name_index, len(names))
    return match


def select_split_by_ids(directory: DataDirectory, image_ids: Collection[str]) -> str:
    """Return the split that has all ``image_ids``, or else the preferred split.

    Raises:
        UserError: Several splits have them.
    """
    splits = _list_candidate_splits(directory)
    fitting = [
        split
        for split in splits
        if {image.id for image in directory.read(split).images}.issuperset(image_ids)
    ]
    if image_ids and len(fitting) > 1:
        raise _build_ambiguity_error(fitting)
    return (fitting or splits)[0]


def _list_candidate_splits(directory: DataDirectory) -> list[str]:
    """List each role, then the splits that are no role or share one, as val2014 and val2017 do."""
    role_counts = Counter(map(get_split_role, directory.splits))
    other_splits = [
        name
        for name, sources in directory.splits.items()
        if (get_split_role(name) not in _ROLES or role_counts[get_split_role(name)] > 1)
        and not all(is_class_list(source.file) for source in sources)
    ]
    splits = dict.fromkeys([*filter(directory.has_split, _ROLES), *other_splits])
    return list(splits or directory.splits)


def _match_split(directory: DataDirectory, split: str, name_index: NameIndex[int]) -> SplitMatch:
    annotations, root = read_split(directory, split), directory.root
    paths = (image.path for image in annotations.images)
    relative_paths = (
        path.relative_to(root) if path.is_relative_to(root) else path for path in paths
    )
    indices = [name_index.find(path.as_posix()) for path in relative_paths]
    return SplitMatch(split, annotations, indices)


def _has_same_paths(match: SplitMatch, names: Sequence[str]) -> bool:
    """Whether the names' directories agree too: ``val/1.jpg`` is not ``train/1.jpg``."""
    return all(
        index is not None and image.path.absolute().as_posix().endswith(f"/{names[index]}")
        for image, index in zip(match.annotations.images, match.indices, strict=True)
    )


def _select_held_out(
    directory: DataDirectory, pool: SplitMatch, name_index: NameIndex[int], name_count: int
) -> SplitMatch:
    """Narrow ``pool`` to the images that ``mmsan test`` uses if there is no test or val split.

    The checkpoint records those images, so the hold-out that is computed here may differ.
    """
    images, held_out_split = pool.list_matched_images(), pool.split + HELD_OUT
    is_small_subset = 0 < len(images) == name_count <= len(pool.indices) / 2
    if not is_small_subset or pool.split not in _ROLES:
        return pool
    if plan_splits(directory)["test"] != held_out_split:
        return pool
    if (held_out := _match_split(directory, held_out_split, name_index)).is_exact(name_count):
        return held_out
    logger.warning(
        f"Only the {name_count} images in the detections are evaluated, as a run's hold-out. To "
        f"evaluate all {len(pool.indices)}, pass --split {pool.split}."
    )
    indices: list[int | None] = [index for index in pool.indices if index is not None]
    return SplitMatch(f"{pool.split}:subset", replace(pool.annotations, images=images), indices)


def _build_ambiguity_error(splits: Sequence[str]) -> UserError:
    return UserError(f"The detections fit the splits {', '.join(splits)}. Choose one with --split.")
