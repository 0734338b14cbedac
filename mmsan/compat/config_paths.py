"""``mmsan::`` and ``mmdet::`` in a config's ``_base_``.

mmengine knows only OpenMMLab's own packages, and finds them through ``pkg_resources``, which
setuptools no longer ships.
"""

import importlib.util
from pathlib import Path

import mmengine.config.config
from mmengine.config import Config

from mmsan.utils.resources import CONFIG_DIR


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _get_installed_path(package: str) -> str:
    return str(Path(importlib.import_module(package).__path__[0]))


def install() -> None:
    """Patch the way in which mmengine resolves a ``_base_`` in another package."""
    get_upstream_path = Config._get_cfg_path

    def get_config_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if cfg_path.startswith("mmsan::"):
            # No scope of its own: mmsan's classes are in mmdet's registries.
            return str(CONFIG_DIR / cfg_path.removeprefix("mmsan::")), "mmdet"
        return get_upstream_path(cfg_path, filename)

    Config._get_cfg_path = staticmethod(get_config_path)
    if not _is_installed("pkg_resources"):
        mmengine.config.config.is_installed = _is_installed
        mmengine.config.config.get_installed_path = _get_installed_path
