import math

import mmcv.ops
import pytest
import torch
from helpers import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from pooling_oracle import compute_reference_pool, generate_case

from mmsan.compat import has_mmcv_kernels
from mmsan.ops import deform_psroi, deform_psroi_pool, psroi_pool


def generate_offsets(rois, groups, k):
    random = torch.Generator().manual_seed(0)
    return 2 * torch.randn(len(rois), groups, 2, k, k, generator=random, dtype=torch.float64)


def compute_reference_deform_roi_pool(maps, rois, offsets, size, scale, samples, gamma):
    """What mmcv's CUDA kernel computes: with one bin, position makes no difference."""
    assert size == 1
    assert all(tensor.is_contiguous() for tensor in (maps, rois, offsets))
    return compute_reference_pool(maps, rois, 1, scale, samples, offsets[:, None], gamma)


@pytest.mark.parametrize("folded", [False, True])
@given(
    seed=st.integers(0, 2**31),
    k=st.integers(1, 3),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    classes=st.integers(1, 3),
    shared=st.booleans(),
    samples=st.integers(1, 3),
    scale=st.sampled_from([1.0, 0.3, 1 / 16]),
    gamma=st.sampled_from([0.1, 0.25]),
)
def test_op_equals_reference_loop(
    folded, seed, k, height, width, classes, shared, samples, scale, gamma
):
    maps, rois = generate_case(seed, k, height, width, classes, scale=scale)
    offsets = generate_offsets(rois, 1 if shared else classes, k)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deform_psroi, "has_mmcv_kernel", lambda device: folded)
        patch.setattr(mmcv.ops, "deform_roi_pool", compute_reference_deform_roi_pool)
        pooled = deform_psroi_pool(maps, rois, offsets, k, scale, samples, gamma)
    torch.testing.assert_close(
        pooled, compute_reference_pool(maps, rois, k, scale, samples, offsets, gamma)
    )


def test_chunked_inference_equals_unchunked():
    maps, rois = generate_case(0, 7, classes=5)
    arguments = (maps, rois, generate_offsets(rois, 5, 7), 7, 0.25)
    whole = deform_psroi_pool(*arguments)
    with torch.no_grad():
        torch.testing.assert_close(deform_psroi_pool(*arguments), whole)


def test_offset_moves_bin_by_fraction_of_roi():
    y, x = torch.meshgrid(torch.arange(20.0), torch.arange(20.0), indexing="ij")
    rois, offsets = torch.tensor([[0.0, 2, 2, 12, 6]]), torch.tensor([1.0, 5]).view(1, 1, 2, 1, 1)
    pooled = deform_psroi_pool(torch.stack([x, y])[None], rois, offsets, 1, 1.0)
    assert pooled.flatten().tolist() == pytest.approx([6.5 + 1, 3.5 + 2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 5])
def test_zero_offsets_give_psroi_pool(device, layout, groups):
    maps, rois = generate_case(0, 7, 20, 30, classes=5, count=50)
    maps, rois = maps.float().to(device, memory_format=layout), rois.float().to(device)
    pooled = deform_psroi_pool(maps, rois, maps.new_zeros(50, groups, 2, 7, 7), 7, 0.25)
    torch.testing.assert_close(pooled, psroi_pool(maps, rois, 7, 0.25), atol=1e-4, rtol=0)


@pytest.mark.parametrize("groups", [1, 2])
def test_gradcheck(groups):
    maps, rois = generate_case(1, 2, 3, 4)
    inputs = [tensor.requires_grad_() for tensor in (maps, generate_offsets(rois, groups, 2))]
    assert torch.autograd.gradcheck(lambda x, o: deform_psroi_pool(x, rois, o, 2, 0.25), inputs)


@pytest.mark.skipif(
    not (torch.cuda.is_available() and has_mmcv_kernels("cuda")), reason="no GPU with mmcv"
)
@pytest.mark.parametrize("groups", [1, 3])
def test_mmcv_cuda_kernel_equals_portable_kernel(groups, monkeypatch):
    """Well inside the map: in its outermost cell, mmcv's gradient to an offset is not exact."""
    maps, rois = generate_case(0, 7, 60, 60, classes=3, count=40)
    rois[:, 1:] = 120 + rois[:, 1:] / 8
    inputs = [
        tensor.cuda().requires_grad_() for tensor in (maps, generate_offsets(rois, groups, 7))
    ]
    results = []
    for compiled in (False, True):
        monkeypatch.setattr(deform_psroi, "has_mmcv_kernel", lambda _, use=compiled: use)
        pooled = deform_psroi_pool(inputs[0], rois.cuda(), inputs[1], 7, 0.25)
        results.append((pooled, *torch.autograd.grad(pooled.square().sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_empty_rois_keep_autograd_graph(device):
    maps = torch.ones(1, 18, 4, 4, device=device, requires_grad=True)
    pooled = deform_psroi_pool(maps, maps.new_zeros(0, 5), maps.new_zeros(0, 2, 2, 3, 3), 3, 1.0)
    assert pooled.shape == (0, 2, 3, 3)
    assert not torch.autograd.grad(pooled.sum(), maps)[0].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e38])
def test_non_finite_roi_or_offset_pools_only_itself_to_zero(device, value):
    maps = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
    rois, offsets = maps.new_tensor([[0, 0, 0, 4, 4]] * 3), maps.new_zeros(3, 1, 2, 1, 1)
    rois[0, 3] = offsets[1, 0, 1] = value
    pooled = deform_psroi_pool(maps, rois, offsets.requires_grad_(), 1, 1.0)
    assert pooled.flatten().tolist() == [0, 0, 1]
    assert all(
        tensor.isfinite().all() for tensor in torch.autograd.grad(pooled.sum(), [maps, offsets])
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(device, dtype):
    maps, rois = generate_case(2, 3, 40, 60, scale=1 / 16)
    maps, offsets = maps.to(dtype), generate_offsets(rois, 2, 3).to(dtype)
    expected = compute_reference_pool(maps, rois, 3, 1 / 16, 2, offsets)
    pooled = deform_psroi_pool(*(x.to(device) for x in (maps, rois.float(), offsets)), 3, 1 / 16)
    assert pooled.dtype == dtype
    torch.testing.assert_close(
        pooled.double().cpu(), expected, atol=1e-4, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("shape", [(1, 2, 2, 2), (2, 1, 2, 2, 2), (1, 2, 2, 2, 2)])
def test_wrong_offset_shape_is_rejected(shape):
    with pytest.raises(ValueError, match=r"\(1, 1 or 3, 2, 2, 2\)"):
        deform_psroi_pool(torch.ones(1, 12, 4, 4), torch.zeros(1, 5), torch.zeros(shape), 2, 1.0)
