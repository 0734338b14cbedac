"""R-FCN's votes: a 1x1 conv, position-sensitive pooling, and the mean over the bins.

Shapes: B images with M maps each, C channels, H x W cells, R RoIs, k x k bins, D outputs a bin.
The conv's channel (d*k + row)*k + column is output d of that bin.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmsan.ops.axes import split_axis
from mmsan.ops.bin_kernels import compute_bin_taps, sum_weighted_rows
from mmsan.ops.bins import compute_finite_bins
from mmsan.ops.boxes import flatten_rois
from mmsan.ops.separable_psroi import compute_score_maps, vote_separably

# (B, R, 4) boxes in input pixels and (B, R) indices into M, or None -> (B, R, D) votes.
VoteFunction = Callable[[Tensor, Tensor | None], Tensor]

_POOLING_COST = 80  # Pooling a bin takes about as long as this many outputs of the conv.


def prepare_votes(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    batch_size: int,
    k: int,
    scale: float,
    samples: int,
    use_cpu_kernels: bool,
) -> VoteFunction:
    """Return the function that votes on (B*M, C, H, W) features. It may be called repeatedly.

    Args:
        scale: Cells per input pixel.
        samples: Samples along each side of a bin.
        use_cpu_kernels: Gather the cells that each bin needs. Otherwise pool by a dense product.
    """
    if not use_cpu_kernels:
        score_maps = compute_score_maps(features, weight, bias, k, batch_size)
        return partial(vote_separably, score_maps, spatial_scale=scale, sampling_ratio=samples)

    def vote(boxes: Tensor, map_indices: Tensor | None) -> Tensor:
        rois = flatten_rois(boxes, map_indices, len(features) // batch_size)
        outputs = len(bias) // k**2
        if should_pool_before_conv(features, rois, outputs):
            with torch.autocast("cpu", enabled=False):  # Each of the k*k sums would round.
                votes = pool_then_vote(features.to(rois), rois, weight, bias, k, scale, samples)
        else:
            votes = convolve_then_pool(features, rois, weight, bias, k, scale, samples).mean(dim=1)
        return votes.view(*boxes.shape[:2], outputs)

    return vote


def should_pool_before_conv(features: Tensor, rois: Tensor, outputs: int) -> bool:
    cell_count = features.numel() // features.shape[1]
    return 0 < len(rois) * (_POOLING_COST + outputs) < cell_count * outputs


def convolve_then_pool(
    features: Tensor, rois: Tensor, weight: Tensor, bias: Tensor, k: int, scale: float, samples: int
) -> Tensor:
    """(R, 5) RoIs -> (R, k*k, D). The conv's rows are reordered, so no map is rearranged."""
    weight, bias = (
        split_axis(tensor, 0, -1, k * k).transpose(0, 1).flatten(0, 1) for tensor in (weight, bias)
    )
    maps = F.conv2d(features, weight, bias)
    map_indices, bins = compute_finite_bins(features, rois, k, scale)
    cells, weights = compute_bin_taps(map_indices[:, None], bins, samples, features.shape[2:])
    table = maps.permute(0, 2, 3, 1).reshape(-1, len(bias) // k**2)
    bin_indices = torch.arange(k * k, device=features.device)[:, None]
    return sum_weighted_rows(table.to(weights), cells * k**2 + bin_indices, weights)


def pool_then_vote(
    features: Tensor, rois: Tensor, weight: Tensor, bias: Tensor, k: int, scale: float, samples: int
) -> Tensor:
    """(R, 5) RoIs -> (R, D).

    Pooling is linear, so each bin can pool the features and then apply its rows of the conv. The
    cost hardly grows with the number of classes or of maps.
    """
    channels = features.shape[1]
    map_indices, bins = compute_finite_bins(features, rois, k, scale)
    cells, weights = compute_bin_taps(
        map_indices, bins.transpose(0, 1), samples, features.shape[2:]
    )
    table = features.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    matrices = weight.reshape(-1, k * k, channels).permute(1, 2, 0)
    votes = weights.sum(dim=2).T @ bias.view(-1, k * k).T  # Outside the map the bias is zero too.
    # Without a gradient to keep, one bin at a time stays in the processor's cache.
    chunk_size = k * k if table.requires_grad else 1
    chunks = (tensor.split(chunk_size) for tensor in (cells, weights, matrices))
    for bin_cells, bin_weights, bin_matrices in zip(*chunks, strict=True):
        votes = votes + (sum_weighted_rows(table, bin_cells, bin_weights) @ bin_matrices).sum(dim=0)
    return votes / k**2
