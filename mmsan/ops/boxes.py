"""Box arithmetic on tensors of any leading shape. A box is x1, y1, x2, y2 in pixels.

Nothing here reads a value back from the device or creates a tensor on the host.
"""

import torch
from torch import Tensor

_MIN_AREA = 1e-6  # Keeps a ratio of empty boxes finite.


def compute_areas(boxes: Tensor) -> Tensor:
    """(..., 4) -> (...)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersections(first: Tensor, second: Tensor) -> Tensor:
    """(..., 4), (..., 4) -> (...) areas, with broadcasting."""
    width, height = (
        torch.minimum(first[..., axis + 2], second[..., axis + 2])
        .sub_(torch.maximum(first[..., axis], second[..., axis]))
        .clamp(min=0)
        for axis in (0, 1)
    )
    return width * height


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """(..., 4), (..., 4) -> (...), with broadcasting."""
    intersections = compute_intersections(first, second)
    unions = compute_areas(first) + compute_areas(second) - intersections
    return intersections / unions.clamp(min=_MIN_AREA)


def compute_iof(boxes: Tensor, regions: Tensor) -> Tensor:
    """The fraction of each box's area that lies in a region, with broadcasting."""
    return compute_intersections(boxes, regions) / compute_areas(boxes).clamp(min=_MIN_AREA)


def compute_giou(first: Tensor, second: Tensor) -> Tensor:
    """Generalized IoU (Rezatofighi et al., 2019), from -1 to 1, with broadcasting."""
    intersections = compute_intersections(first, second)
    unions = (compute_areas(first) + compute_areas(second) - intersections).clamp(min=_MIN_AREA)
    low = torch.minimum(first[..., :2], second[..., :2])
    sides = torch.maximum(first[..., 2:], second[..., 2:]) - low
    hulls = (sides[..., 0] * sides[..., 1]).clamp(min=_MIN_AREA)
    return intersections / unions + unions / hulls - 1


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """(B, N, 4) boxes and (B, 2) widths and heights -> the boxes within their images."""
    return boxes.clamp(min=0).minimum(image_sizes.repeat(1, 2)[:, None])


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """(B, N, C) values and (B, M) indices into N -> (B, M, C)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def flatten_rois(boxes: Tensor, map_indices: Tensor | None = None, map_count: int = 1) -> Tensor:
    """(B, R, 4) boxes -> (B*R, 5) RoIs, each a map's index and a box.

    Args:
        map_indices: (B, R), where each image has ``map_count`` consecutive maps.
    """
    first_map = torch.arange(boxes.shape[0], device=boxes.device)[:, None] * map_count
    indices = first_map.expand_as(boxes[..., 0]) if map_indices is None else first_map + map_indices
    return torch.cat([indices[..., None].to(boxes.dtype), boxes], dim=-1).flatten(0, 1)


def jitter_boxes(boxes: Tensor, noise: Tensor, image_sizes: Tensor) -> Tensor:
    """Move and resize (B, N, 4) boxes, keeping each in its image and at least a pixel wide.

    Args:
        noise: (B, N, 4) shifts in x and y as fractions of the sides, then log scale factors.
        image_sizes: (B, 2) widths and heights.
    """
    sides, limits = boxes[..., 2:] - boxes[..., :2], image_sizes[:, None]
    centers = boxes[..., :2] + sides * (0.5 + noise[..., :2])
    half_sides = sides * noise[..., 2:].exp() / 2
    low = (centers - half_sides).clamp(min=0).minimum(limits - 1)
    return torch.cat([low, (centers + half_sides).minimum(limits).maximum(low + 1)], dim=-1)
