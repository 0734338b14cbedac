"""Average precision by the rules of the PASCAL VOC development kit.

Boxes are x1, y1, x2, y2 with pixel i spanning i to i + 1. The reader converts VOC's inclusive
corners to these, so plain IoU here equals the kit's IoU with its "+ 1".
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mmsan.structures.boxes import compute_areas, compute_iou
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth

PROTOCOLS = ("voc07", "voc12")
IOU_THRESHOLD = 0.5


class Matches(NamedTuple):
    """The n detections and m ground truth boxes of an image that are not ignored.

    Attributes:
        labels, scores, is_true_positive: (n,), by descending score.
        gt_labels: (m,).
    """

    labels: np.ndarray
    scores: np.ndarray
    is_true_positive: np.ndarray
    gt_labels: np.ndarray


def match_image(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    gt_boxes: np.ndarray,
    gt_labels: np.ndarray,
    gt_ignore: np.ndarray,
    iou_threshold: float = IOU_THRESHOLD,
    ignore_if_unmatched: np.ndarray | None = None,
) -> Matches:
    """Match the detections of one image, all classes at once.

    A detection is assigned to the ground truth box of its class with the highest IoU. The
    highest-scoring detection of a box is a true positive, and the others are false positives.

    Args:
        boxes, scores, labels: (n, 4), (n,) and (n,), in any order.
        gt_boxes, gt_labels: (m, 4) and (m,).
        gt_ignore: (m,) true for boxes that are dropped, with the detections assigned to them.
        iou_threshold: The minimum IoU of an assignment.
        ignore_if_unmatched: (n,) true for detections that are dropped unless they are true
            positives.

    Returns:
        The detections and ground truth labels that remain.
    """
    order = np.argsort(-scores, kind="stable")
    boxes, scores, labels = boxes[order], scores[order], labels[order]
    is_true_positive, keep = np.zeros(len(boxes), dtype=bool), np.ones(len(boxes), dtype=bool)
    if len(gt_boxes):
        ious = np.where(labels[:, None] == gt_labels, compute_iou(boxes, gt_boxes), -1)
        assigned = np.flatnonzero(ious.max(axis=1) >= iou_threshold)
        gt_indices = ious[assigned].argmax(axis=1)
        is_true_positive[assigned[np.unique(gt_indices, return_index=True)[1]]] = True
        keep[assigned] = ~gt_ignore[gt_indices]
    if ignore_if_unmatched is not None:
        keep &= is_true_positive | ~ignore_if_unmatched[order]
    return Matches(labels[keep], scores[keep], is_true_positive[keep], gt_labels[~gt_ignore])


def match_ground_truth(
    gt: GroundTruth,
    detections: ImageDetections,
    iou_threshold: float = IOU_THRESHOLD,
    size_range: tuple[float, float] | None = None,
) -> Matches:
    """Match as ``match_image`` does. A detection in a crowd region is not a false positive.

    Args:
        gt: The ground truth of one image.
        detections: The detections of that image.
        iou_threshold: The minimum IoU of a match.
        size_range: A half-open range of sqrt(w * h). Ground truth boxes and unmatched detections
            outside it are ignored.

    Returns:
        The detections and ground truth labels that are not ignored.
    """
    gt_ignore, ignore_if_unmatched = gt.ignore, is_inside_crowd(gt, detections, iou_threshold)
    if size_range is not None:
        gt_ignore = gt_ignore | _is_outside_range(gt.boxes, *size_range)
        ignore_if_unmatched |= _is_outside_range(detections.boxes, *size_range)
    return match_image(
        detections.boxes,
        detections.scores,
        detections.labels,
        gt.boxes[~gt.crowd],
        gt.labels[~gt.crowd],
        gt_ignore[~gt.crowd],
        iou_threshold,
        ignore_if_unmatched,
    )


def match_dataset(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    size_range: tuple[float, float] | None = None,
) -> list[Matches]:
    """Apply ``match_ground_truth`` to every image, at an IoU threshold of 0.5."""
    return [
        match_ground_truth(gt, image, size_range=size_range)
        for gt, image in zip(ground_truths, detections, strict=True)
    ]


def _is_outside_range(boxes: np.ndarray, min_size: float, max_size: float) -> np.ndarray:
    areas = compute_areas(boxes)
    return (areas < min_size**2) | (areas >= max_size**2)


def is_inside_crowd(
    gt: GroundTruth, detections: ImageDetections, min_fraction: float = IOU_THRESHOLD
) -> np.ndarray:
    """Return (n,) whether a crowd region of its class covers ``min_fraction`` of each detection."""
    is_covered = compute_iou(detections.boxes, gt.boxes[gt.crowd], crowd=True) >= min_fraction
    return (is_covered & (detections.labels[:, None] == gt.labels[gt.crowd])).any(axis=1)


def concatenate_matches(images: Sequence[Matches]) -> Matches:
    """Join the matches of all images, in the order of the images."""
    return Matches(*map(np.concatenate, zip(*images, strict=True)))


def iterate_classes(matches: Matches) -> Iterator[tuple[int, np.ndarray, int]]:
    """Group concatenated matches by class.

    Yields:
        For each class with ground truth: its label, the indices of its detections by descending
        score, and its number of ground truth boxes.
    """
    order = np.lexsort((-matches.scores, matches.labels))
    labels, gt_counts = np.unique(matches.gt_labels, return_counts=True)
    starts, ends = np.searchsorted(matches.labels[order], [labels, labels + 1])
    for label, start, end, gt_count in zip(labels, starts, ends, gt_counts, strict=True):
        yield int(label), order[start:end], int(gt_count)


def compute_precision_envelope(is_true_positive: np.ndarray) -> np.ndarray:
    """Return (n + 1,) the highest precision at or after each of n ranked detections, then 0."""
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    return np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]


def interpolate_precision(is_true_positive: np.ndarray, gt_count: int, steps: int) -> np.ndarray:
    """Return the precision envelope at the ``steps + 1`` recall levels from 0 to 1."""
    # In integers, so that a recall of exactly 0.3 reaches the level 0.3.
    indices = np.searchsorted(steps * is_true_positive.cumsum(), np.arange(steps + 1) * gt_count)
    return compute_precision_envelope(is_true_positive)[indices]


def compute_average_precision(is_true_positive: np.ndarray, gt_count: int, protocol: str) -> float:
    """Compute the AP of one class.

    Args:
        is_true_positive: (n,) for its detections, by descending score.
        gt_count: Its number of ground truth boxes.
        protocol: ``voc07`` averages over 11 recall levels, and ``voc12`` over all.

    Returns:
        The AP, from 0 to 1.
    """
    if protocol == "voc12":
        envelope = compute_precision_envelope(is_true_positive)[:-1]
        return float(envelope[is_true_positive].sum() / gt_count)
    return float(interpolate_precision(is_true_positive, gt_count, 10).mean())


def compute_class_aps(images: Sequence[Matches], protocol: str) -> dict[int, float]:
    """Return the AP by label of the classes that have ground truth in ``images``."""
    matches = concatenate_matches(images)
    return {
        label: compute_average_precision(matches.is_true_positive[indices], gt_count, protocol)
        for label, indices, gt_count in iterate_classes(matches)
    }
