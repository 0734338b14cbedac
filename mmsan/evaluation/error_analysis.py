"""The false positives, false negatives and class confusions at the F1-optimal score threshold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmsan.evaluation.precision_recall import compute_curves
from mmsan.evaluation.voc import IOU_THRESHOLD, is_inside_crowd, match_dataset
from mmsan.structures.boxes import compute_iou
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.utils.errors import UserError


class Assignment(NamedTuple):
    """A one-to-one assignment of an image's detections to ground truth boxes of any class.

    Attributes:
        gt: The image's ground truth.
        detections: The n detections that reach the score threshold and are not ignored.
        gt_indices: (n,) the index of each detection's ground truth box, or -1.
    """

    gt: GroundTruth
    detections: ImageDetections
    gt_indices: np.ndarray

    @property
    def is_true_positive(self) -> np.ndarray:
        """(n,) whether each detection is assigned to a box of its class."""
        return np.append(self.gt.labels, -1)[self.gt_indices] == self.detections.labels

    @property
    def is_false_negative(self) -> np.ndarray:
        """For each ground truth box, whether it has no true positive and is not ignored."""
        is_false_negative = ~self.gt.ignore
        is_false_negative[self.gt_indices[self.is_true_positive]] = False
        return is_false_negative


class ErrorAnalysis(NamedTuple):
    """The errors of a detector on a dataset with K classes.

    Attributes:
        curves: The result of ``compute_curves``.
        assignments: One for each image, at the F1-optimal threshold.
        confusion_matrix: (K + 1, K + 1) counts at that threshold. Rows are ground truth classes
            and columns are predicted classes. The last of each is the background.
    """

    curves: dict[str, Any]
    assignments: list[Assignment]
    confusion_matrix: np.ndarray


def compute_error_analysis(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    classes: Sequence[str],
) -> ErrorAnalysis:
    """Analyze the errors at an IoU threshold of 0.5.

    Args:
        ground_truths: One for each image.
        detections: One for each image, in the same order.
        classes: The names that the labels index.

    Returns:
        The curves, and the assignments and confusion matrix at the F1-optimal score threshold.

    Raises:
        UserError: There is no ground truth that is not ignored.
    """
    if all(gt.ignore.all() for gt in ground_truths):
        raise UserError("The images to analyze have no objects, so recall is undefined.")
    curves = compute_curves(match_dataset(ground_truths, detections), classes)
    assignments = [
        _assign_detections(gt, image, curves["best"]["threshold"])
        for gt, image in zip(ground_truths, detections, strict=True)
    ]
    return ErrorAnalysis(curves, assignments, _count_confusions(assignments, len(classes)))


def rank_images_by_errors(assignments: Sequence[Assignment]) -> list[tuple[int, int, int]]:
    """Return (index, false negatives, false positives) of the images with errors, most first."""
    rows = [
        (index, int(image.is_false_negative.sum()), int((~image.is_true_positive).sum()))
        for index, image in enumerate(assignments)
    ]
    return sorted((row for row in rows if any(row[1:])), key=lambda row: -sum(row[1:]))


def _assign_detections(
    gt: GroundTruth, detections: ImageDetections, threshold: float
) -> Assignment:
    """Assign greedily by descending score: first within each class, then across classes."""
    order = np.argsort(-detections.scores, kind="stable")
    detections = detections.select(order[detections.scores[order] >= threshold])
    ious = compute_iou(detections.boxes, gt.boxes) * ~gt.crowd
    overlaps = ious >= IOU_THRESHOLD
    is_same_class = detections.labels[:, None] == gt.labels
    gt_indices, is_available = np.full(len(ious), -1), ~gt.ignore
    for is_candidate in (overlaps & is_same_class, overlaps & ~is_same_class):
        for index in np.flatnonzero((gt_indices < 0) & is_candidate.any(axis=1)):
            candidate_ious = ious[index] * (is_candidate[index] & is_available)
            if candidate_ious.any():
                gt_indices[index] = candidate_ious.argmax()
                is_available[gt_indices[index]] = False
    ignore_if_unmatched = is_inside_crowd(gt, detections)
    ignore_if_unmatched |= (overlaps & is_same_class & gt.ignore).any(axis=1)
    keep = (gt_indices >= 0) | ~ignore_if_unmatched
    return Assignment(gt, detections.select(keep), gt_indices[keep])


def _count_confusions(assignments: Sequence[Assignment], class_count: int) -> np.ndarray:
    background = class_count
    counts = np.zeros((class_count + 1, class_count + 1), dtype=int)
    for gt, detections, gt_indices in assignments:
        np.add.at(counts, (np.append(gt.labels, background)[gt_indices], detections.labels), 1)
        is_unassigned = ~gt.ignore
        is_unassigned[gt_indices[gt_indices >= 0]] = False
        np.add.at(counts, (gt.labels[is_unassigned], background), 1)
    return counts
