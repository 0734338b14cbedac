"""Training and evaluating."""

import copy
import importlib.util
import itertools
import json
import os
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mmsan.models  # noqa: F401

# isort: split
import torch
from mmengine.config import Config, ConfigDict

from mmsan.checkpoint.io import read_checkpoint
from mmsan.config import overrides, testing
from mmsan.config.family import get_family
from mmsan.config.geometry import restore_geometry
from mmsan.config.loading import apply_options, load_config
from mmsan.config.paths import DEFAULT_CONFIG, require_json_path
from mmsan.config.schedule import configure_inherited_run_length, configure_run_length
from mmsan.config.upstream import configure_hooks, configure_loop
from mmsan.datasets.splits import cache_annotations
from mmsan.engine import LastAndBestHook, Runner
from mmsan.engine.amp import select_amp_wrapper
from mmsan.engine.batch_size import configure_batch_size
from mmsan.engine.config_source import (
    load_default_config,
    load_fine_tuning_config,
    load_model_config,
    require_data_option,
)
from mmsan.engine.devices import resolve_device
from mmsan.engine.predictions import DrawTestImagesHook
from mmsan.engine.runner import BEST_CHECKPOINT, LAST_CHECKPOINT
from mmsan.engine.work_dir import configure_work_dir, lock_work_dir
from mmsan.inference.building import get_thresholds
from mmsan.utils.errors import UserError
from mmsan.utils.logging import is_rank_zero

_RUN_NUMBERS = itertools.count(1)


class TrainingResult(NamedTuple):
    """The best checkpoint and its metrics or, without validation, the last one and no metrics."""

    checkpoint: Path
    metrics: dict[str, float]


@cache_annotations()
def train(
    config: str | Path | None = None,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    positive: str | None = None,
    negatives: Sequence[str] | None = None,
    hard_negatives: str | Path | None = None,
    start_from: str | Path | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    max_minutes: float | None = None,
    auto_scale_lr: bool = False,
) -> TrainingResult:
    """Train a detector, as ``mmsan train`` does.

    Args:
        config: A file or a built-in name. By default the config of the checkpoint that is
            resumed, or of ``start_from``, or else the default recipe for the device.
        data: A dataset, to which the classes, splits and schedule are fitted.
        work_dir: For checkpoints and logs. By default a directory under ``work_dirs``.
        resume: True to continue from ``work_dir/last.pth``, or the checkpoint to continue from.
        amp: Use mixed precision.
        options: Config settings to override, by dotted key.
        launcher: ``none``, ``pytorch``, ``slurm`` or ``mpi``.
        positive: For a one-class model, the class to detect.
        negatives: For a one-class model, the classes to distinguish it from.
        hard_negatives: For a one-class model, a directory of images without the object.
        start_from: A checkpoint or pretrained model to fine-tune.
        epochs: The run's length. The learning rate schedule is rescaled to it.
        batch_size: Images in each iteration, for each process.
        image_size: The long side of a resized test image. Training sizes change in proportion.
        lr: The learning rate, which is not scaled by the batch size unless ``auto_scale_lr``.
        seed: The random seed.
        device: Such as ``cpu`` or ``cuda:1``. By default a GPU if there is one.
        max_minutes: Stop, evaluate and save after this much training time.
        auto_scale_lr: Enable the config's ``auto_scale_lr``.

    Returns:
        The checkpoint to use, and its validation metrics.

    Raises:
        UserError: An argument, the config or the data is invalid, or the loss is not finite.
    """
    data = None if data is None else Path(data)
    device = device or (options or {}).get("device")
    base, default_work_dir = _load_training_config(
        config, start_from, resume, work_dir, data, resolve_device(device, launcher != "none")
    )
    cfg = apply_options(base, options)
    require_data_option(cfg, data)
    cfg = configure_run_length(cfg, base)
    cfg = configure_loop(cfg)
    cfg = configure_hooks(cfg)
    cfg = overrides.configure_epochs(cfg, epochs)
    cfg = overrides.configure_image_size(cfg, image_size)
    cfg = overrides.configure_hyperparameters(cfg, batch_size, lr, seed, max_minutes, auto_scale_lr)
    cfg = _configure_device(cfg, device, launcher, amp)
    cfg = _configure_tensorboard(cfg)
    work_dir = Path(work_dir or cfg.get("work_dir") or default_work_dir)
    cfg = configure_work_dir(cfg, work_dir, resume or bool(cfg.get("resume")))
    cfg = get_family(cfg.model).configure_training(
        cfg, data, positive=positive, negatives=negatives, hard_negatives=hard_negatives
    )
    cfg = configure_batch_size(cfg)

    with lock_work_dir(work_dir), _build_runner(cfg) as runner:
        runner.train()
    checkpoints = runner.get_hook(LastAndBestHook)
    metrics = None if checkpoints is None else checkpoints.best_metrics
    name = LAST_CHECKPOINT if metrics is None else BEST_CHECKPOINT
    return TrainingResult(work_dir / name, metrics or {})


