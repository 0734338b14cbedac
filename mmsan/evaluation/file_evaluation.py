"""Evaluating a detections file, as ``mmsan eval`` does."""

from pathlib import Path
from typing import Any

from mmsan.evaluation.pairing import pair_detections
from mmsan.evaluation.protocols import evaluate_detections, validate_protocol


def score_file(
    truth: str | Path, detections: str | Path, protocol: str, split: str | None = None
) -> dict[str, Any]:
    """Evaluate a detections file against the ground truth. PyTorch is not imported.

    Args:
        truth: The ground truth: a dataset in any supported format.
        detections: A COCO file with scores, or a list of COCO results.
        protocol: ``voc07``, ``voc12`` or ``coco``.
        split: By default, the split that the detections cover.

    Returns:
        ``protocol``, ``split``, the number of ``images``, and the metrics from 0 to 1: ``mAP``,
        ``AP/CLASS`` and, for ``coco``, ``AP50``, ``AP75`` and the AP by area range.

    Raises:
        UserError: An input is missing or invalid, or the detections fit no split or several.
    """
    validate_protocol(protocol)
    paired = pair_detections(Path(truth), Path(detections), split)
    metrics = evaluate_detections(paired.ground_truths, paired.detections, paired.classes, protocol)
    return {"protocol": protocol, "split": paired.split, "images": len(paired.images), **metrics}
