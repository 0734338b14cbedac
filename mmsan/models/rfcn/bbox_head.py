"""R-FCN's position-sensitive scores and boxes, and its online hard example mining (OHEM).

Shapes: B images with M maps each, R RoIs of an image, K classes (the background is label K).
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from mmdet.models.roi_heads import BBoxHead
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch import Tensor, nn

from mmsan.models.layers.fast_conv import has_cpu_kernels
from mmsan.models.rfcn.box_coder import BatchBoxCoder
from mmsan.models.rfcn.losses import SampledPriors, compute_box_losses, compute_class_losses
from mmsan.models.rfcn.sampler import select_ohem_mask
from mmsan.ops.votes import prepare_votes

# (B, R, 4) boxes and (B, R) indices into M, or None -> (B, R, K + 1) logits, (B, R, 4) deltas.
MapScorer = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


@MODELS.register_module()
class RFCNHead(BBoxHead):
    """1x1 convs give maps for each bin of a RoI, and the pooled bins vote by averaging.

    Args:
        stride: Input pixels per cell of the features.
        sampling_ratio: Samples along each side of a bin.
        **kwargs: Those of mmdet's ``BBoxHead``, where ``roi_feat_size`` is the bins along a side.
    """

    num_passes = 1  # Each further pass scores the boxes that the one before it refined.
    has_background = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        stride: int = 16,
        sampling_ratio: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels=in_channels,
            num_classes=num_classes,
            reg_class_agnostic=True,
            init_cfg={"type": "Normal", "layer": "Conv2d", "std": 0.01},
            **kwargs,
        )
        del self.fc_cls, self.fc_reg  # The base class is here for its coder and its losses.
        self.stride, self.sampling_ratio = stride, sampling_ratio
        self.batch_coder = BatchBoxCoder(self.bbox_coder)
        logit_count = num_classes + self.has_background
        self.conv_cls = nn.Conv2d(in_channels, logit_count * self.roi_feat_area, 1)
        self.conv_reg = nn.Conv2d(in_channels, 4 * self.roi_feat_area, 1)

    def forward(self, features: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """(N, C, H, W) features and (R, 5) RoIs -> (R, K + 1) logits and (R, 4) deltas."""
        logits, deltas = self.build_scorer(features, 1)(rois[None, :, 1:], rois[None, :, 0].long())
        return logits[0], deltas[0]

    def build_scorer(self, features: Tensor, batch_size: int) -> MapScorer:
        """Return the function that scores boxes on (B*M, C, H, W) features."""
        vote = prepare_votes(
            features,
            torch.cat([self.conv_cls.weight, self.conv_reg.weight]),
            torch.cat([cast(Tensor, self.conv_cls.bias), cast(Tensor, self.conv_reg.bias)]),
            batch_size,
            self.roi_feat_size[0],
            1 / self.stride,
            self.sampling_ratio,
            has_cpu_kernels(features),
        )

        def score(boxes: Tensor, map_indices: Tensor | None) -> tuple[Tensor, Tensor]:
            votes = vote(boxes, map_indices).float()
            return votes[..., :-4], votes[..., -4:]

        return score

    def compute_losses(
        self, logits: Tensor, deltas: Tensor, rois: SampledPriors, cfg: ConfigDict
    ) -> dict[str, Tensor]:
        """Return the mean losses of each image's ``cfg.ohem`` hardest RoIs, foreground or not."""
        labels = rois.gt_labels.masked_fill(~rois.is_positive, self.num_classes)
        class_losses = compute_class_losses(self, logits, labels, rois, cfg.pos_weight)
        box_losses = compute_box_losses(self, deltas, rois)
        is_kept = rois.is_sampled
        if cfg.get("ohem"):
            is_kept = select_ohem_mask(class_losses + box_losses, is_kept, cfg.ohem)
        weights = is_kept / is_kept.sum().clamp(min=1)
        return {
            "loss_cls": (class_losses * weights).sum(),
            "loss_bbox": (box_losses * weights).sum(),
        }

    def compute_scores(self, logits: Tensor) -> Tensor:
        """(B, R, K) probabilities of the classes."""
        return F.softmax(logits, dim=-1)[..., :-1]
