"""Steps 2, 3, 6 and 7: the windows of every size, as tiles of resized images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mmdet.registry import TASK_UTILS
from PIL import Image

from mmsan.models.discnn.crops import PATCH_SIZE, STRIDE, compute_scaled_size, crop_resized
from mmsan.utils.errors import UserError

MIN_WINDOW_SIDE = 8
_MAX_TILE_WINDOWS = 30  # Along a tile's side. This bounds the memory for any image.


class Tile(NamedTuple):
    """A grid of windows: the 96x96 crops of ``pixels`` at every row and column, row by row.

    Attributes:
        pixels: (H, W, 3) BGR uint8.
        rows, columns: Where windows start in ``pixels``, at multiples of the stride.
    """

    pixels: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    def extract_patches(self) -> np.ndarray:
        """Return a (windows, 96, 96, 3) copy of the crops."""
        return np.stack(
            [
                self.pixels[y : y + PATCH_SIZE, x : x + PATCH_SIZE]
                for y in self.rows
                for x in self.columns
            ]
        )


def _align_to_stride(
    pixels: np.ndarray, starts: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """If the last window is not at a multiple of the stride, append a copy of it that is."""
    starts = starts - starts[0]
    if starts[-1] % STRIDE == 0:
        return pixels, starts
    lines, end = pixels.swapaxes(0, axis), starts[-2] + PATCH_SIZE
    parts = [part.swapaxes(0, axis) for part in (lines[:end], lines[-PATCH_SIZE:])]
    return np.concatenate(parts, axis), np.append(starts[:-1], end)


@TASK_UTILS.register_module()
@dataclass(frozen=True)
class SlidingWindows:
    """Algorithm 1's square windows, a third of their side apart, and one aligned with each border.

    Args:
        max_size: The largest side in pixels, unless the image is smaller.
        min_size: Sides stay above this.
        shrink: The ratio of each side to the previous one.
        min_share: Sides also stay above this fraction of the image's long side.
    """

    max_size: float | None = None
    min_size: float = 40
    shrink: float = 0.95
    min_share: float = 0

    def __post_init__(self) -> None:
        max_size = math.inf if self.max_size is None else self.max_size
        if not MIN_WINDOW_SIDE <= self.min_size < max_size:
            raise UserError(
                f"Window sides must satisfy MAX > MIN >= {MIN_WINDOW_SIDE}, such as 220 180, "
                f"got {self.max_size} and {self.min_size}."
            )
        if not 0 < self.shrink <= 0.99:
            raise UserError(f"shrink must be > 0 and <= 0.99, got {self.shrink}.")

    def get_max_side(self, size: tuple[int, int]) -> float:
        """Return the largest window side for an image of this width and height."""
        return min(size)

    def compute_starts(self, image_side: int) -> np.ndarray:
        """Return where windows start along one side of a resized image."""
        return np.append(np.arange(0, image_side - PATCH_SIZE, STRIDE), image_side - PATCH_SIZE)

    def iterate_sides(self, size: tuple[int, int]) -> Iterator[float]:
        """Yield the window sides for an image of this width and height, largest first."""
        side = min(self.get_max_side(size), self.max_size or math.inf)
        while side > max(self.min_size, self.min_share * max(size)):
            yield side
            side *= self.shrink

    def __call__(self, image: Image.Image) -> Iterator[tuple[Tile, np.ndarray]]:
        """Yield the tiles of all sides, each with its (windows, 4) boxes in the image's pixels."""
        for side in self.iterate_sides(image.size):
            yield from self.iterate_tiles(image, side)

    def iterate_tiles(self, image: Image.Image, side: float) -> Iterator[tuple[Tile, np.ndarray]]:
        """Yield the tiles and boxes of the windows of one ``side``."""
        size = compute_scaled_size(image, side)
        x_groups, y_groups = (
            np.array_split(starts, -(-len(starts) // _MAX_TILE_WINDOWS))
            for starts in map(self.compute_starts, size)
        )
        for ys in y_groups:
            for xs in x_groups:
                extent = (xs[-1] - xs[0] + PATCH_SIZE, ys[-1] - ys[0] + PATCH_SIZE)
                pixels, rows = _align_to_stride(
                    crop_resized(image, size, (xs[0], ys[0]), extent), ys, axis=0
                )
                pixels, columns = _align_to_stride(pixels, xs, axis=1)
                corners = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
                boxes = np.hstack([corners, corners + PATCH_SIZE]) * (image.size * 2) / (size * 2)
                yield Tile(pixels, rows, columns), boxes.astype(np.float32)


@TASK_UTILS.register_module()
class OverhangingWindows(SlidingWindows):
    """Windows whose centers cover the image, so that they also fit objects at its border."""

    def get_max_side(self, size: tuple[int, int]) -> float:
        return 1.1 * max(size)

    def compute_starts(self, image_side: int) -> np.ndarray:
        steps = np.arange(max(round(image_side / STRIDE), 1)) * STRIDE
        return steps + (image_side - steps[-1] - PATCH_SIZE) // 2
