"""Checks of the arguments of the analyses and the study. They import nothing heavy."""

from collections.abc import Sequence
from pathlib import Path

from mmsan.config.paths import resolve_config_path
from mmsan.utils.errors import UserError

PAPER_CONFIG = "san/rfcn_r101_voc"
DEFAULT_FACTORS = (0.5, 0.7, 1, 1.4, 2)
RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (18, 34, 50, 101, 152)}
_MIN_FACTOR, _MAX_FACTOR = 0.1, 4


def validate_arguments(
    out: str | Path,
    paths: Sequence[str | Path | None] = (),
    images: int | None = None,
    factors: Sequence[float] | None = None,
    seeds: int | None = None,
) -> None:
    """Check the arguments that several commands share. None is always valid.

    Args:
        out: The output directory, which need not exist.
        paths: Input files and directories.
        images: The size of a subset, or 0 for all images.
        factors: Scale factors of the input size.
        seeds: The number of runs of each config.

    Raises:
        UserError: A path is missing, ``out`` cannot be a directory, or a value is out of range.
    """
    for path in paths:
        if path is not None and not Path(path).exists():
            raise UserError(f"There is no file or directory {path}.")
    existing = next(path for path in (Path(out), *Path(out).absolute().parents) if path.exists())
    if not existing.is_dir():
        raise UserError(f"--out must be a directory, but {existing} is a file.")
    if images is not None and images < 0:
        raise UserError(f"--images must be a positive count, or 0 for all, got {images}.")
    if seeds is not None and seeds < 1:
        raise UserError(f"--seeds must be >= 1, got {seeds}.")
    if factors and not all(_MIN_FACTOR <= factor <= _MAX_FACTOR for factor in factors):
        raise UserError(
            f"--factors must be from {_MIN_FACTOR} to {_MAX_FACTOR}, got {list(factors)}."
        )


def validate_cam_weights(model: str | Path, weights: str | None) -> None:
    """Raise ``UserError`` if ``weights`` are given for anything but a bare ResNet."""
    if weights is not None and str(model) not in RESNET_DEPTHS:
        raise UserError(f"--weights applies only to {', '.join(RESNET_DEPTHS)}, got {model}.")


def validate_study_configs(configs: Sequence[str | Path]) -> None:
    """Raise ``UserError`` unless there are at least two ``configs``, and all are distinct."""
    if len(set(configs)) < max(len(configs), 2):
        raise UserError("A study takes a baseline and at least one other config, each once.")


def find_reference_indices(
    configs: Sequence[str | Path], against: Sequence[str | Path]
) -> list[int]:
    """Return the index in ``configs`` of each config in ``against``.

    Raises:
        UserError: A config does not exist, or one in ``against`` precedes none of ``configs``.
    """
    paths, indices = [resolve_config_path(config).resolve() for config in configs], []
    for reference in against:
        if (path := resolve_config_path(reference).resolve()) not in paths[:-1]:
            raise UserError(
                f"--against takes any of the study's configs but the last, got {reference}. "
                "A config is compared with those that follow it."
            )
        indices.append(paths.index(path))
    return indices
