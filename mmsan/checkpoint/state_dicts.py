"""Strict loading and hashing of state dicts."""

import hashlib
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from mmsan.utils.errors import UserError


def load_weights_strictly(
    module: nn.Module, weights: Mapping[str, Tensor], source: str, hint: str
) -> None:
    """Load a state dict that must match ``module`` exactly.

    Args:
        module: Receives the weights.
        weights: The state dict.
        source: Where the weights come from, for the error message.
        hint: How to fix a mismatch, for the error message.

    Raises:
        UserError: A tensor is missing, is unexpected or has another shape.
    """
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
    shape_mismatches = {
        key: f"{key} is {list(getattr(value, 'shape', ()))}, not {list(shapes[key])}"
        for key, value in weights.items()
        if key in shapes and not (isinstance(value, Tensor) and value.shape == shapes[key])
    }
    # The modules decide what is missing: a batch norm needs no num_batches_tracked, for example.
    result = module.load_state_dict(
        {str(key): value for key, value in weights.items() if key not in shape_mismatches},
        strict=False,
    )
    keys_by_error = {
        "missing": [key for key in result.missing_keys if key not in shape_mismatches],
        "unexpected": result.unexpected_keys,
        "of another shape": list(shape_mismatches.values()),
    }
    errors = [f"{len(keys)} {error} ({keys[0]})" for error, keys in keys_by_error.items() if keys]
    if errors:
        raise UserError(
            f"The tensors of {source} do not fit the model: {'; '.join(errors)}. {hint}"
        )


def compute_digest(tensors: Sequence[Tensor], text: str = "") -> str:
    """Return 32 hex digits of the SHA-256 of ``text`` and the tensors' shapes and values."""
    digest = hashlib.sha256(f"{text} {[tuple(tensor.shape) for tensor in tensors]}".encode())
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]
