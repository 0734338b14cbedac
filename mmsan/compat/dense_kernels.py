"""The kernels that RetinaNet-style and Deformable DETR-style detectors call on a GPU.

On the CPU, mmdet and mmcv use PyTorch implementations of their own instead.
"""

from typing import Any

import torch.nn.functional as F
import torchvision
from torch import Tensor

from mmsan.compat.kernels import compute_gradients, register_kernel


def _compute_focal_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor, gamma: float, alpha: float
) -> Tensor:
    """(N, C) logits and (N,) labels, where C is the background -> (N, C) losses."""
    targets = F.one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits)
    losses = torchvision.ops.sigmoid_focal_loss(logits, targets, alpha, gamma)
    return losses * class_weights[labels, None] if class_weights.numel() else losses


@register_kernel
def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, class_weights: Tensor, output: Tensor, **options: float
) -> None:
    output.copy_(_compute_focal_loss(logits, labels, class_weights, **options))


@register_kernel
def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, class_weights: Tensor, grad_input: Tensor, **options: float
) -> None:
    # mmcv multiplies by the output's gradient itself.
    (grad,) = compute_gradients(
        lambda values: _compute_focal_loss(values, labels, class_weights, **options),
        [logits],
        logits.new_ones(logits.shape),
    )
    grad_input.copy_(grad)


@register_kernel
def ms_deform_attn_forward(
    values: Tensor,
    shapes: Tensor,
    level_starts: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    # mmcv.ops can be imported only after the stub that serves this kernel is installed.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(values, shapes, locations, weights)


@register_kernel
def ms_deform_attn_backward(
    values: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *grad_inputs: Tensor,
    **options: Any,
) -> None:
    grads = compute_gradients(
        lambda inputs, *sampling: ms_deform_attn_forward(inputs, shapes, None, *sampling),
        [values, locations, weights],
        grad_output,
    )
    for target, grad in zip(grad_inputs, grads, strict=True):
        target.copy_(grad)
