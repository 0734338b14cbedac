"""YOLO text labels, as Darknet, Ultralytics, Roboflow, CVAT and LabelImg write them."""

import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.formats.base import (
    AnnotationFile,
    AnnotationFormat,
    LabeledImage,
    disambiguate_categories,
)
from mmsan.datasets.formats.parsing import (
    compute_enclosing_box,
    format_number,
    parse_number,
    read_sample,
    read_text,
)
from mmsan.datasets.formats.text_labels import find_text_labels, parse_text_labels
from mmsan.datasets.formats.yolo_config import (
    YAML_SUFFIXES,
    YoloConfig,
    is_yolo_config,
    read_yolo_config,
)
from mmsan.datasets.name_index import count_shared_parts, get_stem
from mmsan.datasets.split_names import UNSPLIT
from mmsan.structures.annotations import RawImage, RawObject, normalize_class_name
from mmsan.utils.errors import UserError

_LINE = re.compile(r"\d+(\.0*)?([ \t]+[-+.,\deE]+){4,}[ \t]*([\r\n]|$)")
_NAMES_FILE = re.compile(r"(.*/)?(_?classes\.txt|.*\.names|_darknet\.labels)", re.IGNORECASE)
_MAX_COORDINATE = 2  # A box may overhang its image. Larger values are pixels.


class _ClassList(NamedTuple):
    """``path`` is None if no file names the classes."""

    path: Path | None
    names: dict[str, str]
    has_keypoints: bool = False


