"""Training windows that make DisCNN score a whole object above its parts and its surroundings.

A window is (x, y, side): its center and its side, in the pixels of ``read_downscaled``.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample

from mmsan.models.discnn.crops import PATCH_SIZE
from mmsan.models.discnn.data import augmentation
from mmsan.models.discnn.data.patches import SCENE_SIZE, PatchBatch, TrainingPatches
from mmsan.models.discnn.data.pyramids import ImagePyramids, copy_to_device
from mmsan.models.discnn.framing import FULL_SCORE_ERROR, compute_framing, compute_framing_windows
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger
from mmsan.utils.sampling import sample_subset

_WINDOWS_PER_IMAGE = 6  # Every second one frames an object. The others are parts or surroundings.
_MIN_WINDOW_SIDE, _MIN_SCENE_WINDOW_SIDE = 32, 50
_MAX_RELATIVE_SIDE = 1.2  # A window's side over the image's long side.
_MIN_RELATIVE_CONFIDENCE = 0.5  # A box's confidence over the highest in its image.
_TRUNCATION_PROBABILITY = 0.3


def _sample_bounds(boxes: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (B, 4) visible regions. Some end near an edge of their box, or cut a part off it."""
    count, sides = len(boxes), np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    edges = boxes + rng.uniform(-0.2, 0.3, (count, 4)) * sides * (1, 1, -1, -1)
    is_moved = (rng.random((count, 1)) < _TRUNCATION_PROBABILITY) & (rng.random((count, 4)) < 0.5)
    limits = np.tile(sizes, 2)
    return np.where(is_moved, edges.clip(0, limits), limits * (0, 0, 1, 1))


