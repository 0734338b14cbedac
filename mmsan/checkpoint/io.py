"""mmsan's checkpoint: tensors and plain data, laid out so that mmdet's APIs read it too.

``docs/formats.md`` specifies it. An incompatible change of layout increments ``FORMAT_VERSION``,
and ``read_checkpoint`` then converts the older formats.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mmsan
from mmsan.checkpoint.packing import pack_weights, unpack_weights
from mmsan.checkpoint.stored_config import serialize_config
from mmsan.compat.checkpoints import load_restricted, register_checkpoint_decoder
from mmsan.config.paths import require_checkpoint
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write
from mmsan.utils.resources import list_pretrained_models

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    """The content of a checkpoint file.

    Attributes:
        weights: The state dict.
        classes: The class names, in label order.
        config: The training config as plain data. None in a file that mmsan did not write.
        training: The state that resumes a run. Only ``last.pth`` has it.
        about: The score ``threshold``, and for a published model its config name (``recipe``),
            metrics (``figures``) and license ``terms``.
    """

    weights: Mapping[str, Tensor]
    classes: Sequence[str]
    config: Mapping[str, Any] | None
    training: dict[str, Any] | None = None
    about: dict[str, Any] = field(default_factory=dict)


def write_checkpoint(
    path: Path,
    checkpoint: Checkpoint,
    packed_on: str | None = None,
    source_file: Path | None = None,
) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The output file.
        checkpoint: What to write.
        packed_on: A ``timm/*`` Hub repository. If given, only deltas from it are stored.
        source_file: A local copy of that repository's file, which is read instead of the Hub.

    Raises:
        UserError: The write failed, or the config is not plain data.
    """
    weights = {key: tensor.cpu() for key, tensor in checkpoint.weights.items()}
    content: dict[str, Any] = (
        {"packed": pack_weights(weights, packed_on, source_file)}
        if packed_on
        else {"state_dict": weights}
    )
    content["meta"] = {
        "mmsan_format": FORMAT_VERSION,
        "mmsan_version": mmsan.__version__,
        # Not "cfg" or "config": mmengine executes what it finds under those keys.
        "mmsan_config": serialize_config(checkpoint.config),
        "dataset_meta": {"classes": list(checkpoint.classes)},
    }
    if checkpoint.about:
        content["meta"]["about"] = serialize_config(checkpoint.about)
    if checkpoint.training is not None:
        content["training"] = checkpoint.training
    try:
        with atomic_write(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as the latter.
        raise UserError(
            f"Could not write {path} ({error}). Is the disk full? The earlier checkpoint is intact."
        ) from None


def read_checkpoint(
    path: str | Path, *, memory_map: bool = False, source_file: Path | None = None
) -> Checkpoint:
    """Read a checkpoint of mmsan or MMDetection. No code in the file runs.

    Args:
        path: A file, or the name of a built-in pretrained model.
        memory_map: Read tensors only when they are used, which skips an optimizer's state. The
            tensors then depend on the file, so use this only to copy them into a model at once.
        source_file: For packed weights, a local copy of their Hub file.

    Returns:
        The checkpoint, with packed weights decoded.

    Raises:
        DownloadError: Packed weights need a Hub file that cannot be downloaded.
        UserError: The file is missing, corrupt, of a later format or not a detector's checkpoint.
    """
    require_checkpoint(path)
    file = path if Path(path).expanduser().is_file() else list_pretrained_models()[str(path)]
    content = load_restricted(file, memory_map=memory_map)
    match _decode_content(content, str(path), source_file):
        case {
            "state_dict": dict(weights),
            "meta": {"dataset_meta": {"classes": [*classes]}} as meta,
        } if all(isinstance(name, str) for name in classes):
            config, about = meta.get("mmsan_config"), meta.get("about")
            about = about if isinstance(about, dict) else {}
            return Checkpoint(weights, classes, config, content.get("training"), about)
    raise UserError(
        f"{path} is not a detector's checkpoint: it lacks state_dict or the class names."
    )


# mmdet's init_detector and DetInferencer would find no weights in a packed file, and only log it.
@register_checkpoint_decoder
def _decode_content(content: Any, name: str, source_file: Path | None = None) -> Any:
    """Check the format version, and replace packed weights with a ``state_dict``."""
    match content:
        case {"meta": {"mmsan_format": int(version)}} if version > FORMAT_VERSION:
            raise UserError(
                f"{name} has checkpoint format {version}, and this mmsan reads up to "
                f"{FORMAT_VERSION}. Upgrade mmsan."
            )
        case {"meta": {"mmsan_format": _}, "packed": packed, **other_entries}:
            weights = unpack_weights(packed, name, source_file)
            return {**other_entries, "meta": content["meta"], "state_dict": weights}
    return content
