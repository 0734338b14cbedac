import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsan.datasets.training_tiles import TileCropper, select_training_tiles, split_into_tiles
from mmsan.structures.tiles import generate_tiles


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(20, 900), st.integers(20, 900), st.integers(64, 300), st.integers(0, 12))
def test_training_tiles_are_inference_tiles_and_contain_every_box(width, height, size, count):
    corners = np.random.default_rng(count).random((count, 2, 2)) ** 3 * (width, height)
    boxes = np.sort(corners, axis=1).reshape(-1, 4)
    windows = select_training_tiles(boxes, width, height, size)
    assert 0 < len(windows) == len(set(windows)) <= 1.2 * count + 1
    assert set(windows) <= set(generate_tiles(width, height, size))
    assert windows == select_training_tiles(boxes.astype(np.float64), width, height, size)
    for box in boxes:
        assert any(
            (window[:2] <= box[:2]).all() and (box[2:] <= window[2:]).all()
            for window in np.array(windows)
        )


def test_split_into_tiles_shifts_clips_and_ignores_boxes():
    """The tiles start at x = 0 and 70. Only the whole image contains the third box."""
    boxes = [[150, 10, 160, 20], [10, 10, 75, 40], [40, 50, 140, 90]]
    instances = [dict(bbox=box, bbox_label=i, ignore_flag=0) for i, box in enumerate(boxes)]
    tiles = split_into_tiles(dict(width=170, height=100, instances=instances), 100)
    actual = {
        tile["window"]: [(x["bbox_label"], x["bbox"], x["ignore_flag"]) for x in tile["instances"]]
        for tile in tiles
    }
    assert actual == {
        (0, 0, 100, 100): [(1, boxes[1], 0), (2, [40, 50, 100, 90], 0)],
        (70, 0, 170, 100): [(0, [80, 10, 90, 20], 0), (2, [0, 50, 70, 90], 0)],
        (0, 0, 170, 100): [(0, boxes[0], 1), (1, boxes[1], 0), (2, boxes[2], 0)],
    }
    pixels = np.arange(100 * 170).reshape(100, 170, 1)
    cropped = TileCropper()({"img": pixels, "window": (70, 5, 170, 100)})
    assert (cropped["img"][0, 0, 0], cropped["img_shape"]) == (5 * 170 + 70, (95, 100))
