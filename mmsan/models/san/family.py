"""How generic code keeps SAN's partitions and reference size consistent with its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn

from mmsan.checkpoint.io import Checkpoint
from mmsan.config.family import register_family
from mmsan.models.box_family import BoxDetectorFamily
from mmsan.models.san.branches import AUTO, SIZES_KEY
from mmsan.models.san.partitions import PAPER_SIZES
from mmsan.utils.logging import logger

_SIZES_KEY = f"roi_head.branches.{SIZES_KEY}"


@register_family
class SANFamily(BoxDetectorFamily):
    def matches(self, model_config: Mapping[str, Any]) -> bool:
        return str((model_config.get("roi_head") or {}).get("type")).endswith("SANRoIHead")

    def configure_training(self, cfg: Config, data: Path | None, **options: Any) -> Config:
        cfg = super().configure_training(cfg, data, **options)
        if AUTO in map(cfg.model.roi_head.get, PAPER_SIZES._fields):
            cfg.default_hooks.san_sizes = ConfigDict(type="SANSizesHook")
        return cfg

    def adapt_weights(
        self, model: nn.Module, checkpoint: Checkpoint, is_new_run: bool
    ) -> Mapping[str, Tensor]:
        """A new run takes its config's sizes. Otherwise a branch keeps the range it was fit to."""
        weights = dict(checkpoint.weights)
        if is_new_run:
            weights.pop(_SIZES_KEY, None)
        elif _SIZES_KEY not in weights and self.matches(
            model_config := (checkpoint.config or {}).get("model", {})
        ):
            head, defaults = model_config["roi_head"], PAPER_SIZES._asdict()
            sizes = np.hstack([head.get(key, default) for key, default in defaults.items()])
            branches: Any = model.get_submodule("roi_head.branches")
            differs = sizes.tolist() != [*branches.partitions, branches.reference_size]
            if sizes.dtype.kind in "if" and (branches.awaits_sizes or differs):
                logger.warning(
                    f"SAN keeps its checkpoint's partitions and reference size, {sizes.tolist()}."
                )
                weights[_SIZES_KEY] = torch.tensor(sizes, dtype=torch.float64)
        return weights
