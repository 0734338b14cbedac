"""The channels and strides of the maps that a backbone or a neck gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PROBE_SIZE = 448  # A multiple of every usual stride: 14, and the powers of two up to 64.


class FeatureLayout(NamedTuple):
    """One entry for each map. A stride is input pixels per cell."""

    channels: Sequence[int]
    strides: Sequence[float]


def get_backbone_layout(backbone: nn.Module) -> FeatureLayout:
    """Return the backbone's ``layout`` attribute or, if it has none, run it once to find out."""
    layout: Any = getattr(backbone, "layout", None)
    return layout or _probe_layout(backbone, torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))


def get_neck_layout(neck: Any, inputs: FeatureLayout) -> FeatureLayout:
    """Return the neck's ``compute_layout(inputs)`` or, if it has none, run it once to find out."""
    if hasattr(neck, "compute_layout"):
        return neck.compute_layout(inputs)
    sides = [int(_PROBE_SIZE / stride) for stride in inputs.strides]
    maps = [torch.zeros(1, c, side, side) for c, side in zip(inputs.channels, sides, strict=True)]
    return _probe_layout(neck, tuple(maps))


@torch.no_grad()
def _probe_layout(module: nn.Module, inputs: Tensor | tuple[Tensor, ...]) -> FeatureLayout:
    module.eval()  # mmdet's backbones return None from this.
    maps = module(inputs)
    module.train()
    return FeatureLayout(
        [level.shape[1] for level in maps], [round(_PROBE_SIZE / level.shape[3]) for level in maps]
    )
