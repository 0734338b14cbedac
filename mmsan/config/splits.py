"""Choosing the splits of ``--data`` for training, validation and testing."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsan.config.data import STAGES, get_configured_classes, get_dataset_configs, get_splits
from mmsan.datasets.split_state import get_split_state, plan_test_split, record_split_state
from mmsan.datasets.splits import (
    HELD_OUT,
    KEPT,
    has_split,
    open_directory,
    plan_splits,
    read_split,
    read_splits,
)
from mmsan.structures.annotations import get_class_key
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger

SplitState = Mapping[str, Any] | None


def configure_split_state(cfg: Config, state: SplitState) -> Config:
    """Make every dataset follow an earlier run's split, or with None the current rules."""
    cfg = copy.deepcopy(cfg)
    for dataset in get_dataset_configs(cfg):
        dataset.pop("split_state", None)
        if state is not None:
            dataset.split_state = state
    return cfg


def record_training_split(cfg: Config) -> Config:
    """Store which images a new run holds out, so that they stay held out when the data changes."""
    for dataset in get_dataset_configs(cfg, ["train"]):
        state = record_split_state(Path(dataset.data_root), get_splits(cfg, ["val"]))
        return configure_split_state(cfg, state)
    return cfg


def configure_training_splits(cfg: Config, data: Path, state: SplitState) -> Config:
    """Point every stage at ``data``. Validation is removed if no image can be held out.

    Args:
        cfg: A config whose datasets are of type ``DetectionDataset``.
        data: The value of ``--data``.
        state: The split state of the run that is resumed, or None for a new run.

    Returns:
        The config, with its own split names if ``data`` is its dataset in another location.

    Raises:
        UserError: ``data`` does not exist, or has no training split.
    """
    if root := _find_configured_dataset(cfg, data, ("train", "val"), state):
        return _assign_splits(cfg, root, {})
    directory = open_directory(data.resolve(), state)
    plan = plan_splits(directory)
    if "train" not in plan:
        raise UserError(f"{data} has no training split, only {', '.join(directory.splits)}.")
    cfg = copy.deepcopy(cfg)
    if plan["val"].endswith(HELD_OUT) and not read_split(directory, plan["val"]).images:
        read_split(directory, plan["val"].removesuffix(HELD_OUT)).require_no_errors()
        logger.warning("There are too few images to hold any out, so the run has no validation.")
        cfg.val_dataloader = cfg.val_evaluator = cfg.val_cfg = None
        plan["train"] = plan["train"].removesuffix(KEPT)
    splits = [read_split(directory, split) for split in plan.values()]
    if not any(split.errors for split in splits):
        used_paths = {image.path for split in splits for image in split.images}
        directory.report_unused(used_paths).log_problems()
    return _assign_splits(cfg, data.resolve(), plan)


def configure_test_split(
    cfg: Config, data: Path | None, trained_config: Mapping[str, Any] | None
) -> Config:
    """Point the test stage at images that the checkpoint was not trained on.

    Args:
        cfg: The config to test with.
        data: The value of ``--data``, or None for the config's own location.
        trained_config: The config that the checkpoint stores.

    Returns:
        The config with the test split, and the split state under which to read it.

    Raises:
        UserError: ``data`` does not exist.
    """
    if data is None:
        is_held_out = any(split.endswith(HELD_OUT) for split in get_splits(cfg, ["test"]))
        return configure_split_state(cfg, get_split_state(trained_config)) if is_held_out else cfg
    if root := _find_configured_dataset(cfg, data, ["test"], None):
        return _assign_splits(configure_split_state(cfg, None), root, {})
    split, state = plan_test_split(data.resolve(), trained_config)
    return _assign_splits(configure_split_state(cfg, state), data.resolve(), {"test": split})


def has_validation_split(cfg: Config) -> bool:
    """Whether validation has images of its own. The standard configs validate on their test set."""
    splits = get_splits(cfg, ["val"])
    return bool(splits) and all(split == "val" or split.endswith(HELD_OUT) for split in splits)


def _assign_splits(cfg: Config, root: Path, plan: Mapping[str, str]) -> Config:
    cfg = copy.deepcopy(cfg)
    for stage in STAGES:
        for dataset in get_dataset_configs(cfg, [stage]):
            splits = [plan[stage]] if stage in plan else get_splits(cfg, [stage])
            dataset.update(data_root=str(root), splits=splits)
    return cfg


def _find_configured_dataset(
    cfg: Config, data: Path, stages: Sequence[str], state: SplitState
) -> Path | None:
    """Return the root under ``data`` that has the config's own splits, if there is one."""
    if not data.exists():
        raise UserError(f"--data: there is no file or directory {data}.")
    if not any(get_dataset_configs(cfg)):
        raise UserError("--data needs a config whose datasets are of type DetectionDataset.")
    data, splits = data.resolve(), list(dict.fromkeys(get_splits(cfg, stages)))
    subdirectories = {split.rpartition("/")[0] for split in splits} - {""}
    if not subdirectories:
        all_splits = get_splits(cfg, STAGES)
        is_planned = any(split.endswith((KEPT, HELD_OUT)) for split in all_splits)
        is_complete = not is_planned and all(has_split(data, name, state) for name in all_splits)
        return data if is_complete else None
    # Users often name their own tree VOC2007, so the classes must match too.
    expected_classes = set(map(get_class_key, get_configured_classes(cfg)))
    parents = [data.parent] if data.name in subdirectories else []
    for root in (data / "VOCdevkit", data, *parents):
        present = [split for split in splits if has_split(root, split, state)]
        if present and (present == splits or root not in parents):
            classes = set(map(get_class_key, read_splits(root, present, state).classes))
            return root if not expected_classes or classes == expected_classes else None
    return None
