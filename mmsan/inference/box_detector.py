"""Options and exports of detectors that are trained on boxes. Nothing here needs PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mmsan.config.family import reject_options
from mmsan.inference.detector import Detector
from mmsan.inference.selection import require_threshold
from mmsan.structures.tiles import require_tile_size
from mmsan.utils.errors import UserError

if TYPE_CHECKING:
    from mmsan.deploy.runtime import ExportedModel

FAMILY_NAME = "a detector that is trained on boxes"
_DEFAULT_THRESHOLD = 0.5


def get_thresholds(about: Any, classes: Sequence[str]) -> list[float]:
    """Return a model's stored score threshold, or else 0.5, once for each class."""
    match about:
        case {"threshold": float(threshold)}:
            return [threshold] * len(classes)
    return [_DEFAULT_THRESHOLD] * len(classes)


def open_box_export(exported: ExportedModel) -> Detector | None:
    """Wrap a graph that maps an image to detections.

    Returns:
        None if the metadata has a ``model`` config, of which the graph is then only one part.
    """
    metadata = exported.metadata
    if any(isinstance(entry, dict) and "model" in entry for entry in metadata.values()):
        return None
    thresholds = get_thresholds(metadata.get("about"), exported.classes)
    detector = Detector(exported, exported.classes, [], thresholds)
    detector.tile = metadata.get("tile")
    return detector


def configure_box_detector(
    detectors: Sequence[Detector],
    threshold: float | None,
    tile: int | None = None,
    image_size: int | None = None,
    **other_options: Any,
) -> Detector:
    """Apply the options of ``mmsan.load`` to the one item of ``detectors``.

    Raises:
        UserError: There are several detectors, or an option is invalid or does not apply.
    """
    reject_options(other_options, FAMILY_NAME)
    if len(detectors) > 1:
        raise UserError(f"{FAMILY_NAME.capitalize()} cannot be combined with other models.")
    detector = detectors[0] if image_size is None else detectors[0].resize(image_size)
    detector.max_score = 1
    tile = detector.tile if tile is None else tile
    require_tile_size(tile)
    detector.tile = tile or None
    if threshold is not None:
        require_threshold(threshold, detector.max_score)
        detector.thresholds = (threshold,) * len(detector.classes)
    return detector
