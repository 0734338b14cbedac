"""Random crops and colors for a whole batch. Parameters are drawn on the host, as arrays."""

import numpy as np
import torch
from torch import Tensor

from mmsan.models.discnn.crops import PAD_VALUE, PATCH_SIZE
from mmsan.models.discnn.data.pyramids import LEVEL_COUNT, ImagePyramids, copy_to_device

_MAX_LOG_STRETCH, _MAX_ROTATION = 0.12, 0.12  # The rotation is in radians.
_BLUR_PROBABILITY, _MAX_BLUR_LEVELS = 0.3, 1.3
_GRAY_PROBABILITY, _MAX_LOG_GAMMA, _MAX_NOISE = 0.15, 0.45, 8
_OCCLUSION_PROBABILITY, _OCCLUDER_SIDES = 0.25, (12, 40)


def sample_color_transforms(
    count: int, rng: np.random.Generator, gray_probability: float = 0
) -> np.ndarray:
    """Return (count, 3, 4) affine maps that jitter saturation, hue, contrast and brightness."""
    is_colored = rng.random((count, 1, 1)) >= gray_probability
    saturation = rng.uniform(0.3, 1.4, (count, 1, 1)) * is_colored
    keys = np.where(rng.random((count, 1)) < 0.3, rng.random((count, 3)), np.arange(3))
    matrices = saturation * np.eye(3)[keys.argsort(axis=1)] + (1 - saturation) / 3
    matrices *= rng.uniform(0.65, 1.3, (count, 1, 1)) * rng.normal(1, 0.04, (count, 1, 3))
    offsets = 128 * (1 - matrices.sum(axis=2)) + rng.uniform(-30, 30, (count, 1))
    return np.concatenate([matrices, offsets[..., None]], axis=2)


def sample_crop_transforms(windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (B, 2, 3) affine maps from patches to (B, 3) windows: flipped, stretched, rotated."""
    count = len(windows)
    stretch = np.exp(rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, count))
    angles = rng.triangular(-_MAX_ROTATION, 0, _MAX_ROTATION, count)
    scales = np.column_stack([stretch * rng.choice([-1, 1], count), 1 / stretch])
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    matrices = rotations * (scales * windows[:, 2:] / PATCH_SIZE)[:, None]
    return np.concatenate([matrices, windows[:, :2, None]], axis=2)


def map_boxes_to_patches(boxes: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Map (B, 4) boxes from image to patch pixels. A rotation moves only their centers."""
    matrices, offsets = transforms[..., :2], (boxes[:, :2] + boxes[:, 2:]) / 2 - transforms[..., 2]
    centers = np.linalg.solve(matrices, offsets[..., None])[..., 0] + PATCH_SIZE / 2
    half_sides = (boxes[:, 2:] - boxes[:, :2]) / np.linalg.norm(matrices, axis=1) / 2
    return np.hstack([centers - half_sides, centers + half_sides])


def crop_augmented(
    pyramids: ImagePyramids,
    indices: np.ndarray,
    transforms: np.ndarray,
    bounds: np.ndarray,
    side: int,
    rng: np.random.Generator,
) -> Tensor:
    """Crop as ``ImagePyramids.resample`` does, with random blur, color, exposure and noise.

    Returns:
        (B, side, side, 3) BGR uint8. Pixels outside ``bounds`` are padding, as in detection.
    """
    count, device = len(indices), pyramids.pixels.device
    sharp_levels = np.log2(np.abs(np.linalg.det(transforms[..., :2]))) / 2
    blur = rng.uniform(0, _MAX_BLUR_LEVELS, count) * (rng.random(count) < _BLUR_PROBABILITY)
    levels = np.minimum((sharp_levels + blur).round(), sharp_levels + _MAX_BLUR_LEVELS)
    levels = levels.clip(0, LEVEL_COUNT - 1).astype(int)
    pixels, is_visible = pyramids.resample(indices, levels, transforms, bounds, side)

    colors = copy_to_device(sample_color_transforms(count, rng, _GRAY_PROBABILITY) / 255, device)
    gammas = np.exp(rng.triangular(-_MAX_LOG_GAMMA, 0, _MAX_LOG_GAMMA, count))
    deviations = rng.uniform(-_MAX_NOISE, _MAX_NOISE, count).clip(min=0)
    gamma, deviation = copy_to_device(np.stack([gammas, deviations]), device)[..., None, None]
    # Each row of a crop is one axis, because an innermost axis of 3 channels is not vectorized.
    mixed = (pixels.flatten(1, 2) @ colors[..., :3].mT).view(count, side, 3 * side)
    mixed += colors[:, None, :, 3].repeat(1, 1, side)
    mixed = mixed.clamp_(1e-6, 1).log_().mul_(gamma).exp_().mul_(255)
    mixed.addcmul_(torch.randn(side, side, device=device).repeat_interleave(3, dim=1), deviation)
    crops = mixed.clamp_(0, 255).round_().byte().view(count, side, side, 3)
    return crops.masked_fill_(~is_visible, PAD_VALUE)


def occlude_patches(patches: Tensor, occluders: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace a random rectangle of some (B, 96, 96, 3) patches with that of ``occluders``."""
    count = len(patches)
    half_sides = rng.uniform(*_OCCLUDER_SIDES, (2, count)) / 2
    half_sides *= rng.random(count) < _OCCLUSION_PROBABILITY
    rectangles = np.stack([rng.uniform(0, PATCH_SIZE, (2, count)), half_sides])
    centers, radii = copy_to_device(rectangles, patches.device)[..., None]
    rows, columns = (torch.arange(PATCH_SIZE, device=patches.device) - centers).abs() < radii
    return torch.where(rows[:, :, None, None] & columns[:, None, :, None], occluders, patches)
