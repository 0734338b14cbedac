"""Writing a dataset in another annotation format."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.formats import AnnotationFormat
from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.name_index import get_stem
from mmsan.structures.annotations import IGNORE_REGION_NAME, Annotations, ImageRecord
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger
from mmsan.utils.progress import create_progress_bar


def build_labeled_images(
    splits: Mapping[str, Annotations], keep_ignored: bool = True
) -> tuple[dict[str, list[LabeledImage]], list[str]]:
    """Convert records to labeled images, whose ``file_name`` is the image's path.

    Args:
        splits: The annotations of each split.
        keep_ignored: Whether ignore regions become crowds of the class ``IGNORE_REGION_NAME``.

    Returns:
        The images of each split, and the classes that their labels index.
    """
    merged = Annotations([image for split in splits.values() for image in split.images])
    if keep_ignored:
        merged = merged.expand_ignore_regions([IGNORE_REGION_NAME])
    classes = merged.classes
    labeled = map(_build_labeled_image, merged.images, merged.get_labels(classes))
    return {name: [next(labeled) for _ in split.images] for name, split in splits.items()}, classes


def _build_labeled_image(image: ImageRecord, labels: list[int]) -> LabeledImage:
    size, flags = (image.width, image.height), (image.ignore, image.crowd)
    label_array = np.array(labels, dtype=int)
    return LabeledImage(str(image.path), *size, image.boxes, label_array, None, *flags, image.areas)


def write_dataset(
    directory: DataDirectory,
    splits: Mapping[str, Annotations],
    target: type[AnnotationFormat],
    output_directory: Path,
) -> None:
    """Write ``splits`` of ``directory`` in the ``target`` format, with a copy of each image.

    ``output_directory`` appears only once it is complete.
    """
    labeled, classes = build_labeled_images(splits, target.writes_ignored_boxes)
    paths = list(dict.fromkeys(image.file_name for split in labeled.values() for image in split))
    names = _choose_file_names(paths, directory.root)
    if not target.writes_ignored_boxes:
        images = [image for split in splits.values() for image in split.images]
        if count := sum(int(image.ignore.sum()) + len(image.ignore_regions) for image in images):
            logger.warning(f"{target.title} has no difficult or crowd boxes: {count} are omitted.")
    copies = {
        f"{target.get_image_directory(split)}/{names[image.file_name]}": image.file_name
        for split, images in labeled.items()
        for image in images
    }
    renamed = {
        split: [image._replace(file_name=names[image.file_name]) for image in images]
        for split, images in labeled.items()
    }
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mmsan-", dir=output_directory.parent) as temporary:
        staging = Path(temporary, "data")
        for name, text in target.write(renamed, classes):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(text.encode(errors="replace"))
        with create_progress_bar("copying", len(copies), "image", keep=False) as bar:
            for name, source in copies.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, staging / name)
                bar.update()
        output_directory.mkdir(exist_ok=True)
        for entry in staging.iterdir():
            entry.rename(output_directory / entry.name)


def _choose_file_names(paths: list[str], root: Path) -> dict[str, str]:
    """Keep each file name unless its stem is taken. Then its directories become a prefix."""
    names, taken = {}, set[str]()
    for path in sorted(paths, key=lambda path: path.count(os.sep)):
        relative = Path(os.path.relpath(path, root))
        stems = [get_stem(relative.name), "_".join([*relative.parts[:-1], relative.stem])]
        # A stem must survive a round trip through a split list and an annotation's file name.
        stems = [" ".join(get_stem(stem).split()).strip('"') or "image" for stem in stems]
        numbered = (f"{stems[1]}_{number}" for number in itertools.count(2))
        stem = next(s for s in itertools.chain(stems, numbered) if s.casefold() not in taken)
        taken.add(stem.casefold())
        names[path] = stem + relative.suffix
    return names


def require_empty_output(output_directory: Path, root: Path) -> None:
    """Raise ``UserError`` unless ``output_directory`` is new or empty, and outside ``root``."""
    if output_directory.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"--out {output_directory} is inside the data, {root}, which would then hold every "
            "image twice. Choose a directory outside it."
        )
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise UserError(f"--out {output_directory} is not empty. Choose a new directory.")
