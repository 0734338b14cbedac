import cv2
import numpy as np
import torch
from detection_fixtures import BlobModel
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

import mmsan
from mmsan.datasets.images import read_image
from mmsan.datasets.scenes import SHAPES
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.voc import compute_class_aps, match_image
from mmsan.inference.detector import convert_to_detections
from mmsan.inference.tiling import detect_in_tiles
from mmsan.structures.detections import ImageDetections
from mmsan.structures.tiles import generate_tiles


def detect_at_limited_resolution(tiles):
    """Like a network with a fixed input size, it merges objects within 4% of a tile's side."""
    for tile in tiles:
        kernel = np.ones([max(tile.shape) // 50 * 2 + 1] * 2, np.uint8)
        merged = cv2.morphologyEx(tile, cv2.MORPH_CLOSE, kernel)
        yield ImageDetections("", *tile.shape[1::-1], *BlobModel().run(merged))


@given(st.integers(1, 900), st.integers(1, 900), st.integers(64, 300), st.data())
def test_generate_tiles_covers_every_small_box(width, height, size, data):
    x1, y1 = (data.draw(st.integers(0, side - 1)) for side in (width, height))
    x2, y2 = min(x1 + size // 4 - 1, width), min(y1 + size // 4 - 1, height)
    tiles = list(generate_tiles(width, height, size))
    assert tiles[-1] == (0, 0, width, height)
    assert any(
        left <= x1 and top <= y1 and x2 <= right <= left + size and y2 <= bottom <= top + size
        for left, top, right, bottom in tiles
    )


def test_detect_in_tiles_drops_groups_and_keeps_large_objects():
    small = [[x, y, x + 16, y + 16] for x in range(60, 200, 26) for y in (80, 106, 132)]
    expected = sorted([*small, [350, 300, 560, 520], [60, 400, 170, 480]])
    pixels = np.zeros((600, 640, 3), np.uint8)
    for x1, y1, x2, y2 in expected:
        pixels[y1:y2, x1:x2, 0] = 255
    unverified = detect_in_tiles(detect_at_limited_resolution, pixels, 100, verify=False)
    assert [60, 80, 206, 148] in unverified.boxes.tolist()
    verified = detect_in_tiles(detect_at_limited_resolution, pixels, 100)
    assert sorted(verified.boxes.tolist()) == expected


def test_detect_in_tiles_handles_image_without_objects():
    detections = detect_in_tiles(detect_at_limited_resolution, np.zeros((90, 200, 3), "u1"), 64)
    assert (detections.boxes.shape, detections.width, detections.height) == ((0, 4), 200, 90)


def test_detect_in_tiles_merges_as_torchvision_nms():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 100, (500, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, 90, (500, 2))]).astype(np.float32)
    columns = boxes, rng.uniform(0.1, 1, 500).astype(np.float32), rng.integers(0, 3, 500)
    detections = ImageDetections("", 200, 200, *columns)
    merged = detect_in_tiles(lambda _: [detections], np.zeros((200, 200, 3), np.uint8), 200)
    expected = batched_nms(*map(torch.tensor, columns), 0.4).numpy()
    np.testing.assert_array_equal(merged.boxes, boxes[expected])


def test_tile_option_raises_map_on_mosaic(trained, scenes):
    images = read_splits(scenes, ["test"]).images[:16]
    rows = [np.hstack([read_image(image.path) for image in images[row::4]]) for row in range(4)]
    offsets = [[192 * (index // 4), 144 * (index % 4)] * 2 for index in range(16)]
    gt_boxes = np.concatenate([x.boxes + offset for x, offset in zip(images, offsets, strict=True)])
    gt_labels = np.array([list(SHAPES).index(name) for image in images for name in image.names])

    def compute_map(tile):
        result = mmsan.load(trained.checkpoint, "cpu", tile=tile)(np.vstack(rows))
        _, _, _, *columns = convert_to_detections(result, "")
        matches = match_image(*columns, gt_boxes, gt_labels, gt_labels < 0)
        return np.mean(list(compute_class_aps([matches], "voc12").values()))

    assert compute_map(160) > max(0.3, 3 * compute_map(0))
