"""Detecting small objects in a large image, with a pyramid of overlapping tiles.

The finest level finds small objects, and coarser levels find those that no finer tile contains.
At a coarse level, several small objects can blur into what looks like one large object. So each
coarse detection is verified in a crop around it, where such a group resolves into its members.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mmsan.structures.boxes import compute_centers, compute_iou
from mmsan.structures.detections import ImageDetections
from mmsan.structures.tiles import Window, generate_tiles, get_window_side, is_left_to_finest_level

_EDGE_MARGIN = 0.005  # As a fraction of a tile. A box this close to a cut may be truncated.
_MIN_SCORE, _NMS_IOU = 0.05, 0.4
_MIN_VERIFIED_SCORE = 0.25  # Each verification costs a forward pass.
_CROP_RATIO = 1.5  # Between the sides of a verification crop and of its box.
_MATCH_IOU = 0.5

DetectTiles = Callable[[Iterable[np.ndarray]], Iterable[ImageDetections]]


def detect_in_tiles(
    detect: DetectTiles, pixels: np.ndarray, size: int, verify: bool = True
) -> ImageDetections:
    """Run a detector on every tile, and merge the results.

    Args:
        detect: Maps BGR tiles to their detections, in order.
        pixels: The (H, W, 3) image.
        size: The side of the finest tiles, in pixels.
        verify: Verify coarse detections. False gives the baseline of ``benchmarks/tiling.py``.

    Returns:
        Detections in the image's pixels, by descending score, with an empty ``file_name``.
    """
    height, width, _ = pixels.shape
    windows = list(generate_tiles(width, height, size))
    parts = [
        part.select(~is_left_to_finest_level(part.boxes, window, size))
        for window, part in zip(windows, _detect_in_windows(detect, pixels, windows), strict=True)
    ]
    window_sides = np.repeat(list(map(get_window_side, windows)), [len(x.boxes) for x in parts])
    columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
    detections = ImageDetections("", width, height, *map(np.concatenate, columns))
    if verify:
        detections = _verify_coarse_detections(detect, pixels, size, detections, window_sides)
    return detections.select(_compute_nms_indices(detections))


def _detect_in_windows(
    detect: DetectTiles, pixels: np.ndarray, windows: Sequence[Window]
) -> Iterator[ImageDetections]:
    """Yield each window's detections in image coordinates, except those that a cut truncates."""
    image_window = (0, 0, pixels.shape[1], pixels.shape[0])
    tiles = (np.ascontiguousarray(pixels[y1:y2, x1:x2]) for x1, y1, x2, y2 in windows)
    for window, detections in zip(windows, detect(tiles), strict=True):
        x1, y1, _, _ = window
        boxes = detections.boxes + np.array([x1, y1, x1, y1], np.float32)
        is_at_edge = np.abs(boxes - window) < _EDGE_MARGIN * get_window_side(window) + 1
        is_truncated = (is_at_edge & np.not_equal(window, image_window)).any(axis=1)
        is_kept = ~is_truncated & (detections.scores >= _MIN_SCORE)
        yield detections._replace(boxes=boxes).select(is_kept)


def _verify_coarse_detections(
    detect: DetectTiles,
    pixels: np.ndarray,
    size: int,
    detections: ImageDetections,
    window_sides: np.ndarray,
) -> ImageDetections:
    """Limit each coarse detection's score to that of its match in a crop of higher resolution."""
    boxes, scores, labels = detections.boxes, detections.scores.copy(), detections.labels
    crop_sides = np.maximum(_CROP_RATIO * (boxes[:, 2:] - boxes[:, :2]).max(axis=1), size)
    is_pending = (scores >= _MIN_VERIFIED_SCORE) & (crop_sides < window_sides)
    # Only boxes that survive NMS are verified. Lowering a score can make another one survive.
    while indices := [
        index
        for index in _compute_nms_indices(detections._replace(scores=scores))
        if is_pending[index]
    ]:
        crops = [_center_crop(boxes[index], crop_sides[index], pixels.shape) for index in indices]
        for index, in_crop in zip(indices, _detect_in_windows(detect, pixels, crops), strict=True):
            is_match = compute_iou(in_crop.boxes, boxes[[index]])[:, 0] >= _MATCH_IOU
            is_match &= in_crop.labels == labels[index]
            # The verdict also holds for the box's duplicates from overlapping tiles.
            is_duplicate = compute_iou(boxes, boxes[[index]])[:, 0] >= _MATCH_IOU
            is_duplicate &= is_pending & (labels == labels[index])
            match_score = in_crop.scores.max(where=is_match, initial=0)
            scores[is_duplicate] = scores[is_duplicate].clip(max=match_score)
            is_pending[is_duplicate] = is_pending[index] = False
    return detections._replace(scores=scores).select(scores >= _MIN_SCORE)


def _center_crop(box: np.ndarray, side: float, image_shape: tuple[int, ...]) -> Window:
    """Return a square around ``box``, shifted and clipped to lie within the image."""
    image_size = np.array(image_shape[1::-1])
    crop_size = np.minimum(round(side), image_size)
    corner = (compute_centers(box) - crop_size / 2).clip(0, image_size - crop_size).astype(int)
    return (*corner.tolist(), *(corner + crop_size).tolist())


def _compute_nms_indices(detections: ImageDetections) -> np.ndarray:
    """Greedy per-class NMS, without PyTorch. Return the kept indices by descending score."""
    boxes, labels = detections.boxes, detections.labels
    by_left_edge = np.argsort(boxes[:, 0])
    left_edges = boxes[by_left_edge, 0]
    is_suppressed, kept = np.zeros(len(boxes), bool), []
    for index in np.argsort(-detections.scores, kind="stable"):
        if is_suppressed[index]:
            continue
        kept.append(index)
        # A box that overlaps this one by the IoU threshold starts within these bounds.
        x1, _, x2, _ = boxes[index]
        start, stop = left_edges.searchsorted([x2 - (x2 - x1) / _NMS_IOU, x2])
        nearby = by_left_edge[start:stop]
        nearby = nearby[labels[nearby] == labels[index]]
        is_suppressed[nearby] |= compute_iou(boxes[nearby], boxes[[index]])[:, 0] > _NMS_IOU
    return np.array(kept, dtype=int)
