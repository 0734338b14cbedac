"""Keeping a frozen backbone's features on disk, so that each input is computed once.

An entry is named by a hash of the input and of the network, so it can never be stale. It holds each
map quantized to uint8, with a range for each channel.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from mmsan.checkpoint.state_dicts import compute_digest
from mmsan.models.layers.fast_conv import get_autocast_dtype
from mmsan.utils.files import atomic_write

Maps = tuple[Tensor, ...]
_FIELDS = ("levels", "scale", "minimum")


class FeatureCache:
    """Any number of processes can share a ``directory``.

    Args:
        max_bytes: After this process has written so much, further features are not stored.
    """

    def __init__(self, directory: str | Path, max_bytes: float = math.inf) -> None:
        self.directory, self._available_bytes = Path(directory).expanduser(), max_bytes
        self._tensors: list[Tensor] = []
        self._versions: list[tuple[int, int]] = []
        self._fingerprint = ""

    def __call__(
        self, network: nn.Module, compute: Callable[[Tensor], Maps], images: Tensor
    ) -> Maps:
        """Return ``compute(images)``, quantized alike on a cache hit and on a miss."""
        suffix = "-amp" if get_autocast_dtype(images) else ""
        directory = self.directory / (self._compute_fingerprint(network) + suffix)
        paths = [directory / f"{compute_digest([image])}.safetensors" for image in images]
        entries = [load_file(path) if path.exists() else {} for path in paths]
        if missing := [index for index, entry in enumerate(entries) if not entry]:
            for index, *maps in zip(missing, *compute(images[missing]), strict=True):
                entries[index] = _quantize(maps)
                self._store_entry(paths[index], save(entries[index]))

        def dequantize(index: int) -> Tensor:
            levels, scale, minimum = (
                torch.stack([entry[f"{field}{index}"] for entry in entries]).to(images.device)
                for field in _FIELDS
            )
            return torch.addcmul(minimum, levels, scale).permute(0, 3, 1, 2)

        return tuple(map(dequantize, range(len(entries[0]) // len(_FIELDS))))

    def _store_entry(self, path: Path, content: bytes) -> None:
        if len(content) <= self._available_bytes:
            self._available_bytes -= len(content)
            with atomic_write(path, shared=True) as file:
                file.write(content)

    def _compute_fingerprint(self, network: nn.Module) -> str:
        if not self._tensors or _get_versions(self._tensors) != self._versions:
            self._tensors = [*network.parameters(), *network.buffers()]
            self._versions = _get_versions(self._tensors)
            weights = [tensor for tensor in self._tensors if tensor.is_floating_point()]
            description = f"{network!r} {network.out_indices} {_FIELDS}"
            self._fingerprint = compute_digest(weights, description)
        return self._fingerprint


def _get_versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """These change when weights are loaded or moved."""
    return [(tensor.data_ptr(), tensor._version) for tensor in tensors]


def _quantize(maps: list[Tensor]) -> dict[str, Tensor]:
    """(C, H, W) maps -> (H, W, C) uint8 levels, and their (1, 1, C) scales and minima."""
    entry: dict[str, Tensor] = {}
    for index, level in enumerate(maps):
        cells = level.float().permute(1, 2, 0).contiguous()
        minimum = cells.amin(dim=(0, 1), keepdim=True)
        scale = (cells.amax(dim=(0, 1), keepdim=True) - minimum).clamp(min=1e-12) / 255
        tensors = (((cells - minimum) / scale).round().byte(), scale, minimum)
        entry |= {f"{field}{index}": x.cpu() for field, x in zip(_FIELDS, tensors, strict=True)}
    return entry
