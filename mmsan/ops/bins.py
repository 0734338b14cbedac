"""What both position-sensitive ops do first: check their arguments and cut RoIs into bins."""

import math

import torch
from torch import Tensor

from mmsan.ops.axes import is_exporting


def prepare_bins(
    maps: Tensor, rois: Tensor, k: int, spatial_scale: float, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """(R,) image indices and (R, k*k, 4) finite bins in cells, in at least single precision."""
    _validate_arguments(maps, rois, k, spatial_scale, sampling_ratio)
    return compute_finite_bins(maps, rois, k, spatial_scale)


def compute_finite_bins(
    maps: Tensor, rois: Tensor, k: int, spatial_scale: float
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(maps.dtype, torch.float32)  # 16 bits cannot hold the coordinates.
    rois = rois.detach().to(dtype)
    image_indices, bins = rois[:, 0], split_into_bins(rois[:, 1:] * spatial_scale, k).flatten(1, 2)
    is_usable = (
        bins.isfinite().flatten(1).all(dim=1)
        & (image_indices >= 0)
        & (image_indices < maps.shape[0])
    )
    # The kernels see only finite boxes. These lie far outside the map, where all is zero.
    return torch.where(is_usable, image_indices, 0.0).long(), torch.where(
        is_usable[:, None, None], bins, -8.0
    )


def split_into_bins(boxes: Tensor, k: int) -> Tensor:
    """(R, 4) boxes -> (R, k, k, 4) boxes, by row and column, each with its corners in order."""
    steps = torch.arange(k + 1, dtype=boxes.dtype, device=boxes.device)[:, None]
    edges = boxes[:, None, :2] + steps * ((boxes[:, None, 2:] - boxes[:, None, :2]) / k)
    low, high = edges[:, :-1].minimum(edges[:, 1:]), edges[:, :-1].maximum(edges[:, 1:])
    corners = (low[:, None, :, 0], low[:, :, None, 1], high[:, None, :, 0], high[:, :, None, 1])
    return torch.stack(torch.broadcast_tensors(*corners), dim=-1)


def _validate_arguments(
    maps: Tensor, rois: Tensor, k: int, spatial_scale: float, sampling_ratio: int
) -> None:
    if k < 1 or sampling_ratio < 1 or not 0 < spatial_scale < math.inf:
        raise ValueError(
            "output_size, spatial_scale and sampling_ratio must be positive, "
            f"got {k}, {spatial_scale} and {sampling_ratio}"
        )
    if maps.ndim != 4 or maps.shape[1] % k**2 or 0 in maps.shape or not maps.is_floating_point():
        raise ValueError(
            f"maps must be floating point, of shape (N, C*{k}*{k}, H, W), "
            f"got {maps.dtype} {tuple(maps.shape)}"
        )
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must have shape (R, 5), got {tuple(rois.shape)}")
    # On a GPU this would stall the host, so there such a RoI pools to zero.
    if rois.is_cpu and not is_exporting() and ((rois[:, 0] < 0) | (rois[:, 0] >= len(maps))).any():
        raise ValueError(f"rois[:, 0] must be an image index from 0 to {len(maps) - 1}")
