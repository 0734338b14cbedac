"""Collecting the images of a split, each with its annotation."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from mmsan.datasets.annotation_index import (
    INVALID_ANNOTATIONS,
    UNMATCHED_NAMES,
    AnnotationIndex,
    Entry,
)
from mmsan.datasets.name_index import NameIndex, get_annotated_name, get_directory_key
from mmsan.datasets.split_sources import Source, is_class_list, read_split_list
from mmsan.structures.annotations import Annotations
from mmsan.utils.errors import UserError


class EntryCollector:
    """Expands the sources of a split into entries. No image is opened.

    Args:
        index: The directory's annotations.
        splits: The sources of all its splits.
    """

    def __init__(self, index: AnnotationIndex, splits: Mapping[str, Sequence[Source]]) -> None:
        self._index, self._root, self._splits = index, index.listing.root, splits

    def collect_entries(self, sources: Sequence[Source], log: Annotations) -> list[Entry]:
        """Return one entry for each usable image, and record the problems in ``log``."""
        by_image: dict[str, Entry] = {}
        for source in sources:
            for entry in self._expand_source(source, log):
                if entry.error:
                    self._report_unmatched(entry, log)
                elif (first := by_image.get(entry.image)) is None:
                    by_image[entry.image] = entry
                elif first.file != entry.file or first.raw is not entry.raw:
                    log.report_error(
                        UNMATCHED_NAMES,
                        f"{self._root / entry.image} has two annotations, {_describe(first)} and "
                        f"{_describe(entry)}. Remove the duplicate.",
                    )
                elif not is_class_list(source.file):
                    log.report("images listed twice, used once", self._root / source.file)
        entries = list(by_image.values())
        annotation_format = self._index.format
        has_backgrounds = annotation_format.one_file_per_image and annotation_format.has_boxes
        if has_backgrounds and not any(source.is_list for source in sources):
            entries += self._collect_backgrounds(entries, log)
        return entries

    def _report_unmatched(self, entry: Entry, log: Annotations) -> None:
        """An invalid file is reported as that, since it may not be a per-image file at all."""
        with log.collect_errors(INVALID_ANNOTATIONS):
            if entry.file is not None and entry.raw is None:
                self._index.formats[entry.file].read(entry.file)
            log.report_error(UNMATCHED_NAMES, str(entry.error))

    def _expand_source(self, source: Source, log: Annotations) -> Iterator[Entry]:
        if not source.is_list:
            entries, _, error = self._index.get_entries(source.file)
            if error:
                log.report_error(INVALID_ANNOTATIONS, error)
            for entry in entries:
                if source.stated_split in (None, entry.raw and (entry.raw.split or "")):
                    yield entry
            return
        with log.collect_errors(INVALID_ANNOTATIONS):
            for name in read_split_list(self._root, source.file):
                if self._class_list_roles.get(name, _get_role(source)) == _get_role(source):
                    with log.collect_errors(UNMATCHED_NAMES):
                        yield self._resolve_listed_name(name, source.file)
        for file in self._multi_image_files:
            if error := self._index.get_entries(file).error:
                log.report_error(INVALID_ANNOTATIONS, error)

    @cached_property
    def _multi_image_files(self) -> list[str]:
        formats = self._index.formats
        return [file for file in formats if not formats[file].one_file_per_image]

    @cached_property
    def _class_list_roles(self) -> dict[str, str]:
        """VoTT splits each class separately. The first list that names an image decides."""
        sources = [source for role in ("train", "val") for source in self._splits.get(role, ())]
        roles: dict[str, str] = {}
        for source in sorted(sources):
            for name in (
                read_split_list(self._root, source.file) if is_class_list(source.file) else ()
            ):
                roles.setdefault(name, _get_role(source))
        return roles

    @cached_property
    def _entries_by_name(self) -> NameIndex[Entry]:
        return NameIndex(
            (entry.raw.name if entry.raw else get_annotated_name(file), entry)
            for file in self._index.formats
            for entry in self._index.get_entries(file).entries
        )

    def _resolve_listed_name(self, name: str, list_file: str) -> Entry:
        tree_length = max(list_file.lower().find("imagesets/"), 0)
        path = list_file[:tree_length] + name
        annotation_format = self._index.format
        entry = self._entries_by_name.find(path, list_file)
        if entry is not None and (entry.error or not get_directory_key(name)):
            return entry
        # The name has a directory, so a namesake's annotation must not be used for it.
        image = self._index.matcher.find_image(path, list_file)
        if entry is not None and image in (None, entry.image):
            return entry
        if image is not None and annotation_format.lists_imply_background:
            return Entry(image, None)
        hint = f" An image without objects takes {annotation_format.empty_file_hint}."
        raise UserError(
            f"{self._root / list_file} names {name!r}, which has no annotation"
            + ("." if image else " and no image.")
            + (hint if image and annotation_format.one_file_per_image else "")
        )

    @cached_property
    def _images_by_directory(self) -> dict[str, tuple[list[str], list[str]]]:
        """Directory -> its unannotated images and its annotated ones."""
        annotated = self._index.list_annotated_images()
        by_directory: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for image in self._index.listing.images:
            by_directory[posixpath.dirname(image)][image in annotated].append(image)
        return by_directory

    def _collect_backgrounds(self, entries: list[Entry], log: Annotations) -> list[Entry]:
        """LabelImg and most YOLO tools write no file for an image without objects."""
        images = []
        for directory, count in Counter(posixpath.dirname(e.image) for e in entries).items():
            unannotated, annotated = self._images_by_directory[directory]
            if count == len(annotated):  # In a directory that splits share, they belong to none.
                images += unannotated
        if len(images) > len(entries):
            log.report_error(
                UNMATCHED_NAMES,
                f"{len(images)} images, such as {self._root / images[0]}, have no annotation file, "
                f"and only {len(entries)} have one. If they are not labeled yet, move them out. If "
                f"they show no objects, give each {self._index.format.empty_file_hint}.",
            )
            return []
        for image in images:
            log.report("images without an annotation file, used as background", self._root / image)
        return [Entry(image, None) for image in images]


def _get_role(source: Source) -> str:
    """``ImageSets/Main/car_train.txt`` -> ``train``."""
    return source.file.removesuffix(".txt").rpartition("_")[2]


def _describe(entry: Entry) -> str:
    if entry.raw is None:
        return str(entry.file)
    label = f"id {entry.raw.id}" if entry.raw.id else f"{entry.raw.name} {entry.raw.size}"
    return f"{label} in {entry.raw.source}"
