"""The options of ``mmsan train`` that each stand for one or more config keys."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from mmengine.config import Config, ConfigDict

from mmsan.config.data import STAGES
from mmsan.config.schedule import configure_run_length, get_run_length
from mmsan.utils.errors import UserError

_SIZE_KEYS = ("scale", "scales", "img_scale", "crop_size", "size")


def configure_hyperparameters(
    cfg: Config,
    batch_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    max_minutes: float | None = None,
    auto_scale_lr: bool = False,
) -> Config:
    """Apply the options that are given. ``mmsan.apis.train`` describes them.

    Raises:
        UserError: A value is out of range, or ``auto_scale_lr`` has no base batch size.
    """
    validate_ranges(batch_size=batch_size, lr=lr, max_minutes=max_minutes)
    cfg = copy.deepcopy(cfg)
    if auto_scale_lr:
        if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
            raise UserError(
                f"--auto-scale-lr needs auto_scale_lr.base_batch_size in {cfg.filename}."
            )
        cfg.auto_scale_lr.enable = True
    if batch_size is not None:
        cfg.train_dataloader.batch_size = batch_size
    if lr is not None:
        cfg.optim_wrapper.optimizer.lr = lr
        if cfg.get("auto_scale_lr") and not auto_scale_lr:
            cfg.auto_scale_lr.keep_lr = True
    if seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
    if max_minutes is not None:
        cfg.train_cfg.max_minutes = max_minutes
    return cfg


def validate_ranges(**options: float | None) -> None:
    """Raise ``UserError`` unless every option is None, or a positive and finite number."""
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be > 0, got {value}.")


def configure_epochs(cfg: Config, epochs: int | None) -> Config:
    """Train for ``epochs`` epochs, with the learning rate schedule rescaled to that length."""
    if epochs is None:
        return cfg
    validate_ranges(epochs=epochs)
    resized = copy.deepcopy(cfg)
    resized.train_cfg.setdefault("scheduler_length", get_run_length(cfg))
    resized.train_cfg.max_epochs = epochs
    return configure_run_length(resized, cfg)


def configure_image_size(cfg: Config, image_size: int | None) -> Config:
    """Scale every pipeline's sizes, so that the long side is ``image_size`` at test time.

    Raises:
        UserError: ``image_size`` is not positive, or the test pipeline has no ``Resize``.
    """
    if image_size is None:
        return cfg
    validate_ranges(image_size=image_size)
    cfg = copy.deepcopy(cfg)
    test_transforms = _iterate_transforms(cfg.get("test_dataloader"))
    scale = next((step["scale"] for step in test_transforms if step.get("scale")), None)
    if scale is None:
        raise UserError(
            f"--image-size needs a Resize with a scale in {cfg.filename}'s test pipeline."
        )
    sides = [scale] if isinstance(scale, int) else scale
    long_factor, short_factor = image_size / max(sides), image_size / min(sides)
    for stage in STAGES:
        if loader := cfg.get(f"{stage}_dataloader"):
            loader = ConfigDict(loader.to_dict())  # Stages may share one pipeline object.
            for transform in _iterate_transforms(loader):
                # With keep_ratio, the short side's bound must not keep the long side below its own.
                factors = (
                    long_factor,
                    short_factor if transform.get("keep_ratio") else long_factor,
                )
                for key in transform.keys() & set(_SIZE_KEYS):
                    transform[key] = _scale_sizes(transform[key], *factors)
            cfg[f"{stage}_dataloader"] = loader
    cfg.image_size = image_size  # Tells a model family not to choose one.
    return cfg


def _iterate_transforms(section: Any, is_in_pipeline: bool = False) -> Iterator[ConfigDict]:
    if isinstance(section, dict):
        if is_in_pipeline and "type" in section:
            yield section
        for key, value in section.items():
            yield from _iterate_transforms(value, is_in_pipeline or key == "pipeline")
    elif isinstance(section, list | tuple):
        for item in section:
            yield from _iterate_transforms(item, is_in_pipeline)


def _scale_sizes(value: Any, long_factor: float, short_factor: float) -> Any:
    """Scale integers, which are pixels. A float is a ratio, and stays."""
    match value:
        case int():
            return round(value * long_factor)
        case [int(), int()]:
            factors = (long_factor if side == max(value) else short_factor for side in value)
            return tuple(round(side * factor) for side, factor in zip(value, factors, strict=True))
        case [*items]:
            return type(value)(_scale_sizes(item, long_factor, short_factor) for item in items)
    return value
