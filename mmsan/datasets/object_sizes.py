"""The sizes of objects after a pipeline has resized their image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmcv.image import rescale_size

from mmsan.structures.boxes import compute_sizes
from mmsan.utils.errors import UserError


def find_resize_transform(pipeline: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Return the config of a pipeline's ``Resize``, or None if it does not resize.

    Raises:
        UserError: The pipeline resizes more than once, or not to a fixed ``scale``.
    """
    resizes = [transform for transform in pipeline if "Resize" in str(transform["type"])]
    if not resizes:
        return None
    resize, *others = resizes
    if others or not str(resize["type"]).endswith("Resize") or not resize.get("scale"):
        raise UserError("To measure objects, the test pipeline must have one Resize with a scale.")
    return resize


def compute_object_sizes(
    boxes: np.ndarray, image_size: tuple[int, int], resize: Mapping[str, Any] | None
) -> np.ndarray:
    """Compute sqrt(width * height) of boxes in the resized image.

    Args:
        boxes: (n, 4) x1, y1, x2, y2 in the original image's pixels.
        image_size: The original width and height.
        resize: From ``find_resize_transform``.

    Returns:
        (n,) sizes in pixels.
    """
    resized = image_size
    if resize is not None:
        scale = tuple(np.broadcast_to(resize["scale"], 2).tolist())
        resized = rescale_size(image_size, scale) if resize.get("keep_ratio") else scale
    return compute_sizes(boxes * np.tile(resized, 2) / np.tile(image_size, 2))
