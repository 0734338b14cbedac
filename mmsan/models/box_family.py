"""The default model family: any MMDetection detector that is trained on boxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsan.checkpoint.io import Checkpoint
from mmsan.config.box_data import configure_box_testing, configure_box_training
from mmsan.config.family import ModelFamily, register_family, reject_options
from mmsan.deploy.onnx_file import ExportSpec
from mmsan.deploy.runtime import ExportedModel
from mmsan.inference.box_detector import FAMILY_NAME, configure_box_detector, open_box_export
from mmsan.inference.detector import Detector
from mmsan.models.export_graph import build_detector_spec


@register_family
class BoxDetectorFamily(ModelFamily):
    """Matches every model, so it applies wherever no later family does."""

    def matches(self, model_config: Mapping[str, Any]) -> bool:
        return True

    def configure_training(self, cfg: Config, data: Path | None, **options: Any) -> Config:
        reject_options(options, FAMILY_NAME)
        return configure_box_training(cfg, data)

    def configure_testing(
        self, cfg: Config, data: Path | None, checkpoint: Checkpoint, out: Path | None
    ) -> Config:
        return configure_box_testing(cfg, data, checkpoint)

    def configure_detector(
        self, detectors: Sequence[Detector], threshold: float | None, **options: Any
    ) -> Detector:
        return configure_box_detector(detectors, threshold, **options)

    def build_export_spec(self, detector: Detector, checkpoint: Checkpoint) -> ExportSpec:
        return build_detector_spec(detector.model, detector.steps)

    def open_export(self, exported: ExportedModel, source: str) -> Detector | None:
        return open_box_export(exported)
