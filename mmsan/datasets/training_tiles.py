"""Choosing the tiles of a large image to train on, among those that inference runs on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmsan.structures.boxes import compute_areas
from mmsan.structures.tiles import Window, generate_tiles, get_window_side, is_left_to_finest_level

_BACKGROUND_RATIO = 0.2  # Further tiles, for each tile that an object requires.
_MIN_VISIBILITY = 0.25  # With less of its area in a tile, an object is background there.


def select_training_tiles(boxes: np.ndarray, width: int, height: int, size: int) -> list[Window]:
    """Return few tiles that together show every box whole, each at the finest possible level.

    Some tiles of the remaining area follow, at least one if there is no box. The result depends
    only on the arguments, so a frozen backbone's features can be cached.

    Args:
        boxes: (n, 4) ground truth, in the image's pixels.
        width, height: Of the image.
        size: The side of the finest tiles, in pixels.
    """
    windows = list(generate_tiles(width, height, size))
    corners, sides = np.array(windows)[:, None], np.array(list(map(get_window_side, windows)))
    contains = ((corners[..., :2] <= boxes[:, :2]) & (boxes[:, 2:] <= corners[..., 2:])).all(axis=2)
    contains &= sides[:, None] == sides[contains.argmax(axis=0)]  # Finer windows come first.
    background_scores = -contains.sum(axis=1)
    selected: list[int] = []
    while contains.any():  # Greedy set cover.
        selected.append(int(contains.sum(axis=1).argmax()))
        contains = contains[:, ~contains[selected[-1]]]
    random = np.random.default_rng([width, height, int(boxes.sum())])
    count = int(_BACKGROUND_RATIO * len(selected) + random.random()) if selected else 1
    others = random.permutation(np.setdiff1d(np.flatnonzero(sides <= size), selected))
    others = others[np.argsort(-background_scores[others], kind="stable")]
    return [windows[index] for index in (*selected, *others[:count])]


def split_into_tiles(info: dict[str, Any], size: int) -> list[dict[str, Any]]:
    """Convert an image's data info into those of its training tiles, each with a ``window``."""
    instances = info["instances"]
    boxes = np.reshape([instance["bbox"] for instance in instances], (-1, 4))
    is_ignored = np.array([instance["ignore_flag"] for instance in instances], bool)
    tiles = []
    for window in select_training_tiles(boxes[~is_ignored], info["width"], info["height"], size):
        x1, y1, x2, y2 = window
        clipped = boxes.clip((x1, y1, x1, y1), (x2, y2, x2, y2)) - (x1, y1, x1, y1)
        minimum = np.where(is_ignored, 0, _MIN_VISIBILITY) * compute_areas(boxes)
        flags = is_ignored | is_left_to_finest_level(boxes, window, size)
        visible = [
            instances[index] | {"bbox": clipped[index].tolist(), "ignore_flag": int(flags[index])}
            for index in np.flatnonzero(compute_areas(clipped) > minimum)
        ]
        tiles.append(
            info | {"window": window, "width": x2 - x1, "height": y2 - y1, "instances": visible}
        )
    return tiles


@dataclass(frozen=True)
class TileCropper:
    """The pipeline step that cuts a loaded image to its data info's ``window``."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        x1, y1, x2, y2 = results["window"]
        pixels = np.ascontiguousarray(results["img"][y1:y2, x1:x2])
        return (
            results | {"img": pixels} | dict.fromkeys(("img_shape", "ori_shape"), pixels.shape[:2])
        )
