"""The hook that logs the training loss function on the validation set."""

import copy
import math
from statistics import fmean
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import scale_boxes
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer

from mmsan.engine.runner import Runner


@HOOKS.register_module()
class ValidationLossHook(Hook):
    """Logs ``val_loss``, the mean loss in evaluation mode over evenly spaced validation batches.

    Args:
        max_batches: Each costs another forward pass. 0 disables the hook.
    """

    priority = "ABOVE_NORMAL"  # Before the hooks that log and plot the value.

    def __init__(self, max_batches: int = 16) -> None:
        self.max_batches = max_batches

    def before_val_epoch(self, runner: Runner) -> None:
        self._losses: list[float] = []
        self._stride = math.ceil(len(runner.val_dataloader) / max(self.max_batches, 1))
        pipeline = runner.cfg.val_dataloader.dataset.get("pipeline", ())
        types = " ".join(str(transform["type"]) for transform in pipeline)
        has_masks = getattr(runner.detector, "with_mask", False)
        # With tiles, the loader's resized images are not what the model is trained on.
        if "LoadAnnotations" not in types or has_masks or runner.cfg.get("tile"):
            self.max_batches = 0
        self._has_unscaled_boxes = "Resize" not in types.partition("LoadAnnotations")[2]

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: dict, **_: Any) -> None:
        if not self.max_batches or batch_idx % self._stride:
            return
        samples = copy.deepcopy(data_batch["data_samples"])
        if self._has_unscaled_boxes:
            samples = list(map(_scale_ground_truth, samples))
        model: Any = runner.detector
        torch.manual_seed(batch_idx)  # The same sampling at each evaluation.
        try:
            batch = model.data_preprocessor({**data_batch, "data_samples": samples}, False)
            self._losses.append(float(model.parse_losses(model(**batch, mode="loss"))[0]))
        except (AssertionError, AttributeError, KeyError, TypeError) as error:
            # Some upstream detectors, such as DINO, compute a loss only in training mode.
            runner.logger.warning(f"This model has no validation loss: {error!r}")
            self.max_batches = 0

    def after_val_epoch(self, runner: Runner, **_: Any) -> None:
        runner.message_hub.log_scalars.pop(
            "val/val_loss", None
        )  # The logger would average over them.
        if self._losses and math.isfinite(loss := fmean(self._losses)):
            runner.message_hub.log_scalars["val/val_loss"] = HistoryBuffer([loss], [1])


def _scale_ground_truth(sample: DetDataSample) -> DetDataSample:
    for key in ("gt_instances", "ignored_instances"):
        if key in sample and "bboxes" in (instances := sample.get(key)):
            instances.bboxes = scale_boxes(instances.bboxes, sample.get("scale_factor", (1, 1)))
    return sample
