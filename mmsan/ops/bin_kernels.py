"""Two kernels that average each bin over that bin's maps.

Both take, for B bins a RoI:
    maps: (N, C, B, H, W).
    image_indices: (R,) indices into N.
    bins: (R, B, 4) finite x1, y1, x2, y2 in cells, with cell i spanning i to i + 1.
    samples: Samples along each side of a bin.

Both return (R, B, C).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmsan.ops.axes import is_exporting


def pool_bins_mmcv(maps: Tensor, image_indices: Tensor, bins: Tensor, samples: int) -> Tensor:
    """Fold the bins into the batch axis, and pool each as a separate 1x1 RoI."""
    from mmcv.ops import roi_align  # Slow to import, and usable only where it is compiled.

    folded = maps.transpose(1, 2).flatten(0, 1).contiguous()
    planes = _compute_plane_indices(image_indices, bins)
    rois = torch.cat([planes[..., None].to(bins), bins], dim=-1)
    pooled = roi_align(folded, rois.flatten(0, 1), 1, 1.0, samples, "avg", True)
    return pooled.view(*bins.shape[:2], -1)


def pool_bins_portable(maps: Tensor, image_indices: Tensor, bins: Tensor, samples: int) -> Tensor:
    """A bin is a weighted sum of a few cells, which is what ``embedding_bag`` computes."""
    planes = _compute_plane_indices(image_indices, bins)
    cells, weights = compute_bin_taps(planes, bins, samples, maps.shape[3:])
    table = maps.permute(0, 2, 3, 4, 1).reshape(-1, maps.shape[1])
    return sum_weighted_rows(table, cells, weights)


def sum_weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """(n, C) table, and (..., taps) indices and weights -> (..., C) weighted sums of its rows."""
    if is_exporting():  # ``embedding_bag`` would export as a loop.
        return (weights.unsqueeze(-2) @ F.embedding(indices, table)).squeeze(-2)
    if weights.requires_grad and not table.requires_grad:  # torch 2.1 fails on this combination.
        table = table.detach().requires_grad_()
    bags, bag_weights = indices.flatten(0, -2), weights.flatten(0, -2)
    sums = F.embedding_bag(bags, table.contiguous(), per_sample_weights=bag_weights, mode="sum")
    return sums.view(*indices.shape[:-1], table.shape[1])


def compute_bin_taps(
    planes: Tensor, bins: Tensor, samples: int, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """For (A, B, 4) bins on (A, B) planes: their cells' flat indices, and those cells' weights."""
    height, width = size
    columns, x_weights = _compute_axis_taps(bins[..., 0], bins[..., 2], samples, width)
    rows, y_weights = _compute_axis_taps(bins[..., 1], bins[..., 3], samples, height)
    row_starts = (planes[..., None] * height + rows) * width
    cells = row_starts[..., :, None] + columns[..., None, :]
    return cells.flatten(2), (y_weights[..., :, None] * x_weights[..., None, :]).flatten(2)


def _compute_plane_indices(image_indices: Tensor, bins: Tensor) -> Tensor:
    """(R, B) index of each bin's maps once N and B are one axis."""
    bin_count = bins.shape[1]
    return image_indices[:, None] * bin_count + torch.arange(bin_count, device=bins.device)


def _compute_axis_taps(low: Tensor, high: Tensor, samples: int, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the two cells beside each sample, and their weights in the bin's mean."""
    centers = (torch.arange(samples, dtype=low.dtype, device=low.device) + 0.5) / samples
    positions = low[..., None] - 0.5 + centers * (high - low)[..., None]
    weights = ((positions >= -1) & (positions <= size)).to(low.dtype) / samples
    positions = positions.clamp(min=0).clamp(max=size - 1)
    before = positions.long()
    fractions = positions - before
    cells = torch.cat([before, (before + 1).clamp(max=size - 1)], dim=-1)
    return cells, torch.cat([(1 - fractions) * weights, fractions * weights], dim=-1)
