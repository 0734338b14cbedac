"""``mmcv._ext``: a stub for mmcv-lite, which omits it, and a fix where it is compiled."""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from mmsan.compat.kernels import KERNELS

EXTENSION = "mmcv._ext"
# These read a channels-last tensor, which mmsan's backbones return, as if it were contiguous.
_STRIDE_UNAWARE_KERNELS = (
    "roi_align_forward",
    "roi_pool_forward",
    "roi_pool_backward",
    "deform_roi_pool_forward",
    "deform_roi_pool_backward",
    "carafe_forward",
)


class ExtensionStub(ModuleType):
    """Serves ``KERNELS``. mmcv asks for all its ops on import, so the rest fail only if called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return KERNELS.get(name) or functools.partial(_raise_not_compiled, name)


def _raise_not_compiled(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"mmcv's op '{name}' needs compiled mmcv, and this is mmcv-lite. To get it: "
        "conda install -c conda-forge mmcv=2.1.0, or see "
        "https://mmcv.readthedocs.io/en/latest/get_started/installation.html"
    )


def _call_with_contiguous_tensors(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """mmcv allocates the output arguments contiguous, so only inputs are copied."""
    return kernel(*(x.contiguous() if torch.is_tensor(x) else x for x in args), **kwargs)


def install() -> None:
    """Put the stub in ``sys.modules`` or, if mmcv is compiled, wrap its pooling kernels."""
    if EXTENSION in sys.modules or importlib.util.find_spec(EXTENSION):
        extension = importlib.import_module(EXTENSION)
        for name in _STRIDE_UNAWARE_KERNELS:
            wrapper = functools.partial(_call_with_contiguous_tensors, getattr(extension, name))
            setattr(extension, name, wrapper)
        return
    stub = ExtensionStub(EXTENSION)
    # With no loader, mmengine's and mmcv's own checks still answer "not compiled".
    stub.__spec__ = importlib.machinery.ModuleSpec(EXTENSION, loader=None)
    sys.modules[EXTENSION] = stub


@functools.cache
def has_mmcv_kernels(device_type: str) -> bool:
    """Whether mmcv has compiled kernels for ``device_type``, such as ``"cuda"``."""
    extension = importlib.import_module(EXTENSION)
    if isinstance(extension, ExtensionStub):
        return False
    if device_type == "cuda" and torch.version.cuda:
        return extension.get_compiling_cuda_version() != "not available"
    return device_type == "cpu"
