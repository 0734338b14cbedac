import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import DefaultScope
from mmengine.optim import build_optim_wrapper
from torch import nn

from mmsan.engine import optimizer
from mmsan.engine.muon import MuonAdamW, orthogonalize


def build_model_and_wrapper(optimizer_type="MuonAdamW"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 16, 2), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 2, 1))
    config = dict(
        optimizer=dict(type=optimizer_type, lr=0.01, weight_decay=0.1),
        paramwise_cfg=dict(custom_keys={"1.": dict(muon=False)}),
    )
    with DefaultScope.overwrite_default_scope("mmdet"):
        wrapper = build_optim_wrapper(model, optimizer.enable_fused_kernel(config))
    optimizer.merge_parameter_groups(wrapper.optimizer)
    return model, wrapper


def take_step(model, wrapper):
    images = torch.randn(4, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    wrapper.update_params(model(images).square().mean())


@given(st.integers(0, 2**31), st.integers(2, 20), st.integers(2, 20), st.integers(-6, 3))
def test_orthogonalize_keeps_singular_vectors_at_any_scale(seed, rows, columns, exponent):
    noise = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    values = torch.logspace(0, -2, len(right))
    values[-1] = 0
    actual = left.T @ orthogonalize(left * values * 10.0**exponent @ right) @ right.T
    torch.testing.assert_close(actual, actual.diag().diag(), atol=0.02, rtol=0)
    assert actual.diag()[:-1].tolist() == pytest.approx([0.95] * (len(values) - 1), abs=0.3)
    assert actual[-1, -1].abs() < 0.02


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize(torch.zeros(16, 20)).any()


def test_only_wide_matrices_of_muon_groups_differ_from_adamw():
    pairs = [build_model_and_wrapper(name) for name in ("MuonAdamW", "AdamW")]
    for pair in pairs:
        take_step(*pair)
    actual, expected = (model.state_dict() for model, _ in pairs)
    assert [key for key in actual if not actual[key].equal(expected[key])] == ["0.weight"]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has no Muon")
def test_steps_match_pytorch_muon():
    torch.manual_seed(0)
    initial = torch.randn(24, 48)
    actual, expected = nn.Parameter(initial.clone()), nn.Parameter(initial.clone())
    settings = dict(lr=0.02, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizers = (
        MuonAdamW([actual], lr=0.01, weight_decay=0.1),
        torch.optim.Muon([expected], **settings),
    )
    for gradient in torch.randn(5, 24, 48):
        for parameter, instance in zip((actual, expected), optimizers, strict=True):
            parameter.grad = gradient.clone()
            instance.step()
    assert (actual - expected).norm() < 0.05 * (expected - initial).norm()


def test_state_resumes_with_channels_last():
    expected, wrapper = build_model_and_wrapper()
    take_step(expected, wrapper)
    training = copy.deepcopy(optimizer.dump_optimizer_state(wrapper, expected))
    model, resumed = build_model_and_wrapper()
    model.to(memory_format=torch.channels_last).load_state_dict(expected.state_dict())
    optimizer.load_optimizer_state(resumed, model, training)
    take_step(expected, wrapper)
    take_step(model, resumed)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_step_reads_no_value_on_an_accelerator():
    parameter = nn.Parameter(torch.empty(16, 4, 3, 3, device="meta"))
    parameter.grad = torch.empty_like(parameter)
    instance = MuonAdamW([parameter])
    instance.step()
    assert instance.state[parameter].keys() == {"step", "exp_avg"}
