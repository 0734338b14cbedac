"""R-FCN's region proposal network (RPN).

Shapes: B images, H x W cells, A anchors of an image, R proposals.
"""

from typing import Any, NamedTuple

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmsan.models.layers.fast_conv import apply_conv
from mmsan.models.rfcn.assigner import assign_batch
from mmsan.models.rfcn.box_coder import BatchBoxCoder
from mmsan.models.rfcn.losses import compute_box_losses, compute_class_losses, sample_priors
from mmsan.models.rfcn.sampler import sample_indices
from mmsan.models.rfcn.targets import (
    Proposals,
    Targets,
    collect_sizes,
    pad_targets,
    unpad_proposals,
)
from mmsan.ops.boxes import gather_rows, jitter_boxes
from mmsan.ops.nms import select_by_nms
from mmsan.utils.errors import UserError

_MAX_JITTERED = 512  # Per image. A crowded image has enough examples.
_JITTER_STD = 0.2  # As a fraction of a side. About half of the copies keep an IoU of 0.5.


class RPNOutputs(NamedTuple):
    """(1, A, 4) ``anchors`` with their cells' (1, A, 2) top left ``corners``, and the head's
    (B, A, 1 or 2) ``logits`` and (B, A, 4) ``deltas``.
    """

    anchors: Tensor
    corners: Tensor
    logits: Tensor
    deltas: Tensor


