import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmsan.datasets.transforms import RandomColorGain, RandomScaleCrop


def make_sample(label, height, width):
    """A black image whose one box is white in the channel ``label``."""
    image, box = (
        np.zeros((height, width, 3), np.uint8),
        (width // 4, height // 4, width // 2, height - 9),
    )
    image[box[1] : box[3], box[0] : box[2], label] = 255
    return dict(
        img=image,
        gt_bboxes=np.array([box], np.float32),
        gt_bboxes_labels=np.array([label]),
        gt_ignore_flags=np.array([False]),
    )


@given(st.integers(0, 2**31), st.integers(60, 900), st.integers(60, 900))
def test_random_scale_crop_keeps_box_on_object(seed, height, width):
    np.random.seed(seed)  # noqa: NPY002
    results = RandomScaleCrop((400, 300), (0.5, 1.5), min_visibility=0)(
        make_sample(0, height, width)
    )
    assert results["img"].shape[:2] == results["img_shape"]
    assert results["img_shape"] == ((400, 300) if height > width else (300, 400))
    rows, columns = np.nonzero((results["img"][..., 0] > 127) & (results["img"][..., 1] < 50))
    expected = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    np.testing.assert_allclose(results["gt_bboxes"].numpy(), expected, atol=1.01)


def test_mosaic_keeps_labels_with_their_images():
    np.random.seed(0)  # noqa: NPY002
    transform, counts = RandomScaleCrop((200, 150), (0.6, 1), mosaic_prob=1), []
    for index in range(20):
        results = transform(make_sample(index % 3, 90, 120))
        boxes = results["gt_bboxes"].numpy().round().astype(int)
        for (x1, y1, x2, y2), label in zip(boxes, results["gt_bboxes_labels"], strict=True):
            assert results["img"][y1:y2, x1:x2, label].mean() > 220
        counts.append(len(boxes))
    assert (counts[:3], max(counts)) == ([1, 1, 1], 4)


def test_random_color_gain_keeps_gray_neutral_and_within_strength():
    np.random.seed(0)  # noqa: NPY002
    gray = np.full((1, 1, 3), 114, np.uint8)
    pixels = np.concatenate([RandomColorGain(0.25)(dict(img=gray))["img"][0] for _ in range(300)])
    assert (np.ptp(pixels, axis=1) <= 1).all()
    assert (pixels.min(), pixels.max()) == pytest.approx((0.75 * 114, 1.25 * 114), abs=2)
