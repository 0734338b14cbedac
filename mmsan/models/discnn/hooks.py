"""Calibrating a DisCNN's score threshold on held-out images."""

from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmsan.engine.runner import Runner
from mmsan.models.discnn.metric import OneClassMetric, compute_roc_auc
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger


@HOOKS.register_module()
class CalibrationHook(Hook):
    """Sets the model's threshold after each validation, and plots the scores in ``lengths.png``.

    The threshold is the lowest that satisfies both limits.

    Args:
        recall: The maximum fraction of positive images that score above the threshold.
        false_alarms: The maximum false positive rate over the negative images.
        test_plot: The file in which a test run plots its scores.
    """

    def __init__(self, recall: float, false_alarms: float, test_plot: str | None = None) -> None:
        if not (0 <= recall <= 1 and 0 <= false_alarms <= 1):
            raise UserError(
                f"recall and false_alarms must be from 0 to 1, got {recall} and {false_alarms}."
            )
        self.max_rates, self.test_plot = (recall, false_alarms), test_plot

    def before_train(self, runner: Runner) -> None:
        if runner.val_loop is None:  # This also builds the loop, so invalid data fails early.
            raise UserError("val_dataloader must be set: DisCNN calibrates its threshold on it.")

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        score_groups = _get_image_scores(runner.val_evaluator)
        threshold = max(
            float(np.quantile(scores, 1 - rate))
            for scores, rate in zip(score_groups, self.max_rates, strict=True)
        )
        model: Any = runner.detector
        model.threshold.fill_(threshold)
        counts = [f"{(scores > threshold).sum()} of {len(scores)}" for scores in score_groups]
        logger.info(
            f"Threshold {threshold:.2f} accepts {counts[0]} positives and {counts[1]} negatives."
        )
        _plot_score_histogram(*score_groups, threshold, Path(runner.work_dir, "lengths.png"))

    @master_only
    def after_test_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if self.test_plot:
            model: Any = runner.detector
            score_groups = _get_image_scores(runner.test_evaluator)
            _plot_score_histogram(*score_groups, model.threshold.item(), Path(self.test_plot))


def _get_image_scores(evaluator: Any) -> tuple[np.ndarray, np.ndarray]:
    metric = next(metric for metric in evaluator.metrics if isinstance(metric, OneClassMetric))
    return metric.positive_scores, metric.negative_scores


def _plot_score_histogram(
    positive_scores: np.ndarray, negative_scores: np.ndarray, threshold: float, path: Path
) -> None:
    from matplotlib.figure import Figure  # Slow to import, and inference does not need it.

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="score (L2 norm of the output)", ylabel="images", yscale="log")
    max_score = max(positive_scores.max(), negative_scores.max(), threshold)
    bins = np.linspace(0, 1.02 * max_score, 50).tolist()
    for name, scores in (("negative", negative_scores), ("positive", positive_scores)):
        axes.hist(scores, bins, alpha=0.65, label=f"{len(scores)} {name}")
    axes.axvline(threshold, color="black", linestyle="--", label=f"threshold {threshold:.2f}")
    axes.set(title=f"AUC {compute_roc_auc(positive_scores, negative_scores):.4f}", ylim=(0.7, None))
    axes.legend()
    figure.savefig(path, dpi=120)
