"""How generic code configures, loads and exports a DisCNN."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image
from torch import Tensor, nn

from mmsan.checkpoint.io import Checkpoint
from mmsan.checkpoint.stored_config import register_local_config_keys, validate_config_types
from mmsan.config.family import ModelFamily, register_family, reject_options
from mmsan.datasets.image_labels import has_test_split
from mmsan.deploy.onnx_file import ExportSpec
from mmsan.deploy.runtime import ExportedModel
from mmsan.inference.building import build_model
from mmsan.inference.detector import Detector
from mmsan.models.discnn.crops import PATCH_SIZE, STRIDE
from mmsan.models.discnn.data.config import configure_one_class_data
from mmsan.models.discnn.detector import DisCNNDetector, DisCNNGroup
from mmsan.models.discnn.network import DisCNN
from mmsan.models.discnn.scoring import SeparateScorer, SharedNetwork
from mmsan.models.discnn.windows import Tile
from mmsan.structures.annotations import get_unique_classes
from mmsan.utils.errors import UserError

_CALIBRATION_STRIDE = 16  # int8 calibration uses every 16th window of an image.

register_local_config_keys("hard_negatives", "pseudo_box_file", "test_plot")


class ExportedNetwork(nn.Module):
    """An exported graph with the interface of DisCNN's network."""

    def __init__(self, exported: ExportedModel) -> None:
        super().__init__()
        self.exported = exported
        # The scorers read the device from the first parameter.
        self.device_marker = nn.Parameter(torch.zeros(0), requires_grad=False)

    def forward(self, patches: Tensor) -> Tensor:
        return torch.as_tensor(self.exported.run(patches.float().numpy())[0])


def _create_exported_scorer(network: nn.Module) -> Callable[[Tile], Tensor]:
    """The scorer stage for an exported ``SharedNetwork``, which scores a tile's whole grid."""

    def score_tile(tile: Tile) -> Tensor:
        outputs = network(torch.from_numpy(tile.pixels).permute(2, 0, 1)[None])
        grid = outputs.unflatten(0, ((len(tile.pixels) - PATCH_SIZE) // STRIDE + 1, -1))
        return grid[tile.rows[:, None] // STRIDE, tile.columns // STRIDE].flatten(0, 1)

    return score_tile


@register_family
class DisCNNFamily(ModelFamily):
    """One-class detectors that train on image-level labels and detect by sliding windows."""

    def matches(self, model_config: Mapping[str, Any]) -> bool:
        return "windows" in (model_config.get("test_cfg") or {})

    def configure_training(self, cfg: Config, data: Path | None, **options: Any) -> Config:
        return configure_one_class_data(cfg, "train", data, **options)

    def configure_testing(
        self, cfg: Config, data: Path | None, checkpoint: Checkpoint, out: Path | None
    ) -> Config:
        cfg = configure_one_class_data(cfg, "test", data, checkpoint.classes[0])
        if out is not None and "calibration" in cfg.default_hooks:
            cfg.default_hooks.calibration.test_plot = str(out.with_suffix(".lengths.png"))
        return cfg

    def can_test(self, data: Path) -> bool:
        return has_test_split(data)

    def configure_detector(
        self,
        detectors: Sequence[Detector],
        threshold: float | None,
        windows: Sequence[float] | None = None,
        **options: Any,
    ) -> Detector:
        reject_options(options, "a DisCNN")
        models = [detector.model for detector in detectors]
        classes = [detector.classes[0] for detector in detectors]
        if not all(isinstance(model, DisCNNDetector) for model in models):
            raise UserError("A DisCNN cannot be combined with another kind of model.")
        if len(get_unique_classes(classes)) < len(classes):
            raise UserError(f"Expected one model for each class, got {', '.join(classes)}.")
        if len({repr(detector.steps) for detector in detectors}) > 1:
            raise UserError("These DisCNNs have different test pipelines. Run them separately.")
        for model in models:
            if threshold is not None:
                model.threshold.fill_(threshold)
            if windows is not None:
                max_size, min_size = windows
                model.windows = replace(
                    model.windows, max_size=max_size, min_size=min_size, min_share=0
                )
        return Detector(
            models[0] if len(models) == 1 else DisCNNGroup(models),
            classes,
            detectors[0].steps,
            [model.threshold.item() for model in models],
        )

    def build_export_spec(self, detector: Detector, checkpoint: Checkpoint) -> ExportSpec:
        model = detector.model

        def generate_inputs(image: np.ndarray) -> Iterator[np.ndarray]:
            for tile, _ in model.windows(Image.fromarray(image)):
                patches = tile.extract_patches()[::_CALIBRATION_STRIDE]
                yield patches.transpose(0, 3, 1, 2).astype(np.float32)

        is_shared = isinstance(model.backbone, DisCNN) and type(model.scorer) is not SeparateScorer
        settings = {
            "model": (checkpoint.config or {})["model"],
            "steps": detector.steps,
            "threshold": model.threshold.item(),
            "shared": is_shared,
        }
        if is_shared:
            network = SharedNetwork(model.backbone, is_exported=True).eval()
            example = torch.zeros(2, 3, PATCH_SIZE + 2 * STRIDE, PATCH_SIZE + 4 * STRIDE)
            axes = {"patches": {0: "count", 2: "height", 3: "width"}, "outputs": {0: "windows"}}
        else:
            network, example = model.backbone, torch.zeros(2, 3, PATCH_SIZE, PATCH_SIZE)
            axes = {"patches": {0: "count"}, "outputs": {0: "count"}}
        return ExportSpec(network, example, axes, {"discnn": settings}, generate_inputs)

    def open_export(self, exported: ExportedModel, source: str) -> Detector | None:
        match exported.metadata.get("discnn"):
            case {"model": dict(config), "steps": list(steps), "threshold": float(threshold)}:
                config, steps = validate_config_types([config, steps], source)
                model = build_model(config).eval()
                model.backbone = ExportedNetwork(exported)
                is_shared = exported.metadata["discnn"].get("shared")
                model.scorer = _create_exported_scorer if is_shared else SeparateScorer()
                model.threshold.fill_(threshold)
                return Detector(model, exported.classes, steps, [threshold])
        return None
