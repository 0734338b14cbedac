"""The hook that saves ``last.pth`` and ``best.pth``."""

import time
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import broadcast, broadcast_object_list, is_main_process
from mmengine.hooks import Hook

from mmsan.checkpoint.io import read_checkpoint
from mmsan.engine.evaluations import Evaluation, get_best_threshold, get_primary_metric
from mmsan.engine.loop import ResumableLoop
from mmsan.engine.runner import BEST_CHECKPOINT, LAST_CHECKPOINT, Runner
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger


@HOOKS.register_module()
class LastAndBestHook(Hook):
    """Saves ``last.pth``, which resumes the run, and ``best.pth``, the best weights on ``val``.

    Args:
        minutes: Time between saves of ``last.pth``. It is also saved at each evaluation.

    Attributes:
        evaluations: The number of images seen and the metrics, for each evaluation so far.
        best_metrics: The metrics of ``best.pth``, or None before the first evaluation.
    """

    priority = "VERY_LOW"

    def __init__(self, minutes: float = 5) -> None:
        self.minutes = minutes
        self.evaluations: list[Evaluation] = []
        self.best_metrics: dict[str, float] | None = None

    @property
    def is_latest_best(self) -> bool:
        """Whether the most recent evaluation wrote ``best.pth``."""
        return bool(self.evaluations) and self.evaluations[-1][1] is self.best_metrics

    def before_train(self, runner: Runner) -> None:
        if not isinstance(runner.train_loop, ResumableLoop):
            raise UserError(
                "LastAndBestHook needs train_cfg.type='ResumableLoop', with train_cfg.max_iters "
                "or train_cfg.max_epochs."
            )
        if runner.cfg.get("resume") and self.best_metrics is None and runner.val_loop is not None:
            self._reevaluate_best(runner)
        self._saved_at = time.monotonic()

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        loop = runner.train_loop
        is_due = time.monotonic() - self._saved_at >= 60 * self.minutes
        if is_due and runner.world_size == 1:  # Several processes' clocks would disagree.
            loop.read_losses()
        if (is_due or loop.completed_iters in loop.validation_iters) and not loop.losses:
            self._save_last(runner)

    def after_interrupt(self, runner: Runner) -> None:
        self._save_last(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        images_seen, metrics = runner.train_loop.images_seen, _select_numbers(metrics)
        earlier = [evaluation for evaluation in self.evaluations if evaluation[0] != images_seen]
        self.evaluations = [*earlier, (images_seen, metrics)]
        threshold = get_best_threshold(metrics)
        runner.checkpoint_about = {} if threshold is None else {"threshold": threshold}
        # A tie counts, so that resuming a finished run stores what a hook has since calibrated.
        best = self.best_metrics
        if best is None or get_primary_metric(metrics) >= get_primary_metric(best):
            self.best_metrics = metrics
            runner.save(Path(runner.work_dir, BEST_CHECKPOINT), resumable=False)
        self._save_last(runner)

    def _save_last(self, runner: Runner) -> None:
        runner.save(Path(runner.work_dir, LAST_CHECKPOINT), resumable=True)
        self._saved_at = time.monotonic()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        best = self.best_metrics
        checkpoint.update(
            best=None if best is None else get_primary_metric(best),
            best_metrics=best,
            evaluations=self.evaluations,
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.evaluations = list(checkpoint["evaluations"])
        self.best_metrics = checkpoint["best_metrics"]

    @torch.no_grad()
    def _reevaluate_best(self, runner: Runner) -> None:
        """Evaluate an existing ``best.pth`` whose stored metrics do not apply to this run."""
        path, model = Path(runner.work_dir, BEST_CHECKPOINT), runner.detector
        exists = [path.is_file()]
        broadcast_object_list(exists)  # Only the first node has the file.
        if not exists[0]:
            return
        logger.info(f"Evaluating {path} on the current validation set.")
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if is_main_process():
            runner.load_weights(read_checkpoint(path), str(path))
        for tensor in model.state_dict().values():
            broadcast(tensor)
        model.eval()
        loader, evaluator = runner.val_dataloader, runner.val_evaluator
        predict = getattr(runner.val_loop, "predict_batch", runner.model.val_step)
        for batch in loader:
            evaluator.process(data_samples=predict(batch), data_batch=batch)
        self.best_metrics = _select_numbers(evaluator.evaluate(len(loader.dataset)))
        model.load_state_dict(weights)


def _select_numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in metrics.items()
        if hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    }
