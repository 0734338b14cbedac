"""A directory of labeled images in any supported format and layout."""

import copy
import os
import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsan.datasets.annotation_index import (
    INVALID_ANNOTATIONS,
    AnnotationIndex,
    Entry,
    NoAnnotationsError,
    describe_missing_annotations,
)
from mmsan.datasets.discovery import (
    RULES_VERSION,
    DirectoryListing,
    has_mmsan_signature,
    scan_directory,
)
from mmsan.datasets.formats import FORMATS, AnnotationFormat, TagTableFormat
from mmsan.datasets.formats.model_labels import (
    ModelLabelsFormat,
    is_model_labelled,
    read_image_locations,
)
from mmsan.datasets.formats.yolo import YoloFormat
from mmsan.datasets.formats.yolo_config import YAML_SUFFIXES, read_yolo_config
from mmsan.datasets.hold_out import find_identified_images, select_held_out
from mmsan.datasets.images import ImageInfo
from mmsan.datasets.sanitization import (
    build_image_record,
    determine_image_size,
    report_ignored_classes,
    require_usable_split,
)
from mmsan.datasets.split_entries import EntryCollector
from mmsan.datasets.split_names import UNSPLIT, get_split_role, parse_split_name
from mmsan.datasets.split_sources import ROLES, Source, find_split_sources, is_class_list
from mmsan.structures.annotations import Annotations, ImageRecord, RawImage, find_exact_names
from mmsan.utils.errors import UserError
from mmsan.utils.progress import create_progress_bar

SplitState = Mapping[str, Any]
_UNREADABLE_IMAGES, _UNUSABLE_SPLITS = "unreadable images", "unusable splits"
_MAX_THREADS = 16


