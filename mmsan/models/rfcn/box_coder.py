"""Converting between boxes and regression deltas, for a whole batch."""

import math
from typing import Any

import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor, nn

from mmsan.ops.boxes import clip_boxes
from mmsan.utils.errors import UserError

_MAX_LOG_SCALE = math.log(1000 / 16)
_MIN_SIDE = 1e-3  # Pixels. Keeps the deltas of padding rows finite.


class BatchBoxCoder(nn.Module):
    """mmdet's ``DeltaXYWHBBoxCoder``, with its constants kept on the device.

    Boxes and deltas are (B, N, 4), and broadcast against each other.
    """

    means: Tensor
    stds: Tensor

    def __init__(self, coder: Any) -> None:
        if type(coder) is not DeltaXYWHBBoxCoder:
            raise UserError(
                f"R-FCN's bbox_coder must be a DeltaXYWHBBoxCoder, got {type(coder).__name__}."
            )
        super().__init__()
        self.register_buffer("means", torch.tensor(coder.means).float(), persistent=False)
        self.register_buffer("stds", torch.tensor(coder.stds).float(), persistent=False)
        self.clip_border = coder.clip_border
        self.max_shift = coder.ctr_clamp if coder.add_ctr_clamp else None

    def encode(self, priors: Tensor, boxes: Tensor) -> Tensor:
        """Return the deltas that move ``priors`` onto ``boxes``."""
        prior_sides = (priors[..., 2:] - priors[..., :2]).clamp(min=_MIN_SIDE)
        sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=_MIN_SIDE)
        shifts = (boxes[..., :2] + boxes[..., 2:] - (priors[..., :2] + priors[..., 2:])) * 0.5
        deltas = torch.cat([shifts / prior_sides, (sides / prior_sides).log()], dim=-1)
        return (deltas - self.means) / self.stds

    def decode(self, priors: Tensor, deltas: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """Apply ``deltas``, and clip to the (B, 2) widths and heights if they are given."""
        deltas = deltas * self.stds + self.means
        sides = priors[..., 2:] - priors[..., :2]
        shifts, log_scales = sides * deltas[..., :2], deltas[..., 2:]
        if self.max_shift is None:
            log_scales = log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        else:
            shifts = shifts.clamp(-self.max_shift, self.max_shift)
            log_scales = log_scales.clamp(max=_MAX_LOG_SCALE)
        centers = (priors[..., :2] + priors[..., 2:]) * 0.5 + shifts
        half_sides = sides * log_scales.exp() * 0.5
        boxes = torch.cat([centers - half_sides, centers + half_sides], dim=-1)
        if image_sizes is None or not self.clip_border:
            return boxes
        return clip_boxes(boxes, image_sizes)
