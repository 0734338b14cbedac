"""``label``: boxes from image-level labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.formats.model_labels import is_model_labelled, serialize_model_labels
from mmsan.datasets.tagged_images import TaggedImages, read_tagged_images
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write
from mmsan.utils.logging import logger
from mmsan.utils.sampling import sample_groups

_MIN_SHEET_IMAGES = 24


def label(
    data: str | Path,
    out: str | Path,
    classes: Sequence[str] | None = None,
    device: str | None = None,
) -> Path:
    """Generate boxes from image-level labels, and write them as model-labelled COCO JSON.

    Contact sheets of a sample are written beside the file. A test split is not labeled.

    Args:
        data: Class directories, a CSV of image tags, or a dataset whose boxes are then unused.
        out: The JSON file. It may exist only as the output of an earlier call.
        classes: Those to label. By default all, except names such as ``background`` or ``no_car``.
        device: Such as ``cpu`` or ``cuda:1``. By default a GPU if there is one.

    Returns:
        The JSON file, which ``train`` and ``convert`` take as their ``data``.

    Raises:
        UserError: The data has a fatal problem, a class has too few images with it or without it,
            or an argument is invalid.
    """
    path = Path(out)
    _require_valid_output(path)
    tagged = read_tagged_images(Path(data), [classes] if isinstance(classes, str) else classes)
    # The file is opened first, so that an unwritable path fails before the computation.
    with atomic_write(path) as file:
        images = _label_images(tagged, device)
        file.write(serialize_model_labels(images, tagged.classes, tagged.root, path))
    box_count = sum(len(image.boxes) for image in images)
    logger.info(f"Generated {box_count} boxes in {sum(map(bool, tagged.tags))} images. Check them:")
    for sheet in _draw_sample(tagged, images, path):
        logger.info(f"  {sheet}")
    return path


def _require_valid_output(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise UserError(f"--out must be a file name that ends in .json, got {path}.")
    if path.exists() and not is_model_labelled(path):
        raise UserError(f"--out {path} exists, and mmsan label did not write it. Choose another.")


def _label_images(tagged: TaggedImages, device: str | None) -> list[LabeledImage]:
    from mmsan.models.labeling.generator import generate_boxes

    # isort: split
    from mmsan.engine.devices import resolve_device

    paths = [image.path for image in tagged.images]
    results = generate_boxes(paths, tagged.tags, resolve_device(device, is_distributed=False))
    return [
        LabeledImage(
            image.path.relative_to(tagged.root).as_posix(),
            image.width,
            image.height,
            result.boxes,
            np.array([tagged.classes.index(name) for name in result.names], dtype=int),
            result.scores,
        )
        for image, result in zip(tagged.images, results, strict=True)
    ]


def _draw_sample(tagged: TaggedImages, images: list[LabeledImage], path: Path) -> list[Path]:
    from mmsan.visualization.browsing import load_tiles, write_contact_sheets

    groups = [[i for i, tags in enumerate(tagged.tags) if name in tags] for name in tagged.classes]
    indices = sample_groups(groups, max(_MIN_SHEET_IMAGES, len(groups)))
    tiles = load_tiles((tagged.images[index], images[index]) for index in indices)
    return write_contact_sheets({path.stem: tiles}, tagged.classes, path.parent)
