import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mmsan.ops import deform_conv2d


def generate_integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    size=generate_integer_pairs(5, 8),
    kernel=generate_integer_pairs(1, 3),
    stride=generate_integer_pairs(1, 2),
    padding=generate_integer_pairs(0, 2),
    dilation=generate_integer_pairs(1, 2),
    groups=generate_integer_pairs(1, 2),
    masked=st.booleans(),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_op_equals_torchvision_forward_and_backward(
    size, kernel, stride, padding, dilation, groups, masked, layout
):
    torch.manual_seed(0)
    maps, weight = torch.randn(2, 4, *size), torch.randn(6, 4 // groups[0], *kernel)
    geometry = (stride, padding, dilation)
    sides = torch.conv2d(maps, weight, None, *geometry, groups[0]).shape[2:]
    points = groups[1] * kernel[0] * kernel[1]
    offset, mask = 3 * torch.randn(2, 2 * points, *sides), torch.rand(2, points, *sides)
    tensors = [maps.to(memory_format=layout), offset, weight, torch.randn(6), *[mask] * masked]
    tensors = [tensor.double().requires_grad_() for tensor in tensors]
    results = []
    for op in (deform_conv2d, torchvision.ops.deform_conv2d):
        out = op(*tensors[:4], *geometry, *tensors[4:])
        results.append((out, *torch.autograd.grad(out.square().sum(), tensors)))
    torch.testing.assert_close(*results)


def test_zero_offsets_get_gradient():
    ramp = torch.arange(5.0).expand(1, 1, 5, 5)
    offset = torch.zeros(1, 2, 5, 5, requires_grad=True)
    deform_conv2d(ramp, offset, torch.ones(1, 1, 1, 1))[0, 0, 2, 2].backward()
    assert offset.grad[0, :, 2, 2].tolist() == [0, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_non_finite_or_huge_offset_samples_zero(value):
    offset = torch.full((1, 2, 2, 2), value)
    assert not deform_conv2d(torch.ones(1, 1, 2, 2), offset, torch.ones(1, 1, 1, 1)).any()


@pytest.mark.parametrize("shape", [(1, 17, 2, 2), (1, 18, 1, 1), (2, 18, 2, 2)])
def test_wrong_offset_shape_is_rejected(shape):
    with pytest.raises(ValueError, match="offset"):
        deform_conv2d(torch.ones(1, 1, 4, 4), torch.zeros(shape), torch.ones(1, 1, 3, 3))


@torch.no_grad()
def test_banded_inference_equals_torchvision():
    tensors = [
        torch.randn(shape).double() for shape in ((2, 2, 31, 30), (2, 36, 31, 30), (3, 2, 3, 3))
    ]
    torch.testing.assert_close(
        *(op(*tensors, padding=1) for op in (deform_conv2d, torchvision.ops.deform_conv2d))
    )
