"""SAN's branches, and the routing of RoIs to them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from mmsan.models.san.partitions import PAPER_SIZES, SANSizes
from mmsan.ops.boxes import compute_areas
from mmsan.utils.errors import UserError

AUTO = "auto"
SIZES_KEY, _HALVED_KEY = "sizes", "halved"


def assign_branches(boxes: Tensor, bounds: Sequence[float]) -> Tensor:
    """(..., 4) boxes -> (...) index of the range that each one's size, sqrt(w * h), falls in.

    As in the paper, the outermost ranges are closed: (0, 160], (160, 288), [288, inf). So a size
    on the first bound goes below it, and a size on any later bound goes above.
    """
    areas = compute_areas(boxes.float())
    indices = torch.zeros_like(areas, dtype=torch.long)
    for position, bound in enumerate(bounds):
        indices = indices + (areas >= bound**2 if position else areas > bound**2).long()
    return indices


class ScaleBranches(nn.ModuleList):
    """One 1x1 conv for each range of size. RoIs are (R, 5): image index and corners.

    Every branch runs on every call, so that each has a gradient on every process.

    Two entries of its state dict exist only where they apply. ``sizes`` holds partitions and a
    reference size that came from data. ``halved`` marks branches that were added to a trained
    detector: they start as identities, so half of feature + branch(feature) is the feature.
    """

    def __init__(
        self,
        channels: int,
        partitions: Sequence[float] | str,
        reference_size: int | str,
        init: str,
        relu: bool,
    ) -> None:
        # Until there is data, `auto` has the paper's sizes.
        bounds: Any = PAPER_SIZES.partitions if partitions == AUTO else partitions
        size: Any = PAPER_SIZES.reference_size if reference_size == AUTO else reference_size
        bounds = tuple(bounds) if isinstance(bounds, list | tuple) else (bounds,)
        is_numeric = all(isinstance(bound, int | float) for bound in bounds)
        if not is_numeric or not all(low < high for low, high in pairwise([0, *bounds, math.inf])):
            raise UserError(
                "partitions must be increasing sizes, such as (160, 288), or 'auto', "
                f"got {partitions}."
            )
        if not isinstance(size, int) or size < 1:
            raise UserError(f"reference_size must be a positive integer or 'auto', got {size!r}.")
        if init not in ("identity", "gaussian"):
            raise UserError(f"branch_init must be 'identity' or 'gaussian', got {init!r}.")
        # No random numbers are consumed, so one seed initializes a baseline's layers the same way.
        with torch.random.fork_rng(devices=[]):
            super().__init__(nn.Conv2d(channels, channels, 1) for _ in range(len(bounds) + 1))
        self.partitions: tuple[float, ...] = bounds
        self.reference_size, self.relu = size, relu
        self._is_auto = (partitions == AUTO, reference_size == AUTO)
        self._has_derived_sizes = self._is_halved = False
        self._initialize(init)

    def _initialize(self, init: str) -> None:
        for conv in self:
            weight, bias = cast(Tensor, conv.weight), cast(Tensor, conv.bias)
            if init == "identity":
                nn.init.eye_(weight[:, :, 0, 0])
            else:
                nn.init.normal_(weight, std=0.01)
            nn.init.zeros_(bias)

    @property
    def awaits_sizes(self) -> bool:
        return any(self._is_auto) and not self._has_derived_sizes

    def use_sizes(self, sizes: SANSizes) -> None:
        """Replace whichever settings are ``auto``."""
        if self._is_auto[0]:
            self.partitions = sizes.partitions
        if self._is_auto[1]:
            self.reference_size = sizes.reference_size
        self._has_derived_sizes = True

    def require_sizes(self) -> None:
        if self.awaits_sizes:
            raise UserError(
                "Only `mmsan train` derives SAN's 'auto' sizes from the data. For another runner, "
                "set partitions and reference_size to what `mmsan analyze scales` suggests."
            )

    def make_transparent(self) -> None:
        """Make feature + branch(feature) equal the feature, which a trained box head expects."""
        self._initialize("identity")
        self._is_halved = True

    def forward(self, features: Tensor) -> Tensor:
        """(N, C, H, W) -> (N, branches, C, H, W)."""
        return self._activate(torch.stack([conv(features) for conv in self], dim=1))

    def route(self, features: Tensor, rois: Tensor) -> Tensor:
        """(R, C, h, w) features, each through its RoI's branch."""
        rows = torch.arange(len(rois), device=rois.device)
        return self(features)[rows, assign_branches(rois[:, 1:], self.partitions)]

    def merge_maps(self, maps: Tensor) -> Tensor:
        """(B, C, H, W) -> (B*branches, C, H, W): each image, merged with each branch of it."""
        merged = [self._merge(maps, self._activate(conv(maps))) for conv in self]
        cells = torch.stack([branch.permute(0, 2, 3, 1) for branch in merged], dim=1)
        return cells.flatten(0, 1).permute(0, 3, 1, 2)

    def merge_pooled(self, features: Tensor, rois: Tensor) -> Tensor:
        """(R, C, h, w) features, each merged with its RoI's branch of them."""
        indices = assign_branches(rois[:, 1:], self.partitions)
        groups = [(indices == branch).nonzero()[:, 0] for branch in range(len(self))]
        routed = torch.cat([conv(features[rows]) for conv, rows in zip(self, groups, strict=True)])
        return self._merge(features, self._activate(routed[torch.cat(groups).argsort()]))

    def _activate(self, features: Tensor) -> Tensor:
        return features.relu() if self.relu else features

    def _merge(self, features: Tensor, routed: Tensor) -> Tensor:
        merged = features.to(routed.dtype) + routed
        return merged / 2 if self._is_halved else merged

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        if self._has_derived_sizes:
            sizes = [*self.partitions, self.reference_size]
            destination[prefix + SIZES_KEY] = torch.tensor(sizes, dtype=torch.float64)
        if self._is_halved:
            destination[prefix + _HALVED_KEY] = torch.tensor(True)

    def _load_from_state_dict(
        self, state: dict, prefix: str, metadata: dict, strict: bool, missing: list, *rest: Any
    ) -> None:
        if not any(key.startswith(prefix) for key in state):
            return  # Its convs report their own missing keys.
        self._is_halved = state.pop(prefix + _HALVED_KEY, None) is not None
        sizes = state.pop(prefix + SIZES_KEY, None)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
        if isinstance(sizes, Tensor) and sizes.shape == (len(self),):
            *bounds, reference_size = sizes.tolist()
            self.partitions, self.reference_size = tuple(bounds), int(reference_size)
            self._has_derived_sizes = True
        elif self.awaits_sizes:
            missing.append(prefix + SIZES_KEY)
