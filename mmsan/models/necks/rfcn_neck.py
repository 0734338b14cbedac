"""R-FCN's feature extraction layer."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmsan.models.backbones.layout import FeatureLayout
from mmsan.utils.errors import UserError


class MeanCentering(nn.Module):
    """Subtracts each channel's mean, measured over the first iterations and then fixed."""

    MEASURED_ITERATIONS = 500
    uses_collectives = True
    mean: Tensor
    steps: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            batch_mean = maps.detach().float().mean(dim=(0, 2, 3))
            all_reduce(batch_mean, op="mean")
            self.steps += 1
            self.mean.lerp_(batch_mean, (self.steps <= self.MEASURED_ITERATIONS) / self.steps)
        return maps - self.mean[:, None, None]


@MODELS.register_module()
class RFCNNeck(BaseModule):
    """(res4, res5) -> (a 1x1 conv and ReLU of res5, res4).

    These are the backbone's last two maps. mmdet's RoI heads read the first output, and
    ``Res4RPNHead`` reads the last.

    Args:
        in_channels: Of each of the backbone's maps, or of res5 alone if res4 has half as many.
        centre: Give both maps a mean of zero first. A frozen ResNet's features are all positive
            and stay so, which makes the new layers slow to train.
    """

    def __init__(
        self, in_channels: int | Sequence[int], out_channels: int, centre: bool = False
    ) -> None:
        super().__init__(init_cfg={"type": "Normal", "layer": "Conv2d", "std": 0.01})
        if isinstance(in_channels, int):
            in_channels = (in_channels // 2, in_channels)
        if len(in_channels) < 2:
            raise UserError("RFCNNeck needs two maps: give the backbone two out_indices.")
        self.centre_res4 = MeanCentering(in_channels[-2]) if centre else nn.Identity()
        self.centre_res5 = MeanCentering(in_channels[-1]) if centre else nn.Identity()
        self.conv = nn.Conv2d(in_channels[-1], out_channels, 1)

    def compute_layout(self, inputs: FeatureLayout) -> FeatureLayout:
        channels = (self.conv.out_channels, inputs.channels[-2])
        return FeatureLayout(channels, (inputs.strides[-1], inputs.strides[-2]))

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.conv(self.centre_res5(stages[-1])).relu_(), self.centre_res4(stages[-2])
