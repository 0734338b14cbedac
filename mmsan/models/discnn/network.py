"""The paper's network."""

from itertools import pairwise

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmsan.models.discnn.crops import PAD_VALUE
from mmsan.models.discnn.fused_block import FusedBlock
from mmsan.utils.errors import UserError


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Map pixels of any dtype from 0..255 to about -2..2."""
    return (pixels.float() - PAD_VALUE) / 64


@MODELS.register_module()
class DisCNN(BaseModule):
    """Table 1: (B, 3, 96, 96) BGR pixels in 0..255 -> (B, 16), whose L2 norm is the score.

    Args:
        frozen_blocks: This many blocks, from the first, are not trained. With 2, fine-tuning on a
            CPU is about four times as fast.
    """

    def __init__(self, frozen_blocks: int = 0) -> None:
        super().__init__()
        if frozen_blocks not in range(5):
            raise UserError(f"frozen_blocks must be from 0 to 4, got {frozen_blocks!r}.")
        self.frozen_blocks = frozen_blocks
        self.blocks = nn.Sequential(
            *(
                # Pooling before the ReLU gives the same values with a quarter of the ReLUs.
                nn.Sequential(
                    nn.Conv2d(in_channels, out_channels, 3, padding=1),
                    nn.BatchNorm2d(out_channels),
                    nn.MaxPool2d(2),
                    nn.ReLU(),
                )
                for in_channels, out_channels in pairwise((3, 64, 32, 16, 8))
            )
        )
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(288, 288),
            nn.ReLU(),
            nn.Linear(288, 128),
            nn.ReLU(),
            nn.Linear(128, 16),
        )
        self.blocks[:frozen_blocks].requires_grad_(False)

    def forward(self, patches: Tensor) -> Tensor:
        return self.head(self.blocks(normalize_pixels(patches)))

    def apply_frozen_blocks(self, patches: Tensor) -> Tensor:
        """(B, 3, 96, 96) pixels -> the (B, H, W, C) input of the first trainable block."""
        frozen = nn.Sequential(*map(FusedBlock, self.blocks[: self.frozen_blocks]))
        cells = normalize_pixels(patches).permute(0, 2, 3, 1)
        return torch.cat([frozen(part) for part in cells.split(2 if cells.is_cpu else len(cells))])

    def apply_trainable_layers(self, cells: Tensor) -> Tensor:
        """The result of ``apply_frozen_blocks`` -> (B, 16)."""
        return self.head(self.blocks[self.frozen_blocks :](cells.permute(0, 3, 1, 2)))
