"""Running a detector over a labeled dataset, at its own input size and at others."""

from collections.abc import Sequence

from mmsan.evaluation.protocols import evaluate_detections
from mmsan.inference.detector import Detector, convert_to_detections
from mmsan.structures.annotations import Annotations
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import build_ground_truths
from mmsan.utils.files import compute_relative_names
from mmsan.utils.progress import create_progress_bar


def detect_dataset(
    detector: Detector, annotations: Annotations, description: str
) -> list[ImageDetections]:
    """Return all detections of each image. ``description`` labels the progress bar."""
    paths = [image.path for image in annotations.images]
    detections = []
    with create_progress_bar(description, len(paths), "image", keep=False) as progress_bar:
        for result, name in zip(detector.stream(paths), compute_relative_names(paths), strict=True):
            detections.append(convert_to_detections(result, name))
            progress_bar.update()
    return detections


def compute_map_by_scale(
    detector: Detector,
    annotations: Annotations,
    factors: Sequence[float],
    detections: Sequence[ImageDetections],
) -> list[dict[str, float]]:
    """Compute VOC07 mAP with the detector's input size multiplied by each factor.

    Args:
        detector: A detector whose test pipeline resizes to a fixed scale.
        annotations: The images and their ground truth.
        factors: The scale factors.
        detections: The result of ``detect_dataset``, which is reused for the factor 1.

    Returns:
        ``factor`` and ``mAP`` for each factor.
    """
    ground_truths, rows = build_ground_truths(annotations, detector.classes), []
    for factor in factors:
        scaled_detections = (
            detections
            if factor == 1
            else detect_dataset(detector.rescale(factor), annotations, f"scale {factor:g}")
        )
        metrics = evaluate_detections(ground_truths, scaled_detections, detector.classes, "voc07")
        rows.append({"factor": factor, "mAP": metrics["mAP"]})
    return rows
