"""Saving an analysis: its plots as PNG files, and its measurements as JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mmsan.evaluation.detections_file import require_replaceable
from mmsan.utils.files import atomic_write
from mmsan.visualization.boxes import require_replaceable_image
from mmsan.visualization.figures import save_figure


class Report:
    """The output files of one analysis. Create it first, so that a conflict fails early.

    Args:
        analysis: The name of the analysis.
        output_directory: It is created if necessary.
        plot_names: The plots that may be written, each to ``STEM.NAME.png``, or to ``STEM.png``
            for the name "". The measurements go to ``STEM.json``.
        stem: By default, ``analysis``.

    Raises:
        UserError: One of the files exists and was not written by mmsan.
    """

    def __init__(
        self,
        analysis: str,
        output_directory: str | Path,
        plot_names: Sequence[str] = ("",),
        stem: str = "",
    ) -> None:
        stem, directory = stem or analysis, Path(output_directory)
        self._description = f"mmsan analyze {analysis}"
        self._json_path = directory / f"{stem}.json"
        self._plot_paths = {
            name: directory / (f"{stem}.{name}.png" if name else f"{stem}.png")
            for name in plot_names
        }
        for path in self._plot_paths.values():
            require_replaceable_image(path)
        require_replaceable(self._json_path, self._description)
        directory.mkdir(parents=True, exist_ok=True)

    def save(
        self,
        measurements: Mapping[str, Any],
        plots: Mapping[str, Callable[[], Figure]],
        dpi: int = 200,
    ) -> list[Path]:
        """Write the files, and delete the plots of an earlier run that are not in ``plots``.

        Args:
            measurements: The JSON-serializable content.
            plots: For each plot name, a function that builds the figure.
            dpi: The resolution of the plots.

        Returns:
            The paths of the plots, then that of the JSON file.
        """
        with atomic_write(self._json_path) as file:
            file.write(json.dumps({"description": self._description, **measurements}).encode())
        for name, path in self._plot_paths.items():
            if name in plots:
                save_figure(plots[name], path, dpi)
            else:
                require_replaceable_image(path)
                path.unlink(missing_ok=True)
        return [*(self._plot_paths[name] for name in plots), self._json_path]