@MODELS.register_module()
class Res4RPNHead(RPNHead):
    """mmdet's RPN on the neck's last map alone, which for a ResNet is res4.

    Anchors, targets and proposals are computed for the whole padded batch, with fixed shapes.

    Args:
        jittered: In training, this many boxes around each ground-truth box join the proposals. The
            RPN is slow to propose rare and small objects, so in a short run the second stage would
            hardly see them.
        **kwargs: Those of mmdet's ``RPNHead``.
    """

    base_anchors: Tensor

    def __init__(self, jittered: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.jittered = jittered
        self.batch_coder = BatchBoxCoder(self.bbox_coder)
        self.register_buffer("base_anchors", self.prior_generator.base_anchors[0], persistent=False)

    def forward(self, maps: tuple[Tensor, ...]) -> tuple[list[Tensor], list[Tensor]]:
        hidden = apply_conv(self.rpn_conv, maps[-1]).relu_()
        # Under autocast, half precision would tie many scores and round the boxes.
        return [self.rpn_cls(hidden).float()], [self.rpn_reg(hidden).float()]

    def score_anchors(self, maps: tuple[Tensor, ...]) -> RPNOutputs:
        """Run the head on the neck's maps, and lay out the anchors of its cells."""
        (logits,), (deltas,) = self(maps)
        batch_size, _, height, width = logits.shape
        stride_x, stride_y = self.prior_generator.strides[0]
        x = torch.arange(width, dtype=logits.dtype, device=logits.device) * stride_x
        y = torch.arange(height, dtype=logits.dtype, device=logits.device) * stride_y
        corners = torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=-1)[:, :, None]
        anchors = corners.repeat(1, 1, 1, 2) + self.base_anchors
        return RPNOutputs(
            anchors.reshape(1, -1, 4),
            corners.expand_as(anchors[..., :2]).reshape(1, -1, 2),
            logits.permute(0, 2, 3, 1).reshape(batch_size, -1, self.cls_out_channels),
            deltas.permute(0, 2, 3, 1).reshape(batch_size, -1, 4),
        )

    def compute_losses(self, outputs: RPNOutputs, targets: Targets) -> dict[str, Tensor]:
        """Return ``loss_rpn_cls`` and ``loss_rpn_bbox``, as means over the sampled anchors."""
        anchors, border = outputs.anchors, self.train_cfg.allowed_border
        is_valid = (outputs.corners < targets.padded_sizes[:, None]).all(dim=2)
        if border >= 0:
            limits = targets.image_sizes[:, None] + border
            is_valid &= ((anchors[..., :2] >= -border) & (anchors[..., 2:] < limits)).all(dim=2)
        assigned = assign_batch(self.assigner, anchors, is_valid, targets)
        priors = sample_priors(self.sampler, anchors, assigned, targets)
        is_positive = priors.is_positive
        labels = is_positive[..., None].float() if self.use_sigmoid_cls else (~is_positive).long()
        class_losses = compute_class_losses(
            self, outputs.logits, labels, priors, self.train_cfg.pos_weight
        )
        # As in mmdet, an image counts as having at least one positive and one negative.
        counts = torch.stack([is_positive, priors.is_sampled ^ is_positive]).sum(dim=2)
        count = counts.clamp(min=1).sum()
        return {
            "loss_rpn_cls": class_losses.sum() / count,
            "loss_rpn_bbox": compute_box_losses(self, outputs.deltas, priors).sum() / count,
        }

    @torch.no_grad()
    def propose(
        self, outputs: RPNOutputs, image_sizes: Tensor, cfg: ConfigDict
    ) -> tuple[Proposals, Tensor]:
        """Return the best boxes that NMS leaves, and their (B, R) scores.

        Args:
            cfg: ``nms_pre``, ``nms``, ``max_per_img`` and ``min_bbox_size``, as in mmdet.
        """
        if cfg.nms.get("type", "nms") != "nms":
            raise UserError(f"Res4RPNHead's nms.type must be 'nms', got {cfg.nms.type!r}.")
        logits = outputs.logits[..., 0]
        if not self.use_sigmoid_cls:
            logits = logits - outputs.logits[..., 1]
        anchor_count, limit = logits.shape[1], cfg.get("nms_pre", -1)
        logits, order = logits.topk(min(limit, anchor_count) if limit > 0 else anchor_count)
        deltas = gather_rows(outputs.deltas, order)
        boxes = self.batch_coder.decode(outputs.anchors[0][order], deltas, image_sizes)
        is_valid = (boxes[..., 2:] - boxes[..., :2] > cfg.get("min_bbox_size", -1)).all(dim=2)
        indices, is_valid = select_by_nms(boxes, is_valid, cfg.nms.iou_threshold, cfg.max_per_img)
        boxes = gather_rows(boxes, indices).masked_fill_(~is_valid[..., None], 0)
        return Proposals(boxes, is_valid), logits.gather(1, indices).sigmoid()

    def compute_losses_and_proposals(
        self, maps: tuple[Tensor, ...], targets: Targets, cfg: ConfigDict
    ) -> tuple[dict[str, Tensor], Proposals]:
        """Return the losses, and the proposals that the second stage is trained on."""
        outputs = self.score_anchors(maps)
        losses = self.compute_losses(outputs, targets)
        proposals, _ = self.propose(outputs, targets.image_sizes, cfg)
        if self.jittered:
            pairs = zip(proposals, self._jitter_ground_truth(targets), strict=True)
            proposals = Proposals(*(torch.cat(pair, dim=1) for pair in pairs))
        return losses, proposals

    def _jitter_ground_truth(self, targets: Targets) -> Proposals:
        indices, is_valid = sample_indices(targets.is_gt.repeat(1, self.jittered), _MAX_JITTERED)
        boxes = gather_rows(targets.gt_bboxes, indices % targets.is_gt.shape[1])
        boxes = jitter_boxes(boxes, _JITTER_STD * torch.randn_like(boxes), targets.image_sizes)
        return Proposals(boxes * is_valid[..., None], is_valid)

    def loss_and_predict(
        self, maps: tuple[Tensor, ...], samples: SampleList, proposal_cfg: ConfigDict | None = None
    ) -> tuple[dict[str, Tensor], list[InstanceData]]:
        """mmdet's interface, for its own detectors and RoI heads."""
        targets = pad_targets(samples, maps[-1].device)
        cfg = proposal_cfg or self.test_cfg
        losses, proposals = self.compute_losses_and_proposals(maps, targets, cfg)
        return losses, unpad_proposals(proposals, proposals.is_valid.float())

    def predict(
        self, maps: tuple[Tensor, ...], samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        """mmdet's interface, for its own detectors and RoI heads."""
        image_sizes = collect_sizes(samples, "img_shape", maps[-1].device)
        proposals, scores = self.propose(self.score_anchors(maps), image_sizes, self.test_cfg)
        if rescale:
            factors = scores.new_tensor([sample.scale_factor for sample in samples])
            proposals.bboxes.div_(factors.repeat(1, 2)[:, None])
        return unpad_proposals(proposals, scores)
