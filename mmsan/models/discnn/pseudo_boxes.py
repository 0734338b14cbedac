"""The pseudo-boxes of one class, from ``mmsan label``."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch

from mmsan.datasets.formats.coco import parse_coco
from mmsan.datasets.formats.parsing import load_json
from mmsan.datasets.image_labels import Example
from mmsan.structures.annotations import MIN_BOX_SIZE, RawImage, get_class_key
from mmsan.utils.errors import UserError
from mmsan.utils.sampling import sample_subset

_MAX_NEGATIVE_COUNT = 250  # Each costs a forward pass of the labeling backbone.


def _resize_boxes(rows: np.ndarray, source_size: Sequence[float], size: np.ndarray) -> np.ndarray:
    """Scale and clip (n, 5) scored boxes to an image of ``size``, and drop empty ones."""
    boxes = (rows[:, :4] * np.tile(size / source_size, 2)).clip(0, np.tile(size, 2))
    is_valid = (boxes[:, 2:] - boxes[:, :2] >= MIN_BOX_SIZE).all(axis=1)
    return np.column_stack([boxes, rows[:, 4]])[is_valid].astype(np.float32)


def generate_pseudo_boxes(
    positives: Sequence[Example],
    negatives: Sequence[Example],
    sizes: np.ndarray,
    device: torch.device,
) -> list[np.ndarray]:
    """Label the ``positives`` as ``mmsan label`` does. The result is as ``read_pseudo_boxes``'s."""
    from mmsan.models.labeling import generator  # It imports SciPy, which detection does not need.

    negatives = sample_subset(negatives, _MAX_NEGATIVE_COUNT)
    paths = [example.path for example in (*positives, *negatives)]
    tags = [("object",)] * len(positives) + [()] * len(negatives)
    results = generator.generate_boxes(paths, tags, device)[: len(positives)]
    return [
        _resize_boxes(
            np.column_stack([result.boxes, result.scores]), example.read_pixels().shape[1::-1], size
        )
        for example, result, size in zip(positives, results, sizes, strict=True)
    ]


def _count_common_trailing_parts(first: Path, second: Path) -> int:
    return sum(takewhile(bool, map(str.__eq__, first.parts[::-1], second.parts[::-1])))


def _find_entry(path: Path, candidates: Sequence[RawImage]) -> RawImage | None:
    """Of the entries with this file name, return the one that shares most parent directories."""
    depths = [_count_common_trailing_parts(path, Path(entry.name)) for entry in candidates]
    if depths.count(max(depths, default=0)) > 1:
        raise UserError(f"{candidates[0].source} has several entries that match {path}.")
    return candidates[depths.index(max(depths))] if depths else None


def read_pseudo_boxes(
    file: Path, image_paths: Sequence[Path], sizes: np.ndarray, class_name: str
) -> list[np.ndarray]:
    """Read a COCO file's boxes of one class. A box without a score has confidence 1.

    Args:
        file: The output of ``mmsan label``, which may have been corrected since.
        image_paths: The images. One that the file does not list gets no box.
        sizes: (images, 2) the width and height to which each image's boxes are scaled.
        class_name: The class.

    Returns:
        For each image, (n, 5) boxes inside it and their confidences. A crowd's confidence is 0.

    Raises:
        UserError: The file is missing or malformed, or an image matches several entries.
    """
    if not file.is_file():
        raise UserError(f"There is no pseudo_box_file {file}. `mmsan label` writes one.")
    entries = defaultdict(list)
    for image in parse_coco(load_json(file), file).images:
        entries[Path(image.name).name].append(image)
    pseudo_boxes = []
    for path, size in zip(image_paths, sizes, strict=True):
        entry = _find_entry(path, entries[path.name])
        objects = entry.objects if entry else []
        rows = np.array(
            [
                [*item.corners, (1 if item.score is None else item.score) * (not item.ignore)]
                for item in objects
                if get_class_key(item.name) == get_class_key(class_name)
            ],
            np.float32,
        ).reshape(-1, 5)
        if entry and not all(entry.size):
            raise UserError(f"{file} must state the width and height of {entry.name}.")
        pseudo_boxes.append(_resize_boxes(rows, entry.size, size) if entry else rows)
    return pseudo_boxes