class DataDirectory:
    """The splits of a dataset, each read once on demand. ``docs/data.md`` gives the rules.

    Args:
        path: A directory, one multi-image annotation file, or a YOLO ``data.yaml``.
        need_images: If false, as for evaluation, stated sizes are trusted and images may be absent.
        find_images: Whether to search for images around an annotation file that is given alone.
        need_boxes: If false, image-level labels are accepted too.
        split_state: What a checkpoint records of its splits. See ``mmsan.datasets.split_state``.
        skip_model_labels: Whether to ignore the files that ``mmsan label`` wrote in a directory.

    Attributes:
        root: The directory that contains the annotations and images.
        splits: Split name -> its sources.
        format: The primary annotation format.

    Raises:
        UserError: ``path`` is missing, or has no annotations in a supported format.
    """

    def __init__(
        self,
        path: Path,
        need_images: bool = True,
        find_images: bool = True,
        need_boxes: bool = True,
        split_state: SplitState | None = None,
        skip_model_labels: bool = False,
    ) -> None:
        if not path.exists():
            raise UserError(f"There is no directory or file {path}.")
        self.need_images, self.split_state = need_images, split_state or {}
        self.version: int = self.split_state.get("version", RULES_VERSION)
        if self.version not in range(1, RULES_VERSION + 1):
            raise UserError(f"The split_state has version {self.version}. Upgrade mmsan.")
        listing, formats = _list_files(path, find_images, self.version)
        if skip_model_labels and path.is_dir():
            files = listing.get_files(".json")
            listing.files[".json"] = [file for file in files if not is_model_labelled(path / file)]
        self._index = AnnotationIndex(listing, formats, need_images)
        self.root, self.format, self.listing = listing.root, self._index.format, listing
        if need_boxes and not self.format.has_boxes:
            raise NoAnnotationsError(describe_missing_annotations(listing))
        self.splits = find_split_sources(self._index)
        self._collector = EntryCollector(self._index, self.splits)
        self._annotations: dict[str, Annotations] = {}
        self._held_out: dict[tuple[str, str], set[ImageRecord]] = {}
        self._inspections: dict[str, ImageInfo | UserError] = {}

    def with_split_state(self, split_state: SplitState) -> "DataDirectory":
        """Return a view that shares what has been read. The state's version must be the same."""
        view = copy.copy(self)
        view.split_state = split_state
        return view

    def get_held_out(self, split: str) -> set[ImageRecord]:
        """Return the validation part of ``split``: the recorded one, or else a new selection."""
        key = (split, self.split_state.get("held_out", ""))
        if key not in self._held_out:
            images = self.read(split).images
            recorded = find_identified_images(images, key[1].split())
            self._held_out[key] = recorded or select_held_out(images, version=self.version)
        return self._held_out[key]

    def has_split(self, split: str) -> bool:
        """Return whether ``split`` exists. ``train`` also stands for ``train2017``."""
        return bool(self._get_sources(split))

    def _get_sources(self, split: str) -> list[Source]:
        name = split if split in self.splits else parse_split_name(split) or split
        if name in self.splits:
            return self.splits[name]
        groups = (group for key, group in self.splits.items() if get_split_role(key) == name)
        return [source for group in groups for source in group if name in ROLES]

    def read(self, split: str) -> Annotations:
        """Read and validate every image of ``split``. Invalid files go into the ``errors``."""
        if split not in self._annotations:
            self._annotations[split] = self._read_sources(split, self._get_sources(split))
        return self._annotations[split]

    def _read_sources(self, split: str, sources: list[Source]) -> Annotations:
        annotations = Annotations()
        entries = self._collector.collect_entries(sources, annotations)
        if self.need_images:
            self._reject_visualizations(entries, annotations)
            self._inspect_images([entry.image for entry in entries], split)
        previous_categories, exact_names = None, frozenset[str]()
        with create_progress_bar(f"reading {split}", len(entries), "image", keep=False) as bar:
            for entry in entries:
                with annotations.collect_errors(INVALID_ANNOTATIONS):
                    raw, categories = self._read_entry(entry)
                    if categories is not previous_categories:
                        annotations.categories |= categories
                        previous_categories = categories
                        if self.version > 1:
                            exact_names = find_exact_names(categories.values())
                    self._add_image(entry, raw, exact_names, annotations)
                bar.update()
        if get_split_role(split) in ("train", "trainval", UNSPLIT):
            report_ignored_classes(annotations)
        with annotations.collect_errors(_UNUSABLE_SPLITS):
            require_usable_split(
                split, annotations, self.root / (sources[0].file if sources else "")
            )
        return annotations

    def read_unused_splits(self, used_paths: set[Path]) -> dict[str, Annotations]:
        """Read the splits that have images outside ``used_paths``, and return only those images."""
        splits = {}
        for name, paths in self._find_unused_splits(used_paths).items():
            annotations, unused_paths = self.read(name), set(paths)
            images = [image for image in annotations.images if image.path in unused_paths]
            splits[name] = replace(annotations, images=images)
        return splits

    def _find_unused_splits(self, used_paths: set[Path]) -> dict[str, list[Path]]:
        unused, seen_paths = dict[str, list[Path]](), set(used_paths)
        for name, sources in self.splits.items():
            if not all(is_class_list(source.file) for source in sources):
                paths = [path for path in self._list_images(name) if path not in seen_paths]
                seen_paths.update(paths)
                unused |= {name: paths} if paths else {}
        return unused

    def _list_images(self, split: str) -> list[Path]:
        if (annotations := self._annotations.get(split)) is not None:
            return [image.path for image in annotations.images]
        entries = self._collector.collect_entries(self._get_sources(split), Annotations())
        return [self.root / entry.image for entry in entries]

    def report_unused(self, used_paths: set[Path], used_splits: Sequence[str] = ()) -> Annotations:
        """Report the images outside ``used_paths`` and ``used_splits``, and the unread files."""
        used_paths = used_paths.union(*map(self._list_images, used_splits))
        report = Annotations()
        report.extend(self._index.notes)
        for annotation_format in dict.fromkeys(self._index.formats.values()):
            report.extend(annotation_format.notes)
        for prefix in self.listing.skipped_outputs:
            report.report("output directories of mmsan detect, not read", self.root / prefix)
        reported = set(used_paths)
        for name, paths in self._find_unused_splits(used_paths).items():
            report.problems[f"images in the split {name!r}, which no stage uses"] = [*paths]
            reported.update(paths)
        for image in self.listing.images:
            if image not in self.listing.output_images and self.root / image not in reported:
                report.report("images with no annotation or in no split, unused", self.root / image)
        return report

    def _reject_visualizations(self, entries: list[Entry], annotations: Annotations) -> None:
        """Check one image of each directory. Video frames in NAME.frames have no boxes drawn."""
        for directory, image in {posixpath.dirname(e.image): e.image for e in entries}.items():
            if not directory.endswith(".frames") and has_mmsan_signature(self.root / image):
                annotations.report_error(
                    _UNREADABLE_IMAGES,
                    f"{self.root / image} has boxes drawn on it by mmsan. Use the labels with the "
                    "original images.",
                )

    def _inspect_images(self, images: Sequence[str], split: str) -> None:
        def inspect_or_fail(image: str) -> ImageInfo | UserError:
            try:
                return self.format.inspect_image(self.root / image)
            except UserError as error:
                return error

        images = [image for image in images if image not in self._inspections]
        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool,
            create_progress_bar(f"decoding {split}", len(images), "image", keep=False) as bar,
        ):
            for image, result in zip(images, pool.map(inspect_or_fail, images), strict=True):
                self._inspections[image] = result
                bar.update()

    def _read_entry(self, entry: Entry) -> tuple[RawImage, dict[str, str]]:
        if entry.file is None:
            return RawImage(self.root / entry.image, entry.image, (0, 0), []), {}
        if entry.raw is not None:
            return entry.raw, self._index.get_entries(entry.file).categories
        (raw,), categories = self._index.formats[entry.file].read(entry.file)
        return raw, categories

    def _add_image(
        self, entry: Entry, raw: RawImage, exact_names: frozenset[str], annotations: Annotations
    ) -> None:
        path, info = self.root / entry.image, self._inspections.get(entry.image)
        try:
            if isinstance(info, UserError):
                raise info
            size = determine_image_size(path, raw, info)
        except UserError as error:
            annotations.report_error(_UNREADABLE_IMAGES, str(error))
            return
        if info and info.page_count > 1:
            annotations.report("multi-page images, only the first page used", path)
        thumbnail = info.thumbnail if info else None
        annotations.images.append(
            build_image_record(path, size, raw, annotations, exact_names, thumbnail)
        )


def _list_files(
    path: Path, find_images: bool, version: int
) -> tuple[DirectoryListing, Sequence[type[AnnotationFormat]]]:
    """Return the files that ``path`` stands for, and the formats that they may be in."""
    if path.is_dir():
        return scan_directory(path, version), FORMATS
    path, suffix = Path(os.path.abspath(path)), path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        listing = scan_directory(read_yolo_config(path).find_data_root(), version)
        for yaml_suffix in YAML_SUFFIXES:
            listing.files.pop(yaml_suffix, None)
        listing.files[suffix] = [Path(os.path.relpath(path, listing.root)).as_posix()]
        return replace(listing, source=path), [YoloFormat]
    if find_images and is_model_labelled(path):
        root, images = read_image_locations(path)
        files = {suffix: [path.as_posix()]}
        return DirectoryListing(root, path, version, images, files), [ModelLabelsFormat]
    root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    listing = (
        scan_directory(root, version) if find_images else DirectoryListing(root, path, version)
    )
    files = {suffix or ".json": [path.relative_to(root).as_posix()]}
    formats = [cls for cls in FORMATS if cls.has_boxes or cls is TagTableFormat]
    return replace(listing, source=path, files=files), formats
