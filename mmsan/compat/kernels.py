"""The kernels that two-stage detectors need from ``mmcv._ext``, built on torchvision.

Names and arguments are those that ``mmcv.ops`` calls with. Most write into tensors that the
caller has allocated.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

# By mmcv's name, and looked up at each call: `register_kernel` can replace one with a faster one.
# `deform_conv2d` is not mmcv's: it is what all the deformable convolutions below are built on.
KERNELS: dict[str, Callable[..., Any]] = {"deform_conv2d": torchvision.ops.deform_conv2d}


def register_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: serve ``function`` as the mmcv kernel of the same name."""
    KERNELS[function.__name__] = function
    return function


def compute_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad_output: Tensor
) -> tuple[Tensor, ...]:
    """Differentiate ``function`` by autograd, since torchvision's backward kernels are private."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*inputs), inputs, grad_output)


@register_kernel
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def _roi_align(
    maps: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    if pool_mode == 0:
        raise NotImplementedError("RoIAlign with pool_mode='max' needs compiled mmcv; use 'avg'.")
    size = (aligned_height, aligned_width)
    return torchvision.ops.roi_align(
        maps, rois.to(maps), size, spatial_scale, sampling_ratio, aligned
    )


@register_kernel
def roi_align_forward(
    maps: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **options: Any
) -> None:
    output.copy_(_roi_align(maps, rois, **options))


@register_kernel
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **options: Any,
) -> None:
    # Pooling is linear, so its gradient is the same at any input of this shape.
    (grad,) = compute_gradients(
        lambda maps: _roi_align(maps, rois, **options), [grad_input], grad_output
    )
    grad_input.copy_(grad)


def _compute_bin_ranges(low: Tensor, high: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """First and past-the-last cell of each bin along one axis, both (R, bins)."""
    steps = torch.arange(bins + 1, device=low.device)
    edges = low[:, None] + steps * ((high - low) / bins)[:, None]
    first, end = edges[:, :-1].floor().clamp(0, size), edges[:, 1:].ceil().clamp(0, size)
    return first, torch.where((high > low)[:, None], end, first)


@register_kernel
def roi_pool_forward(
    maps: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    # torchvision rounds a RoI's corners and mmcv does not, so each of mmcv's bins goes in as a
    # RoI of its own, in whole cells.
    channels, height, width = maps.shape[1:]
    low, high = rois[:, 1:3] * spatial_scale, (rois[:, 3:] + 1) * spatial_scale
    left, right = (
        x[:, None, :] for x in _compute_bin_ranges(low[:, 0], high[:, 0], pooled_width, width)
    )
    top, bottom = (
        y[:, :, None] for y in _compute_bin_ranges(low[:, 1], high[:, 1], pooled_height, height)
    )
    columns = torch.broadcast_tensors(rois[:, :1, None], left, top, right - 1, bottom - 1)
    bins = torch.stack(columns, dim=-1).view(-1, 5).to(maps)
    is_empty = ((right <= left) | (bottom <= top))[:, None]
    results = torch.ops.torchvision.roi_pool(maps, bins, 1.0, 1, 1)
    for target, result, fill_value in zip((output, argmax), results, (0, -1), strict=True):
        grid = result.view(len(rois), pooled_height, pooled_width, channels).permute(0, 3, 1, 2)
        target.copy_(grid.masked_fill(is_empty, fill_value))


@register_kernel
def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, **options: Any
) -> None:
    batch_size, channels, height, width = grad_input.shape
    image = rois[:, 0].long()[:, None, None, None]
    channel = torch.arange(channels, device=rois.device)[:, None, None]
    grad_input.view(batch_size, channels, height * width).index_put_(
        (image, channel, argmax.long().clamp(min=0)), grad_output * (argmax >= 0), accumulate=True
    )


def _bind_deform_conv(options: dict[str, Any]) -> Callable[..., Tensor]:
    """The op with the geometry that mmcv's two deformable ops each name their own way."""
    names = (
        ("dH", "dW", "padH", "padW", "dilationH", "dilationW")
        if "dH" in options
        else ("stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w")
    )
    values = tuple(options[name] for name in names)

    def convolve(
        maps: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return KERNELS["deform_conv2d"](
            maps, offset, weight, None, values[:2], values[2:4], values[4:], mask
        )

    return convolve


@register_kernel
def deform_conv_forward(
    maps: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *buffers: Tensor, **options: Any
) -> None:
    output.copy_(_bind_deform_conv(options)(maps, offset, weight))


@register_kernel
def deform_conv_backward_input(
    maps: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *buffers: Tensor,
    **options: Any,
) -> None:
    grads = compute_gradients(_bind_deform_conv(options), [maps, offset, weight], grad_output)
    grad_input.copy_(grads[0])
    grad_offset.copy_(grads[1])


@register_kernel
def deform_conv_backward_parameters(
    maps: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *buffers: Tensor,
    scale: float,
    **options: Any,
) -> None:
    # mmcv does not pass the weight. The op is linear in it, so any tensor of its shape will do.
    grads = compute_gradients(_bind_deform_conv(options), [maps, offset, grad_weight], grad_output)
    grad_weight.add_(grads[2], alpha=scale)


@register_kernel
def modulated_deform_conv_forward(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **options: Any,
) -> None:
    output.copy_(_bind_deform_conv(options)(maps, offset, weight, mask))
    if options["with_bias"]:
        output += bias[:, None, None]


@register_kernel
def modulated_deform_conv_backward(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **options: Any,
) -> None:
    grads = compute_gradients(_bind_deform_conv(options), [maps, offset, weight, mask], grad_output)
    for target, grad in zip((grad_input, grad_offset, grad_weight, grad_mask), grads, strict=True):
        target.copy_(grad)
    if options["with_bias"]:
        grad_bias.copy_(grad_output.sum(dim=(0, 2, 3)))
