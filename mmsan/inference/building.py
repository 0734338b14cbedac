"""Building a detector from a checkpoint."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import mmsan.compat  # noqa: F401

# isort: split
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope

from mmsan.checkpoint.io import Checkpoint
from mmsan.checkpoint.state_dicts import load_weights_strictly
from mmsan.checkpoint.stored_config import validate_config_types
from mmsan.inference.box_detector import get_thresholds
from mmsan.inference.detector import Detector
from mmsan.utils.errors import UserError

_GPU_BATCH_SIZE = 8


def build_detector(
    checkpoint: Checkpoint,
    source: str,
    device: torch.device,
    config: Mapping[str, Any] | None = None,
) -> Detector:
    """Build a checkpoint's model and test pipeline, and load its weights.

    Args:
        checkpoint: The weights, the class names and the stored config.
        source: The checkpoint's file, for error messages.
        device: Where the model runs.
        config: A trusted config that replaces the stored one. Its types are not checked.

    Raises:
        UserError: There is no usable config, or the weights do not fit the model.
    """
    match checkpoint.config if config is None else copy.deepcopy(config):
        case {
            "model": dict(model_config),
            "test_dataloader": {"dataset": {"pipeline": [_, *steps]}},  # Step 0 reads the file.
        }:
            steps = remove_annotation_loaders(steps)
        case _ if config is None:
            raise UserError(f"{source} stores no config to build from. Pass one with --config.")
        case _:
            raise UserError("The config must define model and test_dataloader.dataset.pipeline.")
    if config is None:
        model_config, steps = validate_config_types([model_config, steps], source)
    else:
        _set_num_classes(model_config, len(checkpoint.classes))
    model = build_model(model_config)
    hint = "The file is corrupt." if config is None else "Pass the config that it was trained with."
    load_weights_strictly(model, checkpoint.weights, source, hint)
    thresholds = get_thresholds(checkpoint.about, checkpoint.classes)
    batch_size = get_batch_size(model, device)
    detector = Detector(model.to(device).eval(), checkpoint.classes, steps, thresholds, batch_size)
    detector.tile = (config or checkpoint.config or {}).get("tile") or None
    return detector


def get_batch_size(model: Any, device: torch.device) -> int:
    """Return the number of images or tiles of one size that ``model`` runs together."""
    has_box_head = hasattr(model, "roi_head") or hasattr(model, "bbox_head")
    return _GPU_BATCH_SIZE if device.type != "cpu" and has_box_head else 1


def remove_annotation_loaders(steps: Sequence[Any]) -> list[Any]:
    """Return a test pipeline's ``steps`` without those that need ground truth."""
    return [step for step in steps if not _is_annotation_loader(step)]


def build_model(model_config: dict) -> Any:
    """Build a model in mmdet's registry scope, without initializing its weights."""
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(ConfigDict(model_config))


def select_devices(device: str | torch.device | None) -> list[torch.device]:
    """Return ``device``; or for None every GPU, the current one first, or else the CPU.

    Raises:
        UserError: ``device`` does not exist.
    """
    if device is None:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        current_index = torch.cuda.current_device() if gpus else 0
        return gpus[current_index:] + gpus[:current_index] or [torch.device("cpu")]
    try:
        return [torch.zeros(1, device=device).device]
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(
            f"There is no device {device!r} here. Try 'cpu'; `mmsan env` lists the devices."
        ) from None


def _is_annotation_loader(step: Any) -> bool:
    return isinstance(step, Mapping) and str(step.get("type")).endswith("LoadAnnotations")


def _set_num_classes(node: Any, class_count: int) -> None:
    """Repeat what ``--data`` did to the heads of the config when the checkpoint was trained."""
    if isinstance(node, list):
        for head in node:
            _set_num_classes(head, class_count)
    elif isinstance(node, dict):
        if "num_classes" in node:
            node["num_classes"] = class_count
        _set_num_classes([node.get("roi_head"), node.get("bbox_head")], class_count)
