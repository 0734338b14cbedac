"""The plot of mAP against image scale and object size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot_robustness(models: Mapping[str, Mapping[str, Any]], title: str) -> Figure:
    """Plot VOC07 mAP by scale factor and by object size.

    Args:
        models: For each model's name, its ``by_factor`` and ``by_size`` rows. All models must have
            the same factors and size ranges.
        title: Describes the images.
    """
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    factor_axes, size_axes = figure.subplots(1, 2, sharey=True)
    first = next(iter(models.values()))
    factors = [row["factor"] for row in first["by_factor"]]
    size_labels = [f"{row['size']}\n({row['objects']})" for row in first["by_size"]]
    bar_width = 0.8 / len(models)
    for index, (name, result) in enumerate(models.items()):
        maps = [100 * row["mAP"] for row in result["by_factor"]]
        factor_axes.plot(factors, maps, "o-", label=f" {name}")  # A leading "_" would hide it.
        positions = np.arange(len(size_labels)) + (index + 0.5) * bar_width - 0.4
        size_axes.bar(positions, [100 * row["mAP"] for row in result["by_size"]], bar_width)
    factor_axes.set_xscale("log", base=2)
    factor_axes.set_xticks(factors, [f"{factor:g}" for factor in factors])
    factor_axes.set(xlabel="scale factor of the input size", ylabel="mAP (voc07), %", ylim=0)
    factor_axes.grid(alpha=0.3)
    factor_axes.legend()
    size_axes.set_xticks(range(len(size_labels)), size_labels)
    size_axes.set_xlabel("object size in the original image, pixels (number of objects)")
    return figure
