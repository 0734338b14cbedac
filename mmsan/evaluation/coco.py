"""Average precision by the COCO protocol, equal to that of pycocotools.

pycocotools visits every combination of image, class and area range in Python. Here time and memory
grow with the number of boxes only. Ignored objects are treated as crowd regions.

Shapes: D detections, K classes, T IoU thresholds, R recall levels.
"""

from collections.abc import Sequence

import numpy as np

from mmsan.evaluation.greedy_matching import (
    Candidates,
    match_greedily,
    rank_within_groups,
    schedule_candidates,
)
from mmsan.structures.boxes import compute_areas, compute_iou
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.utils.logging import logger

MAX_DETECTIONS = 100  # Per image and class.
# Built as pycocotools builds them: their rounding errors decide ties.
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)
_AREA_RANGES = {  # Both bounds are inclusive.
    "all": (0, 1e10),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, 1e10),
}
_MAX_IOU_MATRIX_SIZE = 2**22


def compute_coco_aps(
    ground_truths: Sequence[GroundTruth], detections: Sequence[ImageDetections]
) -> tuple[dict[int, float], dict[str, float]]:
    """Evaluate detections at IoU thresholds from 0.5 to 0.95.

    Args:
        ground_truths: One for each image. At least one object must not be ignored.
        detections: One for each image, in the same order.

    Returns:
        The AP by label of the classes that have ground truth; and ``AP50``, ``AP75`` and, for each
        area range that has ground truth, ``AP small``, ``AP medium`` and ``AP large``.
    """
    detections = _select_top_detections(ground_truths, detections)
    gt = GroundTruth(*map(np.concatenate, zip(*ground_truths, strict=True)))
    labels = np.concatenate([image.labels for image in detections])
    scores = np.concatenate([image.scores for image in detections])
    areas = compute_areas(np.concatenate([image.boxes for image in detections], dtype=np.float64))

    order = np.lexsort((-scores, labels))
    labels, areas = labels[order], areas[order]
    candidates = _find_candidates(ground_truths, detections)
    sorted_indices = np.argsort(order)[candidates.detection_indices]
    batches = schedule_candidates(candidates._replace(detection_indices=sorted_indices), gt.ignore)

    aps = {}  # Area range -> (T, K).
    for name, (min_area, max_area) in _AREA_RANGES.items():
        gt_ignore = gt.ignore | (gt.areas < min_area) | (gt.areas > max_area)
        if not gt_ignore.all():
            is_matched, is_true_positive = match_greedily(
                batches, len(labels), gt_ignore, gt.ignore, _IOU_THRESHOLDS
            )
            is_false_positive = ~is_matched & (areas >= min_area) & (areas <= max_area)
            aps[name] = _compute_aps(
                labels, is_true_positive, is_false_positive, gt.labels[~gt_ignore]
            )
    overall = aps.pop("all")
    gt_classes = np.unique(gt.labels[~gt.ignore]).tolist()
    summary = {"AP50": overall[0], "AP75": overall[5]}
    summary |= {f"AP {name}": values for name, values in aps.items()}
    return (
        dict(zip(gt_classes, overall.mean(axis=0).tolist(), strict=True)),
        {name: float(values.mean()) for name, values in summary.items()},
    )


def _select_top_detections(
    ground_truths: Sequence[GroundTruth], detections: Sequence[ImageDetections]
) -> Sequence[ImageDetections]:
    """Apply ``MAX_DETECTIONS``, unless a perfect detector would exceed it."""
    max_gt_count = max(np.bincount(gt.labels[~gt.ignore]).max(initial=0) for gt in ground_truths)
    if max_gt_count > MAX_DETECTIONS:
        logger.warning(
            f"An image has {max_gt_count} objects of one class, so all detections are evaluated "
            f"instead of COCO's top {MAX_DETECTIONS} per image and class."
        )
        return detections
    selected, truncated_count = [], 0
    for image in detections:
        if np.bincount(image.labels).max(initial=0) > MAX_DETECTIONS:
            image = image.select(np.argsort(-image.scores, kind="stable"))
            image = image.select(rank_within_groups(image.labels) < MAX_DETECTIONS)
            truncated_count += 1
        selected.append(image)
    if truncated_count:
        logger.warning(
            f"COCO evaluates the top {MAX_DETECTIONS} detections per image and class. "
            f"Images with more: {truncated_count}."
        )
    return selected


def _find_candidates(
    ground_truths: Sequence[GroundTruth], detections: Sequence[ImageDetections]
) -> Candidates:
    """Find the same-class pairs that reach the lowest IoU threshold. Indices span all images."""
    parts = [(np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0))]
    detection_offset = gt_offset = 0
    for gt, image in zip(ground_truths, detections, strict=True):
        chunk_size = _MAX_IOU_MATRIX_SIZE // (len(gt.labels) + 1) + 1
        for start in range(0, len(image.labels), chunk_size):
            chunk = slice(start, start + chunk_size)
            ious = compute_iou(image.boxes[chunk], gt.boxes, gt.ignore)
            is_same_class = image.labels[chunk, None] == gt.labels
            rows, columns = np.nonzero(is_same_class & (ious >= _IOU_THRESHOLDS[0]))
            parts.append(
                (detection_offset + start + rows, gt_offset + columns, ious[rows, columns])
            )
        detection_offset += len(image.labels)
        gt_offset += len(gt.labels)
    return Candidates(*map(np.concatenate, zip(*parts, strict=True)))


def _compute_aps(
    labels: np.ndarray,
    is_true_positive: np.ndarray,
    is_false_positive: np.ndarray,
    gt_labels: np.ndarray,
) -> np.ndarray:
    """Return the (T, K) APs of the classes in ``gt_labels``.

    ``labels`` is (D,) and the masks are (T, D), sorted by label and then by descending score.
    Precision peaks only at true positives, so one array with an element for each ground truth box
    holds all curves: class by class, the precision at the first, second, ... true positive.
    """
    classes, gt_counts = np.unique(gt_labels, return_counts=True)
    offsets = gt_counts.cumsum() - gt_counts
    class_starts = np.searchsorted(labels, classes)
    level_indices = np.concatenate(
        [
            offset + np.searchsorted(np.arange(1, count + 1) / count, _RECALL_LEVELS)
            for offset, count in zip(offsets, gt_counts, strict=True)
        ]
    )
    aps = []
    for true_mask, false_mask in zip(is_true_positive, is_false_positive, strict=True):
        indices = np.flatnonzero(true_mask)
        class_indices = np.searchsorted(classes, labels[indices])
        true_counts = rank_within_groups(class_indices) + 1
        false_totals = np.append(0, false_mask.cumsum())
        false_counts = false_totals[indices] - false_totals[class_starts[class_indices]]
        curves = np.zeros(len(gt_labels))
        curves[offsets[class_indices] + true_counts - 1] = true_counts / (
            true_counts + false_counts
        )
        peaks = np.maximum.reduceat(curves, level_indices).reshape(len(classes), -1)  # (K, R)
        aps.append(np.maximum.accumulate(peaks[:, ::-1], axis=1).mean(axis=1))
    return np.array(aps)
