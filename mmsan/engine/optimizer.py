"""Cheaper optimizer steps, and optimizer state that is restored by parameter name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

_HAS_FUSED_ADAM = torch.__version__ >= "2.4"  # On both the CPU and CUDA.


def enable_fused_kernel(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return an ``optim_wrapper`` config in which Adam and AdamW default to ``fused=True``."""
    optimizer = config.get("optimizer") or {}
    if _HAS_FUSED_ADAM and optimizer.get("type") in ("Adam", "AdamW", "MuonAdamW"):
        return {**config, "optimizer": {"fused": not optimizer.get("foreach"), **optimizer}}
    return dict(config)


def merge_parameter_groups(optimizer: Optimizer) -> None:
    """Merge groups with equal settings, in place. ``paramwise_cfg`` makes one for each tensor."""
    merged: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = repr(sorted(item for item in group.items() if item[0] != "params"))
        merged.setdefault(settings, {**group, "params": []})["params"] += group["params"]
    optimizer.param_groups[:] = merged.values()


def capture_gradient_norm(wrapper: OptimWrapper, receive: Callable[[Tensor], None]) -> None:
    """Pass ``clip_grad``'s norm to ``receive``. mmengine would copy it to the host at each step."""
    if not getattr(wrapper, "clip_grad_kwargs", None):
        return
    clip = wrapper.clip_func

    def clip_gradients(*args: Any, **kwargs: Any) -> None:
        if (norm := clip(*args, **kwargs)) is not None:
            receive(norm)

    wrapper.clip_func = clip_gradients


def dump_optimizer_state(wrapper: OptimWrapper, model: nn.Module) -> dict[str, Any]:
    """Return the optimizer's entries of a checkpoint's ``training`` section."""
    state_dict = wrapper.state_dict()
    return {
        "optimizer_type": type(wrapper.optimizer).__name__,
        "optimizer_state": state_dict["state"],
        "parameters": {index: name for index, name, _ in _list_trainable(wrapper, model)},
        "loss_scaler": state_dict.get("loss_scaler"),
    }


def is_optimizer_state_compatible(
    wrapper: OptimWrapper, model: nn.Module, training: Mapping[str, Any]
) -> bool:
    """Whether ``training`` was saved with this optimizer type and these trainable parameters."""
    names = {name for _, name, _ in _list_trainable(wrapper, model)}
    is_same_type = training["optimizer_type"] == type(wrapper.optimizer).__name__
    return is_same_type and names == set(training["parameters"].values())


def load_optimizer_state(
    wrapper: OptimWrapper, model: nn.Module, training: Mapping[str, Any]
) -> None:
    """Restore what ``dump_optimizer_state`` returned. Hyperparameters stay the config's."""
    stored_indices = {name: index for index, name in training["parameters"].items()}
    state = {
        index: {
            key: _match_strides(value, parameter)
            for key, value in training["optimizer_state"][stored_indices[name]].items()
        }
        for index, name, parameter in _list_trainable(wrapper, model)
        if stored_indices[name] in training["optimizer_state"]
    }
    state_dict = {**wrapper.state_dict(), "state": state}
    if "loss_scaler" in state_dict and training["loss_scaler"]:
        state_dict["loss_scaler"] = training["loss_scaler"]
    wrapper.load_state_dict(state_dict)


def _match_strides(value: Any, parameter: Tensor) -> Any:
    """A fused kernel needs the parameter's memory format, which may differ between devices."""
    if torch.is_tensor(value) and value.dim() > 1 and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value


def _list_trainable(wrapper: OptimWrapper, model: nn.Module) -> list[tuple[int, str, Tensor]]:
    """List each trainable parameter with its index in the optimizer's state and its name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = wrapper.optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    return [
        (index, names[parameter], parameter)
        for index, parameter in enumerate(parameters)
        if parameter.requires_grad
    ]
