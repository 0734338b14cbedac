"""A batch's ground truth and proposals as padded tensors.

Shapes: B images, G ground-truth boxes, C crowd regions, R proposals. Boxes are x1, y1, x2, y2 in
the pixels of the network's input, and padding rows are all zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import SampleList
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor


class Targets(NamedTuple):
    """What the losses know about a batch.

    Attributes:
        image_sizes, padded_sizes: (B, 2) width and height of each image, and of the region that
            has anchors.
        gt_bboxes, gt_labels, is_gt: (B, G, 4), (B, G) and (B, G).
        crowd_bboxes: (B, C, 4).
    """

    image_sizes: Tensor
    padded_sizes: Tensor
    gt_bboxes: Tensor
    gt_labels: Tensor
    is_gt: Tensor
    crowd_bboxes: Tensor


class Proposals(NamedTuple):
    """(B, R, 4) ``bboxes`` and (B, R) ``is_valid``."""

    bboxes: Tensor
    is_valid: Tensor


def collect_sizes(samples: SampleList, key: str, device: torch.device) -> Tensor:
    """Return the (B, 2) widths and heights of the samples' ``img_shape`` or ``pad_shape``."""
    sizes = [sample.get(key)[1::-1] for sample in samples]
    return torch.tensor(sizes, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def pad_targets(samples: SampleList, device: torch.device) -> Targets:
    """Collect the samples' ground truth, wherever it is, into tensors on ``device``."""
    instances = [sample.gt_instances for sample in samples]
    boxes = [get_box_tensor(image.bboxes) for image in instances]
    no_boxes = boxes[0][:0]
    crowds = [
        get_box_tensor(sample.ignored_instances.bboxes)
        if "ignored_instances" in sample
        else no_boxes
        for sample in samples
    ]
    gt_bboxes, is_gt = _pad_rows(boxes)
    tensors = (
        gt_bboxes,
        _pad_rows([image.labels for image in instances])[0],
        is_gt,
        _pad_rows(crowds)[0],
    )
    return Targets(
        collect_sizes(samples, "img_shape", device),
        collect_sizes(samples, "pad_shape", device),
        *(tensor.to(device, non_blocking=True) for tensor in tensors),
    )


def pad_proposals(proposals: Sequence[InstanceData]) -> Proposals:
    """Convert mmdet's proposals, one entry for each image."""
    return Proposals(*_pad_rows([get_box_tensor(image.bboxes) for image in proposals]))


def unpad_proposals(proposals: Proposals, scores: Tensor) -> list[InstanceData]:
    """Convert to mmdet's proposals. Their shapes depend on the data, so this synchronizes."""
    return [
        InstanceData(bboxes=boxes, scores=image_scores, labels=torch.zeros_like(is_valid).long())[
            is_valid
        ]
        for boxes, is_valid, image_scores in zip(*proposals, scores, strict=True)
    ]


def _pad_rows(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """B tensors of (n, ...) -> (B, N, ...) and its (B, N) mask, in one gather."""
    counts = np.array([len(tensor) for tensor in tensors])
    columns = np.arange(max(counts.max(), 1))
    indices = np.where(columns < counts[:, None], (counts.cumsum() - counts)[:, None] + columns, -1)
    rows = torch.cat([*tensors, tensors[0].new_zeros(1, *tensors[0].shape[1:])])
    device_indices = torch.from_numpy(indices).to(rows.device)
    return rows[device_indices], device_indices >= 0
