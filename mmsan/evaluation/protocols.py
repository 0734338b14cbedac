"""The common interface to the VOC and COCO protocols."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmsan.evaluation import voc
from mmsan.evaluation.coco import compute_coco_aps
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth
from mmsan.utils.errors import UserError

PROTOCOLS = (*voc.PROTOCOLS, "coco")


def validate_protocol(protocol: str, choices: Sequence[str] = PROTOCOLS) -> None:
    """Raise ``UserError`` unless ``protocol`` is one of ``choices``."""
    if protocol not in choices:
        raise UserError(f"protocol must be one of {', '.join(choices)}, got {protocol!r}.")


def evaluate_detections(
    ground_truths: Sequence[GroundTruth],
    detections: Sequence[ImageDetections],
    classes: Sequence[str],
    protocol: str,
) -> dict[str, float]:
    """Compute the average precisions of a dataset.

    Args:
        ground_truths: One for each image.
        detections: One for each image, in the same order.
        classes: The names that the labels index.
        protocol: One of ``PROTOCOLS``.

    Returns:
        ``mAP``, ``AP/CLASS`` for each class with ground truth, and for ``coco`` also ``AP50``,
        ``AP75`` and the AP by area range. All are from 0 to 1.

    Raises:
        UserError: The protocol is unknown, or there is no ground truth that is not ignored.
    """
    validate_protocol(protocol)
    if all(gt.ignore.all() for gt in ground_truths):
        return summarize_aps({}, classes)
    if protocol == "coco":
        class_aps, summary = compute_coco_aps(ground_truths, detections)
        return summarize_aps(class_aps, classes) | summary
    matches = voc.match_dataset(ground_truths, detections)
    return summarize_aps(voc.compute_class_aps(matches, protocol), classes)


def summarize_aps(aps: Mapping[int, float], classes: Sequence[str]) -> dict[str, float]:
    """Convert APs by label to ``mAP`` and ``AP/CLASS``.

    Raises:
        UserError: ``aps`` is empty.
    """
    if not aps:
        raise UserError("The images to evaluate on have no objects, so mAP is undefined.")
    by_class = {f"AP/{classes[label]}": ap for label, ap in aps.items()}
    return {"mAP": float(np.mean(list(aps.values()))), **by_class}


def prefix_metrics(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Rename each metric to ``prefix/name``, as mmengine's evaluators do."""
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
