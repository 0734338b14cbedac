"""Validating ``--device``."""

import torch
from mmengine.device import get_device

from mmsan.utils.errors import UserError


def resolve_device(name: str | None, is_distributed: bool) -> torch.device:
    """Return the device called ``name``, by default the accelerator that mmengine finds.

    Raises:
        UserError: There is no such device, or several processes were all given the same GPU.
    """
    try:
        device = torch.device(name or get_device())
    except RuntimeError:
        raise UserError(f"--device must be a name such as cpu or cuda:1, got {name!r}.") from None
    is_available = device.type in ("cpu", get_device())
    if not is_available or (
        device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    ):
        raise UserError(f"There is no device {name!r} here. `mmsan env` lists the devices.")
    if is_distributed and device.index is not None:
        raise UserError(
            f"--device {name} cannot be used with --launcher. Set CUDA_VISIBLE_DEVICES instead."
        )
    return device
