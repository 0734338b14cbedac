"""Times ``deform_conv2d`` against torchvision's and, where it is compiled, mmcv's."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from timing import time_alternately
from torch import Tensor

from mmsan.compat import has_mmcv_kernels
from mmsan.ops import deform_conv2d
from mmsan.utils.memory import keep_freed_memory

GROUPS = 4
CASES = [(1, 512, 12, 16), (1, 512, 38, 50), (2, 256, 50, 84)]


def run_op(op: Callable[..., Tensor], tensors: list[Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        out = op(*tensors)
    if backward:
        torch.autograd.grad(out, tensors, torch.ones_like(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)
    keep_freed_memory()
    torch.manual_seed(0)
    ops: dict[str, Callable[..., Tensor]] = {
        "mmsan": partial(deform_conv2d, padding=2, dilation=2),
        "torchvision": partial(torchvision.ops.deform_conv2d, padding=2, dilation=2),
    }
    if has_mmcv_kernels(device.type):
        import mmcv.ops

        ops["mmcv"] = lambda *tensors: mmcv.ops.deform_conv2d(*tensors, 1, 2, 2, 1, GROUPS)
    peers = "".join(f" Speed-up on {name} |" for name in list(ops)[1:])
    print(f"| Input | Pass | mmsan, ms |{peers}\n{'|---' * (2 + len(ops))}|")
    for images, channels, *cells in CASES:
        shapes = (
            (images, channels, *cells),
            (images, 18 * GROUPS, *cells),
            (channels, channels, 3, 3),
        )
        tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        for name in ("forward", "with backward"):
            jobs = [partial(run_op, op, tensors, name != "forward") for op in ops.values()]
            mmsan_seconds, *peer_seconds = time_alternately(jobs, rounds=7)
            ratios = "".join(f" {seconds / mmsan_seconds:.1f} |" for seconds in peer_seconds)
            print(
                f"| {'x'.join(map(str, shapes[0]))} | {name} | {1000 * mmsan_seconds:.1f} |{ratios}"
            )


if __name__ == "__main__":
    main()
