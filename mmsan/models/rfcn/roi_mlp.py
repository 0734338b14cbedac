"""A class-agnostic correction to R-FCN's votes. It is not in the papers.

Shapes: B images with M maps each, C channels, H x W cells, R RoIs of an image, k x k bins.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mmsan.ops.axes import split_axis
from mmsan.ops.separable_psroi import pool_separably

_MIN_SIDE = 0.1  # Cells. Keeps the logarithm of a padding row finite.
_MEAN_LOG_SIDE, _LOG_SIDE_GAIN = 2.0, 0.3


class RoIMLP(nn.Module):
    """Predicts one logit for all classes, and a box delta, from a RoI's bins and its size.

    Votes are linear in the bins, so they cannot tell one object from two that stand side by side,
    or from a part of one. The output layer starts at zero, and so changes no trained detector.

    Args:
        bin_count: Bins along a side, k.
        stride: Input pixels per cell.
        bin_channels: The features are projected to this many channels before they are pooled.
        hidden_channels: Of both hidden layers.
        context: The pooled region is larger than the RoI by this fraction of its sides.
    """

    def __init__(
        self,
        in_channels: int,
        bin_count: int,
        stride: float,
        sampling_ratio: int,
        bin_channels: int = 32,
        hidden_channels: int = 256,
        context: float = 0.5,
    ) -> None:
        super().__init__()
        self.bin_count, self.stride, self.sampling_ratio = bin_count, stride, sampling_ratio
        self.context = context
        self.projection = nn.Linear(in_channels, bin_channels)
        self.bin_embedding = nn.Linear(bin_count**2 * bin_channels, hidden_channels)
        self.size_embedding = nn.Linear(2, hidden_channels)
        self.hidden = nn.Sequential(
            nn.LayerNorm(hidden_channels),
            nn.ReLU(),
            nn.Linear(hidden_channels, hidden_channels),
            nn.LayerNorm(hidden_channels),
            nn.ReLU(),
        )
        self.output = nn.Linear(hidden_channels, 5)
        self._zero_output()

    def _zero_output(self) -> None:
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def project(self, features: Tensor, batch_size: int) -> Tensor:
        """(B*M, C, H, W) -> (B, M, W, H, ``bin_channels``), for any number of ``forward`` calls."""
        cells = self.projection(features.permute(0, 2, 3, 1)).transpose(1, 2).contiguous()
        return split_axis(cells, 0, batch_size, -1)

    def forward(self, cells: Tensor, boxes: Tensor, map_indices: Tensor | None) -> Tensor:
        """(B, R, 4) boxes and their (B, R) indices into M -> (B, R, 5): a logit and four deltas."""
        boxes = boxes.detach() / self.stride
        sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=_MIN_SIDE)
        regions = boxes + torch.cat([-sides, sides], dim=-1) * (self.context / 2)
        bins = pool_separably(cells, regions, map_indices, self.bin_count, self.sampling_ratio)
        sizes = self.size_embedding(sides.log() - _MEAN_LOG_SIDE) * _LOG_SIDE_GAIN
        return self.output(self.hidden(self.bin_embedding(bins.flatten(2)) + sizes)).float()

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        """A head that was trained without this module predicts the same with it."""
        if not any(key.startswith(prefix) for key in state):
            self._zero_output()
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *args)
