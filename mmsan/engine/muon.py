"""Muon (Jordan et al., 2024) for weight matrices, and AdamW for all other parameters.

PyTorch's Muon takes no conv kernel, and computes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Of the Newton-Schulz polynomial in the Gram matrix.
_ITERATIONS = 5
_MIN_RANK = 16  # A narrower matrix is an input or output layer, for which AdamW is better.
_UPDATE_RMS = 0.4  # Relative to the learning rate. AdamW's is about 0.2 to 0.4.


def orthogonalize(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and move its significant singular values close to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    constant, linear, quadratic = _COEFFICIENTS
    # Iterating on the small Gram matrix alone saves most of the work, but diverges in TF32.
    for count in (_ITERATIONS,) if matrix.is_cpu else (1,) * _ITERATIONS:
        gram, operands = matrix @ matrix.T, [matrix]
        for remaining in reversed(range(count)):
            factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic)
            factor.diagonal().add_(constant)
            operands.insert(0, factor)
            if remaining:
                gram = factor @ gram @ factor
        matrix = torch.linalg.multi_dot(operands)
    return matrix


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Updates each weight matrix or conv kernel by its orthogonalized Nesterov momentum.

    The momentum's coefficient is ``betas[0]``. Vectors, narrow matrices, and the parameters of a
    group with ``muon=False`` are updated by AdamW.

    Args:
        **kwargs: Those of ``torch.optim.AdamW``.
    """

    def __init__(self, params: Iterable[Any], **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        # A loss scaler then unscales the gradients, and skips a step that overflowed.
        self._step_supports_amp_scaling = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        gradients = {}
        for group in self.param_groups:
            for parameter in group["params"] if group.get("muon", True) else ():
                if parameter.grad is not None and _is_wide_matrix(parameter):
                    self._update_matrix(parameter, parameter.grad, group)
                    gradients[parameter], parameter.grad = parameter.grad, None  # AdamW skips it.
        super().step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

    @torch.no_grad()
    def _update_matrix(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[parameter], group["betas"][0]
        if not state:  # AdamW's `load_state_dict` requires a step count of every parameter.
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
        momentum = state["exp_avg"].lerp_(gradient, 1 - beta)
        update = orthogonalize(gradient.lerp(momentum, beta).flatten(1))
        step_size = group["lr"] * _UPDATE_RMS * max(update.shape) ** 0.5
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(update.reshape(parameter.shape), alpha=step_size)


def _is_wide_matrix(parameter: Tensor) -> bool:
    return parameter.dim() > 1 and min(len(parameter), parameter[0].numel()) >= _MIN_RANK
