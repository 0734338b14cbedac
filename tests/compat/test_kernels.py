"""mmcv's Python ops, on the compiled kernels or on mmsan's replacements."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

from mmsan.compat import has_mmcv_kernels

lite_only = pytest.mark.skipif(has_mmcv_kernels("cpu"), reason="mmcv is compiled")


@lite_only
def test_unpatched_mmdet_fails_to_import_on_mmcv_lite(tmp_path):
    code = "try:\n  import mmdet.models\nexcept ImportError as error:\n  print(error)"
    assert "mmcv._ext" in run_python(code, tmp_path)


@lite_only
def test_missing_kernel_error_names_install_command():
    with pytest.raises(NotImplementedError, match=r"box_iou_rotated.*conda install"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))


@pytest.mark.parametrize(("offset", "expected_indices"), [(0, [1, 0, 2]), (1, [1, 2])])
def test_nms_honors_corner_offset(offset, expected_indices):
    # The first two overlap by 2/6, or by 6/12 when corners are inclusive.
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]])
    assert (
        ops.nms(boxes, torch.tensor([0.8, 0.9, 0.1]), 0.4, offset)[1].tolist() == expected_indices
    )


def test_roi_align_values_and_gradients():
    ramp = torch.arange(8.0, dtype=torch.float64).expand(1, 1, 8, 8).contiguous().requires_grad_()
    rois = torch.tensor([[0, 2, 2, 10, 10]], dtype=torch.float64)
    layer = ops.RoIAlign((1, 2), spatial_scale=0.5)
    assert layer(ramp, rois).flatten().tolist() == [1.5, 3.5]
    assert torch.autograd.gradcheck(lambda maps: layer(maps, rois), ramp)


@lite_only
def test_roi_pool_matches_mmcv_bins():
    torch.manual_seed(0)
    maps = torch.randn(2, 3, 6, 7, dtype=torch.float64, requires_grad=True)
    rois = torch.tensor(
        [[0, 1.3, 0.7, 9.4, 8.2], [1, -5, 3, 30, 9], [1, 40, 40, 50, 50], [0, 8, 2, 3, 6]]
    ).double()
    expected = torch.zeros(4, 3, 2, 3, dtype=torch.float64)
    for index, row, column in itertools.product(range(3), range(2), range(3)):
        image, x1, y1, x2, y2 = rois[index].tolist()
        ys = [(y1 + (y2 + 1 - y1) * step / 2) / 2 for step in (row, row + 1)]
        xs = [(x1 + (x2 + 1 - x1) * step / 3) / 2 for step in (column, column + 1)]
        rows, columns = (
            slice(max(math.floor(low), 0), max(math.ceil(high), 0)) for low, high in (ys, xs)
        )
        if (cells := maps[int(image), :, rows, columns]).numel():
            expected[index, :, row, column] = cells.amax(dim=(1, 2))
    layer = ops.RoIPool((2, 3), spatial_scale=0.5)
    torch.testing.assert_close(layer(maps, rois), expected)
    assert torch.autograd.gradcheck(lambda x: layer(x, rois), maps)


@pytest.mark.parametrize("modulated", [False, True])
def test_deform_conv_values_and_gradients(modulated):
    torch.manual_seed(0)
    geometry = dict(stride=(1, 2), padding=(2, 1), dilation=(2, 1))
    maps, weight, bias = (torch.randn(size).double() for size in ((1, 2, 4, 5), (2, 2, 3, 3), (2,)))
    offset, mask = torch.zeros(1, 18, 4, 3).double(), torch.ones(1, 9, 4, 3).double()

    def convolve(maps, offset, weight, mask, bias):
        if modulated:
            return ops.modulated_deform_conv2d(maps, offset, mask, weight, bias, *geometry.values())
        return ops.deform_conv2d(maps, offset, weight, *geometry.values()) + bias[:, None, None]

    expected = F.conv2d(maps, weight, bias, **geometry)
    torch.testing.assert_close(convolve(maps, offset, weight, mask, bias), expected)
    inputs = (maps, torch.rand_like(offset) * 0.8 + 0.1, weight, torch.rand_like(mask), bias)
    assert torch.autograd.gradcheck(convolve, [x.requires_grad_() for x in inputs], fast_mode=True)


@lite_only
def test_focal_loss_matches_mmdet_cpu_implementation():
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 3).double().requires_grad_(), torch.tensor([0, 1, 2, 3, 3, 0])

    def compute_loss(values):
        return ops.sigmoid_focal_loss(values, labels, 1.5, 0.3, None, "none")

    targets = F.one_hot(labels)[:, :3]
    expected = py_sigmoid_focal_loss(logits, targets, gamma=1.5, alpha=0.3, reduction="none")
    torch.testing.assert_close(compute_loss(logits), expected)
    assert torch.autograd.gradcheck(compute_loss, logits)


@lite_only
def test_deformable_attention_values_and_gradients():
    values = torch.arange(4.0).double().view(1, 4, 1, 1)  # One level of 2x2 cells.
    locations = torch.tensor([[0.5, 0.5], [0.6, 0.35]]).double().view(1, 1, 1, 1, 2, 2)
    weights = torch.tensor([0.5, 0.5]).double().view(1, 1, 1, 1, 2)

    def attend(values, locations, weights):
        shapes, starts = torch.tensor([[2, 2]]), torch.tensor([0])
        return MultiScaleDeformableAttnFunction.apply(values, shapes, starts, locations, weights, 1)

    assert attend(values, locations, weights).item() == pytest.approx((1.5 + 0.7 + 2 * 0.2) / 2)
    inputs = [tensor.requires_grad_() for tensor in (values, locations, weights)]
    assert torch.autograd.gradcheck(attend, inputs)


def test_roi_align_accepts_channels_last_features():
    features = torch.randn(2, 4, 9, 11, generator=torch.Generator().manual_seed(0))
    rois = torch.tensor([[0, 1, 1, 6, 7], [1, 2, 0, 10, 5.0]])
    strided = features.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ops.RoIAlign(3)(strided, rois), ops.RoIAlign(3)(features, rois))
