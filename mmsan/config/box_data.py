"""The steps that apply ``--data`` to a detector that is trained on boxes."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING

from mmengine.config import Config, ConfigDict

from mmsan.config.data import STAGES, get_configured_classes, get_splits, read_stage, require_data
from mmsan.config.geometry import configure_geometry
from mmsan.config.model import configure_classes, configure_max_per_img, warn_if_max_per_img_too_low
from mmsan.config.schedule import configure_dataset_schedule, configure_validation_interval
from mmsan.config.splits import (
    configure_split_state,
    configure_test_split,
    configure_training_splits,
    has_validation_split,
    record_training_split,
)
from mmsan.config.tiling import configure_tiling, count_training_samples
from mmsan.config.upstream import replace_upstream_datasets
from mmsan.datasets.split_state import compute_fingerprints
from mmsan.datasets.splits import find_split_overlaps
from mmsan.evaluation.metrics import add_summary_metric
from mmsan.structures.annotations import Annotations, match_classes
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

if TYPE_CHECKING:
    from mmsan.checkpoint.io import Checkpoint


def configure_box_training(cfg: Config, data: Path | None) -> Config:
    """Fit the datasets, heads, schedule and validation of ``cfg`` to ``data``.

    Args:
        cfg: The config. Its ``resumed_split_state`` is the split of the run that is resumed.
        data: The value of ``--data``, or None for the config's own data.

    Returns:
        The config that the runner is built from.

    Raises:
        UserError: A split is missing or invalid, or there is no ground truth to train on.
    """
    cfg = copy.deepcopy(cfg)
    state = cfg.pop("resumed_split_state", None)
    if data is not None:
        cfg = replace_upstream_datasets(cfg)
        cfg = configure_training_splits(cfg, data, state)
    cfg = configure_split_state(cfg, state)
    require_data(cfg, ("train", "val"))
    if state is None:
        cfg = record_training_split(cfg)
    if data is not None:
        cfg = _configure_from_annotations(cfg, data)
    if data is not None and has_validation_split(cfg):
        cfg = configure_validation_interval(cfg)
        cfg = _configure_validation_summary(cfg)
    warn_if_max_per_img_too_low(cfg, "val")
    return _configure_validation_loss(configure_tiling(cfg))


def configure_box_testing(cfg: Config, data: Path | None, checkpoint: Checkpoint) -> Config:
    """Fit the test set, heads and metrics of ``cfg`` to ``data`` and to ``checkpoint``'s classes.

    Args:
        cfg: The config.
        data: The value of ``--data``, or None for the config's own data.
        checkpoint: The model to evaluate.

    Returns:
        The config that the runner is built from.

    Raises:
        UserError: The test split is missing or invalid.
    """
    if data is not None:
        cfg = replace_upstream_datasets(cfg)
    cfg = configure_test_split(cfg, data, checkpoint.config)
    cfg = configure_tiling(cfg)
    require_data(cfg, ["test"])
    if (annotations := read_stage(cfg, "test")) is None:  # An upstream dataset has its own metrics.
        return cfg
    if data is not None:
        cfg = configure_classes(cfg, checkpoint.classes)
        cfg = configure_max_per_img(cfg, annotations)
    warn_if_max_per_img_too_low(cfg, "test")
    cfg = copy.deepcopy(cfg)
    cfg.test_evaluator = add_summary_metric(cfg.test_evaluator)
    return cfg


def _configure_from_annotations(cfg: Config, data: Path) -> Config:
    stages = {stage: part for stage in STAGES if (part := read_stage(cfg, stage)) is not None}
    if get_splits(cfg, ["val"]) == get_splits(cfg, ["test"]):
        stages.pop("test", None)
    training_set, annotations = stages["train"], Annotations()
    for part in stages.values():
        annotations.extend(part)
    if not training_set.classes:
        raise UserError(f"The training images in {data} have no ground truth boxes.")
    classes = annotations.classes
    labels = match_classes(classes, training_set.classes)
    if absent := [name for name, label in zip(classes, labels, strict=True) if label is None]:
        logger.warning(f"classes with no object to train on: {', '.join(absent)}")
    find_split_overlaps(stages).log_problems()

    configured = get_configured_classes(cfg)
    if len(configured) == len(classes) and None not in match_classes(classes, configured):
        classes = list(configured)  # The config's order and spelling.
    cfg = configure_classes(cfg, classes)
    cfg = configure_max_per_img(cfg, annotations)
    cfg = configure_geometry(cfg, training_set)
    # Tiles overlap, so two count as one image.
    image_count = max(len(training_set.images), count_training_samples(cfg, training_set) // 2)
    cfg = configure_dataset_schedule(cfg, image_count)
    cfg.trained_on = compute_fingerprints(training_set.images)
    return cfg


def _configure_validation_summary(cfg: Config) -> Config:
    """Rank checkpoints by COCO AP, which varies less than 11-point AP, and plot the best one."""
    cfg = copy.deepcopy(cfg)
    evaluators = add_summary_metric(cfg.val_evaluator)
    cfg.val_evaluator = sorted(evaluators, key=lambda metric: metric["type"] != "DetectionSummary")
    cfg.default_hooks.setdefault("prediction_report", ConfigDict(type="PredictionReportHook"))
    return cfg


def _configure_validation_loss(cfg: Config) -> Config:
    cfg = copy.deepcopy(cfg)
    if cfg.get("val_dataloader") and "default_hooks" in cfg:
        cfg.default_hooks.setdefault("val_loss", ConfigDict(type="ValidationLossHook"))
    return cfg
