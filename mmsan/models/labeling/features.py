"""DINOv2's patch features, and the attention that its class token pays to each patch."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmsan.models.backbones.timm_backbone import TimmBackbone

_BACKBONE_NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
_LONG_SIDE = 448


class PatchFeatures(NamedTuple):
    """One image as a grid of H x W patches.

    Attributes:
        features: (H, W, C) float16, of the last block, layer-normalized.
        attention: (H, W), which sums to 1. It is highest on salient objects.
        size: The image's width and height in pixels. The grid spans exactly the image.
    """

    features: Tensor
    attention: Tensor
    size: tuple[int, int]


def build_backbone() -> TimmBackbone:
    """Return the self-supervised DINOv2-S, which has seen no box and no class label."""
    backbone = TimmBackbone(_BACKBONE_NAME, f"timm/{_BACKBONE_NAME}", [11], frozen_stages=12)
    backbone.init_weights()
    return backbone


@torch.no_grad()
def extract_features(backbone: TimmBackbone, pixels: np.ndarray) -> PatchFeatures:
    """Run a ViT ``backbone`` on (height, width, 3) BGR uint8 ``pixels``, on its own device."""
    model, stride = backbone.model, int(backbone.layout.strides[-1])
    height, width, _ = pixels.shape
    scale = _LONG_SIDE / max(height, width)
    grid = [max(round(side * scale / stride), 1) for side in (height, width)]
    interpolation = cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, (grid[1] * stride, grid[0] * stride), interpolation=interpolation)
    image = torch.from_numpy(resized).to(model.cls_token.device).flip(2).float()
    mean, std = (image.new_tensor(backbone.preprocessing[key]) for key in ("mean", "std"))

    layer, projections = model.blocks[-1].attn, list[Tensor]()
    with layer.qkv.register_forward_hook(lambda _, __, output: projections.append(output[0])):
        features = backbone(((image - mean) / std).permute(2, 0, 1)[None])[-1][0].permute(1, 2, 0)
    queries, keys, _ = projections[0].unflatten(1, (3, layer.num_heads, -1)).unbind(1)
    logits = (keys[model.num_prefix_tokens :] * queries[0]).sum(2) * layer.scale
    return PatchFeatures(
        F.layer_norm(features, features.shape[2:]).half(),
        logits.softmax(0).mean(1).view(grid),
        (width, height),
    )
