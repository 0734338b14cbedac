"""A scorer that spends the exact computation only on the windows that may be detections."""

import math
from collections.abc import Callable

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from mmsan.models.discnn.crops import PAD_VALUE, PATCH_SIZE
from mmsan.models.discnn.network import DisCNN, normalize_pixels
from mmsan.models.discnn.scoring import SharedNetwork, SharedScorer, get_network_device
from mmsan.models.discnn.windows import Tile

_CELL_SIZE = 16  # The stride of the last block's map.
_WINDOW_CELLS = PATCH_SIZE // _CELL_SIZE
_THRESHOLD_MARGIN = 1.2  # About two standard deviations of the error of an estimated score.
_SHARING_COST = 1.6  # The time for a pixel in SharedScorer, over that for a pixel of a patch.


@TASK_UTILS.register_module()
class ScreeningScorer:
    """Estimates all outputs in one convolutional pass, and computes the high-scoring ones exactly.

    The estimate leaves out each window's own zero padding, and the gray area around the image.
    On a GPU, where selecting windows would synchronize, this is ``SharedScorer``.

    Args:
        min_score: A window whose estimated score is lower keeps its estimate. The default is
            ``FramingLoss``'s midpoint. A detector lowers it to stay a margin below its threshold.
    """

    def __init__(self, min_score: float = 6.0) -> None:
        self.min_score = min_score

    def __call__(
        self, network: DisCNN, threshold: float | Tensor = math.inf
    ) -> Callable[[Tile], Tensor]:
        """Return a function from a tile to (windows, 16). With ``threshold`` 0, all are exact."""
        if get_network_device(network).type != "cpu" or threshold <= _THRESHOLD_MARGIN:
            return SharedScorer()(network)
        min_score = min(self.min_score, float(threshold) - _THRESHOLD_MARGIN)
        shared_network = SharedNetwork(network)
        gray_cell = _compute_cells(shared_network, torch.zeros(3 * _CELL_SIZE, 3 * _CELL_SIZE, 3))

        @torch.no_grad()
        def score_tile(tile: Tile) -> Tensor:
            tile = Tile(*map(np.asarray, tile))
            pixels = normalize_pixels(torch.from_numpy(tile.pixels))
            outputs = _estimate_outputs(shared_network, tile, pixels, gray_cell[1, 1])
            (indices,) = torch.where(outputs.norm(dim=1) >= min_score)
            ys, xs = torch.from_numpy(tile.rows), torch.from_numpy(tile.columns)
            if len(indices) * PATCH_SIZE**2 > _SHARING_COST * pixels[..., 0].numel():
                return shared_network.score_windows(pixels, ys, xs)
            for index in indices.tolist():
                y, x = ys[index // len(xs)], xs[index % len(xs)]
                cells = pixels[None, y : y + PATCH_SIZE, x : x + PATCH_SIZE]
                for block in shared_network.blocks:
                    cells = block(cells)
                outputs[index] = shared_network.head(cells.permute(0, 3, 1, 2))[0]
            return outputs

        return score_tile


def _compute_cells(network: SharedNetwork, pixels: Tensor) -> Tensor:
    """(H, W, 3) normalized pixels -> the last block's (H / 16, W / 16, 8) map."""
    for block in network.blocks:
        pixels = block.apply_to_map(pixels)
    return pixels


def _find_content_cells(has_content: np.ndarray) -> tuple[int, int]:
    """Return the range of cells that is nearest to the first and the last true pixel."""
    start, end = has_content.argmax(), len(has_content) - has_content[::-1].argmax()
    first = min(round(start / _CELL_SIZE), len(has_content) // _CELL_SIZE - 1)
    return first, max(round(end / _CELL_SIZE), first + 1)


def _estimate_outputs(
    network: SharedNetwork, tile: Tile, pixels: Tensor, gray_cell: Tensor
) -> Tensor:
    has_content = tile.pixels[..., 1] != PAD_VALUE
    (top, bottom), (left, right) = (_find_content_cells(has_content.any(axis)) for axis in (1, 0))
    cells = gray_cell.repeat(len(pixels) // _CELL_SIZE, pixels.shape[1] // _CELL_SIZE, 1)
    rows, columns = (
        slice(_CELL_SIZE * a, _CELL_SIZE * b) for a, b in ((top, bottom), (left, right))
    )
    cells[top:bottom, left:right] = _compute_cells(network, pixels[rows, columns])
    windows = cells.unfold(0, _WINDOW_CELLS, 1).unfold(1, _WINDOW_CELLS, 1)
    windows = windows[tile.rows[:, None] // _CELL_SIZE, tile.columns // _CELL_SIZE]
    return network.head(windows.flatten(0, 1))
