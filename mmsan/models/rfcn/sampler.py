"""Choosing the anchors and RoIs that a loss is computed on. Shapes: B images, N priors."""

from typing import Any

import torch
from mmdet.models.task_modules import PseudoSampler, RandomSampler
from torch import Tensor

from mmsan.models.rfcn.assigner import BACKGROUND, IGNORED
from mmsan.utils.errors import UserError


def sample_batch(sampler: Any, assigned: Tensor) -> Tensor:
    """Apply a ``RandomSampler``'s quotas to (B, N) assignments. Returns a (B, N) mask.

    Raises:
        UserError: If ``sampler`` is neither that nor a ``PseudoSampler``.
    """
    if type(sampler) is PseudoSampler:
        return assigned != IGNORED
    if type(sampler) is not RandomSampler:
        raise UserError(
            "R-FCN's sampler must be a RandomSampler or a PseudoSampler, got "
            f"{type(sampler).__name__}. For hard example mining, set train_cfg.rcnn.ohem."
        )
    positive_quota = int(sampler.num * sampler.pos_fraction)
    if positive_quota >= assigned.shape[1] and sampler.neg_pos_ub < 0:
        return assigned != IGNORED
    is_positive = _sample_mask(assigned > BACKGROUND, positive_quota)
    positive_count = is_positive.sum(dim=1, keepdim=True)
    negative_quota = sampler.num - positive_count
    if sampler.neg_pos_ub >= 0:
        upper_bound = (sampler.neg_pos_ub * positive_count.clamp(min=1)).long()
        negative_quota = negative_quota.minimum(upper_bound)
    return is_positive | _sample_mask(assigned == BACKGROUND, sampler.num, negative_quota)


def sample_indices(is_candidate: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw up to ``count`` candidates of each image, without replacement.

    Returns:
        (B, min(N, count)) indices in random order, and whether each is a candidate. Those that are
        come first.
    """
    keys = torch.rand(is_candidate.shape, device=is_candidate.device).masked_fill_(
        ~is_candidate, -1
    )
    keys, indices = keys.topk(min(count, keys.shape[1]))
    return indices, keys >= 0


def select_ohem_mask(losses: Tensor, is_sampled: Tensor, count: int) -> Tensor:
    """Online hard example mining: the mask of each image's ``count`` highest sampled losses."""
    keys = losses.detach().masked_fill(~is_sampled, -torch.inf)
    indices = keys.topk(min(count, keys.shape[1])).indices
    return is_sampled & torch.zeros_like(is_sampled).scatter_(1, indices, True)


def _sample_mask(is_candidate: Tensor, count: int, quotas: Tensor | None = None) -> Tensor:
    """``quotas`` is a (B, 1) further limit for each image."""
    indices, is_drawn = sample_indices(is_candidate, count)
    if quotas is not None:
        is_drawn = is_drawn & (torch.arange(indices.shape[1], device=indices.device) < quotas)
    return torch.zeros_like(is_candidate).scatter_(1, indices, is_drawn)
