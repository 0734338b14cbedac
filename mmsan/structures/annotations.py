"""Annotations as a file states them, and as the validated structure that all readers fill."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsan.structures.boxes import compute_areas
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

MIN_BOX_SIZE = 0.01  # Pixels. Below this, float32 may not distinguish a box's two sides.
IGNORE_REGION_NAME = "DontCare"  # A crowd object of this name is a region of no class.
_INVISIBLE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\ufeff\ufffe\uffff]")

Corners = tuple[float, float, float, float]


class RawObject(NamedTuple):
    """An object as its file states it. The ``corners`` are unordered and unclipped."""

    name: str
    corners: Corners
    ignore: bool = False
    crowd: bool = False
    area: float | None = None
    score: float | None = None


class RawImage(NamedTuple):
    """An image as the annotation file ``source`` states it.

    Attributes:
        size: Width and height. Either is 0 if it is not stated.
        one_based: The corners are the first and the last pixel, counted from 1.
        normalized: The corners are fractions of the image's width and height.
        id: Its id in a COCO file.
        split: The split that the file assigns to it.
        image_labels: Classes that apply to the whole image.
        warnings: One description for each entry of the file that was skipped.
    """

    source: Path
    name: str
    size: tuple[float, float]
    objects: list[RawObject]
    one_based: bool = False
    normalized: bool = False
    id: str | None = None
    split: str | None = None
    image_labels: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """One validated image and its n objects.

    Attributes:
        width, height: After EXIF rotation. 0 if the image was not opened and no size is stated.
        boxes: (n, 4) x1, y1, x2, y2, inside the image and non-empty. Pixel i spans i to i + 1.
        names: (n,) class names.
        ignore: (n,) difficult objects and crowds, which are neither true positives nor false
            negatives.
        crowd: (n,) the ignored objects that are regions of many unlabeled instances.
        areas: (n,) in pixels. COCO states the areas of its masks, and groups objects by those.
        was_sanitized: Whether a box was reordered, clipped or dropped.
        id: Its id in a COCO file.
        ignore_regions: (m, 4) regions that are crowds of every class, such as KITTI's DontCare.
        image_labels: Classes that apply to the whole image.
        exact_names: Names that its file declares as separate classes although they differ only
            in case.
        thumbnail: Gray uint8, for perceptual hashing. None if the image was not opened.
    """

    path: Path
    width: int
    height: int
    boxes: np.ndarray
    names: tuple[str, ...]
    ignore: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    was_sanitized: bool = False
    id: str | None = None
    ignore_regions: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    image_labels: tuple[str, ...] = ()
    exact_names: frozenset[str] = frozenset()
    thumbnail: np.ndarray | None = None

    def list_positive_names(self) -> list[str]:
        """Return the image-level labels and the class of each object that is not ignored."""
        pairs = zip(self.names, self.ignore.tolist(), strict=True)
        return [*self.image_labels, *(name for name, ignore in pairs if not ignore)]

    def expand_ignore_regions(self, classes: Sequence[str]) -> "ImageRecord":
        """Return a copy that has each ignore region as one crowd box for each of ``classes``."""
        if not len(self.ignore_regions):
            return self
        boxes = np.repeat(self.ignore_regions, len(classes), axis=0)
        flags = np.ones(len(boxes), dtype=bool)
        return replace(
            self,
            boxes=np.concatenate([self.boxes, boxes]),
            names=self.names + tuple(classes) * len(self.ignore_regions),
            ignore=np.concatenate([self.ignore, flags]),
            crowd=np.concatenate([self.crowd, flags]),
            areas=np.concatenate([self.areas, compute_areas(boxes)]),
            ignore_regions=boxes[:0],
            exact_names=self.exact_names | find_exact_names(classes),
        )


class Problem(NamedTuple):
    """One kind of problem. A ``fatal`` one stops training and testing."""

    kind: str
    case_count: int
    example: str
    fatal: bool

    def __str__(self) -> str:
        if not self.fatal:
            return f"{self.kind}: {self.case_count} (such as {self.example})"
        return self.example + (f" ({self.kind}: {self.case_count})" if self.case_count > 1 else "")


@functools.lru_cache(maxsize=2**16)
def normalize_class_name(name: str) -> str:
    """Return ``name`` in Unicode NFC, without control characters or redundant whitespace."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub(" ", name)).split())


def get_class_key(name: str) -> str:
    """Return the key that all spellings of a class share: case and whitespace are ignored."""
    return normalize_class_name(name).casefold()


def get_unique_classes(names: Iterable[str]) -> list[str]:
    """Return one spelling of each class in ``names``, in alphabetical order."""
    return sorted(set(_choose_spellings(names, frozenset()).values()), key=get_class_key)


