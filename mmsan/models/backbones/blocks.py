"""mmdet's residual blocks, with their convs run through ``apply_conv``."""

from typing import Any

from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from torch import Tensor

from mmsan.models.layers.fast_conv import apply_conv, has_fast_path


def _compute_shortcut(block: Any, maps: Tensor) -> Tensor:
    if block.downsample is None:
        return maps
    if len(block.downsample) != 2:
        return block.downsample(maps)
    return apply_conv(block.downsample[0], maps, block.downsample[1])


class FastBasicBlock(BasicBlock):
    def forward(self, maps: Tensor) -> Tensor:
        if self.with_cp or not has_fast_path(maps):
            return super().forward(maps)
        hidden = apply_conv(self.conv1, maps, self.norm1).relu_()
        return (
            apply_conv(self.conv2, hidden, self.norm2).add_(_compute_shortcut(self, maps)).relu_()
        )


class FastBottleneck(Bottleneck):
    def forward(self, maps: Tensor) -> Tensor:
        if self.with_cp or self.with_plugins or not has_fast_path(maps):
            return super().forward(maps)
        hidden = apply_conv(self.conv1, maps, self.norm1).relu_()
        hidden = apply_conv(self.conv2, hidden, self.norm2).relu_()
        return (
            apply_conv(self.conv3, hidden, self.norm3).add_(_compute_shortcut(self, maps)).relu_()
        )
