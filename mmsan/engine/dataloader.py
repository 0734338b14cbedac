"""Data loader settings for the device, and a cheap transfer of batches from the workers."""

import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader

from mmsan.engine.signals import ignore_stop_signals

_MAX_WORKERS = 16
_RESERVED_CORES = 2  # For the thread that launches kernels and the one that pins memory.


def build_dataloader(config: Mapping[str, Any], device: torch.device, **kwargs: Any) -> DataLoader:
    """Build a data loader, with the device's defaults for the settings that ``config`` omits.

    Args:
        config: A config's ``train_dataloader``, ``val_dataloader`` or ``test_dataloader``.
        device: The model's device.
        **kwargs: Passed to mmengine's ``Runner.build_dataloader``.

    Returns:
        On a GPU, by default, a loader whose workers prefetch batches with pinned images.
    """
    settings = {"pin_memory": device.type == "cuda", **config}
    if settings.get("num_workers") is None:
        settings["num_workers"] = get_default_worker_count(device)
    if settings["num_workers"] == 0:  # PyTorch rejects these without workers.
        settings.update(persistent_workers=False, prefetch_factor=None)
    loader = Runner.build_dataloader(settings, **kwargs)
    if loader.num_workers:
        loader.worker_init_fn = partial(_initialize_worker, loader.worker_init_fn)
        if loader.pin_memory and torch.cuda.is_available():
            loader.collate_fn = partial(_collate_and_pack, loader.collate_fn)
    return loader


def get_default_worker_count(device: torch.device) -> int:
    """Return 0 on the CPU, whose cores the model needs, and else this process's spare cores."""
    if device.type == "cpu":
        return 0
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    core_count //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - _RESERVED_CORES, 2), _MAX_WORKERS)


def _initialize_worker(initialize: Callable[[int], None] | None, worker_id: int) -> None:
    ignore_stop_signals()
    if initialize is not None:
        initialize(worker_id)


def _collate_and_pack(collate: Callable[[Sequence], Any], samples: Sequence) -> Any:
    match batch := collate(samples):
        case {"inputs": [Tensor() as first, *others]} if all(
            image.dtype == first.dtype for image in others
        ):
            return PackedBatch(batch)
    return batch


class PackedBatch:
    """A batch as one tensor of pixels and one byte string.

    PyTorch sends each tensor from a worker as a shared memory file of its own, with a socket
    connection for the descriptor. A detection batch has five tensors for each image.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.shapes = [image.shape for image in batch["inputs"]]
        self.pixels = torch.cat([image.reshape(-1) for image in batch["inputs"]])
        stream = io.BytesIO()
        _TensorValuePickler(stream, pickle.HIGHEST_PROTOCOL).dump({**batch, "inputs": None})
        self.pickled_fields = stream.getvalue()

    def unpack(self) -> dict[str, Any]:
        """Return the original batch, whose images are views of ``pixels``."""
        chunks = self.pixels.split([shape.numel() for shape in self.shapes])
        images = [chunk.view(shape) for chunk, shape in zip(chunks, self.shapes, strict=True)]
        return pickle.loads(self.pickled_fields) | {"inputs": images}

    def pin_memory(self) -> dict[str, Any]:
        """Called by the data loader's pinning thread, which yields the result."""
        self.pixels = self.pixels.pin_memory()
        return self.unpack()


class _TensorValuePickler(pickle.Pickler):
    """Pickles tensors as NumPy arrays, which load without a call of ``torch.load`` each."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.dtype != torch.bfloat16:
            return torch.as_tensor, (value.numpy(),)
        return NotImplemented
