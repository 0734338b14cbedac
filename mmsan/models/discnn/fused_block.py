"""A block of DisCNN's network in the form that runs fastest without gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_BAND_SIZE = 2**21  # Elements of a conv's output that are pooled while still in the CPU cache.


class FusedBlock(nn.Module):
    """Conv, batch norm with its running statistics, pooling and ReLU, with channels last.

    Args:
        block: One of ``DisCNN.blocks``. Later changes of its weights are not seen.
        is_exported: Use only operators that an ONNX runtime runs well, and no loop over sizes.
    """

    weight: Tensor
    transposed_weight: Tensor
    bias: Tensor

    def __init__(self, block: Any, is_exported: bool = False) -> None:
        super().__init__()
        conv, norm = block[0], block[1]
        weight, bias = fuse_conv_bn_weights(
            *(conv.weight, conv.bias, norm.running_mean, norm.running_var),
            *(norm.eps, norm.weight, norm.bias),
        )
        for name, kernel in (("weight", weight), ("transposed_weight", weight.transpose(2, 3))):
            self.register_buffer(name, kernel.detach().clone(memory_format=torch.channels_last))
        self.register_buffer("bias", bias.detach())
        self.is_exported = is_exported

    def forward(
        self, cells: Tensor, padding: tuple[int, int] = (1, 1), is_transposed: bool = False
    ) -> Tensor:
        """Apply to (B, H, W, C) cells. ``is_transposed`` says that H and W are swapped."""
        weight = self.transposed_weight if is_transposed else self.weight
        if self.is_exported:
            maps = F.conv2d(cells.permute(0, 3, 1, 2), weight, self.bias, padding=padding)
            return F.max_pool2d(maps.relu(), 2).permute(0, 2, 3, 1)
        maps = F.conv2d(cells.permute(0, 3, 1, 2), weight, padding=padding).permute(0, 2, 3, 1)
        # Unlike max_pool2d, maximum writes no indices.
        maps = torch.maximum(maps[:, ::2], maps[:, 1::2])
        return torch.maximum(maps[:, :, ::2], maps[:, :, 1::2]).add_(self.bias).relu_()

    def apply_to_map(self, cells: Tensor) -> Tensor:
        """Apply to one (H, W, C) map, on the CPU in bands of rows."""
        if self.is_exported or not cells.is_cpu:
            return self(cells[None])[0]
        height, width = len(cells) // 2, cells.shape[1] // 2
        step = max(_BAND_SIZE // (4 * width * len(self.bias)), 1)
        result = cells.new_empty(height, width, len(self.bias))
        for top in range(0, height, step):
            end = min(top + step, height)
            band = cells[None, max(2 * top - 1, 0) : 2 * end + 1]
            if top == 0 or end == height:
                band = F.pad(band, (0, 0, 0, 0, int(top == 0), int(end == height)))
            result[top:end] = self(band, (0, 1))[0]
        return result
