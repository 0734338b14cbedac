"""Training images in one tensor, from which a whole batch of crops is resampled at once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from mmsan.datasets.image_labels import Example
from mmsan.models.discnn.data.one_class import MAX_LONG_SIDE, read_downscaled
from mmsan.utils.progress import create_progress_bar

LEVEL_COUNT = 5
_READER_COUNT, _READ_CHUNK_SIZE = 4, 256
_INVERSE_LINEAR = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
_INVERSE_NEAREST = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST


def _read_pyramid(example: Example) -> list[np.ndarray]:
    levels = [read_downscaled(example)]
    while len(levels) < LEVEL_COUNT:
        height, width = (-(-side // 2) for side in levels[-1].shape[:2])
        levels.append(cv2.resize(levels[-1], (width, height), interpolation=cv2.INTER_AREA))
    return levels


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without synchronizing. Floating-point values become float32."""
    array = array.astype(np.float32 if array.dtype.kind == "f" else array.dtype, order="C")
    return torch.from_numpy(array).to(device, non_blocking=True)


class ImagePyramids:
    """Mipmaps of ``read_downscaled`` images: each level has half the side of the previous one.

    Attributes:
        sizes: (images, 2) widths and heights of level 0.
        pixels: (pixels, 3) BGR uint8 of all levels of all images, on the device.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        # An upper bound. Pages that are never written take no memory.
        pixels = np.empty((len(examples) * MAX_LONG_SIDE**2 * 4 // 3, 3), np.uint8)
        layout, end = [], 0
        with (
            ThreadPoolExecutor(_READER_COUNT) as pool,
            create_progress_bar("load", len(examples), "image", keep=False) as bar,
        ):
            for start in range(0, len(examples), _READ_CHUNK_SIZE):
                for levels in pool.map(_read_pyramid, examples[start : start + _READ_CHUNK_SIZE]):
                    for level in levels:
                        height, width = level.shape[:2]
                        pixels[end : end + height * width] = level.reshape(-1, 3)
                        layout.append((end, width, height))
                        end += height * width
                    bar.update()
        self._layout = np.array(layout, np.int64).reshape(len(examples), LEVEL_COUNT, 3)
        self.sizes = self._layout[:, 0, 1:]
        self.pixels = torch.from_numpy(pixels[:end]).to(device)

    def resample(
        self,
        indices: np.ndarray,
        levels: np.ndarray,
        transforms: np.ndarray,
        bounds: np.ndarray,
        side: int,
    ) -> tuple[Tensor, Tensor]:
        """Interpolate B square crops bilinearly.

        Args:
            indices: (B,) the image of each crop.
            levels: (B,) the level to read.
            transforms: (B, 2, 3) affine maps from x and y in the crop, relative to its center, to
                level 0.
            bounds: (B, 4) the visible box of each image, at level 0.
            side: The crops' side.

        Returns:
            (B, side, side, 3) float pixels, and (B, side, side, 1) whether each is in its bounds.
        """
        layout = self._layout[indices, levels]
        scales = layout[:, 1:] / self.sizes[indices]
        # From here on, the center of a crop's or a level's first pixel is the origin.
        transforms = transforms * scales[..., None]
        transforms[..., 2] -= transforms[..., :2].sum(axis=2) * (side - 1) / 2 + 0.5
        limits = (bounds.reshape(-1, 2, 2) * scales[:, None]).round().astype(int)
        limits[:, 0] = np.minimum(limits[:, 0], layout[:, 1:] - 1)
        limits[:, 1] = np.maximum(limits[:, 1] - 1, limits[:, 0])
        warp = warp_sequentially if self.pixels.is_cpu else warp_batch
        return warp(self.pixels, layout, transforms, limits, side)


def warp_batch(
    pixels: Tensor, layout: np.ndarray, transforms: np.ndarray, limits: np.ndarray, side: int
) -> tuple[Tensor, Tensor]:
    """``ImagePyramids.resample`` with a number of operators that does not depend on B.

    Args:
        pixels: ``ImagePyramids.pixels``.
        layout: (B, 3) the offset in ``pixels``, the width and the height of each source.
        transforms: (B, 2, 3) affine maps from a crop's pixel indices to its source's.
        limits: (B, 2, 2) x and y of the first and the last visible pixel of each source.
        side: The crops' side.
    """
    parameters = np.concatenate([transforms, limits.swapaxes(1, 2)], axis=2)
    columns = copy_to_device(parameters, pixels.device).permute(2, 1, 0)[..., None, None]
    column_step, row_step, origin, first, last = columns
    offsets, widths = copy_to_device(layout[:, :2].T, pixels.device)[..., None, None]
    steps = torch.arange(side, device=pixels.device)
    points = (origin + row_step * steps[:, None]) + column_step * steps  # (2, B, side, side)
    is_visible = ((points >= first - 0.5) & (points < last + 0.5)).all(dim=0)
    points = points.clamp(first, last)
    (left, top), (right, bottom) = points.int(), points.ceil().int()
    x_weights, y_weights = points.frac_()[..., None]

    def interpolate_row(y: Tensor) -> Tensor:
        starts = offsets + y * widths
        return pixels[starts + left].float().lerp_(pixels[starts + right].float(), x_weights)

    return interpolate_row(top).lerp_(interpolate_row(bottom), y_weights), is_visible[..., None]


def warp_sequentially(
    pixels: Tensor, layout: np.ndarray, transforms: np.ndarray, limits: np.ndarray, side: int
) -> tuple[Tensor, Tensor]:
    """``warp_batch`` through OpenCV, which is several times as fast on a CPU."""
    crops, masks = [], []
    for (offset, width, height), transform, (first, last) in zip(
        layout, transforms, limits, strict=True
    ):
        source = pixels.numpy()[offset : offset + width * height].reshape(height, width, 3)
        source = source[first[1] : last[1] + 1, first[0] : last[0] + 1]
        matrix = np.column_stack([transform[:, :2], transform[:, 2] - first])
        warp = partial(cv2.warpAffine, M=matrix, dsize=(side, side))
        crops.append(warp(source, flags=_INVERSE_LINEAR, borderMode=cv2.BORDER_REPLICATE))
        masks.append(warp(np.ones(source.shape[:2], np.uint8), flags=_INVERSE_NEAREST))
    return torch.from_numpy(np.stack(crops)).float(), torch.from_numpy(
        np.stack(masks)[..., None] > 0
    )
