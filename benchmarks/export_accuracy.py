"""Compares the mAP of a model's exports with PyTorch's, and prints docs/export.md's table."""

import argparse
from pathlib import Path

import mmsan
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.protocols import evaluate_detections
from mmsan.inference.sources import read_inputs
from mmsan.structures.ground_truth import build_ground_truths
from mmsan.utils.progress import create_progress_bar
from mmsan.utils.sampling import sample_subset
from mmsan.utils.tables import format_markdown_table

METRICS = {"voc07": "VOC07 mAP", "coco": "COCO AP"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset")
    parser.add_argument("models", nargs="+", help="checkpoints or ONNX files, the reference first")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=500, help="size of a seeded random subset")
    args = parser.parse_args()

    annotations = read_splits(args.data, [args.split])
    indices = sample_subset(range(len(annotations.images)), args.images)
    results = []
    for model in args.models:
        detector = mmsan.load(model, "cpu")
        all_ground_truths = build_ground_truths(annotations, detector.classes)
        ground_truths, detections = [all_ground_truths[index] for index in indices], []
        frames = read_inputs([annotations.images[index].path for index in indices])
        with create_progress_bar(Path(model).name, len(indices), "image") as bar:
            for prediction in detector.predict(frames):
                detections.append(prediction.detections)
                bar.update()
        results.append(
            [
                100 * evaluate_detections(ground_truths, detections, detector.classes, name)["mAP"]
                for name in METRICS
            ]
        )
    rows = [
        [
            Path(model).name,
            *(f"{x:.2f} ({x - y:+.2f})" for x, y in zip(row, results[0], strict=True)),
        ]
        for model, row in zip(args.models, results, strict=True)
    ]
    print(format_markdown_table([[f"{len(indices)} images", *METRICS.values()], *rows]))


if __name__ == "__main__":
    main()
