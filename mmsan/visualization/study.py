"""The plot of a study: the mAP of each config and seed, and its gain over each reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmsan.visualization.figures import set_name_ticks


def plot_study(summaries: Mapping[str, Mapping[str, Any]], title: str) -> Figure:
    """Plot the result of ``summarize_runs``, whose first config is the baseline."""
    names = list(summaries)
    references = [names[0], *summaries[names[-1]]["gain_over"]]
    size = (3 + 3.5 * (1 + len(references)), 1.8 + 0.45 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title)
    map_axes, *gain_axes = figure.subplots(1, 1 + len(references), sharey=True)
    axes_by_reference = dict(zip(references, gain_axes, strict=True))
    for row, summary in enumerate(summaries.values()):
        _draw_row(map_axes, row, summary)
        if row:
            for reference, gain in {names[0]: summary["gain"], **summary["gain_over"]}.items():
                _draw_row(axes_by_reference[reference], row, gain)
    for reference, axes in axes_by_reference.items():
        axes.axvline(0, color="gray", linestyle=":")
        axes.set_xlabel(f"gain over {reference},\nwith its 95% confidence interval")
    set_name_ticks(map_axes.yaxis, summaries)
    map_axes.set_xlabel("mAP (voc07), %:\neach seed, and the mean")
    map_axes.set_ylim(len(names) - 0.5, -0.5)
    return figure


def _draw_row(axes: Axes, row: int, values: Mapping[str, Any]) -> None:
    by_seed = 100 * np.array(values["by_seed"])
    axes.plot(by_seed, np.full_like(by_seed, row), "o", color=f"C{row}", alpha=0.6)
    axes.plot(100 * values["mAP"], row, "k|", markersize=16)
    if "interval" in values:
        low, high = values["interval"]
        axes.hlines(row, 100 * low, 100 * high, "k", linewidth=1)
