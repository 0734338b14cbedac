"""The loss curves and metric tables that a run writes to its ``work_dir``."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmsan.engine.evaluations import get_primary_metric_name
from mmsan.engine.hooks import LastAndBestHook
from mmsan.engine.runner import Runner
from mmsan.evaluation.tables import format_ap_table

_POINTS_PER_CURVE = 200
_COLUMN_COUNT = 4

Curve = list[tuple[int, float]]  # The number of images seen, and the value.


def plot_curves(curves: Mapping[str, Curve], path: Path) -> None:
    """Write an image with one panel for each curve, since their scales differ."""
    from matplotlib.figure import Figure  # Slow to import, and not needed for inference.

    row_count = max(-(-len(curves) // _COLUMN_COUNT), 1)
    figure = Figure(figsize=(13, 2.8 * row_count), layout="constrained")
    for index, (name, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, index, title=name, xlabel="images seen")
        axes.plot(*np.transpose(points), marker="o" if len(points) < 20 else None, clip_on=False)
        axes.set(xlim=0, ylim=(0, 1.08 * max(value for _, value in points) or 1))
        axes.locator_params(axis="x", nbins=4)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


@HOOKS.register_module()
class ReportHook(Hook):
    """Writes ``losses.png``, and ``ap.txt`` and ``metrics.json`` for the best checkpoint."""

    def __init__(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._pending: dict[str, list[float]] = defaultdict(list)

    @master_only
    def after_read_losses(self, runner: Runner, scalars: Mapping[str, Sequence[float]]) -> None:
        loop = runner.train_loop
        stride = max(loop.max_iters // _POINTS_PER_CURVE, 1)
        for name, values in scalars.items():
            if "loss" not in name:
                continue
            pending = self._pending[name]
            for age, value in zip(reversed(range(len(values))), values, strict=True):
                pending.append(value)
                if (loop.completed_iters - age) % stride == 0:
                    point = (loop.images_seen - age * loop.batch_size, fmean(pending))
                    self._curves.setdefault(name, []).append(point)
                    pending.clear()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if (loss := runner.message_hub.log_scalars.get("val/val_loss")) is not None:
            points = dict(self._curves.get("validation loss", ()))
            points[runner.train_loop.images_seen] = float(loss.current())
            self._curves["validation loss"] = list(points.items())

    def after_val(self, runner: Runner) -> None:
        self._write_reports(runner)

    def after_train(self, runner: Runner) -> None:
        if runner.val_loop is None:
            self._write_reports(runner)

    @master_only
    def _write_reports(self, runner: Runner) -> None:
        work_dir, curves = Path(runner.work_dir), dict(self._curves)
        checkpoints = runner.get_hook(LastAndBestHook)
        if checkpoints is not None and (metrics := checkpoints.best_metrics) is not None:
            name = get_primary_metric_name(metrics) or "mAP"
            curves[f"validation {name} (%)"] = [
                (images_seen, 100 * values.get(name, 0))
                for images_seen, values in checkpoints.evaluations
                if name in values or not values
            ]
            table = format_ap_table(metrics) if metrics else ""
            (work_dir / "ap.txt").write_text(table, encoding="utf-8")
            (work_dir / "metrics.json").write_text(json.dumps(metrics, indent=2), encoding="utf-8")
        plot_curves(
            {name: curve for name, curve in curves.items() if curve}, work_dir / "losses.png"
        )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["losses"] = self._curves

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._curves = checkpoint["losses"]
