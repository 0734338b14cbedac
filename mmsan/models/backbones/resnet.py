"""ResNet with checked ImageNet weights, and as R-FCN uses it."""

import math
from typing import Any

import torch
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.registry import MODELS
from torch import Tensor

from mmsan.checkpoint.pretrained import read_pretrained_weights
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.models.backbones.blocks import FastBasicBlock, FastBottleneck
from mmsan.models.backbones.cache import FeatureCache
from mmsan.models.backbones.layout import FeatureLayout
from mmsan.models.layers.deformable_conv import DeformableConv
from mmsan.models.layers.fast_conv import has_fast_path
from mmsan.utils.errors import UserError

_FAST_BLOCKS = {BasicBlock: FastBasicBlock, Bottleneck: FastBottleneck}


@MODELS.register_module()
class ImageNetResNet(ResNet):
    """mmdet's ResNet, which starts from all of its ImageNet weights or fails.

    Args:
        weights: ImageNet weights to start training from, as a Hugging Face repository or a file.
            ``None`` gives a random initialization.
        feature_cache: A directory that keeps the features of every input. For a frozen backbone.
        **kwargs: Those of mmdet's ``ResNet``.
    """

    def __init__(
        self, depth: int, weights: str | None, feature_cache: str | None = None, **kwargs: Any
    ) -> None:
        if kwargs.get("init_cfg") or kwargs.get("pretrained"):
            # mmengine's loader only logs the keys that do not fit.
            raise UserError(
                f"{type(self).__name__} takes its pretrained weights as weights=..., not in "
                "init_cfg or pretrained."
            )
        super().__init__(depth, **kwargs)
        self.weights = weights
        if feature_cache is not None and self.frozen_stages < self.num_stages:
            raise UserError(
                f"feature_cache needs a frozen backbone: set frozen_stages={self.num_stages}."
            )
        self.cache = None if feature_cache is None else FeatureCache(feature_cache)
        for block in self.modules():  # Not earlier: mmdet initializes blocks by their exact class.
            block.__class__ = _FAST_BLOCKS.get(type(block), type(block))

    @property
    def layout(self) -> FeatureLayout:
        channels = [self.base_channels * 2**i * self.block.expansion for i in self.out_indices]
        return FeatureLayout(
            channels, [4 * math.prod(self.strides[: i + 1]) for i in self.out_indices]
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.cache is not None and len(images):
            return self.cache(self, self._compute_stages, images)
        return self._compute_stages(images)

    def _compute_stages(self, images: Tensor) -> tuple[Tensor, ...]:
        if has_fast_path(images):
            images = images.contiguous(memory_format=torch.channels_last)
        return super().forward(images)

    def init_weights(self) -> None:
        # ImageNet has no offsets, and mmdet's initialization would overwrite their zeros.
        offsets = {
            key: tensor.new_zeros(tensor.shape)
            for key, tensor in self.state_dict().items()
            if ".conv_offset." in key
        }
        if self.weights is None:
            super().init_weights()
            self.load_state_dict(offsets, strict=False)
            return
        hint = (
            f"Set model.backbone.weights to ResNet-{self.depth} weights with torchvision's names."
        )
        load_weights_strictly(
            self, offsets | read_pretrained_weights(self.weights), self.weights, hint
        )
        self._is_init = True


@MODELS.register_module()
class DilatedResNet(ImageNetResNet):
    """Gives res4 and res5, both at stride 16: res5 trades its stride for a dilation of 2.

    Args:
        deform_groups: Above 0, each block of res5 has a deformable 3x3 conv, with this many
            groups of offsets.
    """

    def __init__(
        self, depth: int, weights: str | None, deform_groups: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(
            depth,
            weights,
            strides=(1, 2, 2, 1),
            dilations=(1, 1, 1, 2),
            out_indices=(2, 3),
            **kwargs,
        )
        for block in self.layer4:
            if isinstance(block, BasicBlock):  # mmdet dilates only the first of its two convs.
                block.conv2.dilation = block.conv2.padding = (2, 2)
            if deform_groups:
                block.conv2 = DeformableConv(block.conv2.in_channels, 2, deform_groups)
        self._freeze_stages()
