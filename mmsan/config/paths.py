"""Resolving the names of configs and models to files, without importing PyTorch."""

import difflib
from pathlib import Path

from mmsan.utils.errors import UserError
from mmsan.utils.resources import CONFIG_DIR, list_pretrained_models

# Are trained if neither a config nor a model is given.
DEFAULT_CONFIG, DEFAULT_GPU_CONFIG = "san/rfcn_dinov2_small", "san/rfcn_dinov2_small_gpu"


def list_builtin_configs() -> list[str]:
    """Return the names of the built-in configs, such as ``san/rfcn_r101_voc``."""
    paths = (path.relative_to(CONFIG_DIR) for path in CONFIG_DIR.rglob("*.py"))
    return sorted(path.with_suffix("").as_posix() for path in paths if path.parts[0] != "_base_")


def find_builtin_config(name: str | Path) -> Path | None:
    """Return the file of the built-in config ``name``, or None. No other file is ever returned."""
    name = Path(name).as_posix().removeprefix("configs/").removesuffix(".py")
    return CONFIG_DIR / f"{name}.py" if name in list_builtin_configs() else None


def resolve_config_path(config: str | Path) -> Path:
    """Return the file that ``config``, a path or a built-in config's name, refers to.

    Raises:
        UserError: There is no such file or name. The message lists the closest names.
    """
    if path := Path(config) if Path(config).is_file() else find_builtin_config(config):
        return path
    names = list_builtin_configs()
    closest = difflib.get_close_matches(str(config), names, n=5)
    raise UserError(
        f"{config} is neither a file nor a built-in config. "
        + ("The closest names are:\n  " if closest else "The built-in configs are:\n  ")
        + "\n  ".join(closest or names)
    )


def require_checkpoint(model: str | Path) -> None:
    """Raise ``UserError`` unless ``model`` is a file or the name of a pretrained model."""
    pretrained = list_pretrained_models()
    if not Path(model).expanduser().is_file() and str(model) not in pretrained:
        raise UserError(
            f"There is no checkpoint {model}. Training writes best.pth to its work directory, "
            f"and the pretrained models are {', '.join(pretrained)}."
        )


def require_json_path(out: str | Path) -> None:
    """Raise ``UserError`` unless ``out``, the value of ``--out``, can name a JSON file."""
    if Path(out).suffix.lower() != ".json" or Path(out).is_dir():
        raise UserError(f"--out must be a file name that ends in .json, got {out}.")
