"""Runs the commands on generated data of a usual size and of ten times that, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from mmsan.datasets.scenes import write_scenes

TINY = "san/rfcn_tiny_scenes"


def time_command(directory: Path, command: str) -> str:
    """Seconds and peak gigabytes, as two cells."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "mmsan", *command.split()], cwd=directory, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"mmsan {command} failed")
    return f"{time.perf_counter() - start:.1f} | {usage.ru_maxrss / 2**20:.2f}"


def write_crowded(directory: Path, count: int) -> None:
    """Two images, each with so many boxes, as a COCO file that can also serve as detections."""
    directory.mkdir()
    random = np.random.default_rng(0)
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(2)]
    for image in images:
        pixels = random.integers(0, 256, (600, 800, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / str(image["file_name"]))
    boxes = [
        {"image_id": index % 2, "category_id": 0, "bbox": [*corner, 20, 20], "score": index}
        for index, corner in enumerate(random.uniform(0, (780, 580), (2 * count, 2)).tolist())
    ]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 0, "name": "cell"}]}
    (directory / "all.json").write_text(json.dumps(content))


def measure_commands(directory: Path, factor: int) -> dict[str, str]:
    counts = {"train": 4000 * factor - 10, "val": 10, "test": 1000 * factor}
    write_scenes(directory / "many", counts)
    write_crowded(directory / "crowded", 300 * factor)
    (directory / "images").mkdir()
    for path in directory.glob("many/JPEGImages/test_*"):
        os.link(path, directory / "images" / path.name)
    two_iterations = "--cfg-options train_cfg.max_iters=2"
    commands = {
        "`check`, 5,000 images": "check many",
        "`train` for 2 iterations, 5,000 images": (
            f"train {TINY} --data many --work-dir a {two_iterations}"
        ),
        "`detect`, 1,000 files": "detect a/last.pth images --out out",
        "`eval` of those detections, voc07": "eval many out/detections.json --protocol voc07",
        "`train` for 2 iterations, 300 boxes an image": (
            f"train san/rfcn_r18_small --data crowded --work-dir b {two_iterations} "
            "model.backbone.weights=None"
        ),
        "`eval`, coco, 300 boxes an image": "eval crowded crowded/all.json --protocol coco",
    }
    return {name: time_command(directory, command) for name, command in commands.items()}


def measure_image_sizes(directory: Path, model: Path, image: Path) -> None:
    """One file through ``detect``, start-up included."""
    print(f"| `detect` on | Seconds | GB |\n{'|---' * 3}|")
    cases = [((64, 48), ""), ((800, 600), ""), ((3840, 2160), ""), ((3840, 2160), " --tile 1000")]
    (directory / model.name).symlink_to(model.resolve())
    for size, options in cases:
        Image.open(image).convert("RGB").resize(size).save(directory / "image.jpg")
        cells = time_command(directory, f"detect {model.name} image.jpg --out out{options}")
        print(f"| {size[0]}x{size[1]}{options} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        nargs=2,
        type=Path,
        metavar=("MODEL", "IMAGE"),
        help="vary an image's size instead",
    )
    if paths := parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as directory:
            return measure_image_sizes(Path(directory), *paths)
    results = []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_commands(Path(directory), factor))
    print(f"| Command | Seconds | GB | Ten times: seconds | GB |\n{'|---' * 5}|")
    for name, base in results[0].items():
        print(f"| {name} | {base} | {results[1][name]} |")


if __name__ == "__main__":
    main()
