"""Packed weights: a state dict stored as quantized deltas from a pretrained backbone.

``docs/formats.md`` specifies the keys.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmsan.checkpoint.pretrained import (
    PINNED_REVISIONS,
    download_hub_file,
    is_timm_repository,
    read_pretrained_weights,
)
from mmsan.checkpoint.state_dicts import compute_digest
from mmsan.utils.errors import UserError

# A tensor without a pretrained counterpart is int8 from this many elements up, and else float16.
_MIN_QUANTIZED_SIZE = 2**18
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


def pack_weights(
    weights: Mapping[str, Tensor], repository: str, source_file: Path | None = None
) -> dict[str, Any]:
    """Encode a detector's state dict relative to the weights that initialized its backbone.

    Args:
        weights: The state dict, on the CPU.
        repository: The ``timm/*`` Hub repository of the initial backbone weights.
        source_file: A local copy of that repository's file, which is read instead of the Hub.

    Returns:
        The ``packed`` entry of a checkpoint.

    Raises:
        UserError: The repository is not timm's, or has no tensor in common with ``weights``.
    """
    _validate_source(repository, None)
    revision = PINNED_REVISIONS.get(repository)
    if source_file is None:
        source_file = download_hub_file(repository)
        if _COMMIT_HASH.fullmatch(source_file.parent.name):
            revision = source_file.parent.name
    source = read_pretrained_weights(source_file)
    prefix = _find_key_prefix(weights, source, repository)
    unused_keys = [
        key
        for key, tensor in source.items()
        if prefix + key not in weights or weights[prefix + key].shape != tensor.shape
    ]
    base = _select_base_weights(source, prefix, unused_keys)

    unquantized, deltas = {}, {}
    for key, tensor in weights.items():
        if key in base and torch.equal(tensor, base[key]):
            continue
        if tensor.ndim < 2 or not tensor.is_floating_point():
            unquantized[key] = tensor.clone()  # torch.save would store all of a view's storage.
        elif key not in base and tensor.numel() < _MIN_QUANTIZED_SIZE:
            half = tensor.half()
            unquantized[key] = half if half.isfinite().all() else tensor.clone()
        else:
            deltas[key] = _quantize_rows(tensor.float() - base.get(key, 0))
    return {
        "source": repository,
        "revision": revision,
        "digest": _compute_source_digest(source),
        "prefix": prefix,
        "unused": unused_keys,
        "whole": unquantized,
        "differences": deltas,
    }


def unpack_weights(
    packed: Mapping[str, Any], name: str, source_file: Path | None = None
) -> dict[str, Tensor]:
    """Decode the result of ``pack_weights``.

    Args:
        packed: The ``packed`` entry of a checkpoint.
        name: The checkpoint's name, for error messages.
        source_file: A local copy of the pretrained weights, which is read instead of the Hub.

    Returns:
        The full state dict.

    Raises:
        DownloadError: The pretrained weights are not cached and cannot be downloaded.
        UserError: The entry is malformed, or the pretrained weights do not match its digest.
    """
    try:
        # Release 0.3.0 wrote no revision, prefix or unused keys.
        repository, revision = packed["source"], packed.get("revision")
        _validate_source(repository, revision)
        hint = (
            f"{name} needs them once: try again. On a machine without a connection, use the file "
            f"that `mmsan export {name} --out full.pth` writes on a machine that has one."
        )
        source_file = source_file or download_hub_file(repository, revision, hint)
        source = read_pretrained_weights(source_file)
        if _compute_source_digest(source) != packed["digest"]:
            raise UserError(
                f"{source_file} is not the file of {repository} that {name} was trained from. "
                "If it is in the Hugging Face cache, delete it and try again."
            )
        prefix, unused_keys = packed.get("prefix", "backbone."), packed.get("unused", [])
        weights = _select_base_weights(source, prefix, unused_keys)
        for key, tensor in packed["whole"].items():
            weights[key] = tensor.float() if tensor.dtype == torch.half else tensor
        for key, (levels, scales) in packed["differences"].items():
            weights[key] = levels.float().mul_(scales).add_(weights.get(key, 0))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{name} has corrupt packed weights: {error!r}") from None
    return weights


def _validate_source(repository: str, revision: str | None) -> None:
    if not is_timm_repository(repository):
        raise UserError(f"Packed weights must refer to a timm/* repository, got {repository!r}.")
    if revision is not None and not _COMMIT_HASH.fullmatch(revision):
        raise UserError(f"The revision of packed weights must be a commit hash, got {revision!r}.")


def _find_key_prefix(
    weights: Mapping[str, Tensor], source: Mapping[str, Tensor], repository: str
) -> str:
    """Return the path of the submodule that holds most of ``source``, such as ``backbone.``."""
    prefix_counts = Counter(
        key.removesuffix(source_key)
        for source_key, source_tensor in source.items()
        for key, tensor in weights.items()
        if key.endswith(f".{source_key}") and tensor.shape == source_tensor.shape
    )
    if not prefix_counts:
        raise UserError(f"The checkpoint has no tensor in common with {repository}.")
    return prefix_counts.most_common(1)[0][0]


def _select_base_weights(
    source: Mapping[str, Tensor], prefix: str, unused_keys: list[str]
) -> dict[str, Tensor]:
    return {prefix + key: source[key] for key in sorted(source.keys() - unused_keys)}


def _quantize_rows(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return symmetric int8 levels, and one scale for each output channel or token."""
    row_dim = int(tensor.ndim > 2 and len(tensor) == 1)  # A position embedding is (1, tokens, C).
    reduced_dims = [dim for dim in range(tensor.ndim) if dim != row_dim]
    scales = tensor.abs().amax(dim=reduced_dims, keepdim=True).clamp(min=1e-20) / 127
    return (tensor / scales).round().to(torch.int8).contiguous(), scales


def _compute_source_digest(source: Mapping[str, Tensor]) -> str:
    return compute_digest([source[key] for key in sorted(source)])
