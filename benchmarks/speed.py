"""Times mmsan and upstream MMDetection on the CPU, and prints docs/performance.md's tables."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mmsan_jobs import write_untrained_model
from PIL import Image
from timing import time_alternately
from workers import Worker

from mmsan.datasets.splits import read_splits
from mmsan.utils.tables import format_markdown_table

IMAGE = "image.jpg"


def time_workers(arguments: dict[Any, tuple], rounds: int) -> dict[Any, float]:
    """Return the median seconds of the ``Worker`` that each entry describes."""
    workers = [Worker(*worker_arguments) for worker_arguments in arguments.values()]
    seconds = time_alternately(workers, rounds)
    for worker in workers:
        worker.close()
    return dict(zip(arguments, seconds, strict=True))


def compare_with_peer(title: str, args: argparse.Namespace, peer_job: tuple, jobs: dict) -> None:
    arguments = {"MMDetection": (args.peer, args.keep_memory, *peer_job)}
    arguments |= {name: (sys.executable, args.keep_memory, *job) for name, job in jobs.items()}
    seconds = time_workers(arguments, args.rounds)
    rows = [[name, f"{x:.3g}", f"{seconds['MMDetection'] / x:.2f}"] for name, x in seconds.items()]
    print(format_markdown_table([[title, "Seconds", "Speed-up"], *rows]), flush=True)


def time_inference(args: argparse.Namespace, directory: Path) -> None:
    models = {"R-FCN-SAN R50": write_untrained_model("san/rfcn_r50_voc", 20, directory)}
    models |= {str(model): model for model in args.models}
    image = directory / IMAGE
    jobs = {name: ("mmsan_jobs.prepare_detection", x, image, "cpu") for name, x in models.items()}
    compare_with_peer(
        "File to boxes", args, ("upstream_jobs.prepare_detection", image, "cpu"), jobs
    )


def time_overheads(args: argparse.Namespace, directory: Path) -> None:
    cases = [("rfcn/rfcn", 20), ("san/rfcn", 20), ("rfcn/deformable_rfcn", 20)]
    cases += [("rfcn/rfcn", 80), ("san/rfcn", 80)]
    arguments = {}
    for name, class_count in cases:
        model = write_untrained_model(f"{name}_r101_voc", class_count, directory)
        job = ("mmsan_jobs.prepare_detection", model, directory / IMAGE, "cpu")
        arguments[name, class_count] = (sys.executable, args.keep_memory, *job)
    seconds = time_workers(arguments, args.rounds)
    rows = [
        [
            f"`{name}_r101_voc`",
            str(count),
            f"{x:.3g}",
            f"{x / seconds['rfcn/rfcn', count] - 1:+.1%}",
        ]
        for (name, count), x in seconds.items()
    ]
    print(
        format_markdown_table([["Config", "Classes", "Seconds", "Over R-FCN"], *rows]), flush=True
    )


def time_training(args: argparse.Namespace, directory: Path) -> None:
    cases = {"R-FCN": ("rfcn/rfcn_r50_voc", {})}
    for count in (2, 4, 8):
        options = {"model.roi_head.patches_per_image": count}
        cases[f"R-FCN-SAN, {2 * count} patches"] = ("san/rfcn_r50_voc", options)
    jobs = {
        name: ("mmsan_jobs.prepare_iteration", config, args.data, directory / name, options)
        for name, (config, options) in cases.items()
    }
    classes = read_splits(args.data, ["train"]).classes
    peer_job = ("upstream_jobs.prepare_iteration", args.data, classes, directory / "peer", {})
    compare_with_peer("An iteration of 2 images", args, peer_job, jobs)


def time_evaluation(args: argparse.Namespace, directory: Path) -> None:
    """VOC 2007 test's size: 4,952 images with 3 objects and 100 detections around them."""
    random, images = np.random.default_rng(0), np.arange(4952)
    corners = random.uniform(0, 300, (3 * len(images), 2))
    labels, is_difficult = random.integers(20, size=len(corners)), random.random(len(corners)) < 0.1
    gt_rows = np.column_stack([images.repeat(3), labels, corners, corners + 100, is_difficult])
    det_rows = gt_rows[3 * images.repeat(100) + random.integers(3, size=100 * len(images))]
    count = len(det_rows)
    det_rows[:, 2:] += np.column_stack([random.normal(0, 12, (count, 4)), random.random(count)])
    det_rows[::2, 1] = random.integers(20, size=count // 2)
    np.savez(arrays := directory / "arrays.npz", det_rows.astype("f"), gt_rows.astype("f"))
    jobs = {"mmsan": ("mmsan_jobs.prepare_evaluation", arrays)}
    compare_with_peer("VOC evaluation", args, ("upstream_jobs.prepare_evaluation", arrays), jobs)
    seconds = time_workers(
        {"help": (sys.executable, False, "mmsan_jobs.prepare_help")}, args.rounds
    )
    print(f"`mmsan --help`: {seconds['help']:.2f} s.")


def main() -> None:
    functions = (time_inference, time_overheads, time_training, time_evaluation)
    parts = {function.__name__.removeprefix("time_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, help="a Python with mmdet; default: this")
    parser.add_argument("--data", type=Path, required=True, help="a VOC tree with train and val")
    parser.add_argument("--models", nargs="+", default=[], help="further models or exports to time")
    parser.add_argument("--keep-memory", action="store_true", help="as the mmsan command does")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        image = Image.open(read_splits(args.data, ["train"]).images[0].path)
        image.convert("RGB").resize((800, 600)).save(Path(directory, IMAGE))
        for name in args.only:
            parts[name](args, Path(directory))


if __name__ == "__main__":
    main()
