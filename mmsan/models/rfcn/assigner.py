"""Assigning anchors and RoIs to ground truth.

Shapes: B images, N priors (anchors or RoIs), G padded ground-truth boxes.
"""

from typing import Any

import torch
from mmdet.models.task_modules import AssignResult, MaxIoUAssigner
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from mmsan.models.rfcn.targets import Targets
from mmsan.ops.boxes import compute_iof, compute_iou
from mmsan.utils.errors import UserError

IGNORED, BACKGROUND = -1, 0
_CHUNK_SIZE = 64  # Ground-truth boxes whose overlaps with all priors are in memory together.
_MAX_CROWD_IOF = 0.5


@TASK_UTILS.register_module()
class CrowdAwareAssigner(MaxIoUAssigner):
    """A prior that would be background is ignored if more than half of it is in a crowd.

    mmdet's ``ignore_iof_thr`` also drops the labeled objects inside a crowd's box, and is skipped
    in an image that holds only crowds.
    """

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        """mmdet's interface, for its own heads. R-FCN's heads call ``assign_batch``."""
        result = super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        if gt_instances_ignore is not None and len(gt_instances_ignore):
            priors, crowds = pred_instances.priors[None, :, :4], gt_instances_ignore.bboxes[None]
            result.gt_inds = _ignore_crowds(result.gt_inds[None], priors, crowds)[0]
        return result


@torch.no_grad()
def assign_batch(assigner: Any, priors: Tensor, is_valid: Tensor, targets: Targets) -> Tensor:
    """Apply a ``MaxIoUAssigner``'s settings to a whole batch.

    Args:
        priors: (B, N, 4), or (1, N, 4) if all images have the same.
        is_valid: (B, N). Other priors are ignored, and are no ground truth's best match.

    Returns:
        (B, N), as mmdet's ``gt_inds``: ``IGNORED``, ``BACKGROUND``, or an index into G plus 1.

    Raises:
        UserError: If ``assigner`` is of another type.
    """
    if type(assigner) not in (MaxIoUAssigner, CrowdAwareAssigner):
        raise UserError(
            "R-FCN's assigner must be a MaxIoUAssigner or a CrowdAwareAssigner, "
            f"got {type(assigner).__name__}."
        )
    has_gt = targets.is_gt[:, :1]
    if assigner.ignore_iof_thr > 0:
        iof = _compute_max_iof(priors, targets.crowd_bboxes, assigner.ignore_wrt_candidates)
        is_valid = is_valid & ~((iof > assigner.ignore_iof_thr) & has_gt)
    max_iou, best_match, forced_match = _match(assigner, priors, is_valid, targets)
    threshold = assigner.neg_iou_thr
    low, high = threshold if isinstance(threshold, tuple | list) else (0, threshold)
    is_background = is_valid & (((max_iou >= low) & (max_iou < high)) | ~has_gt)
    assigned = torch.where(max_iou >= assigner.pos_iou_thr, best_match, is_background.long() - 1)
    assigned = torch.where(forced_match > 0, forced_match, assigned)
    if isinstance(assigner, CrowdAwareAssigner):
        return _ignore_crowds(assigned, priors, targets.crowd_bboxes)
    return assigned


def _match(
    assigner: MaxIoUAssigner, priors: Tensor, is_valid: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each prior's highest IoU, that box's number, and the last box whose best it is."""
    max_iou = torch.full_like(is_valid, -1, dtype=priors.dtype)
    best_match = forced_match = torch.zeros_like(is_valid, dtype=torch.long)
    for start in range(0, targets.is_gt.shape[1], _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        iou = compute_iou(targets.gt_bboxes[:, chunk, None], priors[:, None])
        iou.masked_fill_(~(targets.is_gt[:, chunk, None] & is_valid[:, None]), -1)
        chunk_iou, chunk_match = iou.max(dim=1)
        best_match = torch.where(chunk_iou > max_iou, chunk_match + (start + 1), best_match)
        max_iou = max_iou.maximum(chunk_iou)
        if assigner.match_low_quality:
            gt_max_iou, best_prior = iou.max(dim=2, keepdim=True)
            if assigner.gt_max_assign_all:
                is_best = iou == gt_max_iou
            else:
                is_best = best_prior == torch.arange(iou.shape[2], device=iou.device)
            is_best &= gt_max_iou >= max(assigner.min_pos_iou, 0)
            numbers = torch.arange(1, iou.shape[1] + 1, dtype=torch.uint8, device=iou.device)
            last = (is_best * numbers[:, None]).amax(dim=1).long()
            forced_match = torch.where(last > 0, last + start, forced_match)
    return max_iou, best_match, forced_match


def _ignore_crowds(assigned: Tensor, priors: Tensor, crowds: Tensor) -> Tensor:
    is_in_crowd = _compute_max_iof(priors, crowds, of_priors=True) > _MAX_CROWD_IOF
    return assigned.masked_fill(is_in_crowd & (assigned == BACKGROUND), IGNORED)


def _compute_max_iof(priors: Tensor, crowds: Tensor, of_priors: bool) -> Tensor:
    """(B, N): the largest fraction of a prior that is in a crowd, or of a crowd in that prior."""
    maxima = []
    for chunk in crowds.split(_CHUNK_SIZE, dim=1):
        pair = (priors[:, None], chunk[:, :, None])
        maxima.append(compute_iof(*(pair if of_priors else pair[::-1])).amax(dim=1))
    return torch.stack(maxima).amax(dim=0)
