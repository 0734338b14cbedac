"""Subclasses that the runner substitutes for mmengine's hooks.

They keep their arguments and results, but cost little for each iteration and can be resumed.
"""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.models.layers import ExpMomentumEMA
from mmengine import hooks
from mmengine.logging import HistoryBuffer
from mmengine.model import ExponentialMovingAverage
from torch import Tensor

_HISTORY_LENGTH = 1000  # mmengine copies a scalar's whole history whenever it appends a value.


def _extend_history(runner: Any, name: str, values: Sequence[float]) -> None:
    histories, key = runner.message_hub.log_scalars, f"train/{name}"
    previous = histories[key].data[0][-_HISTORY_LENGTH:] if key in histories else []
    history = np.concatenate([previous, values])
    histories[key] = HistoryBuffer(history, np.ones(len(history)))


class RuntimeInfoHook(hooks.RuntimeInfoHook):
    """Updates the message hub's losses and learning rate only when the loop reads the losses."""

    def before_train_iter(self, runner: Any, **_: Any) -> None:
        runner.message_hub.update_info("iter", runner.iter)

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        pass

    def after_read_losses(self, runner: Any, scalars: Mapping[str, Sequence[float]]) -> None:
        for name, learning_rates in runner.optim_wrapper.get_lr().items():
            _extend_history(runner, name, learning_rates[:1])
        for name, values in scalars.items():
            _extend_history(runner, name, values)


class IterTimerHook(hooks.IterTimerHook):
    """Reports mean times between two reads of the losses, when the device has caught up."""

    def before_train(self, runner: Any) -> None:
        super().before_train(runner)
        self._data_seconds = self._total_seconds = 0.0
        self._iteration_count = 0

    def before_train_iter(self, runner: Any, **_: Any) -> None:
        self._data_seconds += time.time() - self.t
        self._iteration_count += 1

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        self._advance_clock()

    def after_val(self, runner: Any) -> None:
        self.t = time.time()

    def after_read_losses(self, runner: Any, **_: Any) -> None:
        self._advance_clock()
        count, completed = self._iteration_count, runner.train_loop.completed_iters
        _extend_history(runner, "time", [self._total_seconds / count] * count)
        _extend_history(runner, "data_time", [self._data_seconds / count] * count)
        self.time_sec_tot += self._total_seconds
        mean_seconds = self.time_sec_tot / (completed - self.start_iter)
        runner.message_hub.update_info("eta", mean_seconds * (runner.max_iters - completed))
        self._data_seconds = self._total_seconds = 0.0
        self._iteration_count = 0

    def _advance_clock(self) -> None:
        previous, self.t = self.t, time.time()
        self._total_seconds += self.t - previous


class EMAHook(hooks.EMAHook):
    """Updates an exponential moving average with one ``foreach`` call, skipping frozen weights."""

    def before_train(self, runner: Any) -> None:
        super().before_train(runner)
        self._step_count = int(self.ema_model.steps)
        if not self._step_count:  # The copy was made before the weights were loaded.
            self.ema_model.module.load_state_dict(self.src_model.state_dict())
        averages = self.ema_model.module.state_dict(keep_vars=True)
        sources = {
            name: tensor
            for name, tensor in self.src_model.state_dict(keep_vars=True).items()
            if torch.is_tensor(tensor) and tensor.is_floating_point()
            if tensor.requires_grad or self._is_averaged_buffer(tensor)
        }
        self._sources = list(sources.values())
        self._averages = [averages[name] for name in sources]
        self._is_fused = type(self.ema_model) in (ExponentialMovingAverage, ExpMomentumEMA) and (
            "device" not in self.ema_cfg
        )

    def _is_averaged_buffer(self, tensor: Tensor) -> bool:
        return self.ema_model.update_buffers and not isinstance(tensor, torch.nn.Parameter)

    @torch.no_grad()
    def after_train_iter(self, runner: Any, **kwargs: Any) -> None:
        if not self._is_fused:
            super().after_train_iter(runner, **kwargs)
            return
        average, step_count = self.ema_model, self._step_count
        if not step_count:
            torch._foreach_copy_(self._averages, self._sources)
        elif step_count % average.interval == 0:
            momentum = average.momentum
            if isinstance(average, ExpMomentumEMA):
                momentum += (1 - momentum) * math.exp(-(1 + step_count) / average.gamma)
            torch._foreach_lerp_(self._averages, self._sources, momentum)
        self._step_count += self._ema_started(runner)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self._is_fused:
            self.ema_model.steps.fill_(self._step_count)
        if not self.ema_model.update_buffers:
            buffers = dict(self.src_model.named_buffers())
            for name, buffer in self.ema_model.module.named_buffers():
                if name in checkpoint["state_dict"]:
                    buffer.copy_(buffers[name])
        super().before_save_checkpoint(runner, checkpoint)


class EarlyStoppingHook(hooks.EarlyStoppingHook):
    """Recovers its count from the earlier evaluations of a resumed run."""

    def replay_evaluation(self, runner: Any, metrics: dict[str, float]) -> None:
        runner.train_loop.stop_training = False
        self.after_val_epoch(runner, metrics)


class CheckpointHook(hooks.CheckpointHook):
    """Stores what ``save_best`` and ``max_keep_ckpts`` need to continue in a resumed run."""

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        state = checkpoint["checkpoint_hook"] = {}
        for key, value in runner.message_hub.runtime_info.items():
            if key.startswith("best_score"):
                state[key] = float(value)
            elif key.startswith("best_ckpt"):
                state[key] = Path(value).name
            elif key == "keep_ckpt_ids":
                state[key] = list(value)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        work_dir = Path(runner.work_dir)
        directory = Path(self.out_dir, work_dir.name) if self.out_dir else work_dir
        # The hook deletes the files that these name, so no stored path is used as it is.
        for key, value in checkpoint.get("checkpoint_hook", {}).items():
            if key.startswith("best_score") and checkpoint["evaluations"]:
                runner.message_hub.update_info(key, float(value))
            elif key.startswith("best_ckpt") and Path(value).name.startswith("best_"):
                runner.message_hub.update_info(key, str(directory / Path(value).name))
            elif key == "keep_ckpt_ids":
                runner.message_hub.update_info(key, list(map(int, value)))


SUBSTITUTES = {
    hook.__name__: hook
    for hook in (RuntimeInfoHook, IterTimerHook, EMAHook, EarlyStoppingHook, CheckpointHook)
}
