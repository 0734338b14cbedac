"""The interface that every annotation format implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.images import ImageInfo, inspect_image
from mmsan.structures.annotations import Annotations, RawImage, normalize_class_name


class AnnotationFile(NamedTuple):
    """The content of one file. ``categories`` maps an id to a class name that it declares."""

    images: list[RawImage]
    categories: dict[str, str]


class LabeledImage(NamedTuple):
    """An image to write, with n boxes: ground truth, or detections if it has ``scores``.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in pixels.
        labels: (n,) indices into the classes.
        scores, ignore, crowd, areas: (n,) each. The last three are as in ``ImageRecord``.
    """

    file_name: str
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None
    ignore: np.ndarray | None = None
    crowd: np.ndarray | None = None
    areas: np.ndarray | None = None

    def iterate_objects(self) -> Iterator[tuple[list[float], int, float | None, bool, bool]]:
        """Yield the box, label, score, ignore flag and crowd flag of each object."""
        optional: tuple = ((self.scores, None), (self.ignore, False), (self.crowd, False))
        scores, ignore, crowd = (
            [default] * len(self.boxes) if values is None else values.tolist()
            for values, default in optional
        )
        return zip(self.boxes.tolist(), self.labels.tolist(), scores, ignore, crowd, strict=True)


class AnnotationFormat(ABC):
    """Recognizes, reads and optionally writes one format. An instance serves one directory.

    Matching annotations to images, splitting and validation are shared by all formats.

    Attributes:
        name: Its identifier in ``mmsan check --json`` and ``mmsan convert --to``.
        title: Its name in messages.
        one_file_per_image: Each file annotates the image that has its stem. An image without a
            file, among images that have one, is background.
        empty_file_hint: How such a file states that there are no objects.
        lists_imply_background: So is an image without a file that a split list names.
        states_splits: A file may assign its images to splits, with ``RawImage.split``.
        has_boxes: False for image-level labels.
        has_exact_names: A ``RawImage.name`` is the image's path below the root, and is not matched.
        writes_ignored_boxes: Whether ``write`` can represent difficult objects and crowds.
        notes: Problems of the dataset as a whole.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    one_file_per_image: ClassVar[bool] = False
    empty_file_hint: ClassVar[str] = "an empty annotation file"
    lists_imply_background: ClassVar[bool] = False
    states_splits: ClassVar[bool] = False
    has_boxes: ClassVar[bool] = True
    has_exact_names: ClassVar[bool] = False
    writes_ignored_boxes: ClassVar[bool] = True

    def __init__(self, listing: DirectoryListing) -> None:
        self.listing, self.root, self.notes = listing, listing.root, Annotations()

    @abstractmethod
    def recognize(self) -> list[str]:
        """Return the files of ``listing`` that are in this format, including invalid ones."""

    @abstractmethod
    def read(self, file: str) -> AnnotationFile:
        """Parse one of the recognized files.

        Raises:
            UserError: The file is invalid. The message names it and the cause.
        """

    @classmethod
    def write(
        cls, splits: Mapping[str, Sequence[LabeledImage]], classes: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield the relative path and the text of each file of a dataset, except its images.

        Args:
            splits: The images of each split. Their stems are unique in the dataset.
            classes: The class names, in label order.
        """
        raise NotImplementedError(f"{cls.title} cannot be written.")

    @classmethod
    def get_image_directory(cls, split: str) -> str:
        """Return the relative directory in which ``write`` expects the images of ``split``."""
        return f"images/{split}"

    def get_declared_splits(self, files: Sequence[str]) -> dict[str, list[str]]:
        """Return the splits that the format itself defines: name -> ``files`` or split lists."""
        return {}

    def describe(self) -> str:
        """Return the title, with any convention that was inferred from the data."""
        return self.title

    def inspect_image(self, path: Path) -> ImageInfo:
        """Verify an image. A format that embeds its images overrides this."""
        return inspect_image(path)


def disambiguate_categories(categories: Mapping[str, str]) -> dict[str, str]:
    """Append its id to the name of each category that repeats an earlier category's name."""
    counts, names = Counter[str](), {}
    for key, name in categories.items():
        spelling = normalize_class_name(name)
        names[key] = f"{spelling} ({key})" if spelling and counts[spelling] else name
        counts[spelling] += 1
    return names
