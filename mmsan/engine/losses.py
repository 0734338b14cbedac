"""Keeping each iteration's losses on the device until they are logged."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

_MAX_CONSECUTIVE_OVERFLOWS = 10


class _Record(NamedTuple):
    iteration: int
    names: tuple[str, ...]
    values: Tensor
    image_paths: list[Any]


class LossBuffer:
    """Collects scalars without synchronizing with the device, and checks them when they are read.

    Args:
        model: The model that is trained.
        group: A gloo process group, or None for a single process.
        has_loss_scaler: The optimizer skips an iteration whose gradients overflow float16, so
            a non-finite loss is an error only if it persists.
    """

    def __init__(self, model: nn.Module, group: Any, has_loss_scaler: bool) -> None:
        self._group, self._has_loss_scaler = group, has_loss_scaler
        self._records: list[_Record] = []
        self._overflow_count = 0
        # The scaler does not protect batch norm statistics, which the forward pass updates.
        self._buffer_backups = [
            (buffer, buffer.clone())
            for name, buffer in model.named_buffers()
            if has_loss_scaler and name.endswith(("running_mean", "running_var"))
        ]

    def __len__(self) -> int:
        return len(self._records)

    def append(self, iteration: int, scalars: Mapping[str, Tensor], samples: Sequence) -> None:
        """Record the 0-dimensional ``scalars`` of ``iteration``, which counts from 1."""
        with torch.no_grad():
            values = torch.stack(list(scalars.values()))
        paths = [getattr(sample, "img_path", None) for sample in samples]
        self._records.append(_Record(iteration, tuple(scalars), values, paths))

    def read(self) -> dict[str, list[float]]:
        """Copy the recorded values to the host in one transfer. All processes must call this.

        Returns:
            Each scalar's finite values since the previous call.

        Raises:
            UserError: The loss or the gradient norm was not finite in any process. The message
                names the images of the first such iteration.
        """
        records, self._records = self._records, []
        values = iter(torch.cat([record.values for record in records]).tolist())
        history: dict[str, list[float]] = defaultdict(list)
        failures = []
        for record in records:
            scalars = dict(zip(record.names, values, strict=False))
            if description := self._check_scalars(scalars, record):
                failures.append((record.iteration, math.isfinite(scalars["loss"]), description))
            for name, value in scalars.items():
                if math.isfinite(value):
                    history[name].append(value)
        if failures := self._gather_failures(failures[:1]):
            raise UserError(
                f"{min(failures)[-1]}. Check those images, or lower the learning rate (--lr). "
                "No checkpoint was overwritten."
            )
        if self._buffer_backups:
            self._restore_buffers(len(history["loss"]) < len(records))
        return history

    def _check_scalars(self, scalars: Mapping[str, float], record: _Record) -> str | None:
        """Describe the failure of an iteration, if it is one that must end the run."""
        for name in ("loss",) if self._has_loss_scaler else ("loss", "grad_norm"):
            if not math.isfinite(value := scalars.get(name, 0)):
                images = ", ".join(map(str, record.image_paths))
                description = f"The {name} is {value} at iteration {record.iteration}, on {images}"
                self._overflow_count += 1
                if not self._has_loss_scaler or self._overflow_count >= _MAX_CONSECUTIVE_OVERFLOWS:
                    return description
                logger.warning(f"{description}. The update was skipped as a float16 overflow.")
                return None
        self._overflow_count = 0
        return None

    def _gather_failures(self, failures: list) -> list:
        """One process's NaN reaches the others an iteration later, on images that are sound."""
        if self._group is None:
            return failures
        count = torch.tensor([len(failures)])
        distributed.all_reduce(count, group=self._group)
        if not count:
            return []
        gathered: list[Any] = [None] * distributed.get_world_size(self._group)
        distributed.all_gather_object(gathered, failures, self._group)
        return [failure for rank_failures in gathered for failure in rank_failures]

    def _restore_buffers(self, has_overflowed: bool) -> None:
        buffers, backups = map(list, zip(*self._buffer_backups, strict=True))
        if has_overflowed:
            torch._foreach_copy_(buffers, backups)
        else:
            torch._foreach_copy_(backups, buffers)
