"""Equivalents of PyTorch functions that an exporter refuses, or turns into a worse graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CUBIC_COEFFICIENT = -0.5  # That of PyTorch's antialiased resize.


class ExportRewrites(TorchFunctionMode):
    """A context in which those functions are replaced."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # The TorchScript exporter refuses this, and the runtimes differ in how they antialias.
        if function is F.interpolate and kwargs["antialias"]:
            if kwargs["mode"] != "bicubic" or kwargs["align_corners"] or kwargs["size"] is None:
                raise NotImplementedError(f"F.interpolate cannot be exported with {kwargs}")
            return resize_antialiased(args[0], kwargs["size"])
        # This would export with about twenty nodes of shape arithmetic.
        if function is F.scaled_dot_product_attention and not any(
            isinstance(option, Tensor) or option for option in (*args[3:], *kwargs.values())
        ):
            query, key, value = args[:3]
            logits = (query * int(query.shape[-1]) ** -0.5) @ key.transpose(-2, -1)
            return logits.softmax(dim=-1) @ value
        # The TorchScript exporter needs a constant shape and both parameters here, and no Python
        # float, which it would make a float64.
        if function is F.layer_norm:
            shape = [int(size) for size in args[1]]
            args, kwargs = (args[0], shape), dict(kwargs)
            for name, create in (("weight", torch.ones), ("bias", torch.zeros)):
                kwargs[name] = create(shape) if kwargs[name] is None else kwargs[name]
        elif function is torch.where:
            args = tuple(torch.tensor(x) if isinstance(x, float) else x for x in args)
        return function(*args, **kwargs)


def resize_antialiased(maps: Tensor, size: Sequence[int]) -> Tensor:
    """PyTorch's antialiased bicubic resize of (B, C, H, W) maps, as two matrix products."""
    rows, columns = (_compute_cubic_weights(int(maps.shape[2 + i]), size[i]) for i in (0, 1))
    cells = maps.permute(0, 2, 3, 1)
    cells = (rows @ cells.flatten(2)).reshape(maps.shape[0], size[0], *cells.shape[2:])
    return (columns @ cells).permute(0, 3, 1, 2)


def _compute_cubic_weights(source_size: int, target_size: int) -> Tensor:
    """(target_size, source_size), each row with a sum of 1."""
    indices = torch.arange(target_size, dtype=torch.float32)
    scale = source_size / (indices[-1] + 1)
    offsets = torch.arange(source_size) + 0.5 - (indices[:, None] + 0.5) * scale
    x, a = offsets.abs() / scale.clamp(min=1), _CUBIC_COEFFICIENT
    inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    weights = torch.where(x < 1, inner, outer * (x < 2).float())
    return weights / weights.sum(dim=1, keepdim=True)
