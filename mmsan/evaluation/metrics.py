"""The mmengine metrics that configs name as evaluators."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from mmsan.evaluation import voc
from mmsan.evaluation.detections_file import require_replaceable, write_detections
from mmsan.evaluation.precision_recall import find_best_threshold
from mmsan.evaluation.protocols import (
    evaluate_detections,
    prefix_metrics,
    summarize_aps,
    validate_protocol,
)
from mmsan.evaluation.tables import BEST_THRESHOLD_PREFIX
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth, extract_ground_truth
from mmsan.utils.files import compute_relative_names

# mmengine's "gpu" gathers through the process group, on any backend. Its "cpu" uses a temporary
# directory, which several nodes do not share.
_COLLECT_DEVICE = "gpu"


def extract_detections(sample: Mapping[str, Any]) -> ImageDetections:
    """Read the detections from a data sample, as an mmengine metric receives it."""
    height, width = sample["ori_shape"]
    instances = sample["pred_instances"]
    arrays = (instances[key].cpu().numpy() for key in ("bboxes", "scores", "labels"))
    return ImageDetections(sample["img_path"], width, height, *arrays)


@METRICS.register_module()
class VOCMeanAP(BaseMetric):
    """Computes ``PROTOCOL/mAP`` and ``PROTOCOL/AP/CLASS``, from 0 to 1.

    A class without ground truth has no AP, and is excluded from the mean.

    Args:
        protocol: ``voc07`` averages precision over 11 recall levels, and ``voc12`` over all.
        iou_threshold: The minimum IoU of a true positive.
    """

    def __init__(self, protocol: str = "voc07", iou_threshold: float = voc.IOU_THRESHOLD) -> None:
        validate_protocol(protocol, voc.PROTOCOLS)
        super().__init__(collect_device=_COLLECT_DEVICE, prefix=protocol)
        self.protocol, self.iou_threshold = protocol, iou_threshold

    def match(self, sample: dict) -> voc.Matches:
        """Match the detections of one data sample to its ground truth."""
        return voc.match_ground_truth(
            extract_ground_truth(sample), extract_detections(sample), self.iou_threshold
        )

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [tuple(self.match(sample)) for sample in data_samples]

    def compute_metrics(self, results: list) -> dict[str, float]:
        class_aps = voc.compute_class_aps(results, self.protocol)
        return summarize_aps(class_aps, self.dataset_meta["classes"])


@METRICS.register_module()
class DetectionCollector(BaseMetric):
    """Computes no metric, and keeps the inputs of the latest evaluation on rank 0.

    Attributes:
        ground_truths: One for each image.
        detections: One for each image, named by its path.
    """

    default_prefix = ""  # A subclass's keys may have several prefixes.

    def __init__(self) -> None:
        super().__init__(collect_device=_COLLECT_DEVICE)
        self.ground_truths: list[GroundTruth] = []
        self.detections: list[ImageDetections] = []

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        # Plain tuples, because mmengine cannot rebuild a named tuple when it gathers results.
        self.results += [
            (tuple(extract_ground_truth(sample)), tuple(extract_detections(sample)))
            for sample in data_samples
        ]

    def compute_metrics(self, results: list) -> dict[str, float]:
        self.ground_truths = [GroundTruth(*fields) for fields, _ in results]
        self.detections = [ImageDetections(*fields) for _, fields in results]
        return {}


@METRICS.register_module()
class COCOMeanAP(DetectionCollector):
    """Computes ``coco/mAP``, ``coco/AP/CLASS``, ``coco/AP50``, ``coco/AP small`` and so on."""

    def compute_metrics(self, results: list) -> dict[str, float]:
        super().compute_metrics(results)
        classes = self.dataset_meta["classes"]
        return prefix_metrics(
            "coco", evaluate_detections(self.ground_truths, self.detections, classes, "coco")
        )


@METRICS.register_module()
class DetectionSummary(COCOMeanAP):
    """Computes the metrics of ``COCOMeanAP``, and the score threshold with the highest F1.

    The latter is ``best_f1/threshold``, with ``best_f1/precision``, ``best_f1/recall`` and
    ``best_f1/F1`` at an IoU threshold of 0.5.
    """

    def compute_metrics(self, results: list) -> dict[str, float]:
        metrics = super().compute_metrics(results)
        best = find_best_threshold(voc.match_dataset(self.ground_truths, self.detections))
        return metrics | prefix_metrics(BEST_THRESHOLD_PREFIX, best)


def add_summary_metric(evaluators: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[Any]:
    """Add ``DetectionSummary`` to a config's ``test_evaluator`` or ``val_evaluator``.

    Args:
        evaluators: The config of one metric, or a list of them.

    Returns:
        A new list. The summary replaces ``COCOMeanAP``, whose keys it has, or else comes last.
    """
    summary = {"type": DetectionSummary.__name__}
    replaced_types = (COCOMeanAP.__name__, DetectionSummary.__name__)
    configs = [
        summary if str(config.get("type")).rpartition(".")[2] in replaced_types else config
        for config in ([evaluators] if isinstance(evaluators, Mapping) else evaluators)
    ]
    return configs if summary in configs else [*configs, summary]


@METRICS.register_module()
class DetectionsFile(BaseMetric):
    """Writes all detections to ``path``, with image names relative to their common directory."""

    def __init__(self, path: str) -> None:
        super().__init__(collect_device=_COLLECT_DEVICE, prefix="detections")
        self.path = Path(path)
        require_replaceable(self.path)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [tuple(extract_detections(sample)) for sample in data_samples]

    def compute_metrics(self, results: list) -> dict[str, float]:
        names = compute_relative_names([result[0] for result in results])
        images = [
            ImageDetections(name, *result[1:]) for name, result in zip(names, results, strict=True)
        ]
        write_detections(self.path, images, self.dataset_meta["classes"])
        return {}
