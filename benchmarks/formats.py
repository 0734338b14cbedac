"""Times ``mmsan check`` and the first training iteration in each label format, and prints a table.

All formats annotate the same generated JPEG scenes, which have no splits, so both commands include
decoding every image, near-duplicate grouping and the hold-out. Each runs in a new process.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from mmsan.datasets.formats import get_writable_formats
from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.formats.csv_table import serialize_csv_header, serialize_csv_rows
from mmsan.datasets.scenes import HEIGHT, SHAPES, WIDTH, generate_scene
from mmsan.datasets.split_names import UNSPLIT
from mmsan.utils.tables import format_markdown_table

CLASSES = list(SHAPES)
Files = Iterable[tuple[str, str]]
TRAINING_PROGRAM = """
import sys
import mmsan.models
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmsan import apis

@HOOKS.register_module()
class ExitHook(Hook):
    def after_train_iter(self, *args, **kwargs):
        sys.exit(0)

options = {"custom_hooks": [{"type": "ExitHook"}]}
apis.train("san/rfcn_tiny_scenes", sys.argv[1], sys.argv[2], options=options)
"""


def write_scene(directory: Path, index: int) -> LabeledImage:
    pixels, boxes, labels = generate_scene(np.random.default_rng(index))
    cv2.imwrite(str(directory / f"{index:06}.jpg"), pixels)
    return LabeledImage(f"{index:06}.jpg", WIDTH, HEIGHT, boxes, labels)


def iterate_boxes(image: LabeledImage) -> Iterator[tuple[str, list[float]]]:
    return ((CLASSES[label], box) for box, label, *_ in image.iterate_objects())


def generate_kitti(images: Sequence[LabeledImage]) -> Files:
    for image in images:
        lines = (
            f"{name} 0 0 0 {' '.join(map(str, box))} 0 0 0 0 0 0 0\n"
            for name, box in iterate_boxes(image)
        )
        yield f"labels/{Path(image.file_name).stem}.txt", "".join(lines)


def generate_labelme(images: Sequence[LabeledImage]) -> Files:
    for image in images:
        shapes = [
            {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
            for name, box in iterate_boxes(image)
        ]
        yield f"labels/{Path(image.file_name).stem}.json", json.dumps({"shapes": shapes}, indent=2)


def generate_cvat(images: Sequence[LabeledImage]) -> Files:
    lines = ["<annotations>"]
    for image in images:
        lines.append(f'<image name="{image.file_name}" width="{WIDTH}" height="{HEIGHT}">')
        for name, (x1, y1, x2, y2) in iterate_boxes(image):
            lines.append(f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>')
        lines.append("</image>")
    yield "annotations.xml", "\n".join([*lines, "</annotations>"])


def generate_csv(images: Sequence[LabeledImage]) -> Files:
    rows = (serialize_csv_rows(image, CLASSES) for image in images)
    yield "labels.csv", serialize_csv_header() + "".join(rows)


GENERATORS: dict[str, Callable[[Sequence[LabeledImage]], Files]] = {
    "kitti": generate_kitti,
    "cvat": generate_cvat,
    "labelme": generate_labelme,
    "csv": generate_csv,
}


def write_labels(name: str, images: Sequence[LabeledImage], root: Path, shared: Path) -> None:
    """Write the label files of the format ``name``, and link to the ``shared`` images."""
    if writer := get_writable_formats().get(name):
        files = writer.write({UNSPLIT: images}, CLASSES)
        link = root / writer.get_image_directory(UNSPLIT)
    else:
        files, link = GENERATORS[name](images), root / "images"
    link.parent.mkdir(parents=True)
    link.symlink_to(shared)
    for file, text in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(text.encode())


def time_python(*arguments: str | Path) -> tuple[list[str], str]:
    """Return the seconds and peak gigabytes of a new interpreter as two cells, and its output."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {arguments[0]} failed on {arguments[-1]}")
    return [f"{time.perf_counter() - start:.1f}", f"{usage.ru_maxrss / 2**20:.2f}"], output


def main() -> None:
    names = [*get_writable_formats(), *GENERATORS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--formats", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    rows = [["Format", "Boxes", "`check`, s", "GB", "First iteration, s", "GB"]]
    with tempfile.TemporaryDirectory() as temporary:
        (shared := Path(temporary, "images")).mkdir()
        with multiprocessing.Pool() as pool:
            images = pool.map(partial(write_scene, shared), range(args.images))
        box_count = sum(len(image.boxes) for image in images)
        for name in args.formats:
            root = Path(temporary, name)
            write_labels(name, images, root, shared)
            check_cells, output = time_python("-m", "mmsan", "check", "--json", root)
            report = json.loads(output)
            if (report["format"], report["images"], report["boxes"]) != (
                name,
                args.images,
                box_count,
            ):
                raise SystemExit(f"The {name} data was misread: {report}")
            training_cells, _ = time_python("-c", TRAINING_PROGRAM, root, f"{root}-run")
            rows.append([name, f"{box_count:,}", *check_cells, *training_cells])
            print(*rows[-1], file=sys.stderr)
    print(f"{args.images:,} images of {WIDTH}x{HEIGHT}, {os.cpu_count()} cores\n")
    print(format_markdown_table(rows), end="")


if __name__ == "__main__":
    main()
