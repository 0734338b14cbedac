"""The training loop."""

from __future__ import annotations

import math
import random
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmengine.dist import barrier
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import BaseLoop

from mmsan.datasets.sampler import SeekableSampler
from mmsan.engine.losses import LossBuffer
from mmsan.engine.optimizer import capture_gradient_norm
from mmsan.engine.schedule import compute_batch_scaling, convert_schedulers, list_validation_points
from mmsan.engine.signals import StopRequests
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

if TYPE_CHECKING:
    from mmsan.engine.runner import Runner

_DEFAULT_LOG_INTERVAL = 20


@LOOPS.register_module()
class ResumableLoop(BaseLoop):
    """Trains without host synchronization, and resumes at any iteration without replaying data.

    Hooks get mmengine's iteration and epoch events, and three more: ``after_read_losses``,
    ``after_interrupt`` and ``replay_evaluation``.

    Args:
        max_iters: The run's length, in iterations of ``auto_scale_lr.base_batch_size`` images.
        max_epochs: The run's length in epochs, in place of ``max_iters``.
        val_interval: In the unit of the length. There is always an evaluation at the end.
        val_begin: As in mmengine's loops.
        dynamic_intervals: As in mmengine's loops.
        scheduler_length: ``max_iters`` or ``max_epochs`` of the run that ``param_scheduler`` was
            written for. Its milestones are rescaled to this run.
        max_minutes: Stop, evaluate and save after this much training time.

    Raises:
        UserError: The length is missing or ambiguous, or the sampler cannot seek.
    """

    runner: Runner

    def __init__(
        self,
        runner: Runner,
        dataloader: dict,
        max_iters: int | None = None,
        max_epochs: int | None = None,
        val_interval: int | None = None,
        val_begin: int = 1,
        dynamic_intervals: Sequence[Sequence[int]] | None = None,
        scheduler_length: Mapping[str, int] | None = None,
        max_minutes: float | None = None,
    ) -> None:
        length = int(max_iters or max_epochs or 0)
        if length < 1 or (max_iters and max_epochs):
            raise UserError(
                "Exactly one of train_cfg.max_iters and train_cfg.max_epochs must be >= 1, got "
                f"{max_iters} and {max_epochs}."
            )
        super().__init__(runner, dataloader)
        if not isinstance(self.dataloader.sampler, SeekableSampler):
            raise UserError("ResumableLoop needs train_dataloader.sampler.type='SeekableSampler'.")
        self.batch_size = self.dataloader.batch_size * runner.world_size
        self.epoch_length = math.ceil(len(self.dataloader.dataset) / self.batch_size)
        optimizer_type = runner.cfg.optim_wrapper.get("optimizer", {}).get("type")
        self.scaling = compute_batch_scaling(
            runner.auto_scale_lr, self.batch_size, optimizer_type, max_iters
        )
        self.max_iters = self._convert_length(max_iters, max_epochs)
        self.max_epochs = math.ceil(self.max_iters / self.epoch_length)
        self.max_minutes = max_minutes
        points = list_validation_points(length, val_interval, val_begin, dynamic_intervals or ())
        self.validation_iters = {
            self._convert_length(max_iters and point, max_epochs and point) for point in points
        }
        self.iter = self.epoch = self.images_seen = 0
        self.completed_iters = 0  # Is `iter + 1` while the `after_train_iter` hooks run.
        self.stop_training = False  # Set by EarlyStoppingHook.
        if (schedulers := runner.param_schedulers) is not None:
            runner.param_schedulers = convert_schedulers(
                [schedulers] if isinstance(schedulers, dict) else schedulers,
                self.scaling,
                self.epoch_length,
                self.max_iters,
                self._convert_length(**scheduler_length) if scheduler_length else self.max_iters,
            )

    def _convert_length(self, max_iters: int | None = None, max_epochs: int | None = None) -> int:
        if max_epochs:
            return int(max_epochs * self.epoch_length)
        return self.scaling.convert_iterations(max_iters or 0)

    @property
    def schedule_position(self) -> float:
        """Progress in images at the base batch size, which no change of batch size alters."""
        scaling = self.scaling
        return float(self.completed_iters * scaling.iteration_ratio * scaling.base_batch_size)

    def seek(self, training: Mapping[str, Any]) -> None:
        """Move to the position in a checkpoint's ``training`` section, and replay the schedule."""
        self.images_seen = training["images_seen"]
        position = training.get("schedule_position", self.images_seen)
        iteration = position / self.scaling.base_batch_size / self.scaling.iteration_ratio
        self.iter = self.completed_iters = math.ceil(round(iteration, 6))
        self.epoch = self.iter // self.epoch_length
        evaluations = {
            round(self.iter * images_seen / self.images_seen): metrics
            for images_seen, metrics in training["evaluations"]
        }
        schedulers = self.runner.param_schedulers or ()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer.step\(\)`")
            for count in range(1, self.iter + 1):
                for scheduler in schedulers:
                    if not scheduler.by_epoch or count % self.epoch_length == 0:
                        scheduler.step()
                if count in evaluations:
                    self._replay_evaluation(evaluations[count])

    def _replay_evaluation(self, metrics: dict[str, float]) -> None:
        for scheduler in self.runner.param_schedulers or ():
            if scheduler.by_epoch and getattr(scheduler, "need_val_args", False):
                scheduler.step(metrics)
        self.runner.call_hook("replay_evaluation", metrics=metrics)

    def run(self) -> torch.nn.Module:
        runner = self.runner
        self._prepare_logging()
        runner.call_hook("before_train")
        deadline = time.monotonic() + 60 * (self.max_minutes or math.inf)
        self._batches: Iterator[dict[str, Any]] | None = None
        self._is_in_epoch = False
        try:
            while self.iter < self.max_iters and not self.stop_training:
                self._train_until_validation(deadline)
                if self.iter < self.max_iters and not self.stop_training:
                    self._validate()
                    if self.stop_training:
                        break
            else:  # Also reached by a resumed run that has only this evaluation left.
                self._validate()
        finally:
            self._batches = None  # Shuts down the workers.
        runner.call_hook("after_train")
        return runner.model

    def _prepare_logging(self) -> None:
        runner = self.runner
        log_hook = runner.get_hook(LoggerHook)
        self._log_interval = log_hook.interval if log_hook else _DEFAULT_LOG_INTERVAL
        scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
        has_loss_scaler = scaler is not None and scaler.is_enabled()
        self.losses = LossBuffer(runner.detector, runner.host_group, has_loss_scaler)
        self._gradient_scalars: dict[str, torch.Tensor] = {}
        capture_gradient_norm(
            runner.optim_wrapper, lambda norm: self._gradient_scalars.update(grad_norm=norm)
        )

    def _train_until_validation(self, deadline: float) -> None:
        """Signals are deferred only here, since ``last.pth`` is saved before each evaluation."""
        stop = min(count for count in self.validation_iters if count > self.iter)
        self.runner.model.train()
        with StopRequests(self.runner.host_group, deadline) as requests:
            while self.iter < stop:
                if not self._is_in_epoch:
                    self._begin_epoch()
                self._reseed()
                self.run_iter(next(self._batches))  # type: ignore[arg-type]
                if self.iter % self.epoch_length == 0 or self.iter == self.max_iters:
                    self._end_epoch()
                if requests.poll(wait=self.iter == stop) or self.stop_training:
                    break
            self.read_losses()
            if requests.is_interrupted or requests.is_past_deadline:
                self.runner.call_hook("after_interrupt")
                barrier(self.runner.host_group)
        if requests.is_past_deadline and self.iter < self.max_iters:
            self.stop_training = True
            logger.info(
                f"Stopping after {self.max_minutes:g} minutes, at iteration {self.iter} of "
                f"{self.max_iters}. --resume continues the run."
            )

    def _begin_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self._is_in_epoch = True
        # Workers have a copy of the dataset, so they miss what a hook changes in its pipeline.
        if self._batches is None or any(map(_may_change_dataset, self.runner.hooks)):
            self.dataloader.sampler.seek(self.iter, self.dataloader.batch_size)
            self._batches = iter(self.dataloader)

    def _end_epoch(self) -> None:
        self.runner.call_hook("after_train_epoch")
        self._is_in_epoch = False
        self.epoch += 1

    def _reseed(self) -> None:
        """Make random numbers a function of the iteration, so that a resumed run repeats them."""
        entropy = np.random.SeedSequence([self.runner.seed, self.runner.rank, self.iter])
        (seed,) = entropy.generate_state(1).tolist()
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if self.runner.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _validate(self) -> None:
        if self.runner.val_loop is not None:
            self.runner.val_loop.run()

    def run_iter(self, batch: dict[str, Any]) -> None:
        runner = self.runner
        runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=batch)
        if not runner.model.training:  # The call itself takes 10 ms for a frozen ResNet.
            runner.model.train()
        self._gradient_scalars.clear()
        outputs = runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper)
        self.completed_iters += 1
        self.images_seen += self.batch_size
        scalars = {**outputs, **self._gradient_scalars}
        self.losses.append(self.completed_iters, scalars, batch["data_samples"])
        count = self.completed_iters
        if count % self._log_interval == 0 or count in self.validation_iters:
            self.read_losses()
        runner.call_hook("after_train_iter", batch_idx=self.iter, data_batch=batch, outputs=outputs)
        self.iter += 1

    def read_losses(self) -> None:
        """Check the pending losses and pass them to the hooks. All processes must call this."""
        if self.losses:
            self.runner.call_hook("after_read_losses", scalars=self.losses.read())


def _may_change_dataset(hook: Hook) -> bool:
    return not type(hook).before_train_epoch.__module__.startswith(("mmengine.", "mmsan."))
