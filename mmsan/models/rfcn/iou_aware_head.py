"""An R-FCN head whose scores rank boxes by how well they fit. It is not in the papers.

Shapes: B images, R RoIs of an image, K classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch import Tensor

from mmsan.models.rfcn.bbox_head import MapScorer, RFCNHead
from mmsan.models.rfcn.losses import SampledPriors
from mmsan.models.rfcn.roi_mlp import RoIMLP
from mmsan.ops.boxes import compute_giou, compute_iou
from mmsan.utils.errors import UserError

_INITIAL_SCORE = 0.02


@MODELS.register_module()
class IoUAwareRFCNHead(RFCNHead):
    """Trains a sigmoid score for each class toward the IoU of the refined box.

    The losses are the quality focal loss (Li et al., 2020) and the GIoU loss, on all sampled RoIs.

    Args:
        num_passes: Each pass pools the same maps again, at the boxes that the last one refined.
        giou_weight: Of ``loss_bbox``.
        mlp: Settings of a ``RoIMLP``, whose outputs are added to the votes.
        **kwargs: Those of ``RFCNHead``, apart from its losses.
    """

    has_background = False

    def __init__(
        self, num_passes: int = 2, giou_weight: float = 2.0, mlp: dict | None = None, **kwargs: Any
    ) -> None:
        if num_passes < 1:
            raise UserError(f"num_passes must be >= 1, got {num_passes}.")
        super().__init__(**kwargs)
        self.num_passes, self.giou_weight = num_passes, giou_weight
        self.init_cfg["override"] = {
            "type": "Normal",
            "name": "conv_cls",
            "std": 0.01,
            "bias_prob": _INITIAL_SCORE,
        }
        pooling = (self.in_channels, self.roi_feat_size[0], self.stride, self.sampling_ratio)
        self.mlp = None if mlp is None else RoIMLP(*pooling, **mlp)

    def build_scorer(self, features: Tensor, batch_size: int) -> MapScorer:
        vote, mlp = super().build_scorer(features, batch_size), self.mlp
        if mlp is None:
            return vote
        cells = mlp.project(features, batch_size)

        def score(boxes: Tensor, map_indices: Tensor | None) -> tuple[Tensor, Tensor]:
            logits, deltas = vote(boxes, map_indices)
            corrections = mlp(cells, boxes, map_indices)
            return logits + corrections[..., :1], deltas + corrections[..., 1:]

        return score

    def compute_losses(
        self, logits: Tensor, deltas: Tensor, rois: SampledPriors, cfg: ConfigDict
    ) -> dict[str, Tensor]:
        """Return both losses, summed over the RoIs and divided by the number of positives."""
        boxes = self.batch_coder.decode(rois.bboxes, deltas)
        quality = compute_iou(boxes.detach(), rois.gt_bboxes) * rois.is_positive
        classes = torch.arange(self.num_classes, device=logits.device)
        targets = (rois.gt_labels[..., None] == classes) * quality[..., None]
        focus = (logits.sigmoid() - targets).square() * rois.is_sampled[..., None]
        class_losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * focus
        box_losses = (1 - compute_giou(boxes, rois.gt_bboxes)) * rois.is_positive
        count = rois.is_positive.sum().clamp(min=1)
        return {
            "loss_cls": class_losses.sum() / count,
            "loss_bbox": self.giou_weight * box_losses.sum() / count,
        }

    def compute_scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
