"""Step 4: the network's output for every window of a tile.

Windows overlap nine times, but one forward pass over the whole tile would be wrong, because the
network pads each window with zeros separately. That padding reaches only a window's outermost
cells: a conv spreads it over two, and pooling reduces those to one. So beside the map that all
windows share, ``SharedScorer`` carries the two edge rows of each row of windows, the two edge
columns of each column of windows, and each window's four corners.

Shapes, with channels last, for K rows and M columns of windows: shared (H, W, C), rows (2K, W, C),
columns (2M, H, C), corners (2K, 2M, C). All the first edges come before all the last ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor, nn

from mmsan.models.discnn.crops import PATCH_SIZE, STRIDE
from mmsan.models.discnn.fused_block import FusedBlock
from mmsan.models.discnn.network import DisCNN, normalize_pixels
from mmsan.models.discnn.windows import Tile


def get_network_device(network: nn.Module) -> torch.device:
    """Return the device of the first parameter."""
    return next(network.parameters()).device


@TASK_UTILS.register_module()
class SeparateScorer:
    """Runs each window through the network separately, as the paper does. Suits any network."""

    def __init__(self, batch_size: int = 16) -> None:
        self.batch_size = batch_size

    def __call__(self, network: nn.Module) -> Callable[[Tile], Tensor]:
        def score_tile(tile: Tile) -> Tensor:
            patches = (
                torch.from_numpy(tile.extract_patches())
                .to(get_network_device(network))
                .permute(0, 3, 1, 2)
            )
            return torch.cat([network(batch) for batch in patches.split(self.batch_size)])

        return score_tile


@TASK_UTILS.register_module()
class SharedScorer:
    """Gives the same outputs, but computes the features that windows share only once."""

    def __call__(self, network: DisCNN) -> Callable[[Tile], Tensor]:
        """Return a function from a tile to (windows, 16), with the current weights."""
        shared_network, device = SharedNetwork(network), get_network_device(network)

        @torch.no_grad()
        def score_tile(tile: Tile) -> Tensor:
            pixels, ys, xs = (torch.as_tensor(part, device=device) for part in tile)
            return shared_network.score_windows(normalize_pixels(pixels), ys, xs)

        return score_tile


def _gather_edge_context(shared: Tensor, edges: Tensor | None, starts: Tensor, side: int) -> Tensor:
    """(L, ...) lines and (2K, ...) edges -> (2K, 4, ...): the inputs of the next block's edges."""

    def select_lines(offset: int) -> Tensor:
        return shared.index_select(0, starts + offset)

    count = starts.shape[0]
    first, last = (
        (select_lines(0), select_lines(side - 1))
        if edges is None
        else (edges[:count], edges[count:])
    )
    zeros = torch.zeros_like(first)
    lines = (
        (zeros, select_lines(side - 3)),
        (first, select_lines(side - 2)),
        (select_lines(1), last),
        (select_lines(2), zeros),
    )
    return torch.stack([torch.cat(pair) for pair in lines], dim=1)


def _index_window_lines(starts: Tensor, side: int, shared_count: int) -> Tensor:
    """Return (K, side) indices into the concatenation of the shared lines and the edges."""
    count, device = starts.shape[0], starts.device
    first_edges = shared_count + torch.arange(count, device=device)[:, None]
    inner_lines = starts[:, None] + torch.arange(1, side - 1, device=device)
    return torch.cat([first_edges, inner_lines, first_edges + count], dim=1)


class SharedNetwork(nn.Module):
    """The shared computation, for a snapshot of the weights of ``network``'s blocks."""

    def __init__(self, network: DisCNN, is_exported: bool = False) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(FusedBlock(block, is_exported) for block in network.blocks)
        self.head = network.head

    def forward(self, tiles: Tensor) -> Tensor:
        """(N, 3, H, W) pixels -> (windows, 16) for all windows at the stride, row by row.

        H and W are multiples of the stride. On patches, this equals ``DisCNN.forward``.
        """
        count, _, height, width = tiles.shape
        ys, xs = (
            torch.arange(side // STRIDE - 2, device=tiles.device) * STRIDE
            for side in (height, width)
        )
        ys = (torch.arange(count, device=tiles.device)[:, None] * height + ys).flatten()
        return self.score_windows(normalize_pixels(tiles).permute(0, 2, 3, 1).flatten(0, 1), ys, xs)

    def score_windows(self, shared: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """(H, W, 3) normalized pixels, and where K rows and M columns start -> (K * M, 16)."""
        side = PATCH_SIZE
        rows = columns = corners = None  # In the input, a window's edges are the shared ones.
        for block in self.blocks:
            row_context = _gather_edge_context(shared, rows, ys, side)
            column_context = _gather_edge_context(shared.transpose(0, 1), columns, xs, side)
            if columns is not None:
                corners = _gather_edge_context(columns.transpose(0, 1), corners, ys, side)
                corners = corners.permute(2, 0, 1, 3)
            corner_context = _gather_edge_context(
                row_context.permute(2, 0, 1, 3), corners, xs, side
            ).permute(2, 0, 3, 1, 4)

            shared = block.apply_to_map(shared)
            rows = block(row_context, (0, 1))[:, 0]
            columns = block(column_context, (0, 1), is_transposed=True)[:, 0]
            corners = block(corner_context.flatten(0, 1), (0, 0))
            corners = corners.reshape(rows.shape[0], columns.shape[0], rows.shape[2])
            ys, xs, side = ys // 2, xs // 2, side // 2

        assert rows is not None and columns is not None and corners is not None
        upper_cells = torch.cat([shared, columns.transpose(0, 1)], dim=1)
        cells = torch.cat([upper_cells, torch.cat([rows, corners], dim=1)])
        for starts, shared_count in ((ys, shared.shape[0]), (xs, shared.shape[1])):
            indices = _index_window_lines(starts, side, shared_count).flatten()
            cells = cells.index_select(0, indices).transpose(0, 1)
        windows = cells.reshape(ys.shape[0], side, xs.shape[0], side, shared.shape[2])
        return self.head(windows.permute(0, 2, 4, 1, 3).flatten(0, 1))
