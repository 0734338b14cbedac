"""Loading a checkpoint, an ONNX file or a pretrained model.

PyTorch and the model families are imported only where a model needs them.
"""

from __future__ import annotations

import importlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsan.config.family import get_family, list_families
from mmsan.config.paths import require_checkpoint, resolve_config_path
from mmsan.inference.box_detector import configure_box_detector, open_box_export
from mmsan.inference.detector import Detector
from mmsan.inference.selection import require_threshold
from mmsan.structures.tiles import require_tile_size
from mmsan.utils.errors import UserError

if TYPE_CHECKING:
    import torch

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 8192
# A detector, and its family's function that applies the options of ``load``.
_Opened = tuple[Detector, Callable[..., Detector]]


def load(
    model: str | os.PathLike[str],
    device: str | torch.device | None = None,
    threshold: float | None = None,
    windows: Sequence[float] | None = None,
    tile: int | None = None,
    image_size: int | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Detector:
    """Load a model for detection. No code in the model's file runs.

    Args:
        model: A checkpoint, an ONNX file or the name of a pretrained model. Several DisCNNs,
            separated by commas, give one detector for all their classes.
        device: By default a GPU if there is one. For an ONNX file: openvino or onnxruntime.
        threshold: The lowest score that is drawn. By default the model's, or else 0.5.
        windows: The largest and the smallest side of a DisCNN's windows, in pixels.
        tile: Process a larger image in overlapping tiles with this side in pixels. By default the
            model's, if it stores one. 0 turns tiling off.
        image_size: Resize the long side of each image to this many pixels.
        config: A config file to build the model from, instead of the checkpoint's stored config.
            It is executed, so its ``custom_imports`` can register your own classes.

    Returns:
        The detector.

    Raises:
        UserError: A file is missing or corrupt, or an option is invalid or does not apply.
    """
    sources = validate_load_arguments(model, threshold, tile, image_size, config)
    if is_export(sources[0]):
        opened = [_open_export(source, device) for source in sources]
    else:
        opened = _open_checkpoints(sources, device, config)
    detectors, (configure, *_) = zip(*opened, strict=True)
    return configure(detectors, threshold, windows=windows, tile=tile, image_size=image_size)


def validate_load_arguments(
    model: str | os.PathLike[str],
    threshold: float | None,
    tile: int | None,
    image_size: int | None,
    config: str | os.PathLike[str] | None,
) -> list[str]:
    """Check those arguments of ``load`` that need neither PyTorch nor the file's content.

    Returns:
        The files or pretrained models that ``model`` names.

    Raises:
        UserError: A model is missing, or an option is out of range.
    """
    name = os.fspath(model)
    sources = [name] if os.path.isfile(name) else [part.strip() for part in name.split(",")]
    for source in sources:
        if is_export(source) != is_export(sources[0]):
            raise UserError("An ONNX file cannot be combined with a checkpoint.")
        if not is_export(source):
            require_checkpoint(source)
        elif not os.path.isfile(source):
            raise UserError(f"There is no exported model {source}.")
        elif config is not None or image_size is not None:
            raise UserError("--config and --image-size cannot be used with an ONNX file.")
    if config is not None:
        resolve_config_path(Path(config))
    if threshold is not None:
        require_threshold(threshold)
    require_tile_size(tile)
    if image_size is not None and image_size not in range(MIN_IMAGE_SIZE, MAX_IMAGE_SIZE + 1):
        raise UserError(
            f"image_size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, got {image_size!r}."
        )
    return sources


def is_export(model: str | os.PathLike[str]) -> bool:
    """Return whether ``model`` names an ONNX file."""
    return Path(model).suffix.lower() == ".onnx"


def _open_checkpoints(
    sources: Sequence[str], device: str | torch.device | None, config_file: Any
) -> list[_Opened]:
    importlib.import_module("mmsan.models")
    from mmsan.checkpoint.io import read_checkpoint
    from mmsan.config.geometry import restore_geometry
    from mmsan.config.loading import load_config
    from mmsan.inference.building import build_detector, select_devices

    cfg = None if config_file is None else load_config(config_file)
    opened: list[_Opened] = []
    for source, model_device in zip(sources, itertools.cycle(select_devices(device))):
        checkpoint = read_checkpoint(source, memory_map=True)
        config = None if cfg is None else restore_geometry(cfg, checkpoint.config).to_dict()
        detector = build_detector(checkpoint, source, model_device, config)
        family = get_family((config or checkpoint.config or {})["model"])
        opened.append((detector, family.configure_detector))
    return opened


def _open_export(source: str, device: str | torch.device | None) -> _Opened:
    from mmsan.deploy.runtime import RUNTIMES, ExportedModel

    if str(device) not in ("None", "cpu", *RUNTIMES):
        raise UserError(f"An exported model runs on the CPU, with {' or '.join(RUNTIMES)}.")
    exported = ExportedModel(Path(source), str(device) if device in RUNTIMES else None)
    if (detector := open_box_export(exported)) is not None:
        return detector, configure_box_detector
    importlib.import_module("mmsan.models")
    for family in list_families():
        if (detector := family.open_export(exported, source)) is not None:
            return detector, family.configure_detector
    raise UserError(f"{source} is corrupt, or belongs to a model family that is not registered.")