def _jitter_closely(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    errors = rng.uniform(-1.15, 1.15, targets.shape) * FULL_SCORE_ERROR
    sides = targets[:, 2:] * np.exp(errors[:, 2:])
    return np.hstack([targets[:, :2] + errors[:, :2] * sides, sides])


def _jitter_widely(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sides = targets[:, 2:] * np.exp(rng.triangular(-2, -0.3, 1.3, (len(targets), 1)))
    offsets = rng.uniform(-0.6, 0.6, (len(targets), 2)) * np.maximum(sides, 0.8 * targets[:, 2:])
    return np.hstack([targets[:, :2] + offsets, sides])


def _sample_scene_windows(bounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each scene's central window. Most are small, as most windows of detection are.

    The largest windows are sampled too, or else only objects would ever fill them.
    """
    sizes = bounds[:, 2:] - bounds[:, :2]
    lowest = 1 / np.maximum(sizes.min(axis=1) / 2, _MIN_SCENE_WINDOW_SIDE)
    small_sides = 1 / (lowest + rng.random(len(sizes)) * (1 / _MIN_SCENE_WINDOW_SIDE - lowest))
    large_sides = sizes.max(axis=1) * 0.3 * (_MAX_RELATIVE_SIDE / 0.3) ** rng.random(len(sizes))
    sides = np.where(rng.random(len(sizes)) < 0.4, large_sides, small_sides)[:, None]
    # The centers of a scene's outermost windows reach the image's border.
    radii = np.maximum(sizes / 2 - sides * (SCENE_SIZE / PATCH_SIZE - 1) / 2, sides / 6)
    return np.hstack([bounds[:, :2] + sizes / 2 + rng.uniform(-radii, radii), sides])


@DATASETS.register_module()
class FramedPatches(TrainingPatches):
    """The positive images. ``FindObjectsHook`` turns a batch of them into a ``PatchBatch``.

    All images stay on the model's device, where a batch is cropped and augmented at once.

    Args:
        max_images: Use a seeded subset of a group that has more images. This bounds the memory.
        **kwargs: Those of ``TrainingPatches``.
    """

    def __init__(self, max_images: int = 5000, **kwargs: Any) -> None:
        self.max_images = max_images
        super().__init__(**kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        groups = self.read_groups()
        self.groups = {
            role: sample_subset(group, self.max_images) for role, group in groups.items()
        }
        if self.groups != groups:
            self.description += f" (at most max_images={self.max_images} of each)"
        self.scene_weights = np.concatenate(
            [
                np.full(len(group), (role != "positive") * self.frequencies[role] / len(group))
                for role, group in self.groups.items()
            ]
        )
        return [{"height": PATCH_SIZE, "width": PATCH_SIZE} for _ in self.groups["positive"]]

    def prepare_data(self, idx: int) -> dict[str, Any]:
        sample = DetDataSample(metainfo={"img_path": self.groups["positive"][idx].name})
        return {"inputs": idx, "data_samples": sample}

    def load_images(self, device: torch.device) -> None:
        """Read all images into ``pyramids``, the positive ones first."""
        examples = [example for group in self.groups.values() for example in group]
        self.pyramids = ImagePyramids(examples, device)

    def set_pseudo_boxes(self, pseudo_boxes: Sequence[np.ndarray]) -> None:
        """Set each positive image's (n, 5) boxes and confidences.

        Raises:
            UserError: No box has a confidence above 0.
        """
        unlabeled_count = sum(not (rows[:, 4] > 0).any() for rows in pseudo_boxes)
        problem = f"{unlabeled_count} of the {len(pseudo_boxes)} images with {self.positive}"
        if unlabeled_count == len(pseudo_boxes):
            raise UserError(f"{problem} have no pseudo-box. Is pseudo_box_file for other data?")
        if unlabeled_count:
            logger.warning(f"{problem} have no pseudo-box, and are not trained on.")
        self.boxes = np.zeros((len(pseudo_boxes), max(map(len, pseudo_boxes)), 4))
        self.box_weights = np.zeros(self.boxes.shape[:2])
        for index, rows in enumerate(pseudo_boxes):
            if len(rows):
                # Padding repeats a box, with weight 0.
                self.boxes[index] = np.resize(rows[:, :4], self.boxes.shape[1:])
                confidences = rows[:, 4].clip(min=0)
                is_confident = confidences >= _MIN_RELATIVE_CONFIDENCE * confidences.max()
                self.box_weights[index, : len(rows)] = confidences * is_confident

    def sample_batch(self, indices: Sequence[int], rng: np.random.Generator) -> PatchBatch:
        """Crop windows of the positive images at ``indices``, and scenes of random negatives."""
        scene_count = len(indices) * self.scene_weights.sum() / self.frequencies["positive"]
        scenes = self._crop_scenes(max(round(scene_count), 1), rng)
        has_boxes = self.box_weights.any(axis=1)
        substitutes = rng.choice(np.flatnonzero(has_boxes), len(indices))
        images = np.where(has_boxes[list(indices)], indices, substitutes).repeat(_WINDOWS_PER_IMAGE)
        windows, bounds, boxes = self._sample_windows(images, rng)
        transforms = augmentation.sample_crop_transforms(windows, rng)
        patches = augmentation.crop_augmented(
            self.pyramids, images, transforms, bounds, PATCH_SIZE, rng
        )
        device, center = patches.device, slice(PATCH_SIZE, 2 * PATCH_SIZE)
        occluders = scenes[torch.arange(len(patches), device=device) % len(scenes), center, center]
        return PatchBatch(
            augmentation.occlude_patches(patches, occluders, rng),
            torch.ones(len(patches), dtype=torch.bool, device=device),
            copy_to_device(augmentation.map_boxes_to_patches(boxes, transforms), device),
            scenes,
        )

    def _sample_windows(
        self, images: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (B, 3) windows, (B, 4) visible regions, and the (B, 4) best framed boxes."""
        rows, sizes = np.arange(len(images)), self.pyramids.sizes[images]
        boxes, weights = self.boxes[images], self.box_weights[images]
        anchors = (weights / rng.exponential(size=weights.shape)).argmax(axis=1)
        bounds = _sample_bounds(boxes[rows, anchors], sizes, rng)
        boxes = boxes.clip(np.tile(bounds[:, None, :2], 2), np.tile(bounds[:, None, 2:], 2))
        targets = compute_framing_windows(torch.from_numpy(boxes[rows, anchors])).numpy()

        wide = _jitter_widely(targets, rng)
        framing = compute_framing(torch.from_numpy(wide[:, None]), torch.from_numpy(boxes)).numpy()
        matches = np.where(framing.any(axis=1), framing.argmax(axis=1), anchors)
        is_wide = (
            (rows % 2 == 1)
            & (weights[rows, matches] > 0)  # An uncertain box is neither object nor background.
            & ((wide[:, :2] > bounds[:, :2]) & (wide[:, :2] < bounds[:, 2:])).all(axis=1)
            & (wide[:, 2] > _MIN_WINDOW_SIDE)
            & (wide[:, 2] < _MAX_RELATIVE_SIDE * sizes.max(axis=1))
        )
        windows = np.where(is_wide[:, None], wide, _jitter_closely(targets, rng))
        return windows, bounds, boxes[rows, np.where(is_wide, matches, anchors)]

    def _crop_scenes(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        probabilities = self.scene_weights / self.scene_weights.sum()
        images = rng.choice(len(probabilities), count, p=probabilities)
        sizes = self.pyramids.sizes[images]
        # Negatives are truncated too, so that padding is no evidence of an object.
        bounds = _sample_bounds(np.tile(sizes, 2) * (0.15, 0.15, 0.85, 0.85), sizes, rng)
        transforms = augmentation.sample_crop_transforms(_sample_scene_windows(bounds, rng), rng)
        return augmentation.crop_augmented(
            self.pyramids, images, transforms, bounds, SCENE_SIZE, rng
        )
