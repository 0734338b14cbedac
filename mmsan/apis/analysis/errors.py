"""The entry point of ``mmsan analyze errors``. It does not import PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.datasets.images import read_image
from mmsan.evaluation.error_analysis import compute_error_analysis, rank_images_by_errors
from mmsan.evaluation.pairing import pair_detections
from mmsan.evaluation.tables import format_error_summary
from mmsan.utils.logging import logger
from mmsan.visualization.errors import (
    plot_confusion_matrix,
    plot_precision_recall,
    plot_worst_images,
)
from mmsan.visualization.report import Report

_MAX_PLOTTED_IMAGES = 6
_MAX_LISTED_IMAGES = 100


def analyze_errors(
    truth: str | Path, detections: str | Path, out: str | Path, split: str | None = None
) -> list[Path]:
    """Plot the precision-recall curves, confusion matrix and worst images, and log a summary.

    Args:
        truth: The ground truth: a dataset in any supported format.
        detections: A COCO file with scores, or a list of COCO results.
        out: The output directory.
        split: By default, the split that the detections cover.

    Returns:
        The paths of the plots, then that of ``errors.json``.

    Raises:
        UserError: The inputs are invalid or do not correspond, the split has no objects, or a file
            that mmsan did not write would be replaced.
    """
    paired = pair_detections(Path(truth), Path(detections), split, find_images=True)
    report = Report("errors", out, ("curves", "confusion", "worst"))
    classes = paired.classes
    analysis = compute_error_analysis(paired.ground_truths, paired.detections, classes)
    curves, assignments, counts = analysis
    worst = rank_images_by_errors(assignments)[:_MAX_LISTED_IMAGES]

    plots: dict[str, Callable[[], Figure]] = {
        "curves": partial(plot_precision_recall, curves),
        "confusion": partial(plot_confusion_matrix, counts, classes, curves["best"]["threshold"]),
    }
    paths = {index: paired.images[index].path for index, *_ in worst[:_MAX_PLOTTED_IMAGES]}
    if not all(path.is_file() for path in paths.values()):
        logger.warning(f"The images are not in {truth}, so the worst are listed but not plotted.")
    elif paths:
        images = [
            (convert_to_pil(read_image(path)), assignments[index]) for index, path in paths.items()
        ]
        plots["worst"] = partial(plot_worst_images, images, classes)
    measurements = {
        "split": paired.split,
        **curves,
        "confusion": {"classes": [*classes, None], "counts": counts.tolist()},
        "worst": [
            {"file": str(paired.images[index].path), "missed": negatives, "false": positives}
            for index, negatives, positives in worst
        ],
    }
    logger.info(f"Analyzing {paired.split}: {len(paired.images)} images.")
    logger.info(format_error_summary(curves, counts, classes))
    return report.save(measurements, plots, dpi=150)
