"""Compares mmsan with upstream MMDetection on one GPU, and prints docs/performance.md's table.

Both sides run in this Python, one after the other, with the same precision and loader workers.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import torch
from mmsan_jobs import write_untrained_model
from PIL import Image
from timing import time_alternately
from workers import Worker

from mmsan.datasets.splits import read_splits
from mmsan.engine.dataloader import get_default_worker_count
from mmsan.utils.tables import format_markdown_table

CONFIGS = {"R-FCN": "rfcn/rfcn_r50_voc", "R-FCN-SAN": "san/rfcn_r50_voc"}
BACKBONES = {"ResNet-50": "r50", "DINOv2-S": "dinov2"}  # Training is compared on the first alone.
# For each precision, the optimizer wrappers of upstream and of mmsan.
WRAPPERS = {
    "bfloat16": (
        {"type": "AmpOptimWrapper", "dtype": "bfloat16"},
        {"type": "BFloat16OptimWrapper"},
    ),
    "float32": ({}, {}),
}


def measure_training(args: argparse.Namespace, directory: Path) -> list[list[str]]:
    classes, seconds = read_splits(args.data, ["train"]).classes, (args.warmup, args.seconds)
    rows = {}
    for precision in args.precisions:
        upstream_wrapper, mmsan_wrapper = WRAPPERS[precision]
        for batch_size in args.batch_sizes:
            options = {
                "train_dataloader.batch_size": batch_size,
                "train_dataloader.num_workers": get_default_worker_count(torch.device("cuda")),
                "optim_wrapper.optimizer.lr": 0,  # Random weights could diverge.
            }
            work_dir = directory / f"{precision}_{batch_size}"
            jobs = [("upstream_jobs", args.data, classes, work_dir, upstream_wrapper)]
            jobs += [
                ("mmsan_jobs", x, args.data, work_dir / x, mmsan_wrapper) for x in CONFIGS.values()
            ]
            rows[f"Training, batch {batch_size}, {precision}, images/s"] = [
                Worker(
                    sys.executable,
                    False,
                    f"{module}.prepare_throughput",
                    seconds,
                    *arguments,
                    options | {f"optim_wrapper.{key}": value for key, value in wrapper.items()},
                )
                for module, *arguments, wrapper in jobs
            ]
    table = []
    for name, workers in rows.items():
        for worker in workers:
            worker()
            worker.close()
        upstream, *rates = (worker.result for worker in workers)
        table.append([name, f"{upstream:.0f}", *(f"{x:.0f} ({x / upstream:.1f}x)" for x in rates)])
        print(*table[-1], file=sys.stderr, flush=True)
    return table


def measure_latency(args: argparse.Namespace, directory: Path) -> list[list[str]]:
    image = directory / "image.jpg"
    Image.open(read_splits(args.data, ["train"]).images[0].path).resize((800, 600)).save(image)
    workers = [Worker(sys.executable, False, "upstream_jobs.prepare_detection", image, "cuda")]
    for backbone, config in itertools.product(BACKBONES.values(), CONFIGS.values()):
        model = write_untrained_model(config.replace("r50", backbone), 20, directory)
        workers.append(
            Worker(sys.executable, False, "mmsan_jobs.prepare_detection", model, image, "cuda")
        )
    upstream, *times = time_alternately(workers, rounds=60)
    for worker in workers:
        worker.close()
    cells = (f"{1000 * seconds:.1f} ({upstream / seconds:.1f}x)" for seconds in times)
    return [
        [f"An 800x600 file to boxes, {name}, float32, ms", f"{1000 * upstream:.1f}"]
        + [next(cells) for _ in CONFIGS]
        for name in BACKBONES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a VOC tree with train and val")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[2, 16])
    parser.add_argument("--precisions", nargs="+", choices=WRAPPERS, default=list(WRAPPERS))
    parser.add_argument("--warmup", type=float, default=15, help="seconds before each measurement")
    parser.add_argument("--seconds", type=float, default=8, help="of each measurement")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = [*measure_training(args, Path(directory)), *measure_latency(args, Path(directory))]
    header = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}", "MMDetection", *CONFIGS]
    print(format_markdown_table([header, *rows]))


if __name__ == "__main__":
    main()
