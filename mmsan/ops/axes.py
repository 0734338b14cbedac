"""What the ops need in order to be exported: a query, and a reshape that keeps axes dynamic."""

import torch
from torch import Tensor


def is_exporting() -> bool:
    """Return whether ``torch.export`` or the TorchScript tracer is recording a graph."""
    is_capturing = getattr(torch.compiler, "is_exporting", None)  # torch 2.1 does not have it.
    return torch.jit.is_tracing() or (is_capturing is not None and is_capturing())


def split_axis(tensor: Tensor, axis: int, *sizes: int) -> Tensor:
    """``Tensor.unflatten``, which the TorchScript exporter ties to the example's other axes."""
    if not torch.jit.is_tracing():
        return tensor.unflatten(axis, sizes)
    return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])
