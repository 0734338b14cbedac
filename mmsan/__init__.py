"""mmsan: R-FCN, the Scale Aware Network (SAN) and DisCNN on MMDetection.

Importing this package is cheap. PyTorch is imported when ``ops`` is used or a checkpoint is loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mmsan.utils.errors import UserError

if TYPE_CHECKING:
    from mmsan import ops
    from mmsan.apis.loading import load

__version__ = "0.6.0"
__all__ = ["UserError", "load", "ops"]


def __getattr__(name: str) -> Any:
    if name == "load":
        return importlib.import_module("mmsan.apis.loading").load
    if name == "ops":
        return importlib.import_module("mmsan.ops")
    raise AttributeError(f"module 'mmsan' has no attribute {name!r}")
