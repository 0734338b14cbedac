"""Carrying a trained RPN over to other anchors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_LAYERS = ("rpn_head.rpn_cls", "rpn_head.rpn_reg")
_GENERATOR_KEYS = {"type", "strides", "scales", "ratios", "center_offset"}


def remap_anchor_weights(
    weights: Mapping[str, Tensor],
    source_config: Mapping[str, Any] | None,
    target_config: Mapping[str, Any],
) -> dict[str, Tensor]:
    """Give each new anchor the rows of the old anchor that is closest in width and height.

    The regression rows are converted, so that the new anchor proposes the same box as the old one.
    Nothing changes unless both configs have an RPN on one map, with ``scales`` and ``ratios``.

    Args:
        weights: A state dict for ``source_config``.
        source_config, target_config: Whole configs.
    """
    remapped = dict(weights)
    old, new = _compute_anchor_sides(source_config), _compute_anchor_sides(target_config)
    keys = [f"{layer}.{name}" for layer in _LAYERS for name in ("weight", "bias")]
    if old is None or new is None or old.equal(new):
        return remapped
    if any(key not in weights or len(weights[key]) % len(old) for key in keys):
        return remapped  # Loading reports the tensor.
    sources = torch.cdist(new.log(), old.log()).argmin(dim=1)
    rows = {key: weights[key].unflatten(0, (len(old), -1))[sources] for key in keys}
    weight, bias = (rows[key] for key in keys[2:])  # (A, 4, C, 1, 1) and (A, 4): dx, dy, dw, dh.
    factors = old[sources] / new
    coder = target_config["model"]["rpn_head"].get("bbox_coder", {})
    weight[:, :2] *= factors[..., None, None, None]
    bias[:, :2] *= factors
    bias[:, 2:] += factors.log() / torch.tensor(coder.get("target_stds", [1.0] * 4)[2:])
    return remapped | {key: tensor.flatten(0, 1) for key, tensor in rows.items()}


def _compute_anchor_sides(config: Mapping[str, Any] | None) -> Tensor | None:
    """Return the (A, 2) widths and heights in pixels, in the order of mmdet's generator."""
    match config and config.get("model", {}).get("rpn_head"):
        case {
            "anchor_generator": {
                "type": "AnchorGenerator",
                "strides": [int(stride)],
                "scales": [*scales],
                "ratios": [*ratios],
            } as generator
        } if generator.keys() <= _GENERATOR_KEYS:
            roots = torch.tensor(ratios, dtype=torch.float32).sqrt()
            shapes = torch.stack([1 / roots, roots], dim=1)
            return (stride * shapes[:, None] * torch.tensor(scales)[:, None]).flatten(0, 1)
    return None
