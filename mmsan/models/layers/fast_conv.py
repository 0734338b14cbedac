"""A conv and its frozen batch norm as one operation, by the fastest route. No module is changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmsan.ops.axes import is_exporting
from mmsan.ops.winograd import transform_kernel, winograd_conv2d

# With fewer input channels or cells, Winograd's transforms cost more than they save.
WINOGRAD_MIN_CHANNELS, WINOGRAD_MIN_CELLS = 128, 400
_FAST_PATHS_ENABLED = ContextVar("fast_paths_enabled", default=True)
# For each conv on the CPU: a key of what its prepared weight was made from, and that weight.
_WEIGHT_CACHE: WeakKeyDictionary[nn.Module, tuple[tuple, Tensor]] = WeakKeyDictionary()


@contextmanager
def disable_fast_paths() -> Iterator[None]:
    """Run every layer as it is defined, for exporting and for comparing."""
    token = _FAST_PATHS_ENABLED.set(False)
    try:
        yield
    finally:
        _FAST_PATHS_ENABLED.reset(token)


def has_fast_path(maps: Tensor) -> bool:
    """Whether convs on ``maps`` fold their batch norms and keep their channels last."""
    return _FAST_PATHS_ENABLED.get() and not is_exporting() and maps.dtype != torch.float64


def has_cpu_kernels(maps: Tensor) -> bool:
    """Whether the kernels that are specific to the CPU apply to ``maps``."""
    return maps.is_cpu and has_fast_path(maps)


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the type that autocast computes in on ``tensor``'s device, or None if it is off."""
    if not torch._C._is_any_autocast_enabled():
        return None
    empty = tensor.new_empty(0, 0, dtype=torch.float32)
    dtype = (empty @ empty).dtype  # The direct queries differ between releases of PyTorch.
    return None if dtype == torch.float32 else dtype


def apply_conv(conv: Any, maps: Tensor, norm: Any = None) -> Tensor:
    """Return ``norm(conv(maps))``, or ``conv(maps)`` if ``norm`` is None."""
    is_plain = type(conv) is nn.Conv2d and conv.padding_mode == "zeros"
    if is_plain and maps.is_cpu and conv.in_channels < 8 and conv.stride != (1, 1):
        # With channels last, oneDNN's backward pass of such a 1x1 conv corrupts the heap.
        maps, is_plain = maps.contiguous(), False
    if not (is_plain and has_fast_path(maps) and (norm is None or _is_foldable(norm))):
        return conv(maps) if norm is None else norm(conv(maps))
    scale, bias = None, conv.bias
    if norm is not None:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if bias is None else norm.running_mean - bias
        bias = torch.addcmul(norm.bias, mean, scale, value=-1)
    dtype = get_autocast_dtype(maps) or maps.dtype
    # In half precision, Winograd's transforms would round too much.
    use_winograd = maps.is_cpu and dtype == torch.float32 and _suits_winograd(conv, maps)
    prepare = _prepare_weight_with_cache if maps.is_cpu else _prepare_weight
    weight = prepare(conv, scale, use_winograd, dtype)
    if use_winograd:
        return winograd_conv2d(maps, weight, bias, conv.dilation[0])
    return F.conv2d(maps, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _is_foldable(norm: Any) -> bool:
    is_frozen = type(norm) is nn.BatchNorm2d and not norm.training
    return is_frozen and norm.affine and norm.track_running_stats


def _suits_winograd(conv: nn.Conv2d, maps: Tensor) -> bool:
    return (
        (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
        and conv.padding == conv.dilation == conv.dilation[::-1]
        and conv.in_channels >= WINOGRAD_MIN_CHANNELS
        and maps.numel() >= WINOGRAD_MIN_CELLS * conv.in_channels
    )


def _prepare_weight(
    conv: nn.Conv2d, scale: Tensor | None, use_winograd: bool, dtype: torch.dtype
) -> Tensor:
    weight = conv.weight if scale is None else conv.weight * scale.view(-1, 1, 1, 1)
    if use_winograd:
        return transform_kernel(weight)
    return weight.to(dtype, memory_format=torch.channels_last)


def _prepare_weight_with_cache(
    conv: nn.Conv2d, scale: Tensor | None, use_winograd: bool, dtype: torch.dtype
) -> Tensor:
    """Keep the prepared weight until its sources change. The check would stall a GPU."""
    sources = [conv.weight] if scale is None else [conv.weight, scale]
    # Sums, because writing through `.data`, as weight averaging does, leaves the version as it is.
    sums = [tensor.detach().sum().item() for tensor in sources]
    key = (use_winograd, dtype, conv.weight._version, torch.is_inference_mode_enabled(), *sums)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources)
    if not needs_gradient and conv in _WEIGHT_CACHE and _WEIGHT_CACHE[conv][0] == key:
        return _WEIGHT_CACHE[conv][1]
    weight = _prepare_weight(conv, scale, use_winograd, dtype)
    _WEIGHT_CACHE[conv] = key, weight.detach()
    return weight
