"""Box arithmetic on NumPy arrays. Boxes are x1, y1, x2, y2, and pixel i spans i to i + 1."""

import numpy as np
from pycocotools import mask


def compute_iou(
    first: np.ndarray, second: np.ndarray, crowd: bool | np.ndarray = False
) -> np.ndarray:
    """Compute the intersection over union of every pair of boxes.

    Args:
        first: (A, 4) boxes.
        second: (B, 4) boxes.
        crowd: One flag, or (B,) flags for ``second``. Where it is set, the intersection is divided
            by the area of the box in ``first`` instead of by the union.

    Returns:
        (A, B) float64 values from 0 to 1.
    """
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    flags = np.full(len(second), crowd, dtype=np.uint8)
    return mask.iou(convert_to_xywh(first), convert_to_xywh(second), flags)


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) corners to float64 x, y, width, height."""
    converted = boxes.astype(np.float64, order="C")  # pycocotools ignores strides.
    converted[:, 2:] -= converted[:, :2]
    return converted


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return width * height: (..., 4) -> (...)."""
    return (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return sqrt(width * height): (..., 4) -> (...)."""
    return np.sqrt(compute_areas(boxes))


def compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Return x and y of the centers: (..., 4) -> (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2
