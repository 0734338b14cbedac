"""Listing the files of a data directory."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from PIL import ExifTags, Image

from mmsan.datasets.images import IMAGE_SUFFIXES
from mmsan.datasets.name_index import get_annotated_name, get_stem, is_container_name
from mmsan.datasets.split_names import infer_split

RULES_VERSION = 2
CONTACT_SHEET_PREFIX = "contact-sheet-"  # What ``mmsan browse`` writes is never data.
DETECTIONS_FILE = "detections.json"
_OUTPUT_MARKERS = frozenset({".lock", "last.pth", "best.pth", DETECTIONS_FILE})
_VOC_MASKS = re.compile(r"Segmentation(Class|Object)\w*")
_VOC_OTHER_TASKS = re.compile(r"Segmentation|Layout|Action")
_VERSION_1_SKIPPED = re.compile(r"Segmentation\w*|Layout|Action|work_dirs")


@dataclass
class DirectoryListing:
    """The files below ``root``, as sorted relative paths with forward slashes.

    Attributes:
        source: The directory or file that the user named.
        version: That of the rules by which the data is read: 1 for release 0.3.0's.
        files: Lowercase suffix -> the files that are not images.
        output_images: The images in and below directories that mmsan has written to.
        skipped_outputs: The output directories of ``mmsan detect``, which are not listed.
    """

    root: Path
    source: Path
    version: int = RULES_VERSION
    images: list[str] = field(default_factory=list)
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    output_images: set[str] = field(default_factory=set)
    skipped_outputs: list[str] = field(default_factory=list)

    def get_files(self, *suffixes: str) -> list[str]:
        """Return the files that have one of the lowercase ``suffixes``."""
        return [file for suffix in suffixes for file in self.files.get(suffix, ())]

    def has_image_for(self, file: str) -> bool:
        """Return whether an image in any directory has the same stem as ``file``."""
        return get_stem(get_annotated_name(file)).casefold() in self._image_stems

    @cached_property
    def _image_stems(self) -> set[str]:
        return {get_stem(image).casefold() for image in self.images}


def scan_directory(root: Path, version: int = RULES_VERSION) -> DirectoryListing:
    """List the files below ``root``, except hidden ones, VOC's masks and mmsan's predictions.

    Symbolic links to directories are followed, and each target is listed once for each split.

    Args:
        root: The directory.
        version: 1 also skips the directories that release 0.3.0 skipped.

    Raises:
        OSError: A directory cannot be listed.
    """
    listing, visited, output_prefixes = DirectoryListing(root, root, version), set(), list[str]()
    for directory, children, names in os.walk(root, followlinks=True, onerror=_raise_error):
        prefix = "".join(f"{part}/" for part in Path(directory).relative_to(root).parts)
        identity = (os.path.realpath(directory), infer_split(prefix))
        is_output = bool(prefix) and not _OUTPUT_MARKERS.isdisjoint(names)
        names = sorted(name for name in names if not name.startswith("."))
        is_prediction = is_output and _holds_predictions(Path(directory), names)
        if is_prediction:
            listing.skipped_outputs.append(prefix)
        if is_prediction or identity in visited:
            children.clear()
            continue
        visited.add(identity)
        children[:] = [
            child
            for child in sorted(children)
            if not _is_skipped(child, Path(directory).name, children)
            and not (version == 1 and _VERSION_1_SKIPPED.fullmatch(child))
        ]
        if is_output or prefix.endswith("work_dirs/"):
            output_prefixes.append(prefix)
        is_below_output = prefix.startswith(tuple(output_prefixes))
        for name in names:
            suffix = os.path.splitext(name)[1].lower()
            if name.startswith(CONTACT_SHEET_PREFIX):
                continue
            if suffix in IMAGE_SUFFIXES:
                listing.images.append(prefix + name)
                if is_below_output:
                    listing.output_images.add(prefix + name)
            elif name != DETECTIONS_FILE or not prefix:
                listing.files[suffix].append(prefix + name)
    return listing


def _is_skipped(name: str, parent_name: str, siblings: list[str]) -> bool:
    if _VOC_MASKS.fullmatch(name):
        return "JPEGImages" in siblings
    if _VOC_OTHER_TASKS.fullmatch(name):
        return parent_name == "ImageSets"
    return name.startswith(".") or name == "__MACOSX"


def _holds_predictions(directory: Path, names: list[str]) -> bool:
    """Distinguish the output of ``mmsan detect`` from data with a stray detections file."""
    if [name for name in names if name.endswith(".json")] != [DETECTIONS_FILE]:
        return False
    images = (path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if (first_image := next(images, None)) is None:
        return not is_container_name(directory.name) and not infer_split(f"{directory.name}/")
    return has_mmsan_signature(first_image)


def has_mmsan_signature(path: Path) -> bool:
    """Return whether an image's EXIF data says that mmsan wrote it."""
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            return str(image.getexif().get(ExifTags.Base.Software)).startswith("mmsan")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _raise_error(error: OSError) -> None:
    raise error
