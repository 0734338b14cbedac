"""Plots of an error analysis: precision-recall curves, the confusion matrix, the worst images."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from mmsan.evaluation.error_analysis import Assignment, compute_error_analysis
from mmsan.evaluation.tables import format_threshold
from mmsan.evaluation.voc import IOU_THRESHOLD
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.visualization.figures import save_figure, set_name_ticks

_MAX_LEGEND_CLASSES = 20
_MAX_MATRIX_CLASSES = 80
_MAX_CAPTIONS = 20  # Per image and kind of box.
_COLORS = {"true positive": "lime", "false positive": "tomato", "false negative": "gold"}


def save_error_plots(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    classes: Sequence[str],
    output_directory: Path,
) -> list[Path]:
    """Write ``precision_recall.png`` and ``confusion_matrix.png``.

    Args:
        ground_truths: One for each image.
        detections: One for each image, in the same order.
        classes: The names that the labels index.
        output_directory: Earlier plots in it are replaced.

    Returns:
        The two paths.

    Raises:
        UserError: There is no ground truth, or a file that mmsan did not write would be replaced.
    """
    curves, _, counts = compute_error_analysis(ground_truths, detections, classes)
    plots = {
        output_directory / "precision_recall.png": partial(plot_precision_recall, curves),
        output_directory / "confusion_matrix.png": partial(
            plot_confusion_matrix, counts, classes, curves["best"]["threshold"]
        ),
    }
    for path, plot in plots.items():
        save_figure(plot, path, dpi=120)
    return list(plots)


def plot_precision_recall(curves: Mapping[str, Any]) -> Figure:
    """Plot the result of ``compute_curves``: precision against recall, and F1 against threshold."""
    figure = Figure(figsize=(11.5, 4.4), layout="constrained")
    class_axes, threshold_axes = figure.subplots(1, 2)
    recall, by_class = curves["recall"], curves["by_class"]
    precisions = [curve["precision"] for curve in by_class.values()]
    if len(by_class) > _MAX_LEGEND_CLASSES:
        lines = [np.column_stack([recall, precision]) for precision in precisions]
        class_axes.add_collection(LineCollection(lines, colors="lightgray", linewidths=0.5))
    else:
        colormap = colormaps["tab10" if len(by_class) <= 10 else "tab20"]
        for index, (name, curve) in enumerate(by_class.items()):
            label = f" {name} {100 * curve['AP']:.1f}"  # A leading "_" would hide the entry.
            class_axes.plot(recall, curve["precision"], c=colormap(index), lw=1, label=label)
    mean_ap = np.mean([curve["AP"] for curve in by_class.values()])
    mean_label = f" mean {100 * mean_ap:.1f}"
    class_axes.plot(recall, np.mean(precisions, axis=0), "k", linewidth=2.5, label=mean_label)
    class_axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    class_axes.set_title(f"Precision-recall curves at IoU {IOU_THRESHOLD}")
    class_axes.legend(title="AP (voc12)", fontsize=7, loc="upper left", bbox_to_anchor=(1, 1.02))

    sweep, best = curves["by_threshold"], curves["best"]
    for key, width in (("precision", 1), ("recall", 1), ("F1", 2.5)):
        threshold_axes.plot(sweep["threshold"], sweep[key], linewidth=width, label=key)
    threshold_axes.plot(best["threshold"], best["F1"], "ko")
    threshold_axes.set(xlabel="score threshold", ylim=(0, 1.02))
    threshold_axes.set_title(
        f"Best F1: {best['F1']:.2f} at threshold {format_threshold(best['threshold'])}"
    )
    threshold_axes.legend()
    for axes in (class_axes, threshold_axes):
        axes.grid(alpha=0.3)
    return figure


def plot_confusion_matrix(counts: np.ndarray, classes: Sequence[str], threshold: float) -> Figure:
    """Plot the (K + 1, K + 1) ``counts`` of an ``ErrorAnalysis`` at this score ``threshold``.

    With too many classes to read, those with the fewest errors are merged into one row and column.
    """
    if len(classes) > _MAX_MATRIX_CLASSES:
        counts, classes = _merge_accurate_classes(counts, classes)
    side = 4 + 0.26 * len(classes)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="ground truth class")
    axes.set_title(f"Confusion matrix at threshold {format_threshold(threshold)}")
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    heat_map = axes.imshow(fractions, "Blues", vmin=0, vmax=1)
    figure.colorbar(heat_map, shrink=0.6, label="fraction of the row")
    names = [*classes, "(background)"]
    set_name_ticks(axes.xaxis, names)
    set_name_ticks(axes.yaxis, names)
    for row, column in zip(*np.nonzero(counts), strict=True):
        color = "white" if fractions[row, column] > 0.5 else "black"
        count = counts[row, column]
        text = str(count) if count < 10_000 else f"{count / 1000:.0f}k"
        axes.text(column, row, text, ha="center", va="center", c=color, size=7, in_layout=False)
    return figure


def _merge_accurate_classes(
    counts: np.ndarray, classes: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    error_counts = (counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal())[:-1]
    kept = np.sort(np.argsort(-error_counts, kind="stable")[: _MAX_MATRIX_CLASSES // 2])
    targets = np.full(len(counts), len(kept))
    targets[kept], targets[-1] = np.arange(len(kept)), len(kept) + 1
    merged = np.zeros((len(kept) + 2, len(kept) + 2), dtype=int)
    np.add.at(merged, (targets[:, None], targets), counts)
    return merged, [*(classes[label] for label in kept), f"({len(classes) - len(kept)} others)"]


def plot_worst_images(
    images: Sequence[tuple[Image.Image, Assignment]], classes: Sequence[str]
) -> Figure:
    """Plot each image with its true positives, false positives and false negatives."""
    column_count = min(len(images), 3)
    row_count = -(-len(images) // column_count)
    size = max(4.4 * column_count, 5.5), 3.6 * row_count + 0.4
    figure = Figure(figsize=size, layout="constrained")
    for position, (image, assignment) in enumerate(images, 1):
        gt, detections, _ = assignment
        axes = figure.add_subplot(row_count, column_count, position, xticks=[], yticks=[])
        axes.imshow(ImageOps.contain(image, (900, 900)), extent=(0, image.width, image.height, 0))
        axes.autoscale(False)
        _draw_boxes(axes, detections.boxes[assignment.is_true_positive], [], "true positive")
        counts = []
        for kind, instances, mask in (
            ("false positive", detections, ~assignment.is_true_positive),
            ("false negative", gt, assignment.is_false_negative),
        ):
            names = [classes[label] for label in instances.labels[mask]]
            _draw_boxes(axes, instances.boxes[mask], names, kind)
            counts.append(f"{kind}s: {len(names)}")
        axes.set_title(f"{detections.file_name}\n{', '.join(counts)}", size=9)
    handles = [Line2D([], [], color=color, label=kind) for kind, color in _COLORS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _draw_boxes(axes: Axes, boxes: np.ndarray, names: Sequence[str], kind: str) -> None:
    for x1, y1, x2, y2 in boxes.tolist():
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=_COLORS[kind]))
    min_width = axes.get_xlim()[1] / 12  # A caption would hide a narrower box.
    captions = [
        (x1, y1, name)
        for (x1, y1, x2, _), name in zip(boxes.tolist(), names, strict=False)
        if x2 - x1 > min_width
    ]
    background = {"facecolor": _COLORS[kind], "pad": 0.5, "linewidth": 0}
    for x, y, name in captions[:_MAX_CAPTIONS]:
        axes.text(x, y, name, size=6, va="top", bbox=background, clip_on=True)
