"""Converting a config's run length and schedulers to the iterations of the actual run."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from mmsan.config.schedule import MIN_SCALED_ITERS

_LINEAR_SCALING_OPTIMIZERS = ("SGD", "ASGD")
_MIN_WARMUP_FRACTION = 0.1

SchedulerConfig = dict[str, Any]


@dataclass(frozen=True)
class BatchScaling:
    """How a schedule that is stated for ``base_batch_size`` runs at the actual batch size.

    Attributes:
        iteration_ratio: The number of the config's iterations that one actual iteration replaces.
        lr_factor: The multiplier of every learning rate.
    """

    base_batch_size: int
    iteration_ratio: Fraction
    lr_factor: float

    def convert_iterations(self, count: float) -> int:
        return math.ceil(Fraction(count) / self.iteration_ratio)


def compute_batch_scaling(
    auto_scale_lr: Mapping[str, Any] | None,
    batch_size: int,
    optimizer_type: str,
    max_iters: int | None,
) -> BatchScaling:
    """Apply the linear scaling rule to SGD, and the square root rule to adaptive optimizers.

    A larger batch shortens the run, but not below ``auto_scale_lr.min_iters``. The learning rate
    follows the factor by which the run was shortened, unless ``auto_scale_lr.keep_lr`` is set.

    Args:
        auto_scale_lr: The config's section of that name.
        batch_size: The total over all processes.
        optimizer_type: The optimizer's registered name.
        max_iters: The config's run length, or None if it is given in epochs.

    Returns:
        The scaling, which is the identity unless ``auto_scale_lr.enable`` is set.
    """
    if not auto_scale_lr or not auto_scale_lr.get("enable"):
        return BatchScaling(batch_size, Fraction(1), 1.0)
    is_linear = optimizer_type in _LINEAR_SCALING_OPTIMIZERS
    ratio = Fraction(batch_size, auto_scale_lr["base_batch_size"])
    min_iters = auto_scale_lr.get("min_iters", 0 if is_linear else MIN_SCALED_ITERS)
    if max_iters and min_iters:
        ratio = min(ratio, Fraction(int(max_iters), int(min(max_iters, min_iters))))
    lr_factor = float(ratio) if is_linear else math.sqrt(ratio)
    if auto_scale_lr.get("keep_lr"):
        lr_factor = 1.0
    return BatchScaling(auto_scale_lr["base_batch_size"], ratio, lr_factor)


def list_validation_points(
    length: int, interval: int | None, begin: int, dynamic_intervals: Sequence[Sequence[int]]
) -> list[int]:
    """List the epochs or iterations after which mmengine's loops would validate.

    Args:
        length: The run's length, which is always the last point.
        interval: ``val_interval``. None validates only at the end.
        begin: ``val_begin``.
        dynamic_intervals: Pairs of a milestone and the interval that applies from it on.

    Returns:
        The points in ascending order, in the unit of ``length``.
    """
    stages = [(1, interval or length), *dynamic_intervals, (length, 1)]
    points: list[int] = []
    # As in mmengine, an interval takes effect one point before its milestone.
    for (start, step), (stop, _) in itertools.pairwise(stages):
        first = math.ceil(max(start - 1, begin, 1) / step) * int(step)
        points += range(first, length if stop >= length else int(stop) - 1, int(step))
    return [*sorted(set(points)), length]


def convert_schedulers(
    configs: Sequence[Mapping[str, Any]],
    scaling: BatchScaling,
    epoch_length: int,
    max_iters: int,
    scheduled_iters: int,
) -> list[SchedulerConfig]:
    """Convert scheduler configs to the actual batch size and run length.

    Args:
        configs: The config's ``param_scheduler``.
        scaling: The conversion to the actual batch size.
        epoch_length: Actual iterations in an epoch.
        max_iters: Actual iterations in the run.
        scheduled_iters: Actual iterations in the run that ``configs`` were written for.

    Returns:
        New configs, without those that have no iteration to act on.
    """
    is_resized = max_iters != scheduled_iters
    schedulers = []
    for config in map(dict, configs):
        if isinstance(config.get("eta_max"), float | int):  # OneCycleLR's peak learning rate.
            config["eta_max"] *= scaling.lr_factor
        is_converted = config.pop("convert_to_iter_based", False)
        if not config.get("by_epoch", True):
            config = _rescale_scheduler(
                config, scaling.convert_iterations, float(scaling.iteration_ratio)
            )
        elif is_converted or (is_resized and "ReduceOnPlateau" not in str(config["type"])):
            # With convert_to_iter_based, mmengine applies ExponentialLR's gamma at each iteration.
            exponent = 1 if is_converted else 1 / epoch_length
            config = _rescale_scheduler(config, lambda epoch: int(epoch * epoch_length), exponent)
        schedulers.append(config)
    if is_resized:
        schedulers = _resize_schedulers(schedulers, scheduled_iters, max_iters)
    return list(filter(partial(_is_effective, max_iters, epoch_length), schedulers))


def _is_effective(max_iters: int, epoch_length: int, config: SchedulerConfig) -> bool:
    if config.get("by_epoch", True):
        return config.get("begin", 0) < config.get("end", math.ceil(max_iters / epoch_length))
    # Over a single iteration, LinearLR would apply start_factor and never remove it.
    return config.get("begin", 0) + 1 < config.get("end", max_iters)


def _resize_schedulers(
    configs: list[SchedulerConfig], old_length: int, new_length: int
) -> list[SchedulerConfig]:
    """Scale all points in time. A warm-up never grows, and keeps a tenth of a short run."""
    ratio = new_length / old_length
    old_warmup = next((config["end"] for config in configs if _is_warmup(config)), 0)
    # On a small dataset, a warm-up in iterations can be longer than a schedule in epochs.
    scaled_warmup = old_warmup * ratio if old_warmup < old_length / 2 else 0
    new_warmup = min(old_warmup, round(max(scaled_warmup, new_length * _MIN_WARMUP_FRACTION)))

    def convert(iteration: float) -> int:
        if iteration == 0:
            return 0
        return new_warmup if iteration == old_warmup else max(round(iteration * ratio), new_warmup)

    return [
        config if config.get("by_epoch", True) else _rescale_scheduler(config, convert, 1 / ratio)
        for config in configs
    ]


def _is_warmup(config: SchedulerConfig) -> bool:
    name = str(config["type"])
    is_rising = config.get("start_factor", 0) < config.get("end_factor", 1)
    is_initial = "end" in config and not config.get("begin") and not config.get("by_epoch", True)
    return is_initial and ("Warmup" in name or ("Linear" in name and is_rising))


def _rescale_scheduler(
    config: SchedulerConfig, convert: Callable[[float], int], gamma_exponent: float
) -> SchedulerConfig:
    """Map each point in time through ``convert``, and return an iteration-based config."""
    begin = config.get("begin", 0)

    def convert_offset(offset: float) -> int:
        return max(convert(begin + offset) - convert(begin), min(int(offset), 1))

    converted = config | {"by_epoch": False}
    for key in ("begin", "end"):
        if key in config:
            converted[key] = convert(config[key])
    for key in ("T_max", "step_size", "total_steps"):
        if config.get(key) is not None:
            converted[key] = convert_offset(config[key])
    if "milestones" in config:
        converted["milestones"] = list(map(convert_offset, config["milestones"]))
    if "periods" in config:
        ends = map(convert_offset, itertools.accumulate(config["periods"], initial=0))
        converted["periods"] = [max(end - start, 1) for start, end in itertools.pairwise(ends)]
    if "Exponential" in str(config["type"]):
        converted["gamma"] = config["gamma"] ** gamma_exponent
    return converted
