"""How well a window frames an object. The recommended recipe's score target follows from it."""

import torch
from torch import Tensor

# A window's error is its center's offset in x and y over its side, and the log of its side over
# the framing side. Detection has a window within the first limits for any object.
FULL_SCORE_ERROR = (0.18, 0.18, 0.25)
ZERO_SCORE_ERROR = (0.4, 0.4, 0.7)


def compute_framing_windows(boxes: Tensor) -> Tensor:
    """(..., 4) boxes -> (..., 3) x and y of the center, and side, of the best window for each."""
    sides = boxes[..., 2:] - boxes[..., :2]
    window_sides = torch.maximum(1.75 * sides.prod(dim=-1).sqrt(), 1.15 * sides.amax(dim=-1))
    return torch.cat([boxes[..., :2] + sides / 2, window_sides[..., None]], dim=-1)


def compute_framing(windows: Tensor, boxes: Tensor) -> Tensor:
    """(..., 3) windows and (..., 4) boxes -> (...) from 0 to 1, with broadcasting.

    The result is 1 up to ``FULL_SCORE_ERROR``, and falls linearly to 0 at ``ZERO_SCORE_ERROR``.
    """
    targets = compute_framing_windows(boxes)
    x_error, y_error = ((targets[..., :2] - windows[..., :2]) / windows[..., 2:]).unbind(dim=-1)
    errors = (x_error, y_error, (targets[..., 2] / windows[..., 2]).log())
    ramps = [
        (zero - error.abs()) / (zero - full)
        for error, full, zero in zip(errors, FULL_SCORE_ERROR, ZERO_SCORE_ERROR, strict=True)
    ]
    return torch.stack(ramps).amin(dim=0).clamp(0, 1)
