"""What the losses of R-FCN's two stages share. Shapes: B images, N priors (anchors or RoIs)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmsan.models.rfcn.assigner import BACKGROUND
from mmsan.models.rfcn.sampler import sample_batch
from mmsan.models.rfcn.targets import Targets
from mmsan.ops.boxes import gather_rows


class SampledPriors(NamedTuple):
    """Priors with their assigned ground truth.

    Attributes:
        bboxes: (B or 1, N, 4).
        is_sampled, is_positive: (B, N). Every positive is sampled.
        gt_bboxes, gt_labels: (B, N, 4) and (B, N), meaningful for positives alone.
    """

    bboxes: Tensor
    is_sampled: Tensor
    is_positive: Tensor
    gt_bboxes: Tensor
    gt_labels: Tensor


def sample_priors(
    sampler: Any, priors: Tensor, assigned: Tensor, targets: Targets
) -> SampledPriors:
    """Sample from the result of ``assign_batch``, and look up each prior's ground truth."""
    is_sampled, gt_indices = sample_batch(sampler, assigned), (assigned - 1).clamp(min=0)
    return SampledPriors(
        priors,
        is_sampled,
        is_sampled & (assigned > BACKGROUND),
        gather_rows(targets.gt_bboxes, gt_indices),
        targets.gt_labels.gather(1, gt_indices),
    )


def compute_class_losses(
    head: Any, logits: Tensor, labels: Tensor, priors: SampledPriors, pos_weight: float
) -> Tensor:
    """Return the (B, N) values of ``head.loss_cls``, which are zero for priors not sampled."""
    losses = head.loss_cls(logits.flatten(0, 1), labels.flatten(0, 1), reduction_override="none")
    losses = losses.reshape(*logits.shape[:2], -1).sum(dim=2)
    if pos_weight > 0:
        losses = torch.where(priors.is_positive, losses * pos_weight, losses)
    return losses * priors.is_sampled


def compute_box_losses(head: Any, deltas: Tensor, priors: SampledPriors) -> Tensor:
    """Return the (B, N) values of ``head.loss_bbox``, which are zero for all but positives."""
    if head.reg_decoded_bbox:
        predicted, target = head.batch_coder.decode(priors.bboxes, deltas), priors.gt_bboxes
    else:
        predicted, target = deltas, head.batch_coder.encode(priors.bboxes, priors.gt_bboxes)
    # The weights are applied here, because mmdet's losses read theirs back to the host.
    losses = head.loss_bbox(
        predicted.flatten(0, 1), target.flatten(0, 1), reduction_override="none"
    )
    return losses.reshape(*deltas.shape[:2], -1).sum(dim=2) * priors.is_positive
