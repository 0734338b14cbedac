"""The splits of a directory, and the annotation files and split lists that define each."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from mmsan.datasets.annotation_index import AnnotationIndex
from mmsan.datasets.formats.parsing import read_text
from mmsan.datasets.split_names import (
    UNSPLIT,
    assign_version_1_splits,
    get_split_role,
    group_by_path,
    infer_split,
    name_splits,
    parse_split_name,
)

ROLES = ("train", "val", "trainval", "test")
_CLASS_LIST = re.compile(r".+_(train|val|trainval|test)")  # VOC's and VoTT's CLASS_train.txt.
_CLASS_LIST_FLAG = re.compile(r"\s+(-1|0|1)$")


class Source(NamedTuple):
    """A part of a split.

    Attributes:
        file: An annotation file or, with ``is_list``, a text file with one image on each line.
        stated_split: Selects the file's images that have this ``RawImage.split``.
    """

    file: str
    is_list: bool = False
    stated_split: str | None = None


def is_class_list(file: str) -> bool:
    """Return whether a split list is for one class, with a flag after each image's name."""
    return "imagesets/" in file.lower() and bool(_CLASS_LIST.fullmatch(Path(file).stem))


def read_split_list(root: Path, file: str) -> list[str]:
    """Return the image names in a split list, or raise ``UserError`` if it is unreadable."""
    lines = (line.strip().strip('"') for line in read_text(root / file).splitlines())
    names = list(filter(None, lines))
    if is_class_list(file) and all(map(_CLASS_LIST_FLAG.search, names)):
        return [_CLASS_LIST_FLAG.sub("", name) for name in names]
    return names


def find_split_sources(index: AnnotationIndex) -> dict[str, list[Source]]:
    """Determine the splits: those that the format declares, else lists, else paths.

    Returns:
        Split name -> its sources. Data without splits has the one split ``UNSPLIT``.
    """
    is_current = index.listing.version > 1
    files = list(index.formats)
    multi_image_files = {file for file in files if not index.formats[file].one_file_per_image}

    primary_files = [file for file in files if index.formats[file] is index.format]
    groups = {
        name: [Source(file, is_list=file not in index.formats) for file in group]
        for name, group in index.format.get_declared_splits(primary_files).items()
    }
    for file in multi_image_files if is_current else ():
        groups |= _merge_stated_splits(index, file, groups)
    declared = name_splits(dict(sorted(groups.items())), use_fallback=is_current)
    declared_sources = {source for group in declared.values() for source in group}
    declared_files = {source.file for source in declared_sources}

    if is_current:
        undeclared = {
            name: remaining
            for name, group in group_by_path(files, multi_image_files).items()
            if (remaining := [file for file in group if file not in declared_files])
        }
        by_path = name_splits(undeclared, declared)
    else:
        by_path = {} if declared else assign_version_1_splits(files, multi_image_files)
    inferred = {name: list(map(Source, group)) for name, group in by_path.items()}
    if declared and not any(source.is_list for source in declared_sources):
        return {
            name: declared.get(name, []) + inferred.get(name, []) for name in declared | inferred
        }

    can_have_lists = index.format.one_file_per_image or list(inferred) == [UNSPLIT]
    listed = declared or (_find_split_lists(index) if can_have_lists else {})
    if not listed or not index.format.has_boxes:
        return inferred
    # Lists select among all annotations. A directory adds only a role that no list has.
    missing_roles = set(ROLES) - set(map(get_split_role, listed)) if is_current else set()
    missing_roles -= {"train", "val"} if "trainval" in listed else set()
    return {n: s for n, s in inferred.items() if get_split_role(n) in missing_roles} | listed


def _merge_stated_splits(
    index: AnnotationIndex, file: str, groups: dict[str, list[Source]]
) -> dict[str, list[Source]]:
    """Return the ``groups`` that gain the images which ``file`` itself assigns to a split."""
    if not index.formats[file].states_splits:
        return {}
    stated = dict.fromkeys(
        entry.raw.split for entry in index.get_entries(file).entries if entry.raw
    )
    if len(stated) == 1 and not parse_split_name(next(iter(stated)) or ""):
        return {}  # Such as CVAT's "default". The file's path may name the split.
    return {
        name or UNSPLIT: sorted(
            [*groups.get(name or UNSPLIT, []), Source(file, stated_split=name or "")]
        )
        for name in stated
    }


def _find_split_lists(index: AnnotationIndex) -> dict[str, list[Source]]:
    """Find the lists in ``ImageSets/Main``, or else the text files that have a split's name."""
    listing = index.listing
    texts = [file for file in listing.get_files(".txt") if file not in index.formats]
    files = [file for file in texts if "imagesets/main/" in file.lower()] or [
        file
        for file in texts
        if parse_split_name(Path(file).stem) and not listing.has_image_for(file)
    ]
    groups: dict[str, list[Source]] = defaultdict(list)
    class_lists: dict[str, list[Source]] = defaultdict(list)
    for file in files:
        (class_lists if is_class_list(file) else groups)[Path(file).stem].append(Source(file, True))
    if not groups:  # VoTT writes only class lists.
        for stem, sources in class_lists.items():
            groups[stem.rpartition("_")[2]] += sources
    splits = name_splits(groups, use_fallback=listing.version > 1)
    # KITTI's test.txt is for the unlabeled images in testing/, which repeat the training names.
    annotated_splits = set(map(infer_split, index.formats))
    if annotated_splits == {"train"} and "test" in map(infer_split, listing.images):
        splits.pop("test", None)
    # A config may select any list by its name.
    by_stem = {stem: group for stem, group in groups.items() if not parse_split_name(stem)}
    return class_lists | by_stem | splits
