"""Deformable position-sensitive RoI pooling (Dai et al., Deformable ConvNets, 2017).

Shapes: N images, C classes in G groups that each share their offsets, R RoIs, k x k bins.

Both kernels fold groups and bins into P = G*k*k planes, and take:
    maps: (N, P, C/G, H, W).
    image_indices: (R,) indices into N.
    bins: (P, R, 4) finite x1, y1, x2, y2 in cells.
    shifts: (P, R, 2) finite x and y, in units of the bin's width and height.
    samples: Samples along each side of a bin.

Both return (P, R, C/G).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmsan.compat import has_mmcv_kernels
from mmsan.ops.axes import is_exporting, split_axis
from mmsan.ops.bins import prepare_bins

_PLANES_PER_CHUNK = 98
_OUTSIDE_SHIFT = (
    1e6  # Bins. A shift that is not finite becomes this, so that its bin pools to zero.
)


def deform_psroi_pool(
    maps: Tensor,
    rois: Tensor,
    offsets: Tensor,
    output_size: int,
    spatial_scale: float,
    sampling_ratio: int = 2,
    gamma: float = 0.1,
) -> Tensor:
    """``psroi_pool`` with each bin moved by gamma * offset * the RoI's width and height.

    Args:
        offsets: (R, G, 2, k, k), x before y. G is 1 for offsets that all classes share, or C.
            They get a gradient, as ``maps`` does.

    Returns:
        (R, C, k, k), in the dtype of ``maps``.
    """
    k = output_size
    image_indices, bins = prepare_bins(maps, rois, k, spatial_scale, sampling_ratio)
    roi_count, class_count = rois.shape[0], maps.shape[1] // k**2
    if offsets.shape not in ((roi_count, 1, 2, k, k), (roi_count, class_count, 2, k, k)):
        raise ValueError(
            f"offsets must have shape ({roi_count}, 1 or {class_count}, 2, {k}, {k}), "
            f"got {tuple(offsets.shape)}"
        )
    groups = offsets.shape[1]
    planes = split_axis(maps.to(bins.dtype), 1, groups, -1, k * k).transpose(2, 3).flatten(1, 2)
    shifts = offsets.to(bins.dtype).permute(1, 3, 4, 0, 2).flatten(0, 2) * (gamma * k)
    # Not `nan_to_num`: OpenVINO miscompiles the IsNaN and Where that it exports as.
    shifts = torch.where(shifts.abs() < _OUTSIDE_SHIFT, shifts, _OUTSIDE_SHIFT)
    kernel = pool_mmcv if has_mmcv_kernel(maps.device.type) and roi_count > 0 else pool_portable
    chunks = [(planes, bins.transpose(0, 1).repeat(groups, 1, 1), shifts)]
    if maps.is_cpu and not torch.is_grad_enabled() and not is_exporting():
        # Without gradients, a few planes at a time need far less memory.
        splits = (
            x.split(_PLANES_PER_CHUNK, axis) for x, axis in zip(chunks[0], (1, 0, 0), strict=True)
        )
        chunks = list(zip(*splits, strict=True))
    pooled = torch.cat(
        [
            kernel(chunk_planes, image_indices, chunk_bins, chunk_shifts, sampling_ratio)
            for chunk_planes, chunk_bins, chunk_shifts in chunks
        ]
    )
    return split_axis(pooled, 0, groups, k, k).permute(3, 0, 4, 1, 2).flatten(1, 2).to(maps.dtype)


def has_mmcv_kernel(device_type: str) -> bool:
    """Return whether mmcv's compiled ``deform_roi_pool`` runs on this type of device."""
    return device_type == "cuda" and has_mmcv_kernels(device_type)


def pool_mmcv(
    maps: Tensor, image_indices: Tensor, bins: Tensor, shifts: Tensor, samples: int
) -> Tensor:
    """Fold the planes into the batch axis, and pool each bin as a separate 1x1 RoI."""
    from mmcv.ops import deform_roi_pool  # Slow to import, and compiled for CUDA alone.

    plane_count = maps.shape[1]
    index = (
        image_indices * plane_count
        + torch.arange(plane_count, device=image_indices.device)[:, None]
    )
    rois = torch.cat([index[..., None].to(bins), bins], dim=-1).flatten(0, 1)
    offsets = shifts.reshape(-1, 2, 1, 1).contiguous()
    pooled = deform_roi_pool(maps.flatten(0, 1).contiguous(), rois, offsets, 1, 1.0, samples, 1.0)
    return pooled.view(*bins.shape[:2], -1)


def pool_portable(
    maps: Tensor, image_indices: Tensor, bins: Tensor, shifts: Tensor, samples: int
) -> Tensor:
    """One ``grid_sample`` for all RoIs, with the images stacked from top to bottom."""
    image_count, _, _, height, width = maps.shape
    centers = (torch.arange(samples, dtype=bins.dtype, device=bins.device)[:, None] + 0.5) / samples
    axes = []
    for axis, size, start, total in (
        (0, width, 0, width),
        (1, height, image_indices, image_count * height),
    ):
        low, side = bins[:, None, :, axis], bins[:, None, :, axis + 2] - bins[:, None, :, axis]
        position = (low - 0.5 + shifts[:, None, :, axis] * side) + centers * side  # (P, samples, R)
        is_inside = (position >= -1) & (position <= size)
        stacked = position.clamp(min=0).clamp(max=size - 1) + start * size
        axes.append(torch.where(is_inside, stacked * (2 / total) + (1 / total - 1), -4.0))
    x, y = torch.broadcast_tensors(axes[0][:, None], axes[1][:, :, None])
    grid = torch.stack([x, y], dim=1).flatten(2, 3).permute(0, 2, 3, 1)
    sampled = F.grid_sample(maps.permute(1, 2, 0, 3, 4).flatten(2, 3), grid, align_corners=False)
    return sampled.mean(dim=2).transpose(1, 2)
