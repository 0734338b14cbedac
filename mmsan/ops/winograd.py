"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a quarter of the products.

Shapes: N images, C input and O output channels, T tiles of 4x4 outputs from 6x6 inputs.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # And infinity. These round less than 1 and 2 do.


@functools.cache
def _compute_transforms(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Of a flattened input tile (36, 36), kernel (36, 9) and output tile (16, 36)."""

    def compute_powers(count: int) -> Tensor:
        points = torch.tensor(_POINTS, dtype=torch.float64)
        return torch.cat([torch.vander(points, count, increasing=True), torch.eye(count)[-1:]])

    with torch.inference_mode(False):
        matrices = (compute_powers(6).inverse().T, compute_powers(3), compute_powers(4).T)
        return tuple(torch.kron(x.contiguous(), x.contiguous()).to(dtype) for x in matrices)


def transform_kernel(weight: Tensor) -> Tensor:
    """(O, C, 3, 3) -> (36, C, O)."""
    outputs, channels = weight.shape[:2]
    flat = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (_compute_transforms(weight.dtype)[1] @ flat).view(36, channels, outputs)


def winograd_conv2d(maps: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """``conv2d`` at stride 1, padded to keep its size. The result has its channels last.

    A dilated conv is a plain one on each of the map's d x d interleaved grids.
    """
    images, channels, height, width = maps.shape
    to_tiles, _, from_tiles = _compute_transforms(maps.dtype)
    d = dilation
    rows, columns = (-(-side // (4 * d)) for side in (height, width))
    margins = (0, 0, d, 4 * d * columns - width + d, d, 4 * d * rows - height + d)
    padded = F.pad(maps.permute(0, 2, 3, 1), margins)
    phases = padded.view(images, 4 * rows + 2, d, 4 * columns + 2, d * channels)
    tiles = phases.unfold(1, 6, 4).unfold(3, 6, 4).permute(5, 6, 0, 1, 2, 3, 4).reshape(36, -1)
    products = torch.bmm((to_tiles @ tiles).view(36, -1, channels), kernel)
    out = (from_tiles @ products.view(36, -1)).view(4, 4, images, rows, d, columns, -1)
    out = out.permute(2, 3, 0, 4, 5, 1, 6).reshape(images, 4 * d * rows, 4 * d * columns, -1)
    out = out[:, :height, :width]
    return (out.contiguous() if bias is None else out + bias).permute(0, 3, 1, 2)
