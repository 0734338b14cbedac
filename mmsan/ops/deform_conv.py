"""Deformable convolution (Dai et al., 2017).

Shapes: N images, C channels in G offset groups, K kernel points, H x W cells, h x w outputs.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.nn.modules.utils import _pair

from mmsan.compat.kernels import register_kernel
from mmsan.ops.axes import is_exporting, split_axis
from mmsan.ops.bin_kernels import sum_weighted_rows

Pair = int | tuple[int, ...]
_BAND_OUTPUT_COUNT = 400


@register_kernel  # mmcv's DCN layers run on it too, where mmcv is not compiled.
def deform_conv2d(
    maps: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """``torchvision.ops.deform_conv2d``, with a faster kernel on the CPU.

    Args:
        offset: (N, G*K*2, h, w) in cells, y before x.
        mask: (N, G*K, h, w) factors for the samples.
    """
    if not maps.is_cpu:
        return torchvision.ops.deform_conv2d(
            maps, offset, weight, bias, stride, padding, dilation, mask
        )
    dtype = torch.promote_types(maps.dtype, torch.float32)  # float16 cannot hold the coordinates.
    y, x = _compute_positions(
        maps, offset.to(dtype), weight, *map(_pair, (stride, padding, dilation))
    )
    factors = None if mask is None else _group_by_point(mask.to(dtype), y.shape[3])
    table, cells, weights = _compute_taps(maps.to(dtype), y, x, factors)
    groups = maps.shape[1] // weight.shape[1]
    if groups > 1 or is_exporting():  # An exported conv can be quantized.
        # Each output's K samples lie side by side, so a 1xK kernel at stride K sums them.
        rows = sum_weighted_rows(table, cells, weights).flatten(4).flatten(2, 3).permute(0, 3, 1, 2)
        steps = (1, int(y.shape[3]))
        return F.conv2d(
            rows.to(maps.dtype), weight.flatten(2)[:, :, None], bias, steps, 0, 1, groups
        )
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    # Without gradients, one band of output rows at a time stays in the CPU's cache.
    band_height = (
        y.shape[1] if torch.is_grad_enabled() else max(_BAND_OUTPUT_COUNT // y.shape[2], 1)
    )
    bands = zip(cells.split(band_height, dim=1), weights.split(band_height, dim=1), strict=True)
    columns = (sum_weighted_rows(table, *band).flatten(3).to(maps.dtype) for band in bands)
    return torch.cat([F.linear(band, matrix, bias) for band in columns], dim=1).permute(0, 3, 1, 2)


def _group_by_point(values: Tensor, point_count: int) -> Tensor:
    """(N, G*K, h, w) -> (N, h, w, K, G)."""
    return split_axis(values, 1, -1, point_count).permute(0, 3, 4, 2, 1).contiguous()


def _compute_positions(
    maps: Tensor, offset: Tensor, weight: Tensor, *geometry: tuple[int, ...]
) -> list[Tensor]:
    """y and x of every sample, each (N, h, w, K, G)."""
    kernel_size = weight.shape[2:]
    point_count = kernel_size[0] * kernel_size[1]
    if maps.ndim != 4 or offset.ndim != 4 or offset.shape[1] % (2 * point_count):
        raise ValueError(
            f"maps must be (N, C, H, W) and offset (N, G*{point_count}*2, h, w), "
            f"got {tuple(maps.shape)} and {tuple(offset.shape)}"
        )
    positions = []
    for axis, (stride, padding, dilation) in enumerate(zip(*geometry, strict=True)):
        extent = dilation * (kernel_size[axis] - 1)
        output_size = (maps.shape[2 + axis] + 2 * padding - extent - 1) // stride + 1
        if offset.shape[2 + axis] != output_size or offset.shape[0] != maps.shape[0]:
            raise ValueError(f"offset {tuple(offset.shape)} does not have the output's size")
        starts = torch.arange(output_size) * stride - padding
        point = torch.arange(point_count)
        steps = dilation * (point % kernel_size[1] if axis else point // kernel_size[1])
        regular = (starts[:, None] + steps)[:, :, None]
        shifts = _group_by_point(offset[:, axis::2], point_count)
        positions.append(shifts + (regular if axis else regular[:, None]))
    return positions


def _compute_taps(maps: Tensor, y: Tensor, x: Tensor, factors: Tensor | None) -> tuple[Tensor, ...]:
    """A table with a row for each cell and group, and (N, h, w, K, G, 4) rows and their weights."""
    image_count, channels, height, width = maps.shape
    groups = y.shape[4]
    rows, y_weights = _compute_neighbors(y, height)
    columns, x_weights = _compute_neighbors(x, width)
    first_row = torch.arange(image_count).view(-1, 1, 1, 1, 1) * height
    starts = [(first_row + row) * (width * groups) + torch.arange(groups) for row in rows]
    cells = torch.stack([start + column * groups for start in starts for column in columns], dim=-1)
    weights = torch.stack([a * b for a in y_weights for b in x_weights], dim=-1)
    if factors is not None:
        weights = weights * factors[..., None]
    table = maps.permute(0, 2, 3, 1).reshape(-1, channels // groups)
    return table.contiguous(), cells, weights


def _compute_neighbors(position: Tensor, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """Along one axis: the cell on either side, and its weight, which is 0 outside the map."""
    before = torch.where(position > -2, position.detach(), -2.0).clamp(max=size).floor()
    fraction = position - before
    cells, weights = [], []
    for cell, weight in ((before, 1 - fraction), (before + 1, fraction)):
        cells.append(cell.clamp(min=0).clamp(max=size - 1).long())
        weights.append(torch.where((cell >= 0) & (cell < size), weight, 0.0))
    return cells, weights
