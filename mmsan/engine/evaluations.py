"""Ranking and comparing the evaluations of a run."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

Evaluation = tuple[int, dict[str, float]]  # The number of images seen, and the metrics.


def get_primary_metric_name(metrics: Mapping[str, float]) -> str | None:
    """Return the name of the metric that ranks checkpoints: the evaluator's first summary."""
    # CocoMetric(classwise=True) lists `CLASS_precision` before the mean.
    return next((name for name in metrics if not name.endswith("_precision")), None)


def get_primary_metric(metrics: Mapping[str, float]) -> float:
    """Return the value that ranks checkpoints. It is 0 where an evaluator reports none."""
    name = get_primary_metric_name(metrics)  # CocoMetric reports nothing without detections.
    return 0.0 if name is None or math.isnan(metrics[name]) else float(metrics[name])


def compute_validation_fingerprint(dataset: Any, settings: Any) -> str:
    """Hash what validation metrics depend on, other than the weights and the pixels.

    Args:
        dataset: The validation set, whose image sizes and ground truth are hashed.
        settings: Plain data that describes the pipeline, the evaluator and the postprocessing.

    Returns:
        A hexadecimal digest, which does not depend on the dataset's location.
    """
    digest = hashlib.sha256(repr(settings).encode())
    for info in map(dataset.get_data_info, range(len(dataset))):
        digest.update(repr([info.get(key) for key in ("width", "height", "instances")]).encode())
    return digest.hexdigest()


def get_best_threshold(metrics: Mapping[str, float]) -> float | None:
    """Return the score threshold with the highest F1, or None without a true positive."""
    return metrics["best_f1/threshold"] if metrics.get("best_f1/F1") else None
