"""Deformable R-FCN's scores and boxes."""

from typing import Any, cast

import torch
from mmdet.registry import MODELS
from mmengine.model import constant_init
from torch import Tensor, nn

from mmsan.models.layers.fast_conv import has_cpu_kernels
from mmsan.models.rfcn.bbox_head import MapScorer, RFCNHead
from mmsan.ops import deform_psroi_pool, psroi_pool
from mmsan.ops.axes import is_exporting, split_axis
from mmsan.ops.boxes import flatten_rois
from mmsan.ops.votes import convolve_then_pool


@MODELS.register_module()
class DeformableRFCNHead(RFCNHead):
    """Moves each bin by a learned offset: one for each class's score, and one for the box.

    The offsets start at zero, where this is an ``RFCNHead`` with as many samples.

    Args:
        gamma: An offset of 1 moves a bin by this fraction of its RoI.
    """

    def __init__(self, sampling_ratio: int = 4, gamma: float = 0.1, **kwargs: Any) -> None:
        super().__init__(sampling_ratio=sampling_ratio, **kwargs)
        self.gamma = gamma
        pair_count = self.num_classes + 2  # The classes, the background, and the box.
        self.conv_offset = nn.Conv2d(self.in_channels, 2 * pair_count * self.roi_feat_area, 1)
        constant_init(self.conv_offset, 0)
        self.init_cfg["override"] = {"type": "Constant", "name": "conv_offset", "val": 0}

    def build_scorer(self, features: Tensor, batch_size: int) -> MapScorer:
        def score(boxes: Tensor, map_indices: Tensor | None) -> tuple[Tensor, Tensor]:
            rois = flatten_rois(boxes, map_indices, features.shape[0] // batch_size)
            offsets = split_axis(self._pool_offsets(features, rois), 1, self.num_classes + 2, 2)
            logits = self._vote(self.conv_cls(features), rois, offsets[:, :-1])
            deltas = self._vote(self.conv_reg(features), rois, offsets[:, -1:])
            return logits.reshape(*boxes.shape[:2], logits.shape[1]), deltas.reshape(boxes.shape)

        return score

    def _pool_offsets(self, features: Tensor, rois: Tensor) -> Tensor:
        """(R, 2*(K + 2), k, k)."""
        k, scale, samples = self.roi_feat_size[0], 1 / self.stride, self.sampling_ratio
        if has_cpu_kernels(features) or is_exporting():
            weight, bias = self.conv_offset.weight, cast(Tensor, self.conv_offset.bias)
            bins = convolve_then_pool(features, rois, weight, bias, k, scale, samples)
            return split_axis(bins.transpose(1, 2), 2, k, k)
        return psroi_pool(self.conv_offset(features), rois, k, scale, samples)

    def _vote(self, maps: Tensor, rois: Tensor, offsets: Tensor) -> Tensor:
        k, scale = self.roi_feat_size[0], 1 / self.stride
        bins = deform_psroi_pool(maps, rois, offsets, k, scale, self.sampling_ratio, self.gamma)
        return bins.mean(dim=(2, 3), dtype=torch.float32)
