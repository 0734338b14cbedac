"""Restricted unpickling that also accepts MMDetection's checkpoints.

From torch 2.6 on, ``torch.load`` rejects the log buffers that mmengine stores, so mmengine cannot
open its own files. Disabling the restriction would let a file run code.
"""

import os
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from mmsan.utils.errors import UserError

RESTRICTED_BY_DEFAULT = torch.__version__ >= "2.6"
Decoder = TypeVar("Decoder", bound=Callable[..., Any])


def _get_buffer_statistic(owner: object, name: str) -> Any:
    """Replaces ``getattr``, with which a pickle refers to the methods of a log buffer."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise ValueError(f"it reads the attribute {name!r} of {owner!r}")
    return getattr(HistoryBuffer, name)


def _allow_log_buffers() -> AbstractContextManager[Any]:
    if not RESTRICTED_BY_DEFAULT:
        return nullcontext()
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    allowed.append((_get_buffer_statistic, "builtins.getattr"))
    allowed += [type(np.dtype(name)) for name in ("f4", "f8", "i4", "i8", "u1", "?")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # numpy 1 and 2
        allowed.append((np.zeros(0).__reduce__()[0], f"{module}._reconstruct"))
        allowed.append((np.float64().__reduce__()[0], f"{module}.scalar"))
    return torch.serialization.safe_globals(allowed)


def _has_zip_signature(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _validate_container(path: str) -> None:
    """Before 2.6, even a restricted ``torch.load`` extracts tar files and loads TorchScript."""
    if not _has_zip_signature(path):
        raise ValueError("it is not in PyTorch's zip format, the only safe one before torch 2.6")
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("it is a TorchScript program")


def load_restricted(
    filename: str | os.PathLike[str], map_location: Any = "cpu", memory_map: bool = False
) -> Any:
    """Call ``torch.load`` for tensors, plain data and mmengine's log buffers only.

    Args:
        filename: The file.
        map_location: As in ``torch.load``.
        memory_map: Map the tensors instead of reading them, if the file is in the zip format.

    Returns:
        The unpickled object.

    Raises:
        FileNotFoundError: The file does not exist.
        UserError: The file is corrupt or holds other objects.
    """
    path = os.path.expanduser(filename)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path}: no such file")
    try:
        if not RESTRICTED_BY_DEFAULT:
            _validate_container(path)
        memory_map = memory_map and _has_zip_signature(path)
        with _allow_log_buffers():
            return torch.load(path, map_location=map_location, weights_only=True, mmap=memory_map)
    except Exception as error:  # A corrupt pickle can raise anything.
        # torch's message advises lifting the restriction, so keep only the cause.
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().split("\n")[0]
        raise UserError(
            f"{path} is damaged, or is not a checkpoint of tensors and plain data: "
            f"{cause.split('. ')[0] or type(error).__name__}"
        ) from None


def register_checkpoint_decoder(decoder: Decoder) -> Decoder:
    """Decorator: mmengine passes each checkpoint it loads through ``decoder(content, name)``."""
    load_checkpoint = CheckpointLoader.load_checkpoint

    def load_and_decode(filename: str, *args: Any, **kwargs: Any) -> Any:
        return decoder(load_checkpoint(filename, *args, **kwargs), filename)

    CheckpointLoader.load_checkpoint = staticmethod(load_and_decode)
    return decoder


def install() -> None:
    """Make mmengine open local files with ``load_restricted``, where it cannot otherwise."""
    if RESTRICTED_BY_DEFAULT:
        CheckpointLoader.register_scheme(prefixes="", loader=load_restricted, force=True)
