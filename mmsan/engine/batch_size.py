"""Resolving ``train_dataloader.batch_size="auto"``."""

import copy
import math
import os

import torch
from mmengine.config import Config

from mmsan.config.data import read_stage
from mmsan.config.tiling import count_training_samples
from mmsan.utils.errors import UserError

AUTO_BATCH_SIZE = "auto"
_MAX_BATCH_SIZE, _CPU_BATCH_SIZE = 32, 2
_MIN_EPOCH_LENGTH = 8  # Iterations.
# A trainable DINOv2-S and its heads in mixed precision, for each pixel of image_size squared.
_BYTES_PER_PIXEL = 2000
_USABLE_MEMORY_FRACTION = 0.7


def choose_batch_size(sample_count: float, image_size: int, memory_bytes: float) -> int:
    """Return the largest power of two that suits one process's samples and its GPU's memory."""
    memory_limit = _USABLE_MEMORY_FRACTION * memory_bytes / (_BYTES_PER_PIXEL * image_size**2)
    limit = min(sample_count / _MIN_EPOCH_LENGTH, memory_limit, _MAX_BATCH_SIZE)
    return 2 ** int(math.log2(max(limit, 1)))


def configure_batch_size(cfg: Config) -> Config:
    """Replace an ``auto`` batch size, and record as ``is_batch_size_auto`` that it was one.

    Raises:
        UserError: It is ``auto``, and the run has neither ``--data`` nor ``--image-size``.
    """
    cfg = copy.deepcopy(cfg)
    cfg.pop("is_batch_size_auto", None)
    if cfg.train_dataloader.get("batch_size") != AUTO_BATCH_SIZE:
        return cfg
    if not cfg.get("image_size") or (training_set := read_stage(cfg, "train")) is None:
        raise UserError("train_dataloader.batch_size='auto' needs --data. Or pass --batch-size.")
    batch_size = _CPU_BATCH_SIZE
    if (device := torch.device(cfg.device)).type == "cuda":
        process_count = int(os.environ.get("WORLD_SIZE", 1))
        # The total, not the free memory, so that all processes choose alike.
        memory_bytes = torch.cuda.get_device_properties(device.index or 0).total_memory
        sample_count = count_training_samples(cfg, training_set) / process_count
        batch_size = choose_batch_size(sample_count, cfg.image_size, memory_bytes)
    cfg.train_dataloader.batch_size = batch_size
    cfg.is_batch_size_auto = True
    return cfg
