"""mAP by object size, and the table that shows it beside mAP by image scale."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mmsan.evaluation.bootstrap import compute_resampled_maps
from mmsan.evaluation.voc import compute_class_aps, match_dataset
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.utils.tables import format_text_table

_SIZE_BOUNDS = (0, 32, 64, 128, 256, math.inf)  # sqrt(w * h) in the original image's pixels.


def compute_ap_by_size(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    protocol: str,
    counts: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    """Compute mAP for each range of object size that has ground truth.

    Args:
        ground_truths: One for each image.
        detections: One for each image, in the same order.
        protocol: ``voc07`` or ``voc12``.
        counts: Bootstrap resamples of the images, from ``sample_counts``.

    Returns:
        For each range: ``size``, such as ``32-64``; its number of ``objects``; and ``mAP``.
        With ``counts``, ``resampled`` is the VOC07 mAP of each resample.
    """
    rows = []
    for min_size, max_size in pairwise(_SIZE_BOUNDS):
        matches = match_dataset(ground_truths, detections, (min_size, max_size))
        if class_aps := compute_class_aps(matches, protocol):
            rows.append(
                {
                    "size": f"{min_size}-{max_size}" if max_size < math.inf else f"{min_size}+",
                    "objects": sum(len(image.gt_labels) for image in matches),
                    "mAP": float(np.mean(list(class_aps.values()))),
                }
            )
            if counts is not None:
                rows[-1]["resampled"] = compute_resampled_maps(matches, counts).tolist()
    return rows


def format_column_name(value: str | float) -> str:
    """Format a row's ``size`` or ``factor``."""
    return value if isinstance(value, str) else f"{value:g}"


def tabulate_maps(models: Mapping[str, Mapping[str, Any]], key: str, title: str) -> list[list[str]]:
    """Tabulate mAP in percent, with one row for each model.

    Args:
        models: For each model's name, its ``by_factor`` and ``by_size`` rows.
        key: ``factor`` or ``size``, which selects the columns.
        title: The header of the first column.
    """
    first = next(iter(models.values()))[f"by_{key}"]
    header = [title, *(format_column_name(row[key]) for row in first)]
    return [header] + [
        [name, *(f"{100 * row['mAP']:.1f}" for row in result[f"by_{key}"])]
        for name, result in models.items()
    ]


def format_robustness_tables(models: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the VOC07 mAP of each model by scale factor and by object size."""
    titles = {"factor": "mAP (voc07) by scale factor", "size": "mAP (voc07) by object size"}
    tables = (tabulate_maps(models, key, title) for key, title in titles.items())
    return "\n".join(map(format_text_table, tables)).rstrip()
