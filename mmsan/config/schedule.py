"""The length of a run, and the length that its learning rate schedule was written for."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmsan.utils.resources import CONFIG_DIR

MIN_SCALED_ITERS = 500  # The default of `auto_scale_lr.min_iters`.
_EVALUATION_COUNT = 5
_LENGTH_KEYS = ("max_iters", "max_epochs")


def get_run_length(cfg: Config) -> dict[str, int]:
    """Return whichever of ``train_cfg.max_iters`` and ``train_cfg.max_epochs`` are set."""
    loop = cfg.get("train_cfg") or {}
    return {key: loop[key] for key in _LENGTH_KEYS if loop.get(key)}


def configure_run_length(cfg: Config, base: Config) -> Config:
    """Make a run length that overrides ``base``'s take effect, and rescale the schedulers to it.

    Args:
        cfg: ``base`` with overrides.
        base: The config before them.

    Returns:
        A config with one length. Its ``train_cfg.scheduler_length`` is ``base``'s length if the
        run became shorter or changed its unit, while ``param_scheduler`` stayed the same.
    """
    base_length = get_run_length(base)
    changed = dict(get_run_length(cfg).items() - base_length.items())
    if len(changed) != 1 or len(base_length) != 1:
        return cfg
    ((key, length),) = changed.items()
    cfg = copy.deepcopy(cfg)
    loop = cfg.train_cfg
    if key not in base_length:
        loop.update(dict.fromkeys(base_length))
        for name in ("val_interval", "val_begin", "dynamic_intervals"):  # They are in the old unit.
            if loop.get(name) == base.train_cfg.get(name):
                loop.pop(name, None)
    is_inherited = _strip_scope(cfg.get("param_scheduler")) == _strip_scope(
        base.get("param_scheduler")
    )
    if is_inherited and length < base_length.get(key, math.inf):
        loop.setdefault("scheduler_length", base.train_cfg.get("scheduler_length", base_length))
    return cfg


def configure_inherited_run_length(cfg: Config) -> Config:
    """Apply ``configure_run_length`` to a config file that overrides its ``_base_``'s length."""
    ancestor: Config | None = cfg
    while ancestor is not None and get_run_length(ancestor) == get_run_length(cfg):
        ancestor = _load_schedule_base(Path(ancestor.filename))
    if ancestor is None:
        return cfg
    return configure_run_length(cfg, configure_inherited_run_length(ancestor))


def _load_schedule_base(path: Path) -> Config | None:
    """Read the ``_base_`` from which a user's file inherits a run length, if there is one."""
    is_built_in = path.resolve().is_relative_to(CONFIG_DIR) or ".mim" in path.parts
    if path.suffix != ".py" or is_built_in or Config._is_lazy_import(str(path)):
        return None
    for name in Config._get_base_files(str(path)):
        base_path, _ = Config._get_cfg_path(name, str(path))
        if get_run_length(base := Config.fromfile(base_path, import_custom_modules=False)):
            return base
    return None


def _strip_scope(value: Any) -> Any:
    """mmengine adds ``_scope_`` to the sections that come from another package."""
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if key != "_scope_"}
    return list(map(_strip_scope, value)) if isinstance(value, list) else value


def configure_dataset_schedule(cfg: Config, image_count: int) -> Config:
    """Shorten the run for a training set of ``image_count`` images, by the config's ``own_data``.

    The run never becomes longer, and a ``max_iters`` that the user has changed stays.
    """
    cfg = copy.deepcopy(cfg)
    rule, loop = cfg.get("own_data"), cfg.train_cfg
    if not rule or loop.get("max_iters") != rule.if_max_iters:
        return cfg
    iteration_count = math.ceil(rule.epochs * image_count / cfg.auto_scale_lr.base_batch_size)
    if (max_iters := max(iteration_count, rule.min_iters)) < loop.max_iters:
        loop.update(max_iters=max_iters, scheduler_length={"max_iters": loop.max_iters})
        cfg.auto_scale_lr.setdefault("min_iters", MIN_SCALED_ITERS)  # For SGD too.
    return cfg


def configure_validation_interval(cfg: Config) -> Config:
    """Validate five times in a run, unless the config sets ``train_cfg.val_interval``."""
    cfg = copy.deepcopy(cfg)
    if cfg.train_cfg.get("val_interval") is None:
        length = max(get_run_length(cfg).values(), default=1)
        cfg.train_cfg.val_interval = math.ceil(length / _EVALUATION_COUNT)
    return cfg


def restore_recipe_schedule(cfg: Config) -> Config:
    """Undo ``configure_dataset_schedule`` in a stored config, so that it fits other data anew."""
    cfg = copy.deepcopy(cfg)
    rule, loop = cfg.get("own_data"), cfg.train_cfg
    if rule and loop.get("scheduler_length") == {"max_iters": rule.if_max_iters}:
        del loop["scheduler_length"]
        loop.update(max_iters=rule.if_max_iters, max_epochs=None, val_interval=None)
    return cfg
