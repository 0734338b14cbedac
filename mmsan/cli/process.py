"""Settings for the command's own process. Importing the library never applies them."""

import atexit
import gc
import importlib
import sys
import warnings


def suppress_upstream_warnings() -> None:
    """Filter the dependencies' warnings that a user cannot act on."""
    # Pillow rejects an image above its limit, and warns at half of it, which phone cameras reach.
    warnings.filterwarnings("ignore", message=r"Image size \(\d+ pixels\) exceeds")
    # From mmdet's docstrings, where an installer such as uv does not compile bytecode.
    warnings.filterwarnings("ignore", ".*invalid escape sequence", SyntaxWarning)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings(
            "ignore", category=category, module=r"(mmengine|mmcv|mmdet|torch)\b"
        )


def import_models() -> None:
    """Import ``mmsan.models`` with the garbage collector off, which would add seconds to it."""
    if "mmsan.models" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("mmsan.models")
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.
