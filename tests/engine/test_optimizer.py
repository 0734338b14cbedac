import copy

import torch
from mmengine.optim import build_optim_wrapper

from mmsan.engine import optimizer

CONFIG = dict(optimizer=dict(type="AdamW", lr=0.1), paramwise_cfg=dict(bias_lr_mult=2))


def build_model_and_wrapper():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Conv2d(3, 2, 2))
    return model, build_optim_wrapper(model, optimizer.enable_fused_kernel(CONFIG))


def take_step(model, wrapper):
    wrapper.update_params(model(torch.arange(32.0).view(1, 2, 4, 4)).square().mean())


def test_merge_parameter_groups_keeps_settings():
    model, wrapper = build_model_and_wrapper()
    optimizer.merge_parameter_groups(wrapper.optimizer)
    groups = {
        group["lr"]: list(map(id, group["params"])) for group in wrapper.optimizer.param_groups
    }
    assert groups == {
        0.1: [id(layer.weight) for layer in model],
        0.2: [id(layer.bias) for layer in model],
    }


def test_state_of_unmerged_groups_resumes_merged_and_channels_last():
    expected, wrapper = build_model_and_wrapper()
    take_step(expected, wrapper)
    training = optimizer.dump_optimizer_state(wrapper, expected)
    model, merged = build_model_and_wrapper()
    model.to(memory_format=torch.channels_last).load_state_dict(expected.state_dict())
    optimizer.merge_parameter_groups(merged.optimizer)
    optimizer.load_optimizer_state(merged, model, copy.deepcopy(training))
    take_step(expected, wrapper)
    take_step(model, merged)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
