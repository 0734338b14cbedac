"""A config as a checkpoint stores it: plain data, sanitized before anything is built from it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmsan.checkpoint.allowlist import INFERENCE_REGISTRIES, TRAINING_REGISTRIES, check_allowlist
from mmsan.checkpoint.pretrained import is_timm_repository
from mmsan.utils.errors import UserError

# These import modules or fetch files. A trained model needs none of them.
_ACTIVE_KEYS = frozenset(
    {"custom_imports", "init_cfg", "pretrained", "_scope_", "backend_args", "file_client_args"}
)
# These hold paths on the machine that trained the model.
_local_keys = {"work_dir", "data_root", "load_from", "feature_cache"}
# With these, upstream hooks, metrics and datasets would write or unpickle a file of their choice.
_FILE_KEYS = frozenset(
    {"filename_tmpl", "out_dir", "outfile_prefix", "collect_dir", "test_out_dir", "proposal_file"}
)
# Top-level keys that configure the process rather than the experiment.
_PROCESS_KEYS = frozenset(
    {"_base_", "compile", "experiment_name", "launcher", "model_wrapper_cfg", "resume"}
    | {"runner_type", "vis_backends", "visualizer"}
)
_DISTILLATION_TYPES = ("KnowledgeDistillationSingleStageDetector", "LAD")

Entries = dict[Any, Any]


def register_local_config_keys(*keys: str) -> None:
    """Declare config keys that hold local paths. They are neither stored nor read back."""
    _local_keys.update(keys)


def serialize_config(value: Any) -> Any:
    """Convert a config to dicts, lists, tuples, strings and numbers.

    Args:
        value: A config, or any part of one.

    Returns:
        A copy without the keys that import modules, fetch files or hold local paths.

    Raises:
        UserError: A value has no representation as plain data.
    """
    if isinstance(value, Mapping):
        return {
            key: serialize_config(item)
            for key, item in value.items()
            if key not in _ACTIVE_KEYS and key not in _local_keys
        }
    if isinstance(value, tuple):
        return tuple(map(serialize_config, value))
    if isinstance(value, list | range):
        return list(map(serialize_config, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return value.__name__
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise UserError(f"A checkpoint stores its config as plain data, and {value!r} is not.")


def validate_config_types(config: Any, source: str) -> Any:
    """Sanitize a stored model or pipeline config for inference.

    Args:
        config: The config, or a list of them.
        source: The file that holds it, for error messages.

    Returns:
        A copy that is safe to build. It names no initial weights and no teacher model.

    Raises:
        UserError: The config refers to a type that is not on the allowlist.
    """
    config = _map_dicts(serialize_config(config), _remove_teacher)
    config = _map_dicts(config, _remove_initial_weights)
    check_allowlist(config, INFERENCE_REGISTRIES, source)
    return config


def validate_training_config(config: Mapping[str, Any] | None, source: str) -> dict[str, Any]:
    """Sanitize a whole stored config, from which a runner will be built.

    Args:
        config: ``Checkpoint.config``.
        source: The file that holds it, for error messages.

    Returns:
        A copy that names no initial weights for the model, and no output outside ``work_dir``.

    Raises:
        UserError: There is no config, or it refers to a URL or a type that is not allowed.
    """
    if not isinstance(config, Mapping) or not isinstance(config.get("model"), Mapping):
        raise UserError(f"{source} has no stored config. Pass its config explicitly.")
    sections = {key: value for key, value in config.items() if key not in _PROCESS_KEYS}
    sanitized = _map_dicts(serialize_config(sections), _remove_file_keys)
    sanitized["model"] = _map_dicts(sanitized["model"], _remove_initial_weights)
    for registry in TRAINING_REGISTRIES:
        registry.import_from_location()
    check_allowlist(sanitized, TRAINING_REGISTRIES, source)
    for key, section in sanitized.items():
        if not isinstance(section, str):  # That is a variable of the config file, such as a URL.
            _check_locations(section, source, key)
    visualizer = {"type": "DetLocalVisualizer", "vis_backends": [{"type": "LocalVisBackend"}]}
    return sanitized | {"default_scope": "mmdet", "visualizer": visualizer}


def _map_dicts(value: Any, function: Callable[[Entries], Entries]) -> Any:
    if isinstance(value, dict):
        return {key: _map_dicts(item, function) for key, item in function(value).items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_dicts(item, function) for item in value)
    return value


def _remove_initial_weights(entries: Entries) -> Entries:
    return entries | {"weights": None} if isinstance(entries.get("weights"), str) else entries


def _remove_teacher(entries: Entries) -> Entries:
    """A distilled detector predicts as a plain one, and its state dict holds no teacher."""
    if entries.get("type") not in _DISTILLATION_TYPES:
        return entries
    student = {key: value for key, value in entries.items() if "teacher" not in str(key)}
    return student | {"type": "SingleStageDetector"}


def _remove_file_keys(entries: Entries) -> Entries:
    return {key: value for key, value in entries.items() if key not in _FILE_KEYS}


def _check_locations(value: Any, source: str, key: Any = None) -> None:
    """Reject a value that would cause a network request, other than for timm's weights."""
    if isinstance(value, dict):
        for item_key, item in value.items():
            _check_locations(item, source, item_key)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_locations(item, source, key)
    elif isinstance(value, str) and (
        "://" in value or (key == "weights" and not is_timm_repository(value))
    ):
        raise UserError(
            f"{source} sets {key}={value!r}, which mmsan does not open on behalf of a file. "
            "If you trust the file, pass its config explicitly."
        )
