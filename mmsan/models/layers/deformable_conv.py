"""The deformable 3x3 conv of Deformable R-FCN's res5."""

from mmengine.model import constant_init
from torch import Tensor, nn

from mmsan.models.layers.fast_conv import apply_conv
from mmsan.ops import deform_conv2d
from mmsan.utils.errors import UserError


class DeformableConv(nn.Module):
    """A 3x3 conv that learns where to sample. Its tensors have the names of mmcv's ``DCN``."""

    def __init__(self, channels: int, dilation: int, deform_groups: int) -> None:
        if deform_groups < 1 or channels % deform_groups:
            raise UserError(f"deform_groups must divide {channels} channels, got {deform_groups}.")
        super().__init__()
        self.dilation = dilation
        self.weight = nn.Conv2d(channels, channels, 3).weight
        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        self.conv_offset = nn.Conv2d(channels, deform_groups * 18, 3, 1, dilation, dilation)
        constant_init(self.conv_offset, 0)

    def forward(self, maps: Tensor) -> Tensor:
        offset = apply_conv(self.conv_offset, maps)
        return deform_conv2d(maps, offset, self.weight, None, 1, self.dilation, self.dilation)
