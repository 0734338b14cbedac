"""Importing mmdet without the heavy libraries that only its rarely used features need.

mmengine, mmdet, torchvision and timm import TorchDynamo, FSDP, matplotlib and SciPy at module
level, which takes longer than ``import torch``. The import statements listed here get proxies that
import on first use. ``sys.modules`` never holds a proxy, so all other code gets the real modules.
"""

import builtins
import functools
import gc
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

# By importing module. It only calls what it imports from these, and never at import time.
_DEFERRED_MODULES: dict[str, tuple[str, ...]] = {
    "mmdet.evaluation.metrics.crowdhuman_metric": ("scipy.sparse", "scipy.sparse.csgraph"),
    "mmdet.models.task_modules.assigners.hungarian_assigner": ("scipy.optimize",),
    "mmdet.models.task_modules.assigners.topk_hungarian_assigner": ("scipy.optimize",),
    "mmdet.models.task_modules.tracking.aflink": ("scipy.optimize",),
    "mmdet.models.task_modules.tracking.kalman_filter": ("scipy.linalg",),
    "mmdet.structures.mask.structures": ("shapely.geometry",),
    "mmdet.utils.mot_error_visualize": ("matplotlib.patches", "matplotlib.pyplot", "seaborn"),
    "mmdet.visualization.local_visualizer": ("seaborn",),
    "mmengine._strategy": ("mmengine._strategy.fsdp",),
    "mmengine.config.config": ("yapf", "yapf.yapflib.yapf_api"),
    "mmengine.model.wrappers": ("mmengine.model.wrappers.fully_sharded_distributed",),
    "mmengine.optim.optimizer": ("mmengine.optim.optimizer.zero_optimizer",),
    "torchvision.ops.roi_align": ("torch._dynamo.utils",),
}
# timm looks for these parameters at import time, and disables the backend if one is missing.
_KEYWORD_PARAMETERS = {"varlen_attn": ("scale", "window_size", "enable_gqa")}
if torch.__version__ >= "2.16":  # Earlier releases may lack the modules or those parameters.
    _DEFERRED_MODULES["timm.layers.attention_flex"] = (
        "torch.nn.attention.flex_attention",
        "torch.nn.attention.varlen",
    )
# Public classes in those modules. Packages export them, and registries find them, on demand.
_DEFERRED_CLASSES = {
    "FSDPStrategy": "mmengine._strategy.fsdp",
    "MMFullyShardedDataParallel": "mmengine.model.wrappers.fully_sharded_distributed",
    "ZeroRedundancyOptimizer": "mmengine.optim.optimizer.zero_optimizer",
}


class _Proxy:
    """A module, or a callable in it, that is imported when it is first used."""

    def __init__(self, module_name: str, attribute: str | None = None) -> None:
        self._module_name, self._attribute = module_name, attribute
        if names := _KEYWORD_PARAMETERS.get(attribute or ""):
            kind = inspect.Parameter.KEYWORD_ONLY
            self.__signature__ = inspect.Signature(
                [inspect.Parameter(name, kind) for name in names]
            )

    def _resolve(self) -> Any:
        module = importlib.import_module(self._module_name)
        return getattr(module, self._attribute) if self._attribute else module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._resolve()(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return self._module_name in sys.modules and isinstance(value, self._resolve())

    def __getattr__(self, name: str) -> Any:
        # Code that scans modules, such as inspect and pickle, must not trigger the import.
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)
        return getattr(self._resolve(), name)


def _create_proxy(module_name: str, fromlist: Sequence[str] | None) -> Any:
    """Return what ``__import__`` would: the module for ``from``, and else its top-level package."""
    if fromlist:
        return SimpleNamespace(**{name: _Proxy(module_name, name) for name in fromlist})
    proxy: Any = _Proxy(module_name)
    for name in reversed(module_name.split(".")[1:]):
        proxy = SimpleNamespace(**{name: proxy})
    return proxy


@contextmanager
def defer_heavy_imports() -> Iterator[None]:
    """Defer the listed import statements, and garbage collection, while the block runs."""
    builtin_import = builtins.__import__

    def import_or_defer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if globals and (deferred_names := _DEFERRED_MODULES.get(globals.get("__name__"))):
            module_name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            if module_name in deferred_names and module_name not in sys.modules:
                return _create_proxy(module_name, fromlist)
        return builtin_import(name, globals, locals, fromlist, level)

    was_collecting = gc.isenabled()
    gc.disable()
    builtins.__import__ = import_or_defer
    try:
        yield
    finally:
        builtins.__import__ = builtin_import
        if was_collecting:
            gc.enable()


def import_timm() -> ModuleType:
    """Return the ``timm`` package, imported without TorchDynamo."""
    disable_compiler = torch.compiler.disable
    # This decorator imports TorchDynamo when it is applied. PyTorch's internal one does so only
    # when the decorated function is called.
    torch.compiler.disable = getattr(torch, "_disable_dynamo", disable_compiler)
    try:
        with defer_heavy_imports():
            return importlib.import_module("timm")
    finally:
        torch.compiler.disable = disable_compiler


def load_classes_on_demand() -> None:
    """Replace the class proxies that mmengine's packages export, since none can be subclassed."""
    from mmengine.registry import Registry

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("mmengine."):
            for name in _DEFERRED_CLASSES.keys() & vars(module).keys():
                if isinstance(proxy := vars(module)[name], _Proxy):
                    delattr(module, name)
                    vars(module)["__getattr__"] = functools.partial(_get_class, name, proxy)

    get_registered = Registry.get

    @functools.wraps(get_registered)
    def import_and_get(registry: Registry, key: str) -> Any:
        if module_name := _DEFERRED_CLASSES.get(str(key).rpartition(".")[2]):
            importlib.import_module(module_name)
        return get_registered(registry, key)

    Registry.get = import_and_get


def _get_class(class_name: str, proxy: _Proxy, name: str) -> Any:
    if name != class_name:
        raise AttributeError(name)
    return proxy._resolve()
