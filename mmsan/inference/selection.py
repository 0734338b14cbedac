"""The ``threshold`` and ``classes`` options of one call, as a score threshold for each class."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mmsan.utils.errors import UserError


class Selection(NamedTuple):
    """Two thresholds for each class. Both are infinite for a class that is excluded.

    Attributes:
        min_scores: The lowest score that is returned.
        display_scores: The lowest score that is drawn or written as a label.
    """

    min_scores: tuple[float, ...]
    display_scores: tuple[float, ...]


def create_selection(
    model_classes: Sequence[str],
    model_thresholds: Sequence[float],
    max_score: float,
    threshold: float | None,
    classes: str | Iterable[str | int] | None,
) -> Selection:
    """Combine a detector's classes and thresholds with the options of a call.

    Raises:
        UserError: ``threshold`` is out of range, or ``classes`` is empty or has an unknown class.
    """
    if threshold is not None:
        require_threshold(threshold, max_score)
    labels = range(len(model_classes)) if classes is None else _find_labels(model_classes, classes)
    min_scores, display_scores = [math.inf] * len(model_classes), [math.inf] * len(model_classes)
    for label in labels:
        min_scores[label] = -math.inf if threshold is None else threshold
        display_scores[label] = model_thresholds[label] if threshold is None else threshold
    return Selection(tuple(min_scores), tuple(display_scores))


def require_threshold(threshold: float, max_score: float = math.inf) -> None:
    """Raise ``UserError`` unless ``threshold`` is a number from 0 to ``max_score``."""
    if not (isinstance(threshold, numbers.Real) and 0 <= threshold <= max_score):
        bounds = ">= 0" if max_score == math.inf else f"from 0 to {max_score:g}"
        raise UserError(f"threshold must be {bounds}, got {threshold!r}.")


def _find_labels(model_classes: Sequence[str], classes: str | Iterable[str | int]) -> list[int]:
    labels_by_key = {str(label): label for label in range(len(model_classes))}
    labels_by_key |= {name: label for label, name in enumerate(model_classes)}  # Names win.
    labels = []
    for key in [classes] if isinstance(classes, str | int) else classes:
        if isinstance(key, numbers.Integral) and 0 <= int(key) < len(model_classes):
            labels.append(int(key))
        elif key in labels_by_key:
            labels.append(labels_by_key[key])
        else:
            raise UserError(f"The model has no class {key!r}. It has: {', '.join(model_classes)}.")
    if not labels:
        raise UserError("classes is empty. Pass None to keep every class.")
    return labels
