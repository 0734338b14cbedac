"""The patches that DisCNN trains on, and the paper's dataset."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from PIL import Image
from torch import Tensor

from mmsan.datasets.image_labels import Example, read_image_directory
from mmsan.models.discnn.crops import PATCH_SIZE, compute_scaled_size, crop_resized, resize_to_patch
from mmsan.models.discnn.data.augmentation import sample_color_transforms
from mmsan.models.discnn.data.one_class import OneClassDataset, read_downscaled
from mmsan.utils.errors import UserError

_MIN_WINDOW_SIZE = 32
SCENE_SIZE = 3 * PATCH_SIZE
_SCENE_OVERHANG = 24  # How far a scene may extend past the image's border.


class PatchBatch(NamedTuple):
    """The input of a training iteration.

    Attributes:
        patches: (P, 96, 96, 3) BGR uint8.
        is_positive: (P,) whether the patch is from a positive image.
        boxes: (P, 4) the object of each such patch, in patch pixels. It may be outside the patch.
        scenes: (N, 288, 288, 3) crops of negative images, in which the model mines hard negatives.
    """

    patches: Tensor
    is_positive: Tensor
    boxes: Tensor
    scenes: Tensor


@functools.lru_cache(maxsize=640)
def _load_cached_image(example: Example) -> Image.Image:
    """Return ``read_downscaled`` as a Pillow image, whose channels are in BGR order."""
    return Image.fromarray(read_downscaled(example))


def _sample_scene(image: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """Crop at a random scale, mostly that of small windows, which are the most numerous.

    The largest windows are sampled too, or else only objects would ever fill them.
    """
    if rng.random() < 0.3:
        side = max(image.size) * rng.uniform(0.4, 1.1)
    else:
        side = 1 / rng.uniform(1 / max(min(image.size) / 2, _MIN_WINDOW_SIZE), 1 / _MIN_WINDOW_SIZE)
    size = compute_scaled_size(image, side)
    ranges = (sorted((-_SCENE_OVERHANG, extent - SCENE_SIZE + _SCENE_OVERHANG)) for extent in size)
    x, y = (int(rng.integers(low, high, endpoint=True)) for low, high in ranges)
    return crop_resized(image, size, (x, y), (SCENE_SIZE, SCENE_SIZE))


def create_generator() -> np.random.Generator:
    """Return a generator that follows the global seed, which the loop sets at each iteration."""
    return np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002


def _jitter_patch(patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scale = rng.uniform(0.9, 1.2) * rng.uniform(0.95, 1.05, 2)
    shift = (1 - scale) * PATCH_SIZE / 2 + rng.uniform(-6, 6, 2)
    matrix = np.column_stack([np.diag(scale), shift])
    return cv2.warpAffine(patch, matrix, (PATCH_SIZE, PATCH_SIZE), borderMode=cv2.BORDER_REFLECT)


def _augment_images(
    images: list[np.ndarray], side: int, flip: bool, rng: np.random.Generator
) -> torch.Tensor:
    images = [cv2.flip(image, 1) if flip else image for image in images]
    images = [cv2.transform(image, sample_color_transforms(1, rng)[0]) for image in images]
    return torch.from_numpy(np.array(images, dtype=np.uint8).reshape(-1, side, side, 3))


class TrainingPatches(OneClassDataset):
    """Positive images, negative images and extra negatives, each sampled at a fixed frequency.

    Args:
        shares: The relative frequencies of those three groups.
        hard_negatives: A directory of extra negative images, which are only mined.
        **kwargs: Those of ``OneClassDataset``.
    """

    def __init__(
        self, shares: Sequence[float], hard_negatives: str | None = None, **kwargs: Any
    ) -> None:
        if len(shares) != 3 or min(shares) <= 0:
            raise UserError(f"shares must be three numbers > 0, got {shares}.")
        self.frequencies = dict(zip(("positive", "negative", "mined"), shares, strict=True))
        self.hard_negatives = hard_negatives
        super().__init__(**kwargs)

    def read_groups(self) -> dict[str, list[Example]]:
        """Return the images by their key in ``frequencies``, and set ``description``."""
        positives, negatives, _ = self.read_split()
        groups = {"positive": positives, "negative": negatives}
        self.description = self.format_description(*map(len, groups.values()))
        if self.hard_negatives is not None:
            groups["mined"] = read_image_directory(Path(self.hard_negatives))
            if not groups["mined"]:
                raise UserError(f"--hard-negatives: there are no images in {self.hard_negatives}.")
            self.description += f", {len(groups['mined'])} for hard negative mining"
        return groups


@DATASETS.register_module()
class CentredPatches(TrainingPatches):
    """The paper's data: each object-centered image is one patch, with scale and shift jitter.

    An item's ``inputs`` is a ``PatchBatch`` with one patch, or with one scene.
    """

    def load_data_list(self) -> list[dict[str, Any]]:
        _load_cached_image.cache_clear()  # An image may have been edited since an earlier run.
        groups = self.read_groups()
        self.patches = {
            example: resize_to_patch(example.read_pixels())
            for example in groups["positive"] + groups["negative"]
        }
        # Smaller groups are repeated, so that an epoch includes every image.
        scale = max(len(examples) / self.frequencies[role] for role, examples in groups.items())
        return [
            {
                "role": role,
                "example": examples[index % len(examples)],
                "height": PATCH_SIZE,
                "width": PATCH_SIZE,
            }
            for role, examples in groups.items()
            for index in range(round(scale * self.frequencies[role]))
        ]

    def prepare_data(self, idx: int) -> dict[str, Any]:
        entry = self.get_data_info(idx)
        role, example = entry["role"], entry["example"]
        rng = create_generator()
        is_mined = role == "mined"
        patches = [] if is_mined else [_jitter_patch(self.patches[example], rng)]
        scenes = [_sample_scene(_load_cached_image(example), rng)] if is_mined else []
        flip = rng.random() < 0.5
        batch = PatchBatch(
            _augment_images(patches, PATCH_SIZE, flip, rng),
            torch.full((len(patches),), role == "positive"),
            torch.tensor([0.0, 0, PATCH_SIZE, PATCH_SIZE]).repeat(len(patches), 1),
            _augment_images(scenes, SCENE_SIZE, flip, rng),
        )
        sample = DetDataSample(metainfo={"img_path": example.name})
        return {"inputs": batch, "data_samples": sample}
