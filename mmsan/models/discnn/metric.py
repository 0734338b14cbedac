"""Evaluating a one-class detector: by image scores and, where there is ground truth, by boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import METRICS

from mmsan.evaluation.metrics import VOCMeanAP
from mmsan.evaluation.voc import Matches


def compute_roc_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. A tie counts as half."""
    sorted_negatives = np.sort(negative_scores)
    lower_counts = sorted_negatives.searchsorted(positive_scores)
    lower_or_equal_counts = sorted_negatives.searchsorted(positive_scores, side="right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(negative_scores))


def compute_corloc(positive_images: Sequence[Matches]) -> float:
    """Return the fraction of the images whose top-scoring detection is a true positive."""
    return float(np.mean([matches.is_true_positive[:1].any() for matches in positive_images]))


@METRICS.register_module()
class OneClassMetric(VOCMeanAP):
    """Reports ``images/AUC`` and, for images with ground-truth boxes, AP and ``images/CorLoc``.

    Attributes:
        positive_scores: The image scores of the positive images in the last evaluation.
        negative_scores: Those of the negative images.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prefix = None  # Only AP depends on the protocol.

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            matches = self.match(sample) if sample["has_boxes"] else None
            self.results.append((sample["is_positive"], sample["image_score"], matches))

    def compute_metrics(self, results: list) -> dict[str, float]:
        # is_positive is None for an image whose only objects of the class are difficult.
        self.positive_scores, self.negative_scores = (
            np.array([score for is_positive, score, _ in results if is_positive is label])
            for label in (True, False)
        )
        metrics = {}
        if all_matches := [matches for *_, matches in results if matches is not None]:
            aps = super().compute_metrics(all_matches)
            metrics = {f"{self.protocol}/{name}": value for name, value in aps.items()}
            # mmengine converts named tuples in the results to plain ones.
            metrics["images/CorLoc"] = compute_corloc(
                [Matches(*matches) for is_positive, _, matches in results if is_positive]
            )
        return metrics | {"images/AUC": compute_roc_auc(self.positive_scores, self.negative_scores)}
