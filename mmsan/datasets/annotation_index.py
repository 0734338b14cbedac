"""Which annotation belongs to which image, in the formats that a directory holds."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from mmsan.datasets.discovery import DETECTIONS_FILE, DirectoryListing
from mmsan.datasets.formats import FORMATS, AnnotationFormat
from mmsan.datasets.formats.unsupported import identify_unsupported_format
from mmsan.datasets.image_matching import ImageMatcher
from mmsan.datasets.name_index import get_annotated_name, get_stem, split_path
from mmsan.structures.annotations import Annotations, RawImage
from mmsan.utils.errors import UserError

INVALID_ANNOTATIONS, UNMATCHED_NAMES = "invalid annotations", "unmatched names"


class NoAnnotationsError(UserError):
    """A directory has no annotations in a supported format."""


class Entry(NamedTuple):
    """An image and its annotation.

    Attributes:
        image: The image's relative path or, if it is missing, its stated name.
        file: The annotation file. None for a background image without one.
        raw: The annotation, if ``file`` annotates many images and so has been parsed.
        error: Why the image cannot be used.
    """

    image: str
    file: str | None
    raw: RawImage | None = None
    error: str | None = None


class FileEntries(NamedTuple):
    """The entries of one annotation file, or the ``error`` that parsing it raised."""

    entries: list[Entry]
    categories: dict[str, str]
    error: str | None = None


class AnnotationIndex:
    """Selects the format, and matches annotations to images. Files are parsed on demand.

    Where several formats are present, one is primary. The others supply only the objects of images
    that it does not annotate, which would otherwise become background or be lost.

    Args:
        listing: The directory.
        formats: The candidates, in order of precedence.
        need_images: Whether an annotation without its image is an error.

    Attributes:
        format: The primary format.
        formats: Annotation file -> its format, for every file that is used.
        notes: Problems that belong to no split.

    Raises:
        NoAnnotationsError: None of ``formats`` is recognized.
    """

    def __init__(
        self,
        listing: DirectoryListing,
        formats: Sequence[type[AnnotationFormat]],
        need_images: bool,
    ) -> None:
        self.listing, self.need_images, self.notes = listing, need_images, Annotations()
        self.matcher = ImageMatcher(listing.images)
        self._entries: dict[str, FileEntries] = {}
        self._files = self._recognize_formats(formats)
        self.format, *others = self._files
        if others:
            counts = {candidate: self._count_images(candidate) for candidate in self._files}
            self.format = next(c for c, n in counts.items() if 2 * n >= max(counts.values()))
        self.formats = dict.fromkeys(self._files[self.format], self.format)
        for candidate in self._files:
            if candidate is not self.format:
                self._add_secondary_format(candidate)

    def _recognize_formats(
        self, formats: Sequence[type[AnnotationFormat]]
    ) -> dict[AnnotationFormat, list[str]]:
        recognized, claimed = {}, set[str]()
        for instance in (cls(self.listing) for cls in formats if cls.has_boxes):
            if files := [file for file in instance.recognize() if file not in claimed]:
                recognized[instance] = files
                claimed.update(files)
                if self.listing.version == 1:  # Release 0.3.0 read only the first format.
                    break
        if recognized:
            return recognized
        # Subdirectories beside box annotations in an unsupported format are not classes.
        if not identify_unsupported_format(self.listing, by_content=True):
            for instance in (cls(self.listing) for cls in formats if not cls.has_boxes):
                if files := instance.recognize():
                    return {instance: files}
        raise NoAnnotationsError(describe_missing_annotations(self.listing))

    def _count_images(self, annotation_format: AnnotationFormat) -> int:
        files = self._files[annotation_format]
        contents = (self._get_entries(file, annotation_format).entries for file in files)
        return sum(len(entries) for entries in contents if not any(map(_has_scores, entries)))

    def _add_secondary_format(self, secondary: AnnotationFormat) -> None:
        annotated = self.list_annotated_images()
        for file in self._files[secondary]:
            content = self._get_entries(file, secondary)
            entries = [
                entry
                for entry in content.entries
                if not entry.error
                and entry.image not in annotated
                and self._has_ground_truth(entry, secondary)
            ]
            if entries:
                self._entries[file] = content._replace(entries=entries)
                self.formats[file] = secondary
            elif file == DETECTIONS_FILE and all(map(_is_detection_result, content.entries)):
                continue  # `mmsan detect --format` writes it beside the labels.
            outcome = f"read for images without {self.format.title}" if entries else "not read"
            kind = f"{secondary.title} files beside {self.format.title}, {outcome}"
            self.notes.report(kind, self.listing.root / file)

    def _has_ground_truth(self, entry: Entry, annotation_format: AnnotationFormat) -> bool:
        if self.matcher.find_image(entry.image, entry.image) is None:
            return False
        try:
            raw = entry.raw or annotation_format.read(str(entry.file)).images[0]
        except UserError:
            return True  # Reading its split reports the error.
        return bool(raw.objects) and not _has_scores(entry)

    def list_annotated_images(self) -> set[str]:
        """Return the images of all annotation files. This parses every multi-image file."""
        return {entry.image for file in self.formats for entry in self.get_entries(file).entries}

    def get_entries(self, file: str) -> FileEntries:
        """Return the entries of one of the keys of ``formats``."""
        return self._get_entries(file, self.formats[file])

    def _get_entries(self, file: str, annotation_format: AnnotationFormat) -> FileEntries:
        if file in self._entries:
            return self._entries[file]
        if annotation_format.one_file_per_image:
            files = self._files[annotation_format]
            names = list(map(get_annotated_name, files))
            images = files if annotation_format.has_exact_names else self.matcher.match_names(names)
            for image, name, source in zip(images, names, files, strict=True):
                self._entries[source] = FileEntries([self._build_entry(image, name, source)], {})
            return self._entries[file]
        try:
            raws, categories = annotation_format.read(file)
        except UserError as error:
            return self._entries.setdefault(file, FileEntries([], {}, str(error)))
        names = [raw.name for raw in raws]
        if not annotation_format.has_exact_names:
            names = [posixpath.join(posixpath.dirname(file), name) for name in names]
        images = (
            names if annotation_format.has_exact_names else self.matcher.match_names(names, file)
        )
        entries = [
            self._build_entry(image, name, file, raw)
            for image, name, raw in zip(images, names, raws, strict=True)
        ]
        return self._entries.setdefault(file, FileEntries(entries, categories))

    def _build_entry(
        self, image: str | UserError | None, name: str, file: str, raw: RawImage | None = None
    ) -> Entry:
        if isinstance(image, str):
            return Entry(image, file, raw)
        if image is None and not self.need_images:
            return Entry(name, file, raw)
        stated_name = split_path(name)[1] if raw else get_stem(name)
        has_namesake = self.listing.has_image_for(name)
        message = (
            f"{self.listing.root / file} is for the image {stated_name!r}, and there is none of "
            f"that name in {'its image directory' if has_namesake else self.listing.root}."
        )
        return Entry(name, file, raw, str(image or message))


def _has_scores(entry: Entry) -> bool:
    """Detections are ground truth only where there is nothing else."""
    return entry.raw is not None and any(stated.score is not None for stated in entry.raw.objects)


def _is_detection_result(entry: Entry) -> bool:
    return _has_scores(entry) or (entry.raw is not None and not entry.raw.objects)


def describe_missing_annotations(listing: DirectoryListing) -> str:
    """Return the message for a directory without boxes. It names any unsupported format."""
    supported = ", ".join(cls.title for cls in FORMATS if cls.has_boxes)
    if unsupported := identify_unsupported_format(listing):
        file, title = unsupported
        return (
            f"{listing.root / file} is in an unsupported format: {title}. "
            f"Expected one of: {supported}."
        )
    return f"{listing.source} has no box annotations. Expected one of: {supported}."
