"""Times ``score_windows`` against scoring each window separately, and prints a table.

``score_windows`` is timed from the image to the scores. The baselines are timed on cropped
patches, at their best batch size, for a sample of the windows; that time is scaled to all of them.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mmcv
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import mmsan
from mmsan.datasets.images import read_image
from mmsan.models.discnn.windows import SlidingWindows
from mmsan.utils.memory import keep_freed_memory

IMAGE_SIZES = [(500, 375), (1920, 1080)]
BATCH_SIZES = (2, 4, 8, 16, 32, 64, 256)
PATCH_COUNT, REPEAT_COUNT = 768, 3


def measure_seconds(function: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    function().sum().item()  # Waits for a GPU.
    return time.perf_counter() - start


def score_in_batches(network: nn.Module, patches: Tensor, size: int) -> Tensor:
    return torch.cat([network(batch).norm(dim=1) for batch in patches.split(size)])


def bind_fastest_batch_size(network: nn.Module, patches: Tensor) -> Callable[[], Tensor]:
    def measure_batch_size(size: int) -> float:
        return min(
            measure_seconds(partial(score_in_batches, network, patches[:256], size))
            for _ in range(2)
        )

    return partial(score_in_batches, network, patches, min(BATCH_SIZES, key=measure_batch_size))


def optimize_network(network: nn.Module) -> nn.Module:
    """Return a copy with folded batch norms, in channels-last format."""
    network = copy.deepcopy(network)
    for block in network.blocks:
        block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()
    return network.to(memory_format=torch.channels_last)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="it is resized to each size")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--default-allocator", action="store_true", help="as in a Python program")
    args = parser.parse_args()
    if not args.default_allocator:
        keep_freed_memory()
    model, source_image = mmsan.load("discnn-car", args.device).model, read_image(args.image)
    tile, _ = next(SlidingWindows(21, 20)(Image.fromarray(mmcv.imresize(source_image, (210, 210)))))
    patches = (
        torch.from_numpy(tile.extract_patches()[:PATCH_COUNT]).to(args.device).permute(0, 3, 1, 2)
    )
    baselines = [
        bind_fastest_batch_size(model.backbone, patches.contiguous()),
        bind_fastest_batch_size(optimize_network(model.backbone), patches),
    ]
    print("| Image | Windows | First call, s | Later, s | Plain, s | Tuned, s | Speed-ups |")
    print("|---|---|---|---|---|---|---|")
    for width, height in IMAGE_SIZES:
        image = mmcv.imresize(source_image, (width, height))
        start = time.perf_counter()
        window_count = len(model.score_windows(image)[1].cpu())
        first_time = time.perf_counter() - start
        rounds = [
            [measure_seconds(lambda image=image: model.score_windows(image)[1])]
            + [measure_seconds(baseline) * window_count / len(patches) for baseline in baselines]
            for _ in range(REPEAT_COUNT)
        ]
        shared_time, plain_time, tuned_time = map(statistics.median, zip(*rounds, strict=True))
        times = " | ".join(
            f"{seconds:.1f}" for seconds in (first_time, shared_time, plain_time, tuned_time)
        )
        speedups = f"{plain_time / shared_time:.1f}, {tuned_time / shared_time:.1f}"
        print(f"| {width}x{height} | {window_count} | {times} | {speedups} |")


if __name__ == "__main__":
    main()
