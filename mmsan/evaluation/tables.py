"""Evaluation metrics as text."""

from collections.abc import Mapping, Sequence
from decimal import ROUND_FLOOR, Context
from typing import TYPE_CHECKING, Any

from mmsan.utils.tables import format_text_table

if TYPE_CHECKING:
    import numpy as np

BEST_THRESHOLD_PREFIX = "best_f1"
_IMAGE_LEVEL_PREFIX = "images"
_CLASS_PREFIX = "AP/"


def format_ap_table(metrics: Mapping[str, float]) -> str:
    """Format metrics as a table with one column of percentages for each protocol.

    Args:
        metrics: Values from 0 to 1 by ``PREFIX/NAME``, where the prefix is usually a protocol.

    Returns:
        Lines of text: the AP of each class, then the metrics over all classes. ``images/`` metrics
        follow as fractions, and ``best_f1/`` metrics as a sentence.
    """
    groups: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        prefix, _, name = key.partition("/") if "/" in key else ("", "", key)
        groups.setdefault(prefix, {})[name] = value
    best = groups.pop(BEST_THRESHOLD_PREFIX, None)
    image_metrics = groups.pop(_IMAGE_LEVEL_PREFIX, {})

    rows = [["class", *(f"AP ({prefix})" if prefix else "AP" for prefix in groups)]]
    names = dict.fromkeys(name for group in groups.values() for name in group)
    for name in sorted(names, key=lambda name: not name.startswith(_CLASS_PREFIX)):
        cells = (f"{100 * group[name]:.1f}" if name in group else "" for group in groups.values())
        rows.append([name.removeprefix(_CLASS_PREFIX), *cells])
    padding = [""] * (len(groups) - 1)
    image_rows = [[name, f"{value:.4f}", *padding] for name, value in image_metrics.items()]
    lines = format_text_table((rows if groups else []) + image_rows).splitlines()
    if best is not None:
        lines.append(format_best_threshold(best))
    return "".join(f"{line.rstrip()}\n" for line in lines)


def format_threshold(threshold: float) -> str:
    """Round down to three digits, so that a score equal to ``threshold`` reaches the result."""
    return f"{Context(3, ROUND_FLOOR).create_decimal(f'{threshold:.6g}'):f}"


def format_best_threshold(best: Mapping[str, float]) -> str:
    """Describe the result of ``find_best_threshold`` in one sentence."""
    if not best["F1"]:
        return "There is no true positive at any score threshold."
    return (
        f"Best score threshold: {format_threshold(best['threshold'])}, with F1 "
        f"{100 * best['F1']:.1f}, precision {100 * best['precision']:.1f} and recall "
        f"{100 * best['recall']:.1f} at IoU 0.5."
    )


def format_error_summary(
    curves: Mapping[str, Any], confusion_matrix: "np.ndarray", classes: Sequence[str]
) -> str:
    """Describe an ``ErrorAnalysis``: the best threshold, the errors at it, the weakest class."""
    confusions = confusion_matrix[:-1, :-1].copy()
    confusions.flat[:: len(classes) + 1] = 0
    lines = [
        format_best_threshold(curves["best"]),
        f"False negatives: {confusion_matrix[:, -1].sum()}. "
        f"False positives on background: {confusion_matrix[-1].sum()}. "
        f"Class confusions: {confusions.sum()}.",
    ]
    if confusions.any():
        gt_label, label = divmod(int(confusions.argmax()), len(classes))
        lines.append(
            f"Most frequent confusion: {classes[gt_label]} detected as {classes[label]} "
            f"({confusions.max()})."
        )
    aps = {name: curve["AP"] for name, curve in curves["by_class"].items()}
    if len(aps) > 1:
        weakest = min(aps, key=aps.__getitem__)
        lines.append(f"Lowest AP (voc12): {weakest}, {100 * aps[weakest]:.1f}.")
    return "\n".join(lines)
