"""DisCNN's losses.

Each takes (B, 16) ``outputs``, the (B,) mask ``is_positive``, and (B, 4) ``boxes``: the object of
each positive patch, in patch pixels.
"""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmsan.models.discnn.crops import PATCH_SIZE
from mmsan.models.discnn.framing import compute_framing
from mmsan.ops.boxes import compute_iou

# Box deltas are the center's offset from the window's, in half windows, and the logs of the box's
# width and height over this fraction of the window's side.
_REFERENCE_SIDE = 0.7
_FULL_SCORE_IOU = 0.75


@MODELS.register_module()
class N2OLoss(nn.Module):
    """Negatives to origin, as reconstructed from the paper's description.

    A positive's loss is the cross-entropy of its outputs as logits, with target class 0. A
    negative's loss is its squared L2 norm.

    Args:
        origin_weight: The weight of the squared norm.
        classify_negatives: Add a cross-entropy for negatives, with target class 1. Their optimum
            is then near the origin, not at it.
    """

    def __init__(self, origin_weight: float = 1.0, classify_negatives: bool = False) -> None:
        super().__init__()
        self.origin_weight, self.classify_negatives = origin_weight, classify_negatives

    def forward(self, outputs: Tensor, is_positive: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        cross_entropies = F.cross_entropy(outputs, (~is_positive).long(), reduction="none")
        return {
            "loss_cls": (cross_entropies * (is_positive | self.classify_negatives)).mean(),
            "loss_origin": self.origin_weight * (outputs.square().sum(dim=1) * ~is_positive).mean(),
        }


def _compute_box_deltas(outputs: Tensor) -> Tensor:
    """Return (B, 4) deltas from the outputs' direction, which leaves the norm free as the score."""
    return outputs[:, -4:] / outputs[:, :-4].norm(dim=1, keepdim=True).clamp(min=1)


def refine_windows(windows: Tensor, outputs: Tensor) -> Tensor:
    """Decode the box regression that ``FramingLoss`` trains.

    Args:
        windows: (W, 4) boxes in image pixels.
        outputs: (W, 16) outputs of the network for them.

    Returns:
        (W, 4) boxes in image pixels.
    """
    sides, deltas = windows[:, 2:] - windows[:, :2], _compute_box_deltas(outputs)
    centers = windows[:, :2] + sides * (1 + deltas[:, :2].clamp(-1, 1)) / 2
    half_sides = sides * _REFERENCE_SIDE * deltas[:, 2:].clamp(-3, 1).exp() / 2
    return torch.cat([centers - half_sides, centers + half_sides], dim=1)


@MODELS.register_module()
class FramingLoss(nn.Module):
    """A logistic loss on the output's L2 norm, and box regression on its direction.

    A positive's target probability is how well the patch frames its box, times a factor that grows
    with the IoU of the regressed box. So the window with the best box gets the highest score.

    Args:
        midpoint: The norm that corresponds to a probability of 0.5.
        box_weight: The weight of the smooth L1 loss on a positive's box deltas.
    """

    def __init__(self, midpoint: float = 6.0, box_weight: float = 1.0) -> None:
        super().__init__()
        self.midpoint, self.box_weight = midpoint, box_weight

    def forward(self, outputs: Tensor, is_positive: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        corners = boxes.new_full((len(boxes), 2), PATCH_SIZE)
        windows = torch.cat([corners / 2, corners[:, :1]], dim=1)
        framing = compute_framing(windows, boxes) * is_positive
        ious = compute_iou(refine_windows(F.pad(corners, (2, 0)), outputs.detach()), boxes)
        probabilities = framing * (ious / _FULL_SCORE_IOU).clamp(max=1)
        logits = outputs.norm(dim=1) - self.midpoint
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1) / PATCH_SIZE
        offsets = (boxes[:, :2] + boxes[:, 2:]) / PATCH_SIZE - 1
        targets = torch.cat([offsets, (sides / _REFERENCE_SIDE).log()], dim=1)
        errors = F.smooth_l1_loss(_compute_box_deltas(outputs), targets, reduction="none", beta=0.1)
        return {
            "loss_cls": F.binary_cross_entropy_with_logits(logits, probabilities),
            "loss_bbox": self.box_weight * (errors.sum(dim=1) * framing.sqrt()).mean(),
        }
