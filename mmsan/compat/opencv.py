"""Checking the OpenCV build that mmengine depends on, and undoing its side effects."""

import ctypes
import importlib
import sys

import torch

from mmsan.utils.errors import UserError


class OpenCVError(UserError, ImportError):
    """OpenCV is installed but cannot be loaded."""


def require_opencv() -> None:
    """Import ``cv2``. mmengine requires its GUI build, whose libraries a headless server lacks.

    Raises:
        OpenCVError: The import failed. The message has the command that fixes it.
    """
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise OpenCVError(
            f"OpenCV does not load ({error}). On a server without a desktop, run: "
            f"{sys.executable} -m pip install --force-reinstall --no-deps opencv-python-headless"
        ) from None


def disable_dynamic_threads() -> None:
    """conda-forge's OpenCV lets OpenMP start fewer threads than asked for on a busy machine.

    PyTorch shares that OpenMP, and its convolutions then deadlock waiting for the missing threads.
    """
    pytorch = ctypes.CDLL(torch._C.__file__)
    if hasattr(pytorch, "omp_set_dynamic"):
        pytorch.omp_set_dynamic(0)
