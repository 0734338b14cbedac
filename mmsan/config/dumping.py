"""Writing the config of a run as a file that can start another."""

from pathlib import Path

from mmengine.config import Config

_INVOCATION_KEYS = {"launcher", "experiment_name", "resume", "device"}


def get_dumped_config_name(cfg: Config) -> str:
    """Return the file name under which a run writes ``cfg`` to its ``work_dir``."""
    source = Path(cfg.filename or "")
    return source.name if source.suffix == ".py" else "config.py"


def dump_config(cfg: Config, path: Path) -> None:
    """Write ``cfg`` as Python source, without the keys that describe only this invocation."""
    omitted = _INVOCATION_KEYS | ({"load_from"} if cfg.get("resume") else set())
    settings = {key: value for key, value in cfg.to_dict().items() if key not in omitted}
    # The run's loop and hooks are mmsan's, even if it started from an upstream config.
    custom_imports = settings.get("custom_imports") or {}
    names = custom_imports.get("imports") or []
    names = dict.fromkeys(["mmsan.models", *([names] if isinstance(names, str) else names)])
    settings["custom_imports"] = custom_imports | {"imports": list(names)}
    # mmengine expands {{$VARIABLE:default}} and {{_base_.key}} in a file, even within a string.
    # Two opening braces occur only in string literals, where an escape keeps the value.
    text = Config(settings).pretty_text.replace("{{", r"\x7b\x7b")
    path.write_text(text, encoding="utf-8")
