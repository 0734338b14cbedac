"""Pretrained backbone weights, from a local file or the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from mmsan.compat.checkpoints import load_restricted
from mmsan.utils.errors import DownloadError, UserError

# The commit that is downloaded for each repository. Others follow their main branch.
PINNED_REVISIONS = {
    "timm/convnext_tiny.fb_in22k": "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
}
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_HUB_FILE_NAME = "model.safetensors"


def is_timm_repository(source: str) -> bool:
    """Whether ``source`` names a ``timm/*`` repository, the only kind a checkpoint may refer to."""
    return re.fullmatch(r"timm/\w[\w.-]*", source, re.ASCII) is not None


def read_pretrained_weights(source: str | Path) -> dict[str, Tensor]:
    """Read a backbone's state dict.

    Args:
        source: A local file, or a Hub repository such as ``timm/resnet50.tv_in1k``.

    Returns:
        The tensors under the file's own keys, without a ResNet's classifier (``fc.*``).

    Raises:
        DownloadError: The repository is not cached and cannot be downloaded.
        UserError: The file is missing or does not hold a state dict.
    """
    # Imported here because inference from a full checkpoint does not need them.
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix in _FILE_SUFFIXES:
            raise UserError(f"model.backbone.weights: there is no file {source}.")
        path = download_hub_file(str(source))
    content: Any
    try:
        content = load_file(path) if path.suffix == ".safetensors" else load_restricted(path)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt, or is not a safetensors file: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a state dict.")
    state_dict = content.get("state_dict", content)
    return {key: tensor for key, tensor in state_dict.items() if not key.startswith("fc.")}


def download_hub_file(repository: str, revision: str | None = None, hint: str = "") -> Path:
    """Get a repository's ``model.safetensors``. A cached file causes no network request.

    Args:
        repository: The repository's name.
        revision: A commit hash. Defaults to the pinned revision, or else the main branch.
        hint: Replaces the advice in the error message, which is written for a training run.

    Returns:
        The path in the Hub's cache, whose parent directory is named after the commit.

    Raises:
        DownloadError: The download failed.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = revision or PINNED_REVISIONS.get(repository, "main")
    try:
        cached_path = try_to_load_from_cache(repository, _HUB_FILE_NAME, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(hf_hub_download(repository, _HUB_FILE_NAME, revision=revision))
    # The client lets errors of its HTTP library through, and that library varies by release.
    except Exception as error:
        hint = hint or (
            "Check the name and the connection and try again, or download "
            f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE_NAME} elsewhere "
            "and pass --cfg-options model.backbone.weights=FILE."
        )
        raise DownloadError(
            f"Could not download the pretrained weights {repository!r} from the Hugging Face Hub "
            f"({type(error).__name__}). {hint}"
        ) from None
