"""Times ``psroi_pool`` against ``torchvision.ops.ps_roi_align``, and prints a table."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from timing import time_alternately
from torch import Tensor
from torchvision.ops import ps_roi_align

from mmsan.ops import psroi_pool
from mmsan.utils.memory import keep_freed_memory

CASES = [(2, 12, 16, 32), (21, 38, 50, 300), (81, 38, 50, 300), (21, 135, 240, 2000)]
REPEATS = 7


def run_op(op: Callable[..., Tensor], maps: Tensor, rois: Tensor) -> None:
    total = op(maps, rois, 7, 1 / 16, 2).sum()
    if maps.requires_grad:
        torch.autograd.grad(total, maps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    keep_freed_memory()
    torch.manual_seed(0)
    print("| Classes | Cells | RoIs | Pass | mmsan, ms | torchvision, ms | Speed-up |")
    print("|---|---|---|---|---|---|---|")
    for classes, height, width, count in CASES:
        maps = torch.randn(1, classes * 49, height, width, device=device)
        corners = torch.rand(count, 2, 2).sort(dim=1).values * torch.tensor([width, height]) * 16
        rois = torch.cat([torch.zeros(count, 1), corners.flatten(1)], dim=1).to(device)
        for name in ("forward", "with backward"):
            maps.requires_grad_(name != "forward")
            jobs = [partial(run_op, op, maps, rois) for op in (psroi_pool, ps_roi_align)]
            mmsan_ms, peer_ms = (1000 * seconds for seconds in time_alternately(jobs, REPEATS))
            case = f"{classes} | {height}x{width} | {count} | {name}"
            print(f"| {case} | {mmsan_ms:.1f} | {peer_ms:.1f} | {peer_ms / mmsan_ms:.1f} |")


if __name__ == "__main__":
    main()
