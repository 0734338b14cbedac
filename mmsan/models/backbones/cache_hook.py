"""Caching a frozen backbone's features for the duration of a training run."""

import shutil
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import barrier
from mmengine.hooks import Hook

from mmsan.engine.runner import Runner
from mmsan.models.backbones.cache import FeatureCache
from mmsan.utils.logging import logger

_DIRECTORY_NAME = ".features"


@HOOKS.register_module()
class FeatureCacheHook(Hook):
    """Keeps the features in the work directory, and deletes them when the run is complete.

    It does nothing on a GPU, which computes features faster than it reads them, or if the backbone
    is trainable or has its own ``feature_cache``. An interrupted run keeps them for ``--resume``.

    Args:
        max_gigabytes: The cache's limit, which is also at most half of the free disk space.
    """

    def __init__(self, max_gigabytes: float = 20) -> None:
        self.max_bytes = max_gigabytes * 1e9
        self._cache: FeatureCache | None = None

    def before_train(self, runner: Runner) -> None:
        backbone: Any = runner.detector.backbone
        is_frozen = not any(parameter.requires_grad for parameter in backbone.parameters())
        if runner.device.type != "cpu" or not is_frozen or getattr(backbone, "cache", True):
            return
        directory = Path(runner.work_dir, _DIRECTORY_NAME)
        used_bytes = sum(path.stat().st_size for path in directory.rglob("*.safetensors"))
        available_bytes = min(
            self.max_bytes - used_bytes, shutil.disk_usage(runner.work_dir).free / 2
        )
        backbone.cache = self._cache = FeatureCache(directory, available_bytes / runner.world_size)
        logger.info(
            "The first epoch also computes the frozen backbone's features, so it is slower."
        )

    def after_train(self, runner: Runner) -> None:
        if self._cache is not None:
            backbone: Any = runner.detector.backbone
            backbone.cache = None
            barrier()
            shutil.rmtree(self._cache.directory, ignore_errors=True)