def find_exact_names(declared_names: Iterable[str]) -> frozenset[str]:
    """Return those of the ``declared_names`` that differ from another one only in case."""
    spellings = set(map(normalize_class_name, declared_names))
    counts = Counter(spelling.casefold() for spelling in spellings)
    return frozenset(spelling for spelling in spellings if counts[spelling.casefold()] > 1)


def _choose_spellings(names: Iterable[str], exact_names: frozenset[str]) -> dict[str, str]:
    spellings = {name: normalize_class_name(name) for name in sorted(set(names))}
    by_key = {spelling.casefold(): spelling for spelling in spellings.values()}
    return {
        name: spelling if spelling in exact_names else by_key[spelling.casefold()]
        for name, spelling in spellings.items()
    }


def match_classes(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Find each of ``names`` in ``classes``.

    Returns:
        The index of the class with the same spelling, or else of the only class that differs
        just in case and that no other name spells exactly, or else None.
    """
    spellings = list(map(normalize_class_name, names))
    exact_indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
    indices_by_key = defaultdict(list)
    for spelling in exact_indices.keys() - spellings:
        indices_by_key[spelling.casefold()].append(exact_indices[spelling])
    unique_indices = {key: group[0] for key, group in indices_by_key.items() if len(group) == 1}
    return [exact_indices.get(name, unique_indices.get(name.casefold())) for name in spellings]


@dataclass
class Annotations:
    """Validated images, and the problems that reading them revealed.

    Attributes:
        problems: Kind of non-fatal problem -> one file for each case.
        errors: Kind of fatal problem -> one message for each case.
        categories: Id -> class name, as the annotation files declare them.
    """

    images: list[ImageRecord] = field(default_factory=list)
    problems: dict[str, list[Path | str]] = field(default_factory=dict)
    errors: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)

    def extend(self, other: "Annotations") -> None:
        """Append the images, categories, problems and errors of ``other``."""
        self.images += other.images
        self.categories |= other.categories
        for kind, files in other.problems.items():
            self.problems.setdefault(kind, []).extend(files)
        for kind, messages in other.errors.items():
            self.errors.setdefault(kind, []).extend(messages)

    def report(self, kind: str, source: Path | str) -> None:
        """Record one case of a non-fatal problem in the file ``source``."""
        self.problems.setdefault(kind, []).append(source)

    def report_error(self, kind: str, message: str) -> None:
        """Record one case of a fatal problem."""
        self.errors.setdefault(kind, []).append(message)

    @contextmanager
    def collect_errors(self, kind: str) -> Iterator[None]:
        """Record a ``UserError`` and continue, so that one read reveals every invalid file."""
        try:
            yield
        except UserError as error:
            self.report_error(kind, str(error))

    def list_problems(self) -> list[Problem]:
        """Return one entry for each kind of problem, the fatal ones first."""
        return [
            Problem(kind, len(cases), str(cases[0]), cases_by_kind is self.errors)
            for cases_by_kind in (self.errors, self.problems)
            for kind, cases in cases_by_kind.items()
        ]

    def require_no_errors(self) -> None:
        """Raise ``UserError`` with an example of each kind of fatal problem, if there is any."""
        if self.errors:
            raise UserError("\n".join(map(str, self.list_problems()[: len(self.errors)])))

    def log_problems(self) -> None:
        """Log one warning for each kind of problem."""
        for problem in self.list_problems():
            logger.warning(str(problem))

    def get_class_names(self) -> dict[str, str]:
        """Map each spelling that the images use to its entry in ``classes``."""
        names = (name for image in self.images for name in image.names + image.image_labels)
        exact_names = frozenset[str]().union(*{image.exact_names for image in self.images})
        return _choose_spellings(names, exact_names)

    @property
    def classes(self) -> list[str]:
        """The classes that occur, in alphabetical order."""
        return sorted(sorted(set(self.get_class_names().values())), key=get_class_key)

    def get_labels(self, classes: Sequence[str]) -> list[list[int]]:
        """Return each image's objects as indices into ``classes``.

        Raises:
            UserError: An object's class is not in ``classes``.
        """
        class_names, data_classes = self.get_class_names(), self.classes
        matches = zip(data_classes, match_classes(data_classes, classes), strict=True)
        labels = {name: label for name, label in matches if label is not None}
        for image in self.images:
            for name in image.names:
                if class_names[name] not in labels:
                    raise UserError(
                        f"{image.path} has an object of class {name!r}, which is not among the "
                        f"model's classes ({', '.join(classes)}). Correct the name, or train on "
                        "this data with --data, which takes the classes from it."
                    )
        return [[labels[class_names[name]] for name in image.names] for image in self.images]

    def expand_ignore_regions(self, classes: Sequence[str]) -> "Annotations":
        """Return a copy that has each ignore region as one crowd box for each of ``classes``."""
        return replace(self, images=[image.expand_ignore_regions(classes) for image in self.images])
