"""Validation and test loops that detect in tiles, as ``mmsan detect`` does."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmdet.structures import SampleList
from mmengine.runner import TestLoop, ValLoop
from mmengine.structures import InstanceData

from mmsan.datasets.images import read_image
from mmsan.inference.building import get_batch_size, remove_annotation_loaders
from mmsan.inference.detector import Detector
from mmsan.inference.sources import Frame


class _TiledLoop:
    """Cuts whole images by the config's ``tile``, and runs the stage's pipeline on each tile."""

    stage: str
    runner: Any
    evaluator: Any

    @cached_property
    def _detector(self) -> Detector:
        model, cfg = self.runner.detector, self.runner.cfg
        _, *steps = cfg[f"{self.stage}_dataloader"].dataset.pipeline  # Step 0 reads the file.
        batch_size = get_batch_size(model, self.runner.device)
        detector = Detector(model, (), remove_annotation_loaders(steps), (), batch_size)
        detector.tile = cfg.tile
        return detector

    def predict_batch(self, data_batch: dict) -> SampleList:
        """Return the batch's samples with ``pred_instances``. Its resized images are not used."""
        samples = data_batch["data_samples"]
        frames = (Frame(read_image(Path(sample.img_path))) for sample in samples)
        for sample, (_, detections, _) in zip(samples, self._detector.predict(frames), strict=True):
            sample.pred_instances = InstanceData(
                bboxes=torch.as_tensor(detections.boxes),
                scores=torch.as_tensor(detections.scores),
                labels=torch.as_tensor(detections.labels),
            )
        return samples

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: dict) -> None:
        arguments = {"batch_idx": idx, "data_batch": data_batch}
        self.runner.call_hook(f"before_{self.stage}_iter", **arguments)
        outputs = self.predict_batch(data_batch)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook(f"after_{self.stage}_iter", **arguments, outputs=outputs)


@LOOPS.register_module()
class TiledValLoop(_TiledLoop, ValLoop):
    stage = "val"


@LOOPS.register_module()
class TiledTestLoop(_TiledLoop, TestLoop):
    stage = "test"
