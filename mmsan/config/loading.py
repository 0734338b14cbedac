"""Reading config files and applying ``--cfg-options``."""

import copy
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mmsan.compat  # noqa: F401

# isort: split
from mmengine.config import Config

from mmsan.config.paths import resolve_config_path
from mmsan.utils.errors import UserError
from mmsan.utils.resources import CONFIG_DIR


def load_default_runtime() -> Config:
    """Read the hooks, logging and environment settings that every built-in config inherits."""
    return Config.fromfile(CONFIG_DIR / "_base_/default_runtime.py")


def load_config(config: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Read a config, and import the modules in its ``custom_imports``.

    Args:
        config: A file, or a built-in config's name such as ``san/rfcn_r101_voc``.
        options: Settings to override, by dotted key.

    Returns:
        The config, merged with its ``_base_`` files.

    Raises:
        UserError: The file is missing, fails to run or defines no model, or an import fails.
    """
    path = resolve_config_path(config)
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
    except Exception as error:  # A config is the user's own program.
        raise UserError(
            f"{path} does not load as a config: {type(error).__name__}: {error}"
        ) from None
    if "model" not in cfg:
        raise UserError(
            f"{path} defines no model. Start it with _base_ = 'mmsan::san/rfcn_r50_voc.py'."
        )
    return apply_options(cfg, options)


def apply_options(cfg: Config, options: Mapping[str, Any] | None) -> Config:
    """Return ``cfg`` with ``options`` merged in by dotted key, and import its ``custom_imports``.

    Raises:
        UserError: An option does not fit the config's structure, or an import fails.
    """
    cfg = copy.deepcopy(cfg)
    try:
        cfg.merge_from_dict(copy.deepcopy(dict(options or {})))
    except (TypeError, KeyError, IndexError, AssertionError) as error:
        raise UserError(f"--cfg-options does not fit {cfg.filename}: {error}") from None
    _import_custom_modules(cfg)
    return cfg


def _import_custom_modules(cfg: Config) -> None:
    settings = cfg.get("custom_imports") or {}
    names = settings.get("imports") or ()
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if not settings.get("allow_failed_imports"):
                raise UserError(
                    f"custom_imports in {cfg.filename} cannot import {name!r}: {error}. Install "
                    "the missing module, or add its directory to PYTHONPATH."
                ) from None
