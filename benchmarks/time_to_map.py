"""Trains upstream MMDetection for a given time and mmsan for at most half of it, and compares mAP.

Both start from ImageNet's ResNet-50, train on a VOC tree's ``train`` and are evaluated on its
``val`` by the VOC07 protocol. Evaluation is not timed.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from mmsan import apis
from mmsan.checkpoint.pretrained import read_pretrained_weights
from mmsan.datasets.splits import read_splits
from mmsan.utils.memory import keep_freed_memory

WEIGHTS = "timm/resnet50.tv_in1k"
# The recipe for a few hundred images, on the peer's backbone.
CONFIG = "san/rfcn_r18_small"
RESNET50 = {
    "model.backbone.depth": 50,
    "model.backbone.weights": WEIGHTS,
}


def train_upstream(args: argparse.Namespace, directory: Path) -> None:
    torch.save(read_pretrained_weights(WEIGHTS), weights := directory / "resnet50.pth")
    classes = read_splits(args.data, ["train"]).classes
    options = {"model.backbone.init_cfg": {"type": "Pretrained", "checkpoint": str(weights)}}
    arguments = (60 * args.minutes, str(args.data), classes, str(directory / "peer"), options)
    output = subprocess.check_output(
        [
            args.peer,
            "-W",
            "ignore",
            "-c",
            f"import json, upstream_jobs as x; print(json.dumps(x.train_for{arguments}))",
        ],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
    )
    result = json.loads(output.splitlines()[-1])
    print(f"| MMDetection | {args.minutes:.1f} | {result['images']} | {100 * result['mAP']:.1f} |")


def train_mmsan(args: argparse.Namespace, directory: Path) -> None:
    keep_freed_memory()  # As the command does.
    options = RESNET50 | dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))
    options |= {"train_cfg.max_iters": args.iterations}
    start = time.perf_counter()
    checkpoint = apis.train(CONFIG, args.data, directory / "mmsan", options=options).checkpoint
    minutes = (time.perf_counter() - start) / 60
    dumped = checkpoint.with_name(f"{Path(CONFIG).name}.py")
    metrics = apis.evaluate(dumped, checkpoint, options={"test_dataloader.dataset.splits": ["val"]})
    print(f"| mmsan | {minutes:.1f} | {args.iterations} | {100 * metrics['voc07/mAP']:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--peer", help="a Python with mmdet and compiled mmcv; without it, only mmsan"
    )
    parser.add_argument("--minutes", type=float, default=30, help="the peer's")
    parser.add_argument("--iterations", type=int, default=400, help="mmsan's; 0 runs only the peer")
    args = parser.parse_args()
    print(f"| Toolbox | Minutes | Images seen | mAP |\n{'|---' * 4}|", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        if args.peer:
            train_upstream(args, Path(directory))
        if args.iterations:
            train_mmsan(args, Path(directory))


if __name__ == "__main__":
    main()
