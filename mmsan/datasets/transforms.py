"""Training augmentations that cost one pass over the pixels each."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor

from mmsan.structures.boxes import compute_areas

_FILL = (114, 114, 114)
_MOSAIC_HISTORY = 64  # Recent images, from which a mosaic takes its other three.
_MOSAIC_SCALE = 0.7  # Of a mosaic's images, relative to a single one.


class _Sample(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignore_flags: np.ndarray


def _create_generator() -> np.random.Generator:
    """The data loader seeds NumPy's global generator."""
    return np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002


@TRANSFORMS.register_module()
class RandomScaleCrop(BaseTransform):
    """Resizes an image by a random factor, and crops or pads it to a fixed size at a random offset.

    Args:
        size: The long and the short side of the output. An upright image gives an upright output.
        ratio_range: The factor is log-uniform in this range. At 1, the long sides are equal.
        mosaic_prob: The probability of sharing the output with three recently seen images.
        min_visibility: A box is dropped if less than this fraction of its area remains.
    """

    def __init__(
        self,
        size: tuple[int, int],
        ratio_range: tuple[float, float],
        mosaic_prob: float = 0.0,
        min_visibility: float = 0.25,
    ) -> None:
        self.size, self.ratio_range = sorted(size, reverse=True), ratio_range
        self.mosaic_prob, self.min_visibility = mosaic_prob, min_visibility
        self._history: deque[_Sample] = deque(maxlen=_MOSAIC_HISTORY if mosaic_prob else 0)

    def transform(self, results: dict) -> dict:
        random, image = _create_generator(), results["img"]
        boxes = np.asarray(get_box_tensor(results["gt_bboxes"]))
        sample = _Sample(image, boxes, results["gt_bboxes_labels"], results["gt_ignore_flags"])
        width, height = self.size[::-1] if image.shape[0] > image.shape[1] else self.size
        regions, samples, scale = [(0, 0, width, height)], [sample], 1.0
        if len(self._history) >= 3 and random.random() < self.mosaic_prob:
            x, y = (random.uniform(0.3, 0.7, 2) * (width, height)).astype(int).tolist()
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            samples += [self._history[i] for i in random.permutation(len(self._history))[:3]]
            scale = _MOSAIC_SCALE
        self._history.append(sample)
        canvas = np.empty((height, width, 3), np.uint8)
        parts = [
            self._paste(canvas, *pair, scale, random) for pair in zip(regions, samples, strict=True)
        ]
        boxes, labels, ignore_flags = map(np.concatenate, zip(*parts, strict=True))
        return results | {
            "img": canvas,
            "img_shape": (height, width),
            "gt_bboxes": HorizontalBoxes(torch.from_numpy(boxes).float()),
            "gt_bboxes_labels": labels,
            "gt_ignore_flags": ignore_flags,
        }

    def _paste(
        self,
        canvas: np.ndarray,
        region: tuple[int, int, int, int],
        sample: _Sample,
        scale: float,
        random: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Fill ``region`` of ``canvas``, and return the boxes, labels and flags that are in it."""
        x1, y1, x2, y2 = region
        image, size = sample.image, np.array(sample.image.shape[1::-1])
        scale *= math.exp(random.uniform(*np.log(self.ratio_range))) * self.size[0] / size.max()
        factors = np.full(2, scale)
        if scale < 0.5:  # Bilinear sampling alone would skip pixels.
            resized = np.maximum((size * scale).round().astype(int), 1)
            image = cv2.resize(image, resized.tolist(), interpolation=cv2.INTER_AREA)
            factors, scale = resized / size, 1.0
        offset = random.random(2) * ((x2 - x1, y2 - y1) - size * factors)
        # OpenCV's coordinates are those of pixel centers, and boxes have those of pixel corners.
        matrix = np.column_stack([scale * np.eye(2), offset + (scale - 1) / 2])
        canvas[y1:y2, x1:x2] = cv2.warpAffine(image, matrix, (x2 - x1, y2 - y1), borderValue=_FILL)
        moved = sample.boxes * np.tile(factors, 2) + np.tile(offset + region[:2], 2)
        clipped = moved.clip((x1, y1, x1, y1), (x2, y2, x2, y2))
        minimum = np.where(sample.ignore_flags, 0, self.min_visibility) * compute_areas(moved)
        is_kept = compute_areas(clipped) > minimum
        return clipped[is_kept], sample.labels[is_kept], sample.ignore_flags[is_kept]


@TRANSFORMS.register_module()
class RandomColorGain(BaseTransform):
    """Scales saturation, contrast and brightness, each by a factor within 1 +- ``strength``."""

    def __init__(self, strength: float = 0.25) -> None:
        self.strength = strength

    def transform(self, results: dict) -> dict:
        gains = 1 + _create_generator().uniform(-self.strength, self.strength, 3)
        saturation, contrast, brightness = gains
        mixing = saturation * np.eye(3) + (1 - saturation) / 3
        matrix = np.column_stack([contrast * mixing, np.multiply(_FILL, 1 - contrast)])
        return results | {"img": cv2.transform(results["img"], brightness * matrix)}
