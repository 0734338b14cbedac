"""Turning a loader's batch into the network's input, without stalling the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor


@MODELS.register_module()
class BatchDataPreprocessor(DetDataPreprocessor):
    """mmdet's preprocessor for ``RFCN``: it pads first, and then normalizes the batch at once.

    Images are copied asynchronously. The samples stay on the host, since ``RFCN`` sends their
    ground truth as one padded tensor.

    Args:
        train_scales: In training, each batch is resized by a random one of these factors.
        **kwargs: Those of mmdet's ``DetDataPreprocessor``.
    """

    def __init__(self, train_scales: Sequence[float] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.train_scales = train_scales

    def forward(self, data: dict, training: bool = False) -> dict:
        if self.batch_augments or not self._enable_normalize:
            return super().forward(data, training)
        images, samples = data["inputs"], data.get("data_samples")
        padded_shapes = [self._round_up(image.shape[1:]) for image in images]
        batch = self._stack(images, [max(sides) for sides in zip(*padded_shapes, strict=True)])
        for sample, shape in zip(samples or (), padded_shapes, strict=False):
            sample.set_metainfo({"batch_input_shape": tuple(batch.shape[2:]), "pad_shape": shape})
            for instances in filter(None, map(sample.get, ("gt_instances", "ignored_instances"))):
                instances.bboxes = get_box_tensor(instances.bboxes)
        if training and self.train_scales:
            batch = self._resize_randomly(batch, samples)
        return {"inputs": batch, "data_samples": samples}

    def _round_up(self, shape: Sequence[float]) -> tuple[int, ...]:
        divisor = self.pad_size_divisor
        return tuple(math.ceil(side / divisor) * divisor for side in shape)

    def _stack(self, images: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """B images of (3, h, w) -> (B, 3, H, W) normalized, with the channels last."""
        mean, std = self.mean, self.std
        if self._channel_conversion:
            mean, std = mean.flip(0), std.flip(0)
        batch = torch.empty(len(images), 3, *shape, device=self.device)
        batch.copy_(mean + self.pad_value * std)
        for target, image in zip(batch, images, strict=True):
            target[:, : image.shape[1], : image.shape[2]] = image.to(self.device, non_blocking=True)
        batch.sub_(mean).div_(std)
        batch = batch.flip(1) if self._channel_conversion else batch
        return batch.contiguous(memory_format=torch.channels_last)

    def _resize_randomly(self, batch: Tensor, samples: SampleList) -> Tensor:
        scale = self.train_scales[int(torch.randint(len(self.train_scales), (), device="cpu"))]
        shape = self._round_up([round(side * scale) for side in batch.shape[2:]])
        y_factor, x_factor = (new / old for new, old in zip(shape, batch.shape[2:], strict=True))
        box_factors = torch.tensor([x_factor, y_factor] * 2, device="cpu")
        for sample in samples:
            shapes = {
                key: (round(sample.get(key)[0] * y_factor), round(sample.get(key)[1] * x_factor))
                for key in ("img_shape", "pad_shape", "batch_input_shape")
            }
            sample.set_metainfo(shapes)
            for instances in filter(None, map(sample.get, ("gt_instances", "ignored_instances"))):
                instances.bboxes = instances.bboxes * box_factors
        return F.interpolate(batch, shape, mode="bilinear", antialias=scale < 0.75)
