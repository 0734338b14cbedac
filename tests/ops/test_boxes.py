import pytest
import torch
from helpers import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from mmsan.ops import nms
from mmsan.ops.boxes import compute_giou, compute_iou, jitter_boxes

SEEDS = st.integers(0, 2**31)


def generate_boxes(seed, count, spread):
    random = torch.Generator().manual_seed(seed)
    corners = spread * torch.rand(2, count, 2, generator=random)
    return torch.cat([corners, corners + 15 + 10 * torch.rand(2, count, 2, generator=random)], 2)


@given(SEEDS)
def test_iou_and_giou_equal_torchvision(seed):
    first, second = generate_boxes(seed, 9, 40)
    torch.testing.assert_close(compute_iou(first[:, None], second), ops.box_iou(first, second))
    expected = ops.generalized_box_iou(first, second)
    torch.testing.assert_close(compute_giou(first[:, None], second), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", [nms.select_by_nms, nms.select_by_fixed_point])
@given(SEEDS, st.sampled_from([1, 30, 300]), st.sampled_from([5, 150, 1100]))
def test_batched_nms_equals_torchvision(kernel, device, seed, spread, count):
    boxes = generate_boxes(seed, 1100, spread)
    is_valid = torch.stack([boxes[0, :, 0] * 1000 % 1 < 0.7, torch.arange(1100) > 1090])
    indices, is_selected = kernel(boxes.to(device), is_valid.to(device), 0.6, count)
    assert indices.shape == (2, count)
    for index in range(2):
        rows = is_valid[index].nonzero()[:, 0]
        expected = rows[ops.nms(boxes[index, rows], -rows.float(), 0.6)[:count]]
        assert indices[index, : len(expected)].tolist() == expected.tolist()
        assert is_selected[index].sum() == len(expected)


def test_jitter_boxes_stay_in_image_and_near_source():
    torch.manual_seed(0)
    sources = torch.tensor([[[0.0, 0, 40, 40], [99.5, 79.5, 100, 80]] * 500])
    (boxes,) = jitter_boxes(sources, 0.2 * torch.randn(1, 1000, 4), torch.tensor([[100.0, 80]]))
    assert ((boxes >= 0) & (boxes <= torch.tensor([100, 80] * 2))).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert 0.4 < (ops.box_iou(boxes[::2], sources[0, :1]) >= 0.5).float().mean() < 0.8
