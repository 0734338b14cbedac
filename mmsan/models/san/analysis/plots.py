"""The SAN paper's Figs. 2, 6 and 7."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmsan.models.san.analysis import cam
from mmsan.visualization.figures import select_plotted_classes, set_name_ticks

_SIZE_TICKS = (8, 112, 224, 336, 448)


def plot_activation_matrices(
    matrices: Sequence[cam.ActivationMatrix], reference_size: int
) -> Figure:
    """Plot a row for each layer: its matrices, then its similarity to the reference size."""
    layers = list(dict.fromkeys(matrix.layer for matrix in matrices))
    column_count = 1 + len({matrix.kind for matrix in matrices})
    figure = Figure(figsize=(3.7 * column_count, 3.4 * len(layers)), layout="constrained")
    grid = figure.subplots(len(layers), column_count, squeeze=False)
    for (*matrix_axes, similarity_axes), layer in zip(grid, layers, strict=True):
        layer_matrices = [matrix for matrix in matrices if matrix.layer == layer]
        for axes, matrix in zip(matrix_axes, layer_matrices, strict=False):
            _draw_matrix(axes, matrix)
            similarity_axes.plot(cam.SIZES, matrix.similarity, label=matrix.kind)
        for axes in matrix_axes[len(layer_matrices) :]:
            axes.set_visible(False)
        min_similarity = min(0, *(matrix.similarity.min() for matrix in layer_matrices))
        similarity_axes.set_title(f"{layer}, similarity to size {reference_size}", size=11)
        similarity_axes.set(xlabel="image size, pixels", xticks=_SIZE_TICKS)
        similarity_axes.set(ylabel="cosine similarity", ylim=(min_similarity, 1.02))
        similarity_axes.legend(loc="lower right", fontsize=8)
        similarity_axes.grid(alpha=0.3)
    return figure


def _draw_matrix(axes: Axes, matrix: cam.ActivationMatrix) -> None:
    # A few channels are far above the rest, which would otherwise all get the same color.
    limit = float(np.percentile(np.abs(matrix.activations), 99))
    colormap, minimum = ("RdBu_r", -limit) if matrix.activations.min() < 0 else ("gray", 0)
    heat_map = axes.imshow(
        matrix.activations, colormap, aspect="auto", vmin=minimum, vmax=limit, interpolation="none"
    )
    axes.set_title(f"{matrix.layer}, {matrix.kind}", size=11)
    axes.set(xlabel="image size, pixels", yticks=[])
    axes.set_ylabel(f"{len(matrix.channels)} most active channels")
    axes.set_xticks([cam.SIZES.index(size) for size in _SIZE_TICKS], map(str, _SIZE_TICKS))
    axes.figure.colorbar(heat_map, ax=axes, pad=0.02)


def plot_sizes(sizes: np.ndarray, summary: Mapping[str, Any]) -> Figure:
    """Plot the (n,) object ``sizes`` and their ``summarize_sizes``."""
    by_class, width, suffix = select_plotted_classes(summary["by_class"])
    figure = Figure(figsize=(width + 4, 4), layout="constrained")
    class_axes, histogram_axes = figure.subplots(1, 2, width_ratios=(width, 3), sharey=True)
    medians, deviations = ([row[key] for row in by_class.values()] for key in ("median", "std"))
    class_axes.errorbar(range(len(by_class)), medians, deviations, fmt="o", capsize=3)
    set_name_ticks(class_axes.xaxis, by_class)
    class_axes.set_title(f"Median and standard deviation by class{suffix}", size=11)
    class_axes.set_xlim(-0.7, len(by_class) - 0.3)
    class_axes.set_ylabel("object size in the resized image, pixels")
    histogram_axes.hist(sizes, 40, orientation="horizontal", color="lightsteelblue")
    histogram_axes.set_title(f"All {len(sizes)} objects", size=11)
    histogram_axes.set(xlabel="number of objects", ylim=0)
    lower, upper = summary["suggested"]["partitions"]
    reference_size = summary["suggested"]["reference_size"]
    for axes in (class_axes, histogram_axes):
        axes.axhline(lower, color="C1", linestyle=":", label=f"partitions: {lower}, {upper}")
        axes.axhline(upper, color="C1", linestyle=":")
        axes.axhline(reference_size, color="C2", ls="--", label=f"reference size: {reference_size}")
    histogram_axes.legend(title="Suggested", loc="upper right", fontsize=8, title_fontsize=8)
    return figure


def plot_rmse(summary: Mapping[str, Any]) -> Figure:
    """Plot the result of ``compute_dataset_rmse`` by class and by object size."""
    by_class, width, suffix = select_plotted_classes(summary["by_class"])
    figure = Figure(figsize=(width + 5, 4), layout="constrained")
    class_axes, size_axes = figure.subplots(1, 2, width_ratios=(width, 4), sharey=True)
    by_size, positions = summary["by_size"], np.arange(len(by_class))
    centers = [(row["from"] * row["to"]) ** 0.5 for row in by_size]
    for offset, key in ((-0.2, "before"), (0.2, "after")):
        class_axes.bar(positions + offset, [row[key] for row in by_class.values()], 0.4)
        size_axes.plot(centers, [row[key] for row in by_size], "o-", label=f"{key} the branch")
    set_name_ticks(class_axes.xaxis, by_class)
    class_axes.set_title(f"By class ({summary['all']['objects']} objects){suffix}")
    class_axes.set_ylabel(f"RMSE to the features at size {summary['reference_size']}")
    for index, bound in enumerate(summary["partitions"]):
        size_axes.axvline(bound, color="gray", linestyle=":", label=None if index else "partitions")
    size_axes.set_xscale("log", base=2)
    size_axes.xaxis.set_major_formatter("{x:g}")
    size_axes.set(title="By size", xlabel="object size in the resized image, pixels")
    size_axes.legend()
    return figure
