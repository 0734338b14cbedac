"""Precision-recall curves, and the score threshold that maximizes F1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsan.evaluation.voc import (
    Matches,
    compute_average_precision,
    concatenate_matches,
    interpolate_precision,
    iterate_classes,
)

_CURVE_STEPS = 100


def find_best_threshold(images: Sequence[Matches]) -> dict[str, float]:
    """Find the score threshold, common to all classes, with the highest F1.

    Args:
        images: The matches of each image. There must be at least one ground truth box.

    Returns:
        ``threshold``, and the ``precision``, ``recall`` and ``F1`` of the detections that reach it.
        All are 0 if there are no detections.
    """
    return _select_best_row(_sweep_thresholds(concatenate_matches(images)))


def compute_curves(images: Sequence[Matches], classes: Sequence[str]) -> dict[str, Any]:
    """Compute precision against recall by class, and F1 against the score threshold.

    Args:
        images: The matches of each image. There must be at least one ground truth box.
        classes: The names that the labels index.

    Returns:
        A JSON-serializable dict. ``best`` is the result of ``find_best_threshold``, and
        ``by_threshold`` has a list for each of its keys. ``by_class`` has the VOC12 ``AP`` of each
        class, and its interpolated ``precision`` at the levels in ``recall``.
    """
    matches = concatenate_matches(images)
    by_class = {}
    for label, indices, gt_count in iterate_classes(matches):
        is_true_positive = matches.is_true_positive[indices]
        by_class[classes[label]] = {
            "AP": compute_average_precision(is_true_positive, gt_count, "voc12"),
            "precision": interpolate_precision(is_true_positive, gt_count, _CURVE_STEPS).tolist(),
        }
    sweep = _sweep_thresholds(matches)
    thresholds = sweep["threshold"]
    grid = np.linspace(thresholds[0], thresholds[-1], _CURVE_STEPS + 1)
    rows = np.searchsorted(-thresholds, -grid).clip(max=len(thresholds) - 1)
    rows = np.union1d(rows, [sweep["F1"].argmax()])
    return {
        "best": _select_best_row(sweep),
        "by_threshold": {key: values[rows].tolist() for key, values in sweep.items()},
        "recall": (np.arange(_CURVE_STEPS + 1) / _CURVE_STEPS).tolist(),
        "by_class": by_class,
    }


def _sweep_thresholds(matches: Matches) -> dict[str, np.ndarray]:
    """Compute the metrics at every distinct score, in descending order."""
    if not len(matches.scores):
        return {key: np.zeros(1) for key in ("threshold", "precision", "recall", "F1")}
    order = np.argsort(-matches.scores)
    scores, gt_count = matches.scores[order], len(matches.gt_labels)
    last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))  # Of each run of equal scores.
    true_counts = matches.is_true_positive[order].cumsum()[last_indices]
    detection_counts = last_indices + 1
    return {
        "threshold": scores[last_indices],
        "precision": true_counts / detection_counts,
        "recall": true_counts / gt_count,
        "F1": 2 * true_counts / (detection_counts + gt_count),
    }


def _select_best_row(sweep: dict[str, np.ndarray]) -> dict[str, float]:
    index = sweep["F1"].argmax()
    return {key: float(values[index]) for key, values in sweep.items()}
