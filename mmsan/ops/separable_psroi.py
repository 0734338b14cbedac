"""R-FCN's position-sensitive pooling and voting as one matrix product and one weighted sum.

A bin's bilinear weights are the product of a row's and a column's, so the two axes are pooled one
after the other. That needs no atomics and no indices, and exports as ``MatMul``.

Shapes: B images with M maps each, C channels, H x W cells, R RoIs, k x k bins, D outputs a bin.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_score_maps(
    features: Tensor, weight: Tensor, bias: Tensor, k: int, batch_size: int
) -> Tensor:
    """Apply a 1x1 conv to (B*M, C, H, W) features. The result is (B, M, k, W, k, H, D).

    Args:
        weight, bias: Of a conv whose channel (d*k + row)*k + column is output d of that bin.
    """
    weight, bias = (
        tensor.reshape(-1, k, k, *tensor.shape[1:]).transpose(0, 2).flatten(0, 2)
        for tensor in (weight, bias)
    )
    cells = F.conv2d(features, weight, bias).permute(0, 2, 3, 1)
    cells = cells.reshape(batch_size, -1, *features.shape[2:], k, k, len(bias) // k**2)
    return cells.permute(0, 1, 4, 3, 5, 2, 6).contiguous()


def vote_separably(
    score_maps: Tensor,
    boxes: Tensor,
    map_indices: Tensor | None,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Return (B, R, D): the mean over the bins of what ``psroi_pool`` gives.

    Args:
        score_maps: From ``compute_score_maps``.
        boxes: (B, R, 4) in input pixels.
        map_indices: (B, R) into M, or None where M is 1.
    """
    batch_size, map_count, k, width, _, height, outputs = score_maps.shape
    boxes = boxes.detach() * spatial_scale
    x_weights = _compute_bin_weights(boxes[..., 0], boxes[..., 2], width, k, sampling_ratio)
    y_weights = _compute_bin_weights(boxes[..., 1], boxes[..., 3], height, k, sampling_ratio)
    x_weights = _route_weights(x_weights.to(score_maps.dtype), map_indices, map_count)
    rows = x_weights @ score_maps.reshape(batch_size, map_count * k * width, k * height * outputs)
    rows = rows.reshape(batch_size, boxes.shape[1], k * height, outputs)
    return (rows * y_weights[..., None]).sum(dim=2) / k**2


def pool_separably(
    cells: Tensor, boxes: Tensor, map_indices: Tensor | None, k: int, sampling_ratio: int
) -> Tensor:
    """RoIAlign of (B, M, W, H, C) cells. The result is (B, R, k columns, k rows, C).

    Args:
        boxes: (B, R, 4) in cells.
        map_indices: (B, R) into M, or None where M is 1.
    """
    batch_size, map_count, width, height, channels = cells.shape
    x_weights = _compute_bin_weights(boxes[..., 0], boxes[..., 2], width, k, sampling_ratio)
    y_weights = _compute_bin_weights(boxes[..., 1], boxes[..., 3], height, k, sampling_ratio)
    shape = (batch_size, boxes.shape[1], k)
    x_weights = _route_weights(
        x_weights.reshape(*shape, width).to(cells.dtype),
        None if map_indices is None else map_indices[..., None],
        map_count,
    )
    columns = x_weights.flatten(1, 2) @ cells.reshape(batch_size, -1, height * channels)
    y_weights = y_weights.reshape(*shape, height).to(columns.dtype)
    return y_weights[:, :, None] @ columns.reshape(*shape, height, channels)


def _route_weights(weights: Tensor, map_indices: Tensor | None, map_count: int) -> Tensor:
    """(..., n) weights -> (..., M*n), which are zero on every map but the indexed one."""
    if map_indices is None:
        return weights
    is_source = map_indices[..., None] == torch.arange(map_count, device=weights.device)
    return (is_source[..., None] * weights[..., None, :]).flatten(weights.dim() - 1)


def _compute_bin_weights(start: Tensor, end: Tensor, size: int, k: int, samples: int) -> Tensor:
    """(B, R) edges on an axis of ``size`` cells -> (B, R, k*size) weights of each bin's cells."""
    steps = torch.arange(k * samples, dtype=start.dtype, device=start.device).view(k, samples)
    fractions = (steps + 0.5) / (k * samples)
    positions = (start[..., None, None] - 0.5) + (end - start)[..., None, None] * fractions
    is_inside = (positions >= -1) & (positions <= size)
    # A sample outside the map moves to where no cell has a weight.
    positions = torch.where(is_inside, positions.clamp(min=0).clamp(max=size - 1), -2.0)
    distances = positions[..., None] - torch.arange(size, device=start.device)
    return (1 - distances.abs()).clamp(min=0).mean(dim=3).flatten(2)
