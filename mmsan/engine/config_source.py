"""The config of a run that is given a model and no config file."""

import copy
from pathlib import Path

import torch
from mmengine.config import Config

from mmsan.checkpoint.io import Checkpoint
from mmsan.checkpoint.stored_config import validate_training_config
from mmsan.config.data import STAGES, get_splits
from mmsan.config.geometry import reset_geometry
from mmsan.config.loading import load_config
from mmsan.config.paths import DEFAULT_CONFIG, DEFAULT_GPU_CONFIG, find_builtin_config
from mmsan.config.schedule import restore_recipe_schedule
from mmsan.engine.batch_size import AUTO_BATCH_SIZE
from mmsan.utils.errors import UserError
from mmsan.utils.resources import CONFIG_DIR

_AMP_WRAPPERS = ("BFloat16OptimWrapper", "Float16OptimWrapper")
_DEFAULT_RECIPE_BASE = "san/rfcn_dinov2_voc"


def load_model_config(checkpoint: Checkpoint, source: str | Path) -> Config:
    """Return the built-in recipe that ``checkpoint`` names, or else the config that it stores.

    Args:
        checkpoint: The model.
        source: Its path or name, which becomes the ``filename`` of a stored config.

    Returns:
        The config. No text from the checkpoint is executed.

    Raises:
        UserError: There is no stored config, or it names a type that is not allowed.
    """
    if recipe := find_builtin_config(str(checkpoint.about.get("recipe"))):
        return load_config(recipe)
    settings = validate_training_config(checkpoint.config, str(source))
    # A config with a `.py` file name would be read from that file for its `_base_`.
    filename = str(Path(source).with_suffix(".pth"))
    cfg = Config(settings, cfg_text="# From a checkpoint.", filename=filename)
    cfg.custom_imports = {"imports": ["mmsan.models"]}
    # These came from options of the earlier command, and may not suit this machine.
    cfg.pop("device", None)
    (cfg.get("train_cfg") or {}).pop("max_minutes", None)
    if (cfg.get("optim_wrapper") or {}).get("type") in _AMP_WRAPPERS:
        cfg.optim_wrapper.type = "OptimWrapper"
    if cfg.pop("is_batch_size_auto", False):
        cfg.train_dataloader.batch_size = AUTO_BATCH_SIZE
    if get_splits(cfg, STAGES) == ["train", "val", "val"]:  # Its data had no test split.
        cfg.test_dataloader.dataset.splits = ["test"]  # `--data` falls back to `val` again.
    return cfg


def load_default_config(device: torch.device) -> Config:
    """Return the default recipe for ``device``, with its name as ``default_recipe``."""
    name = DEFAULT_GPU_CONFIG if device.type == "cuda" else DEFAULT_CONFIG
    return load_config(CONFIG_DIR / f"{name}.py", {"default_recipe": name})


def load_fine_tuning_config(
    checkpoint: Checkpoint, source: str | Path, device: torch.device
) -> Config:
    """Return the config that fine-tunes ``checkpoint`` on other data.

    That is its own, with the recipe's length and a validation stage restored. The default recipe
    for ``device`` replaces the other device's, and that of a published model of its architecture.
    """
    cfg, default = load_model_config(checkpoint, source), load_default_config(device)
    is_for_other_device = cfg.get("default_recipe") not in (None, default.default_recipe)
    if is_for_other_device or checkpoint.about.get("recipe") == _DEFAULT_RECIPE_BASE:
        cfg = default
    cfg = reset_geometry(restore_recipe_schedule(cfg))
    if not cfg.get("val_dataloader") and cfg.get("test_dataloader"):
        cfg.val_cfg = {"type": "ValLoop"}
        cfg.val_dataloader = copy.deepcopy(cfg.test_dataloader)
        cfg.val_evaluator = copy.deepcopy(cfg.test_evaluator)
    return cfg


def require_data_option(cfg: Config, data: Path | None) -> None:
    """Raise ``UserError`` if ``cfg`` is a stored config, and nothing says where its data is."""
    is_stored = Path(cfg.filename).suffix == ".pth"
    if is_stored and data is None and "data_root" not in str(cfg.get("test_dataloader")):
        raise UserError(f"{cfg.filename} does not store the location of its data. Pass --data DIR.")
