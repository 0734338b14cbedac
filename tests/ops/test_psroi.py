import math

import pytest
import torch
from helpers import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from pooling_oracle import compute_reference_pool, generate_case
from torchvision.ops import ps_roi_align

from mmsan.compat import has_mmcv_kernels
from mmsan.ops import psroi, psroi_pool


@pytest.fixture(scope="module", params=["portable", "folded"], autouse=True)
def kernel(request):
    """Both kernels. With mmcv-lite the folded one runs on the stub of mmcv's RoIAlign."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psroi, "has_mmcv_kernels", lambda device: request.param == "folded")
        yield


@given(
    seed=st.integers(0, 2**31),
    k=st.integers(1, 4),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    classes=st.integers(1, 3),
    samples=st.integers(1, 3),
    scale=st.sampled_from([1.0, 0.3, 1 / 16]),
)
def test_op_equals_reference_loop(seed, k, height, width, classes, samples, scale):
    maps, rois = generate_case(seed, k, height, width, classes, scale=scale)
    expected = compute_reference_pool(maps, rois, k, scale, samples)
    torch.testing.assert_close(psroi_pool(maps, rois, k, scale, samples), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_op_equals_torchvision_forward_and_backward(device, layout):
    maps, rois = generate_case(0, 7, 20, 30, classes=5, count=50)
    maps = maps.float().to(device, memory_format=layout).requires_grad_()
    ours, theirs = (op(maps, rois.to(maps), 7, 0.25, 2) for op in (psroi_pool, ps_roi_align))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.randn_like(theirs)
    grads = [torch.autograd.grad(out, maps, weights) for out in (ours, theirs)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=0)


def test_bin_reads_its_channel():
    maps = torch.arange(8.0).view(1, 8, 1, 1).expand(1, 8, 4, 4)
    pooled = psroi_pool(maps, torch.tensor([[0, 0, 0, 4, 4]]), 2, 1.0)
    assert pooled.tolist() == [[[[0, 1], [2, 3]], [[4, 5], [6, 7]]]]


@pytest.mark.parametrize(
    ("x", "value"), [(-0.6, 0), (-0.5, 1), (0.5, 1), (1, 1.5), (2.5, 3), (3.5, 3), (3.6, 0)]
)
def test_zero_width_box_samples_border(x, value):
    maps = torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 1, 3)
    assert psroi_pool(maps, torch.tensor([[0, x, 0, x, 1]]), 1, 1.0).item() == value


@pytest.mark.parametrize("device", DEVICES)
def test_gradcheck(device):
    maps, rois = (tensor.to(device) for tensor in generate_case(1, 2, 3, 4))
    rois[0, 1:] = torch.tensor([0, 0, 16, 12])  # The whole map, last row and column included.
    assert torch.autograd.gradcheck(
        lambda x: psroi_pool(x, rois, 2, 0.25), maps.requires_grad_(), nondet_tol=1e-9
    )


@pytest.mark.parametrize("device", DEVICES)
def test_empty_rois_keep_autograd_graph(device):
    maps = torch.ones(1, 18, 4, 4, device=device, requires_grad=True)
    pooled = psroi_pool(maps, maps.new_zeros(0, 5), 3, 1.0)
    assert pooled.shape == (0, 2, 3, 3)
    assert not torch.autograd.grad(pooled.sum(), maps)[0].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_roi_pools_only_itself_to_zero(device, value):
    maps = torch.ones(1, 4, 4, 4, device=device, requires_grad=True)
    rois = torch.tensor([[0.0, 0, 0, 4, 4]] * 5, device=device)
    rois[range(4), range(1, 5)] = value
    pooled = psroi_pool(maps, rois, 2, 1.0)
    assert pooled.sum(dim=(1, 2, 3)).tolist() == [0, 0, 0, 0, 4]
    assert torch.autograd.grad(pooled.sum(), maps)[0].sum() == 4


def test_huge_roi_samples_outside_map():
    rois = torch.tensor([[0, -1e30, -1e30, 3e30, 3e30], [0, -3e38, 0, 3e38, 4]])
    assert not psroi_pool(torch.ones(1, 4, 4, 4), rois, 2, 1.0).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(device, dtype):
    maps, rois = generate_case(2, 3, 40, 60, scale=1 / 16)
    maps = maps.to(dtype)
    expected = compute_reference_pool(maps, rois, 3, 1 / 16, 2)
    maps = maps.to(device).requires_grad_()
    pooled = psroi_pool(maps, rois.float().to(device), 3, 1 / 16)
    assert pooled.dtype == torch.autograd.grad(pooled.sum(), maps)[0].dtype == dtype
    torch.testing.assert_close(
        pooled.double().cpu(), expected, atol=1e-4, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(maps=torch.ones(1, 5, 4, 4)), "maps must"),
        (dict(rois=torch.ones(1, 4)), "rois must"),
        (dict(rois=torch.tensor([[1, 0, 0, 2, 2]])), "image index"),
        (dict(rois=torch.tensor([[-1, 0, 0, 2, 2]])), "image index"),
        (dict(sampling_ratio=0), "positive"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    good = dict(maps=torch.ones(1, 4, 4, 4), rois=torch.zeros(1, 5), output_size=2, spatial_scale=1)
    with pytest.raises(ValueError, match=message):
        psroi_pool(**good | change)


def test_mmcv_kernel_is_used_only_if_compiled(monkeypatch):
    import mmcv.ops
    from mmengine.utils.dl_utils.misc import mmcv_full_available

    calls = []
    roi_align = mmcv.ops.roi_align
    monkeypatch.setattr(psroi, "has_mmcv_kernels", has_mmcv_kernels)
    monkeypatch.setattr(mmcv.ops, "roi_align", lambda *args: calls.append(1) or roi_align(*args))
    psroi_pool(*generate_case(0, 2), 2, 0.25)
    assert bool(calls) == mmcv_full_available()
