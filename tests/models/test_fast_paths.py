"""Each fast path against the layers as they are defined."""

import pytest
import torch
import torch.nn.functional as F
from helpers import build_model, create_batch
from hypothesis import given
from hypothesis import strategies as st
from pooling_oracle import generate_case
from torch import nn
from torchvision.ops import roi_align

from mmsan.models.layers import fast_conv
from mmsan.models.layers.fast_conv import apply_conv, disable_fast_paths
from mmsan.ops import psroi_pool
from mmsan.ops.separable_psroi import compute_score_maps, pool_separably, vote_separably
from mmsan.ops.votes import convolve_then_pool, pool_then_vote
from mmsan.ops.winograd import transform_kernel, winograd_conv2d


def append_gradients(output, inputs):
    return output, *torch.autograd.grad(output.square().sum(), inputs)


@given(st.integers(1, 13), st.integers(1, 13), st.integers(1, 3))
def test_winograd_equals_conv2d(height, width, dilation):
    shapes = (2, 3, height, width), (4, 3, 3, 3), (4,)
    maps, weight, bias = inputs = [torch.randn(x).double().requires_grad_() for x in shapes]
    actual = winograd_conv2d(maps, transform_kernel(weight), bias, dilation)
    expected = F.conv2d(maps, weight, bias, 1, dilation, dilation)
    torch.testing.assert_close(*(append_gradients(x, inputs) for x in (actual, expected)))


@given(st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_vote_kernels_equal_psroi_pool(seed, k, samples, requires_grad):
    features, rois = generate_case(seed, 1, classes=5)
    weight, bias = torch.randn(2 * k * k, 5, 1, 1).double(), torch.randn(2 * k * k).double()
    inputs = [tensor.requires_grad_(requires_grad) for tensor in (features, weight, bias)]
    score_maps = compute_score_maps(*inputs, k, batch_size=1)
    results = [
        psroi_pool(F.conv2d(*inputs), rois, k, 0.25, samples).mean((2, 3)),
        pool_then_vote(features, rois, weight, bias, k, 0.25, samples),
        convolve_then_pool(features, rois, weight, bias, k, 0.25, samples).mean(1),
        vote_separably(score_maps, rois[None, :, 1:], rois[None, :, 0].long(), 0.25, samples)[0],
    ]
    expected, *others = (append_gradients(x, inputs) if requires_grad else x for x in results)
    torch.testing.assert_close(others, [expected] * 3)


@given(st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 3))
def test_pool_separably_equals_roi_align(seed, k, samples):
    maps, rois = generate_case(seed, 1, classes=3, scale=1)
    rois[:, 1:] = rois[:, 1:].view(-1, 2, 2).sort(dim=1).values.flatten(1)
    cells = maps.requires_grad_().permute(0, 3, 2, 1)[None]
    actual = pool_separably(cells, rois[None, :, 1:], rois[None, :, 0].long(), k, samples)
    results = actual[0].permute(0, 3, 2, 1), roi_align(maps, rois, k, 1, samples, aligned=True)
    torch.testing.assert_close(*(append_gradients(x.contiguous(), [maps]) for x in results))


@pytest.mark.parametrize("depth", [18, 50])
def test_fast_paths_keep_losses_and_gradients(depth, monkeypatch):
    monkeypatch.setattr(fast_conv, "WINOGRAD_MIN_CHANNELS", 1)
    monkeypatch.setattr(fast_conv, "WINOGRAD_MIN_CELLS", 1)
    options = {"model.backbone.depth": depth, "model.backbone.norm_eval": True}
    model = build_model(options=options | {"model.train_cfg.rpn_proposal.max_per_img": 4}).train()
    for name, tensor in model.backbone.state_dict().items():
        if "bn" in name and tensor.ndim:
            tensor.uniform_(0.4, 0.6)

    def run_iteration():
        torch.manual_seed(0)
        losses = model(*create_batch([[[8, 8, 60, 80]], []]), mode="loss")
        return append_gradients(model.parse_losses(losses)[0], list(model.parameters()))

    with disable_fast_paths():
        expected_tensors = run_iteration()
    for actual, expected in zip(run_iteration(), expected_tensors, strict=True):
        assert (actual - expected).norm() <= 5e-3 * expected.norm()


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "1.running_var", "1.running_mean"])
@torch.no_grad()
def test_cached_weight_follows_its_sources(name):
    layers = nn.Sequential(nn.Conv2d(128, 2, 3, padding=1), nn.BatchNorm2d(2)).eval()
    maps = torch.randn(1, 128, 20, 20)
    apply_conv(layers[0], maps, layers[1])
    layers.state_dict(keep_vars=True)[name].data.add_(0.01)
    actual = apply_conv(layers[0], maps, layers[1])
    torch.testing.assert_close(actual, layers(maps), atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [1, "same"])
@pytest.mark.parametrize("track_running_stats", [False, True])
def test_apply_conv_honors_layer_settings(padding_mode, padding, track_running_stats):
    conv = nn.Conv2d(128, 2, 3, padding=padding, padding_mode=padding_mode)
    norm = nn.BatchNorm2d(2, track_running_stats=track_running_stats).eval()
    maps = torch.randn(1, 128, 20, 20)
    torch.testing.assert_close(apply_conv(conv, maps, norm), norm(conv(maps)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("channels", [4, 6])
def test_narrow_strided_conv_has_correct_gradients(channels):
    conv, maps = nn.Conv2d(channels, 8, 1, stride=2), torch.randn(4, channels, 36, 48)
    expected = append_gradients(conv(maps), conv.weight)
    output = apply_conv(conv, maps.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(append_gradients(output, conv.weight), expected)