class YoloFormat(AnnotationFormat):
    """One line for each object: a class index, then a normalized box or polygon."""

    name, title = "yolo", "YOLO"
    one_file_per_image = lists_imply_background = True
    writes_ignored_boxes = False

    def __init__(self, listing: DirectoryListing) -> None:
        super().__init__(listing)
        self._class_lists: dict[str, _ClassList] = {}

    def recognize(self) -> list[str]:
        files = find_text_labels(self.listing, _LINE)
        name_files = set(self._names if files else ())
        return [file for file in files if file not in name_files]

    def read(self, file: str) -> AnnotationFile:
        path, directory = self.root / file, posixpath.dirname(file)
        if directory not in self._class_lists:
            self._class_lists[directory] = self._find_class_list(directory)
        classes = self._class_lists[directory]
        objects = parse_text_labels(path, self.title, functools.partial(_parse_fields, classes))
        image = RawImage(path, path.name, (0, 0), objects, normalized=True)
        return AnnotationFile([image], classes.names)

    def get_declared_splits(self, files: Sequence[str]) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = defaultdict(list)
        for config in self._configs:
            for split, stated_paths in config.splits.items():
                for stated in stated_paths:
                    if sources := self._list_sources(config.resolve_path(stated), files):
                        splits[split] += sources
                    else:
                        kind = f"declared {split} paths that are missing or unlabeled, skipped"
                        self.notes.report(kind, config.base / stated)
        for split in ("val", "test"):
            if split in splits and splits[split] == splits.get("train"):
                self.notes.report(f"{split} paths that equal train's, skipped", config.path)
                del splits[split]
        return {} if splits == {"train": list(files)} else dict(splits)

    def _list_sources(self, path: Path | None, files: Sequence[str]) -> list[str]:
        """Return a split list itself, or the label files of an image directory."""
        if path is None:
            return []
        relative = Path(os.path.relpath(path, self.root)).as_posix()
        if path.is_file():
            return [relative]
        directory = f"{relative}/".removeprefix("./")
        label_directory = re.sub(r"(?i)^(.*/)?images/", r"\1labels/", directory)
        prefixes = (directory.casefold(), label_directory.casefold())
        return [file for file in files if file.casefold().startswith(prefixes)]

    @functools.cached_property
    def _names(self) -> list[str]:
        files = self.listing.get_files(".names", ".labels", ".txt")
        # The labels of an image named classes.jpg are in a classes.txt too.
        return [
            file
            for file in filter(_NAMES_FILE.fullmatch, files)
            if not _LINE.match(read_sample(self.root / file))
        ]

    @functools.cached_property
    def _configs(self) -> list[YoloConfig]:
        """At most one for each directory."""
        by_directory = defaultdict(list)
        for file in self.listing.get_files(*YAML_SUFFIXES):
            if is_yolo_config(self.root / file):
                by_directory[posixpath.dirname(file)].append(self.root / file)
        configs = []
        for paths in by_directory.values():
            paths = [path for path in paths if path.stem == "data"] or paths
            first, *others = map(read_yolo_config, paths)
            if any(other[1:] != first[1:] for other in others):
                raise UserError(
                    f"{paths[0]} and {paths[1]} define different datasets. Give one of these "
                    "files instead of their directory."
                )
            configs.append(first)
        return configs

    @functools.cached_property
    def _class_lists_by_directory(self) -> dict[tuple[str, ...], list[_ClassList]]:
        """Those of the ``data.yaml`` files or, without any, of the files of class names."""
        class_lists = [
            _ClassList(config.path, config.names, config.has_keypoints)
            for config in self._configs
            if config.names
        ] or [_ClassList(self.root / file, _read_names(self.root / file)) for file in self._names]
        by_directory = defaultdict(list)
        for class_list in class_lists:
            by_directory[Path(os.path.abspath(str(class_list.path))).parent.parts].append(
                class_list
            )
        return dict(by_directory)

    def _find_class_list(self, directory: str) -> _ClassList:
        """Use the list in the nearest enclosing directory, or else in the nearest other one."""
        by_directory = self._class_lists_by_directory
        if not by_directory:
            kind = "label directories without data.yaml or classes.txt, classes named by index"
            self.notes.report(kind, self.root / directory)
            return _ClassList(None, {})
        parts = Path(os.path.abspath(self.root / directory)).parts
        ancestors = (parts[:depth] for depth in range(len(parts), 0, -1))
        nearest = [key for key in ancestors if key in by_directory][:1]
        if not nearest:
            depths = {key: count_shared_parts([key, parts]) for key in by_directory}
            max_depth = max(depths.values())
            nearest = [key for key, depth in depths.items() if depth == max_depth]
        first, *others = (class_list for key in nearest for class_list in by_directory[key])
        for other in others:
            if other.names != first.names:
                raise UserError(
                    f"{first.path} and {other.path} name different classes, and either could be "
                    f"for {self.root / directory}. Remove one."
                )
        return first._replace(names=disambiguate_categories(first.names))

    @classmethod
    def write(
        cls, splits: Mapping[str, Sequence[LabeledImage]], classes: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        names = {"train" if split == UNSPLIT else split: split for split in splits}
        if "trainval" in splits and "train" not in splits:
            names["train"] = names.pop("trainval")
        config: dict[str, object] = {
            key: cls.get_image_directory(names[key])
            for key in ("train", "val", "test")
            if key in names
        }
        config |= {"nc": len(classes), "names": dict(enumerate(classes))}
        yield "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        yield "classes.txt", serialize_class_names(classes)
        for split, images in splits.items():
            for image in images:
                yield f"labels/{split}/{get_stem(image.file_name)}.txt", serialize_yolo(image)


def _read_names(path: Path) -> dict[str, str]:
    """A blank line between names keeps its index."""
    lines = read_text(path).strip().splitlines()
    return {str(index): line.strip() for index, line in enumerate(lines) if line.strip()}


def _parse_fields(classes: _ClassList, fields: list[str]) -> RawObject:
    index = parse_number(fields[0], "the class index")
    if index < 0 or not index.is_integer():
        raise ValueError(f"the class index must be an integer from 0, got {fields[0]}")
    name = str(int(index)) if classes.path is None else classes.names.get(str(int(index)))
    if name is None:
        raise ValueError(f"{classes.path} has no class with the index {int(index)}")
    values = [parse_number(field, "a coordinate") for field in fields[1:]]
    if len(values) in (4, 5) or (
        classes.has_keypoints and len(values) > 4
    ):  # The fifth is a score.
        x, y, width, height = values = values[:4]
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = compute_enclosing_box(values[::2], values[1::2])
    else:
        raise ValueError(
            f"expected a class index and 4 numbers, or a polygon's x and y pairs, got "
            f"{len(values)} numbers. Keypoints need kpt_shape in data.yaml"
        )
    if (largest := max(map(abs, values))) >= _MAX_COORDINATE:
        raise ValueError(f"coordinates must be normalized to 0..1, got {largest:g}")
    return RawObject(name, corners)


def serialize_yolo(image: LabeledImage) -> str:
    """Return one line for each object that is not ignored: label, center, size and any score."""
    lines = []
    for (x1, y1, x2, y2), label, score, ignore, _ in image.iterate_objects():
        center = ((x1 + x2) / 2 / image.width, (y1 + y2) / 2 / image.height)
        values = [*center, (x2 - x1) / image.width, (y2 - y1) / image.height]
        fields = [str(label), *(format_number(value, 8) for value in values)]
        if not ignore:
            lines.append(" ".join(fields if score is None else [*fields, format_number(score, 6)]))
    return "".join(f"{line}\n" for line in lines)


def serialize_class_names(classes: Sequence[str]) -> str:
    """Return the content of ``classes.txt``."""
    return "".join(f"{normalize_class_name(name)}\n" for name in classes)
