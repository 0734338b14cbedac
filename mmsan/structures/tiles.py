"""The geometry of a pyramid of overlapping tiles, which training and inference share."""

import math
from collections.abc import Iterator

import numpy as np

from mmsan.utils.errors import UserError

MIN_TILE_SIZE = 32
# Neighbors share a quarter of a tile, so an object up to that size is whole in one of them.
_OVERLAP = 0.25
_LEVEL_RATIO = 3  # Between the tile sizes of consecutive levels.

Window = tuple[int, int, int, int]


def require_tile_size(tile: object) -> None:
    """Raise ``UserError`` unless ``tile`` is None, 0 or an integer from ``MIN_TILE_SIZE``."""
    if tile not in (None, 0) and not (isinstance(tile, int | np.integer) and tile >= MIN_TILE_SIZE):
        raise UserError(f"tile must be >= {MIN_TILE_SIZE}, or 0 for no tiling, got {tile!r}.")


def generate_tiles(width: int, height: int, size: int) -> Iterator[Window]:
    """Yield x1, y1, x2, y2 of the tiles of ``size``, then of coarser levels up to the image."""

    def compute_spans(side: int) -> list[tuple[int, int]]:
        count = math.ceil(max(side - size, 0) / ((1 - _OVERLAP) * size)) + 1
        starts = np.linspace(0, max(side - size, 0), count).round().astype(int).tolist()
        return [(start, min(start + size, side)) for start in starts]

    for y1, y2 in compute_spans(height):
        yield from ((x1, y1, x2, y2) for x1, x2 in compute_spans(width))
    if size < max(width, height):
        yield from generate_tiles(width, height, _LEVEL_RATIO * size)


def get_window_side(window: Window) -> int:
    """Return the longer side of ``window``."""
    x1, y1, x2, y2 = window
    return max(x2 - x1, y2 - y1)


def is_left_to_finest_level(boxes: np.ndarray, window: Window, size: int) -> np.ndarray:
    """Flag those of a coarse ``window``'s (n, 4) ``boxes`` that a tile of ``size`` shows better.

    They are shorter than the overlap by a margin, so one tile has each whole and clear of its cuts.
    """
    is_small = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) <= 0.75 * _OVERLAP * size
    return is_small & (get_window_side(window) > size)
