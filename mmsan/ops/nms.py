"""Greedy non-maximum suppression (NMS) of a padded batch, with an output of fixed shape.

Shapes: B images, N candidates in order of decreasing score, M outputs.
"""

import torch
from torch import Tensor
from torchvision.ops import nms

from mmsan.ops.boxes import compute_iou, gather_rows

_BLOCK_SIZE = 1024  # Candidates whose pairwise overlaps are in memory together.
_ITERATIONS = 20  # The proposals of a trained RPN usually converge within 16.


def select_by_nms(
    boxes: Tensor, is_valid: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Select the first ``max_count`` boxes that no earlier selected box overlaps.

    Args:
        boxes: (B, N, 4), finite.
        is_valid: (B, N). Other boxes are not selected and suppress none.

    Returns:
        (B, M) indices into N and their (B, M) validity, with M = min(N, ``max_count``). Valid
        indices come first, in increasing order.
    """
    kernel = select_sequentially if boxes.is_cpu else select_by_fixed_point
    return kernel(boxes, is_valid, iou_threshold, min(max_count, boxes.shape[1]))


def select_sequentially(
    boxes: Tensor, is_valid: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """The CPU's kernel. Only earlier boxes decide on a box, so a prefix usually suffices."""
    indices = torch.full((len(boxes), count), -1)
    for image_index, image_boxes in enumerate(boxes):
        candidates = is_valid[image_index].nonzero()[:, 0]
        for length in (3 * count, 8 * count, len(candidates)):
            prefix = candidates[:length]
            kept = prefix[nms(image_boxes[prefix], -prefix.to(boxes.dtype), iou_threshold)[:count]]
            if len(kept) == count or length >= len(candidates):
                break
        indices[image_index, : len(kept)] = kept
    return indices.clamp(min=0), indices >= 0


def select_by_fixed_point(
    boxes: Tensor, is_valid: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """The kernel for accelerators, which never synchronizes with the host.

    Within a block, greedy NMS is the fixed point of ``keep = (keep @ overlaps == 0)`` for the
    upper-triangular matrix of overlaps. The result is exact unless a chain of boxes, each of which
    overlaps the next, is longer than ``_ITERATIONS``.
    """
    dtype = torch.float16 if boxes.is_cuda else torch.float32  # Only zero or not zero matters.
    positions = torch.arange(boxes.shape[1], device=boxes.device).expand_as(is_valid)
    indices, is_selected = positions[:, :0], is_valid[:, :0]
    blocks = (tensor.split(_BLOCK_SIZE, dim=1) for tensor in (boxes, is_valid, positions))
    for block, is_candidate, block_positions in zip(*blocks, strict=True):
        if indices.shape[1]:
            selected = gather_rows(boxes, indices)
            suppresses = compute_iou(selected[:, :, None], block[:, None]) > iou_threshold
            is_candidate = is_candidate & ~(suppresses & is_selected[..., None]).any(dim=1)
        overlaps = compute_iou(block[:, :, None], block[:, None]) > iou_threshold
        overlaps = (overlaps & is_candidate[..., None]).triu(1).to(dtype)
        keep = torch.ones_like(overlaps[:, :1])
        with torch.autocast("cuda", enabled=False):
            for _ in range(_ITERATIONS):
                keep = torch.bmm(keep, overlaps).eq_(0)
        is_selected = torch.cat([is_selected, is_candidate & (keep[:, 0] > 0)], dim=1)
        order = is_selected.byte().sort(dim=1, descending=True, stable=True).indices[:, :count]
        indices = torch.cat([indices, block_positions], dim=1).gather(1, order)
        is_selected = is_selected.gather(1, order)
    return indices, is_selected
