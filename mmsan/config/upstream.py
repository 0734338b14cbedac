"""Running a config that was written for MMDetection's own training script."""

import copy

from mmengine.config import Config, ConfigDict

from mmsan.config.data import STAGES
from mmsan.config.loading import load_default_runtime
from mmsan.utils.errors import UserError

_MMSAN_HOOKS = ("LastAndBestHook", "ProgressHook", "ReportHook")
_UPSTREAM_LOOPS = (None, "EpochBasedTrainLoop", "IterBasedTrainLoop")
_UPSTREAM_CHECKPOINT_HOOK = {"type": "CheckpointHook", "interval": 1}


def configure_hooks(cfg: Config) -> Config:
    """Add mmsan's checkpoints, progress and reports to the config's ``default_hooks``.

    A ``CheckpointHook`` runs beside them, unless it is MMDetection's default, which would keep
    every epoch.
    """
    cfg = copy.deepcopy(cfg)
    runtime = load_default_runtime()
    hooks = cfg.get("default_hooks") or {}
    last_and_best = runtime.default_hooks.pop("checkpoint")
    if not any(hook and hook.get("type") in _MMSAN_HOOKS for hook in hooks.values()):
        hooks = {**hooks, **runtime.default_hooks}
        cfg.log_processor = runtime.log_processor
        cfg.setdefault("default_scope", runtime.default_scope)
        cfg.setdefault("randomness", runtime.randomness)
    if not any(hook and hook.get("type") == last_and_best.type for hook in hooks.values()):
        checkpoint = dict(hooks.get("checkpoint") or _UPSTREAM_CHECKPOINT_HOOK)
        checkpoint.pop("_scope_", None)
        is_default = checkpoint == _UPSTREAM_CHECKPOINT_HOOK
        # `minutes` is inherited where a config changes only the type of mmsan's hook.
        last_and_best.minutes = checkpoint.pop("minutes", last_and_best.minutes)
        hooks["checkpoint"] = last_and_best
        if not is_default:
            hooks["periodic_checkpoint"] = checkpoint
    cfg.default_hooks = hooks
    return cfg


def configure_loop(cfg: Config) -> Config:
    """Replace mmengine's training loop and sampler with their resumable equivalents.

    Raises:
        UserError: The config has no ``train_cfg``, or a loop of another type.
    """
    if not cfg.get("train_cfg"):
        raise UserError(f"{cfg.filename} has no train_cfg, so it cannot be trained.")
    if (loop_type := cfg.train_cfg.get("type")) == "ResumableLoop":
        return cfg
    if loop_type not in _UPSTREAM_LOOPS:
        raise UserError(
            f"train_cfg.type={loop_type!r} in {cfg.filename} needs mmengine's runner: import "
            "mmsan.models, and then call Runner.from_cfg(Config.fromfile(CONFIG)).train()."
        )
    cfg = copy.deepcopy(cfg)
    cfg.train_cfg.pop("by_epoch", None)
    cfg.train_cfg.type = "ResumableLoop"
    cfg.train_dataloader.update(batch_sampler=None)
    cfg.train_dataloader.sampler = ConfigDict(type="SeekableSampler")
    return cfg


def replace_upstream_datasets(cfg: Config) -> Config:
    """Replace MMDetection's datasets and evaluators for ``--data``. Pipelines and protocol stay.

    Raises:
        UserError: The model needs masks, or a dataset wrapper has a pipeline of its own.
    """
    if cfg.model.get("roi_head", {}).get("mask_head"):
        raise UserError(f"--data reads only boxes, and the model in {cfg.filename} needs masks.")
    cfg = copy.deepcopy(cfg)
    for stage in STAGES:
        loader = cfg.get(f"{stage}_dataloader")
        if not loader or loader.dataset.type == "DetectionDataset":
            continue
        inner = loader.dataset
        while "pipeline" not in inner and {"dataset", "datasets"} & inner.keys():  # A wrapper.
            inner = inner.get("dataset") or inner.datasets[0]
        if "dataset" in inner:
            raise UserError(f"--data cannot replace a {inner.type}. Set its paths in the config.")
        loader.dataset = ConfigDict(
            type="DetectionDataset",
            splits=[stage],
            pipeline=inner.pipeline,
            test_mode=stage != "train",
        )
        if stage != "train":
            is_voc = "VOC" in str(cfg[f"{stage}_evaluator"])
            cfg[f"{stage}_evaluator"] = ConfigDict(type="VOCMeanAP" if is_voc else "COCOMeanAP")
    return cfg
