"""The hook that shows progress on the console."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from mmsan.engine.evaluations import get_primary_metric, get_primary_metric_name
from mmsan.engine.runner import Runner
from mmsan.utils.logging import logger
from mmsan.utils.progress import create_progress_bar


def _describe_dataset(loader: DataLoader) -> str:
    dataset: Any = loader.dataset
    if hasattr(dataset, "description"):
        return dataset.description
    splits = " + ".join(getattr(dataset, "splits", [type(dataset).__name__]))
    unit = "tiles" if getattr(dataset, "tile", None) else "images"
    return f"{splits}: {len(dataset)} {unit}, {len(dataset.metainfo['classes'])} classes"


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows the completed iterations, the remaining time, the recent loss and each evaluation."""

    priority = "LOW"

    @master_only
    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        logger.info(
            f"Training on {_describe_dataset(runner.train_dataloader)}. {loop.max_iters} "
            f"iterations ({loop.max_iters / loop.epoch_length:.1f} epochs) at batch size "
            f"{loop.batch_size}, on {runner.device}. Saving to {runner.work_dir}"
        )
        self._train_bar = create_progress_bar("train", loop.max_iters, "it", loop.iter)
        if loop.iter >= loop.max_iters:  # Resumed with only the evaluation left.
            self._train_bar.close()

    @master_only
    def after_read_losses(self, runner: Runner, scalars: Mapping[str, Sequence[float]]) -> None:
        if scalars.get("loss"):
            self._train_bar.set_postfix_str(f"loss {fmean(scalars['loss']):.3f}", refresh=False)

    @master_only
    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        self._train_bar.update()
        if runner.iter + 1 == runner.max_iters:
            self._train_bar.close()

    @master_only
    def after_interrupt(self, runner: Runner) -> None:
        self._train_bar.close()

    @master_only
    def after_train(self, runner: Runner) -> None:
        self._train_bar.close()

    @master_only
    def before_test(self, runner: Runner) -> None:
        logger.info(f"Evaluating on {_describe_dataset(runner.test_dataloader)}.")

    @master_only
    def _before_epoch(self, runner: Runner, mode: str = "train") -> None:
        if mode != "train":
            batch_count = len(getattr(runner, f"{mode}_dataloader"))
            self._evaluation_bar = create_progress_bar(mode, batch_count, "batch", keep=False)

    @master_only
    def _after_iter(self, runner: Runner, mode: str = "train", **_: Any) -> None:
        self._evaluation_bar.update()

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self._evaluation_bar.close()
        name = get_primary_metric_name(metrics)
        result = f"{name} {100 * get_primary_metric(metrics):.1f}" if name else "no detections"
        if name == "coco/mAP":
            result += f", AP50 {100 * metrics['coco/AP50']:.1f}"
        if (loss := runner.message_hub.log_scalars.get("val/val_loss")) is not None:
            result += f", validation loss {loss.current():.3f}"
        logger.info(f"iteration {runner.iter}: {result}")

    @master_only
    def after_test_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self._evaluation_bar.close()