@cache_annotations()
def evaluate(
    config: str | Path | None = None,
    checkpoint: str | Path | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    *,
    show_dir: str | Path | None = None,
    work_dir: str | Path | None = None,
    tta: bool = False,
    device: str | None = None,
) -> dict[str, float]:
    """Evaluate a checkpoint on the test split, as ``mmsan test`` does.

    Args:
        config: A file or a built-in name. By default the checkpoint's own config.
        checkpoint: A file or a pretrained model. It may also be the only positional argument.
        data: A dataset, in place of the config's.
        out: A COCO JSON file for all detections.
        options: Config settings to override, by dotted key.
        launcher: ``none``, ``pytorch``, ``slurm`` or ``mpi``.
        show_dir: A directory for the test images with their detections drawn.
        work_dir: A directory for the log and ``test_metrics.json``. By default neither is kept.
        tta: Use test-time augmentation.
        device: Such as ``cpu`` or ``cuda:1``. By default a GPU if there is one.

    Returns:
        Metrics from 0 to 1, such as ``voc07/mAP``, ``coco/mAP`` and ``best_f1/threshold``.

    Raises:
        UserError: An argument, the config, the checkpoint or the data is invalid.
    """
    if checkpoint is None:
        config, checkpoint = None, config
    if checkpoint is None:
        raise UserError("evaluate needs a checkpoint.")
    data, out = (None if path is None else Path(path) for path in (data, out))
    if out is not None:
        require_json_path(out)
    stored = read_checkpoint(checkpoint, memory_map=True)
    cfg = load_model_config(stored, checkpoint) if config is None else load_config(config)
    cfg = apply_options(restore_geometry(cfg, stored.config), options)
    require_data_option(cfg, data)
    cfg = configure_hooks(cfg)
    cfg = _configure_device(cfg, device, launcher, amp=False)
    cfg = get_family(cfg.model).configure_testing(cfg, data, stored, out)
    cfg = testing.configure_test_runtime(cfg, checkpoint)
    cfg = testing.configure_detections_file(cfg, out)
    cfg = testing.configure_tta(cfg) if tta else cfg

    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)  # Fails now, not after the last image.
    with ExitStack() as stack:
        log_directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        cfg.work_dir = str(work_dir or log_directory)
        runner = stack.enter_context(_build_runner(cfg))
        if show_dir is not None:
            thresholds = get_thresholds(stored.about, stored.classes)
            runner.register_hook(DrawTestImagesHook(Path(show_dir), thresholds))
        metrics = runner.test()
    if work_dir is not None and is_rank_zero():
        text = json.dumps(metrics, indent=2, default=float)
        Path(work_dir, "test_metrics.json").write_text(text, encoding="utf-8")
    return metrics


def _load_training_config(
    config: str | Path | None,
    start_from: str | Path | None,
    resume: bool | str | Path,
    work_dir: str | Path | None,
    data: Path | None,
    device: torch.device,
) -> tuple[Config, Path]:
    """Return the config before any override, with its ``load_from``, and the default work_dir."""
    if config is None:
        names = (
            Path(start_from or DEFAULT_CONFIG).stem,
            data.resolve().stem if data else "default",
        )
    else:
        cfg = configure_inherited_run_length(load_config(config))
        path = Path(cfg.filename).resolve()
        # With its directory's name, because configs in different directories share file names.
        names = (path.parent.name, path.stem)
    default_work_dir = Path("work_dirs", *names)
    resumed = None if isinstance(resume, bool) else Path(resume)
    if resume is True and (last := Path(work_dir or default_work_dir, LAST_CHECKPOINT)).is_file():
        resumed = last
    if config is None and resumed is not None:  # The run keeps its recipe on any device.
        return load_model_config(read_checkpoint(resumed, memory_map=True), resumed), resumed.parent
    if config is None and start_from is not None:
        checkpoint = read_checkpoint(start_from, memory_map=True)
        cfg = load_fine_tuning_config(checkpoint, start_from, device)
    elif config is None:
        cfg = load_default_config(device)
    if start_from is not None:
        cfg.load_from = str(start_from)
    return cfg, resumed.parent if resumed else default_work_dir


def _configure_device(cfg: Config, device: str | None, launcher: str, amp: bool) -> Config:
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError(
            "--launcher pytorch is for torchrun. Use tools/dist_train.sh or dist_test.sh."
        )
    cfg = copy.deepcopy(cfg)
    resolved = resolve_device(device or cfg.get("device"), is_distributed=launcher != "none")
    cfg.update(launcher=launcher, device=str(resolved))
    if amp or (cfg.get("auto_amp") and resolved.type == "cuda"):
        cfg.optim_wrapper.type = select_amp_wrapper(resolved)
        for key in ("loss_scale", "dtype"):  # From an upstream AmpOptimWrapper.
            cfg.optim_wrapper.pop(key, None)
    return cfg


def _configure_tensorboard(cfg: Config) -> Config:
    cfg = copy.deepcopy(cfg)
    backends = (cfg.get("visualizer") or {}).get("vis_backends", [])
    backend = ConfigDict(type="TensorboardVisBackend")
    if importlib.util.find_spec("tensorboard") and backend not in backends:
        backends.append(backend)
    return cfg


@contextmanager
def _build_runner(cfg: Config) -> Iterator[Runner]:
    """Yield a runner. An exception from building one of its parts becomes a ``UserError``."""
    # mmengine would run yapf on the config three times, only to log it.
    cfg = Config(cfg.to_dict(), cfg.text, cfg.filename, format_python_code=False)
    # mmengine shares one logger and visualizer among runs with the same name and start second.
    cfg.setdefault("experiment_name", f"{Path(cfg.filename).stem}_{next(_RUN_NUMBERS)}")
    try:
        yield Runner.from_cfg(cfg)
    except (TypeError, KeyError, ValueError, AssertionError) as error:
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if "build_from_cfg" not in frames:
            raise
        raise UserError(
            f"A setting in {cfg.filename} or --cfg-options is wrong: {error}"
        ) from error
