"""Times the three kernels of R-FCN's voting on the CPU, and prints a table."""

from functools import partial

import torch
from timing import time_alternately
from torch import Tensor

from mmsan.ops.boxes import flatten_rois
from mmsan.ops.separable_psroi import compute_score_maps, vote_separably
from mmsan.ops.votes import convolve_then_pool, pool_then_vote
from mmsan.utils.memory import keep_freed_memory
from mmsan.utils.tables import format_markdown_table

# Maps, channels, height, width, RoIs and outputs of a bin.
CASES = {
    "R-FCN, VOC": (1, 1024, 38, 50, 300, 25),
    "R-FCN-SAN, VOC": (3, 1024, 38, 50, 300, 25),
    "R-FCN-SAN, 3 classes": (3, 256, 30, 40, 300, 8),
    "R-FCN-SAN, 3,000 RoIs": (3, 256, 30, 40, 3000, 6),
}


def run_kernel(kernel: str, tensors: list[Tensor], boxes: Tensor, map_indices: Tensor) -> None:
    features, weight, bias = tensors
    if kernel == "separable":
        votes = vote_separably(compute_score_maps(*tensors, 7, 1), boxes, map_indices, 1 / 16, 2)
    else:
        function = convolve_then_pool if kernel == "conv first" else pool_then_vote
        votes = function(features, flatten_rois(boxes, map_indices), weight, bias, 7, 1 / 16, 2)
    if features.requires_grad:
        torch.autograd.grad(votes.sum(), tensors)


def main() -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    kernels = ("separable", "conv first", "pooling first")
    rows = [["Case", "Pass", *(f"{kernel}, ms" for kernel in kernels)]]
    for name, (maps, channels, height, width, roi_count, outputs) in CASES.items():
        features = torch.randn(maps, channels, height, width).to(memory_format=torch.channels_last)
        tensors = [features, torch.randn(49 * outputs, channels, 1, 1), torch.randn(49 * outputs)]
        corners = torch.rand(1, roi_count, 2, 2).sort(dim=2).values * torch.tensor([width, height])
        rois = (16 * corners.flatten(2), torch.randint(maps, (1, roi_count)))
        for mode in ("forward", "with backward"):
            tensors = [tensor.requires_grad_(mode != "forward") for tensor in tensors]
            times = time_alternately([partial(run_kernel, x, tensors, *rois) for x in kernels], 3)
            rows.append([name, mode, *(f"{1000 * seconds:.0f}" for seconds in times)])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
