"""mmengine asks whether mmcv is compiled through ``pkgutil.find_loader``, gone in Python 3.14."""

import importlib.util
import pkgutil
from types import SimpleNamespace

from mmcv.utils import ext_loader
from mmengine.utils.dl_utils import misc


def _find_loader(name: str) -> object:
    spec = importlib.util.find_spec(name)
    return spec and spec.loader


def install() -> None:
    """Give the two modules that call ``find_loader`` a replacement, if Python has none."""
    if not hasattr(pkgutil, "find_loader"):
        misc.pkgutil = ext_loader.pkgutil = SimpleNamespace(find_loader=_find_loader)
