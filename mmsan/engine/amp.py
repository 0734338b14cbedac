"""Mixed precision: bfloat16 where the hardware has it, and float16 on older GPUs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.roi_heads import BaseRoIExtractor, BBoxHead
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.utils import apply_to
from torch import nn

from mmsan.utils.errors import UserError


@contextmanager
def enable_mixed_precision(
    model: nn.Module,
    dtype: torch.dtype | None = None,
) -> Iterator[None]:
    """Enter autocast on the model's device, keeping boxes and scores in float32.

    mmdet casts RoIs to the features' dtype, and 16 bits can move them by several pixels.

    Args:
        model: The detector.
        dtype: By default float16 on a GPU and bfloat16 on the CPU.
    """
    with _autocast(model, _find_float32_modules(model), dtype):
        yield


def _find_float32_modules(model: nn.Module) -> list[nn.Module]:
    types = BaseRoIExtractor | BaseDenseHead | BBoxHead
    return [module for module in model.modules() if isinstance(module, types)]


@contextmanager
def _autocast(
    model: nn.Module, float32_modules: list[nn.Module], dtype: torch.dtype | None
) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(next(model.parameters()).device.type, dtype))
        for module in float32_modules:
            if isinstance(module, BaseRoIExtractor):
                handle = module.register_forward_pre_hook(lambda _, args: _cast_to_float32(args))
            else:
                handle = module.register_forward_hook(lambda _, __, out: _cast_to_float32(out))
            stack.enter_context(handle)
        yield


def _cast_to_float32(values: Any) -> Any:
    return apply_to(values, torch.is_tensor, torch.Tensor.float)


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Runs the forward pass in bfloat16 on any device. That needs no loss scaling."""

    autocast_dtype = torch.bfloat16
    _float32_modules: list[nn.Module] | None = None

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        if self._float32_modules is None:  # Traversing the model takes about 0.5 ms.
            self._float32_modules = _find_float32_modules(model)
        with (
            super().optim_context(model),
            _autocast(model, self._float32_modules, self.autocast_dtype),
        ):
            yield


@OPTIM_WRAPPERS.register_module()
class Float16OptimWrapper(BFloat16OptimWrapper, AmpOptimWrapper):
    """Runs the forward pass in float16 on a GPU, with mmengine's loss scaling."""

    autocast_dtype = torch.float16


def has_bfloat16(device: torch.device | str = "cpu") -> bool:
    """Whether ``device`` has bfloat16 instructions. Emulation is slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def select_amp_wrapper(device: torch.device) -> str:
    """Return the ``optim_wrapper.type`` that ``--amp`` means on ``device``.

    Raises:
        UserError: The device has no 16-bit arithmetic that PyTorch can use.
    """
    if has_bfloat16(device):
        return "BFloat16OptimWrapper"
    if device.type == "cuda":
        return "Float16OptimWrapper"
    raise UserError(
        "--amp needs a CUDA GPU, or a CPU with AVX512-BF16 or AMX, and PyTorch finds neither. "
        "Omit it."
    )
