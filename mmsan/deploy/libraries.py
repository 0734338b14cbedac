"""Importing the optional libraries with their telemetry off. Both runtimes have it on."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from mmsan.utils.errors import UserError

# `import openvino` sends a usage event through this package, unless it cannot be imported.
_TELEMETRY_PACKAGE = "openvino_telemetry"


def is_installed(package: str) -> bool:
    """Return whether a top-level package can be imported, without importing it."""
    return importlib.util.find_spec(package) is not None


def require_installed(package: str) -> None:
    """Raise ``UserError``, with the command that installs it, if ``package`` is missing."""
    if not is_installed(package):
        hint = " (it has no build for Python 3.15)" if package == "onnxruntime" else ""
        raise UserError(f"{package} is not installed{hint}. Run: pip install {package}")


def import_optional(name: str) -> Any:
    """Import the module ``name`` of an optional package, with telemetry disabled.

    Raises:
        UserError: The package is not installed.
    """
    require_installed(name.partition(".")[0])
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    modules: dict[str, Any] = sys.modules
    is_blocked = modules.setdefault(_TELEMETRY_PACKAGE, None) is None
    try:
        return importlib.import_module(name)
    finally:
        if is_blocked:
            del modules[_TELEMETRY_PACKAGE]
