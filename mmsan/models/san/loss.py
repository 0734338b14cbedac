"""The parts of the scale-aware loss. RoIs are (R, 5): image index and corners in input pixels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

from mmsan.models.rfcn.targets import Proposals, Targets
from mmsan.ops.boxes import gather_rows, jitter_boxes

POOLING_METHODS = ("avg", "max")
_BINS = 7
_HASH_MODULUS, _HASH_MULTIPLIER = 2**31 - 1, 48271  # Park and Miller's generator.


def sample_fixed_rois(targets: Targets, count: int, spread: float) -> Proposals:
    """Return ``count`` boxes around each image's ground truth, as a function of that alone.

    Args:
        spread: The standard deviation of their shifts and log scales, as a fraction of a side.
    """
    seeds = (targets.gt_bboxes * 64).long().sum(dim=(1, 2))
    uniform = _hash_to_uniform(seeds, 5 * count).unflatten(1, (count, 5))
    gt_counts = targets.is_gt.sum(dim=1, keepdim=True)
    boxes = gather_rows(targets.gt_bboxes, (uniform[..., 0] * gt_counts).long())
    noise = (2 * uniform[..., 1:] - 1).erfinv() * (math.sqrt(2) * spread)
    return Proposals(
        jitter_boxes(boxes, noise, targets.image_sizes), gt_counts.expand(-1, count) > 0
    )


def _hash_to_uniform(seeds: Tensor, count: int) -> Tensor:
    """(B,) integers -> (B, count) values in (0, 1). A seeded generator would need the host."""
    state: Any = seeds[:, None] * count + torch.arange(count, device=seeds.device)
    for _ in range(3):
        state = (state % _HASH_MODULUS + 1) * _HASH_MULTIPLIER % _HASH_MODULUS
        state = state * state % _HASH_MODULUS
    return (state % 2**16 + 0.5) / 2**16


def crop_patches(images: Tensor, rois: Tensor, size: int) -> Tensor:
    """(R, 3, size, size) scale-normalized patches. One that shrinks is averaged, not aliased."""
    return roi_align(images.float(), rois, size, sampling_ratio=0, aligned=True)


def pool_bins(features: Tensor, rois: Tensor, stride: float, method: str) -> Tensor:
    """(R, C, 7, 7), by one of ``POOLING_METHODS``."""
    if method == "max":
        return roi_pool(features.float(), rois, _BINS, 1 / stride)
    return roi_align(features.float(), rois, _BINS, 1 / stride, sampling_ratio=0, aligned=True)


def compute_scale_aware_loss(predicted: Tensor, target: Tensor, is_valid: Tensor) -> Tensor:
    """Eq. 2 on (R, C) features: a sum over the channels, and a mean over the (R,) valid RoIs."""
    losses = F.smooth_l1_loss(predicted.float(), target.float(), reduction="none").sum(dim=1)
    return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)
