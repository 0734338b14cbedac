"""A neck that merges several stages of any backbone into one map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmsan.models.backbones.layout import FeatureLayout
from mmsan.models.layers.fast_conv import apply_conv


@MODELS.register_module()
class FusionNeck(BaseModule):
    """Normalizes and concatenates the stages, projects them, and applies residual 3x3 convs.

    The one output, which is never negative, serves both the RPN and the RoI head.

    Args:
        in_channels: Of each stage. Later stages are resized to the first one's cells.
        num_convs: Residual 3x3 convs after the projection.
        upsample: The projection gives 2x2 cells for each cell, which halves the stride.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        num_convs: int = 1,
        upsample: bool = False,
    ) -> None:
        super().__init__()
        self.out_channels, self.factor = out_channels, 2 if upsample else 1
        self.projection = nn.Linear(sum(in_channels), out_channels * self.factor**2)
        self.norms = nn.ModuleList(nn.LayerNorm(out_channels) for _ in range(num_convs))
        self.convs = nn.ModuleList(
            nn.Conv2d(out_channels, out_channels, 3, padding=1) for _ in range(num_convs)
        )
        self.output_norm = nn.LayerNorm(out_channels)

    def compute_layout(self, inputs: FeatureLayout) -> FeatureLayout:
        stride, remainder = divmod(inputs.strides[0], self.factor)
        return FeatureLayout([self.out_channels], [stride + remainder / 2 if remainder else stride])

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor]:
        first, *later = stages
        resized = [
            stage
            if stage.shape[2:] == first.shape[2:]
            else F.interpolate(stage, first.shape[2:], mode="bilinear")
            for stage in later
        ]
        normalized = [F.layer_norm(_to_cells(x), (x.shape[1],)) for x in (first, *resized)]
        cells = self.projection(torch.cat(normalized, dim=-1))
        if self.factor > 1:
            cells = _to_cells(F.pixel_shuffle(_to_maps(cells), self.factor))
        for norm, conv in zip(self.norms, self.convs, strict=True):
            cells = cells + _to_cells(apply_conv(conv, _to_maps(norm(cells).relu())))
        return (_to_maps(self.output_norm(cells).relu()),)


def _to_cells(maps: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H, W, C)."""
    return maps.permute(0, 2, 3, 1)


def _to_maps(cells: Tensor) -> Tensor:
    return cells.permute(0, 3, 1, 2)
