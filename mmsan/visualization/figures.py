"""Rendering matplotlib figures that show users' class and file names."""

import io
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from mmsan.visualization.boxes import save_visualization
from mmsan.visualization.fonts import escape_missing_glyphs, use_fonts

_MAX_NAME_TICKS = 80
_INCHES_PER_NAME = 0.3


def save_figure(plot: Callable[[], Figure], path: Path, dpi: int) -> None:
    """Build a figure and write it as a PNG file, with fonts for text in any script.

    Args:
        plot: Builds the figure. It is called here, because text takes its settings when created.
        path: The output file.
        dpi: Pixels per inch of the figure's size.

    Raises:
        UserError: ``path`` exists and was not written by mmsan.
    """
    with use_fonts([]):
        figure = plot()
        texts = figure.findobj(Text)
    with use_fonts(text.get_text() for text in texts):
        for text in texts:
            text.set_text("\n".join(map(escape_missing_glyphs, text.get_text().split("\n"))))
            text.set_fontfamily(matplotlib.rcParams["font.family"])
        figure.savefig(rendered := io.BytesIO(), dpi=dpi, format="png")
    save_visualization(Image.open(rendered), path)


def set_name_ticks(axis: Axis, names: Collection[str]) -> None:
    """Label the positions 0, 1, ... of ``axis`` with ``names``, rotated on an x axis."""
    style: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
    # Escaped here too, because tick labels are set again when the figure is drawn.
    labels = [escape_missing_glyphs(name) for name in names]
    axis.set_ticks(range(len(labels)), labels, **(style if isinstance(axis, XAxis) else {}))


def select_plotted_classes(by_class: dict[str, dict]) -> tuple[dict[str, dict], float, str]:
    """Limit a per-class plot to as many classes as stay readable.

    Args:
        by_class: For each class name, statistics that include ``objects``, its number of boxes.

    Returns:
        The entries of the most frequent classes in their original order, the width of their plot
        in inches, and a suffix for its title that is empty unless classes were omitted.
    """
    ranked = sorted(by_class, key=lambda name: -by_class[name]["objects"])
    kept = set(ranked[:_MAX_NAME_TICKS])
    selected = {name: statistics for name, statistics in by_class.items() if name in kept}
    suffix = f", {len(kept)} most frequent of {len(ranked)}" if len(kept) < len(ranked) else ""
    return selected, max(_INCHES_PER_NAME * len(kept), 3.5), suffix
