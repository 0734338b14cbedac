"""Prints and plots a model's accuracy against its CPU latency, over --image-size.

Each size's test metrics are kept in --out and reused. So they can be computed on a GPU, and the
latency measured on another machine.
"""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from speed import time_workers

from mmsan import apis
from mmsan.datasets.splits import read_splits
from mmsan.utils.tables import format_markdown_table

METRICS = {
    "voc07/mAP": "VOC07 mAP",
    "coco/mAP": "COCO AP",
    "coco/AP small": "Small",
    "coco/AP medium": "Medium",
    "coco/AP large": "Large",
}
PRECISIONS = ("float32", "int8")


def evaluate_size(args: argparse.Namespace, size: int) -> dict[str, float]:
    path = args.out / f"test_{size}.json"
    if not path.exists():
        options = {"test_dataloader.dataset.pipeline.1.scale": (size, size)}
        path.write_text(json.dumps(apis.evaluate(args.model, data=args.data, options=options)))
    return json.loads(path.read_bytes())


def time_size(args: argparse.Namespace, size: int, image: Path) -> dict[str, float]:
    """Return the seconds from file to boxes of MMDetection and of each of ``PRECISIONS``."""
    export = args.out / f"int8_{size}.onnx"
    if not export.exists():
        apis.export(args.model, export, int8=True, data=args.data, image_size=size)
    jobs = {
        "MMDetection": ("upstream_jobs.prepare_detection", image, "cpu"),
        "float32": ("mmsan_jobs.prepare_detection", args.model, image, "cpu", size),
        "int8": ("mmsan_jobs.prepare_detection", export, image, "cpu"),
    }
    return time_workers({x: (sys.executable, False, *job) for x, job in jobs.items()}, args.rounds)


def plot_tradeoff(metrics: dict[int, dict], seconds: dict[int, dict], title: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(
        title=title, xlabel="file to boxes in float32, ms", ylabel="VOC07 mAP, %"
    )
    points = {x: (1000 * seconds[x]["float32"], 100 * metrics[x]["voc07/mAP"]) for x in metrics}
    axes.plot(*zip(*points.values(), strict=True), "o-")
    for size, point in points.items():
        axes.annotate(str(size), point, xytext=(5, -13), textcoords="offset points")
    axes.margins(0.12)
    axes.set_xlim(0)
    axes.grid(alpha=0.3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a dataset with a test split")
    parser.add_argument("--out", type=Path, required=True, help="for metrics, exports and the plot")
    parser.add_argument("model", help="a checkpoint or a pretrained model")
    parser.add_argument("--sizes", nargs="+", type=int, default=[280, 336, 392, 448, 560, 672])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    image = args.out / "image.jpg"
    Image.open(read_splits(args.data, ["test"]).images[0].path).resize((800, 600)).save(image)
    metrics = {size: evaluate_size(args, size) for size in args.sizes}
    seconds = {size: time_size(args, size, image) for size in args.sizes}
    rows = [
        [
            str(size),
            *(f"{100 * metrics[size][key]:.1f}" for key in METRICS),
            *(
                f"{1000 * times[x]:.0f} ({times['MMDetection'] / times[x]:.1f}x)"
                for x in PRECISIONS
            ),
        ]
        for size, times in seconds.items()
    ]
    header = ["`--image-size`", *METRICS.values(), *(f"{name}, ms" for name in PRECISIONS)]
    print(format_markdown_table([header, *rows]))
    title = f"{Path(args.model).stem} at each --image-size"
    plot_tradeoff(metrics, seconds, title).savefig(args.out / "image_sizes.png", dpi=100)


if __name__ == "__main__":
    main()
