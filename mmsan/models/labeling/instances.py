"""Dividing a class map into instances, by connected components and recursive normalized cuts."""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import cdist

_THRESHOLD = 0.6
_TEMPERATURE = 0.1  # Of the affinity between adjacent patches.
_MAX_CUT_COST = 0.008
_MIN_PART_PATCHES, _MIN_PART_FRACTION = 3, 1 / 6
_MIN_MASS_RATIO = 0.15  # Of an instance to the largest one.
_UPSAMPLING = 4


def find_instances(class_map: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a box for each object in the foreground of a class map.

    Args:
        class_map: (H, W) float32, with a maximum of 1.
        features: (H, W, C) patch features of unit L2 norm.

    Returns:
        (n, 4) boxes in units of patches, and (n,) scores from 0 to 1, the best first. n >= 1.
    """
    count, components = cv2.connectedComponents((class_map > _THRESHOLD).astype(np.uint8))
    masks = [
        mask for index in range(1, count) for mask in _split_mask(components == index, features)
    ]
    masses = np.array([(class_map[mask] - _THRESHOLD).sum() for mask in masks])
    ratios = masses / masses.max()
    masks = [mask for mask, ratio in zip(masks, ratios, strict=True) if ratio >= _MIN_MASS_RATIO]
    boxes = np.array([_enclose_mask(mask, class_map) for mask in masks], dtype=np.float32)
    means = np.array([class_map[mask].mean() for mask in masks])
    scores = means * np.sqrt(ratios[ratios >= _MIN_MASS_RATIO])
    order = np.argsort(-scores)
    return boxes[order], scores[order].astype(np.float32)


def _split_mask(mask: np.ndarray, features: np.ndarray) -> Iterator[np.ndarray]:
    """Features change abruptly between two objects, and gradually within one."""
    positions, vectors = np.argwhere(mask), features[mask]
    min_size = max(_MIN_PART_PATCHES, int(_MIN_PART_FRACTION * len(positions)))
    if len(positions) >= 2 * min_size:
        is_adjacent = cdist(positions, positions, "chebyshev") == 1
        affinity = np.exp((vectors @ vectors.T - 1) / _TEMPERATURE) * is_adjacent + 1e-9
        indices, cost = find_normalized_cut(affinity, min_size)
        if cost < _MAX_CUT_COST:
            part = np.zeros_like(mask)
            part[tuple(positions[indices].T)] = True
            yield from _split_mask(part, features)
            yield from _split_mask(mask & ~part, features)
            return
    yield mask


def find_normalized_cut(affinity: np.ndarray, min_size: int) -> tuple[np.ndarray, float]:
    """Bisect a graph at the best threshold of its Fiedler vector (Shi and Malik, 2000).

    Args:
        affinity: (n, n) symmetric, positive edge weights.
        min_size: The smallest number of nodes on either side.

    Returns:
        The nodes of one side A, and the cost cut / volume(A) + cut / volume(B).
    """
    affinity, count = affinity.astype(np.float64), len(affinity)
    degrees = affinity.sum(1)
    scale = degrees**-0.5
    _, vector = eigh(scale[:, None] * affinity * scale, subset_by_index=[count - 2] * 2)
    order = np.argsort(vector[:, 0] * scale)
    ordered, volumes = affinity[np.ix_(order, order)], degrees[order].cumsum()
    cuts = (np.triu(ordered, 1).sum(1) - np.tril(ordered, -1).sum(1)).cumsum()
    sizes = np.arange(min_size, count - min_size + 1)
    costs = cuts[sizes - 1] * (1 / volumes[sizes - 1] + 1 / (volumes[-1] - volumes[sizes - 1]))
    return order[: sizes[costs.argmin()]], float(costs.min())


def _enclose_mask(mask: np.ndarray, class_map: np.ndarray) -> list[float]:
    """The interpolated map locates each side to a fraction of a patch."""
    values = np.where(mask | (class_map <= _THRESHOLD), class_map, 2 * _THRESHOLD - class_map)
    upsampled = cv2.resize(values, None, fx=_UPSAMPLING, fy=_UPSAMPLING)
    # A lone patch may be interpolated to below the threshold.
    is_inside = upsampled >= min(_THRESHOLD, upsampled.max())
    x, y, width, height = cv2.boundingRect(is_inside.astype(np.uint8))
    return [side / _UPSAMPLING for side in (x, y, x + width, y + height)]
