"""Accuracy of ``--tile`` on mosaics of VOC 2007 test images, for small and large objects.

python benchmarks/tiling.py VOCdevkit/VOC2007 [--model rfcn-san-voc] [--mosaics 18]

A mosaic has 3x3 cells of 500x375 pixels. One image in it covers 1, 4 or all 9 cells, and the
others one each, so objects range from a few pixels to several tiles.
"""

import argparse
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

import mmsan
from mmsan.datasets.images import read_image
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.voc import compute_class_aps, match_image
from mmsan.inference.sources import Frame
from mmsan.inference.tiling import detect_in_tiles
from mmsan.structures.boxes import compute_iou
from mmsan.structures.detections import ImageDetections

CELL_WIDTH, CELL_HEIGHT, GRID = 500, 375, 3
TILE = 500
THRESHOLD = 0.5


def generate_mosaics(voc: Path, classes: Sequence[str], count: int) -> Iterator[tuple]:
    """Yield pixels, and ground truth boxes, labels and difficult flags."""
    annotations = read_splits(voc, ["test"])
    samples = (
        (image, labels)
        for image, labels in zip(annotations.images, annotations.get_labels(classes), strict=True)
        if (image.width, image.height) == (CELL_WIDTH, CELL_HEIGHT)
    )
    for index in range(count):
        span = (1, 2, 2, 2, 3, 3)[index % 6]
        cells = [(x, y, 1) for y in range(GRID) for x in range(GRID) if max(x, y) >= span]
        mosaic = np.zeros((GRID * CELL_HEIGHT, GRID * CELL_WIDTH, 3), np.uint8)
        ground_truth = []
        for column, row, factor in [(0, 0, span), *cells]:
            image, labels = next(samples)
            pixels = cv2.resize(read_image(image.path), None, fx=factor, fy=factor)
            x, y = column * CELL_WIDTH, row * CELL_HEIGHT
            mosaic[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
            ground_truth.append((image.boxes * factor + [x, y, x, y], labels, image.ignore))
        yield mosaic, *map(np.concatenate, zip(*ground_truth, strict=True))


def count_outcomes(
    detections: ImageDetections, gt_boxes: np.ndarray, gt_labels: np.ndarray, ignore: np.ndarray
) -> dict[str, int]:
    """Count recalled objects by size, and detections that overlap no object of their class."""
    detections = detections.select(detections.scores >= THRESHOLD)
    is_match = compute_iou(detections.boxes, gt_boxes) > 0.5
    is_match &= detections.labels[:, None] == gt_labels
    is_recalled, is_false_positive = is_match.any(axis=0), ~is_match.any(axis=1)
    is_large = (gt_boxes[:, 2:] - gt_boxes[:, :2]).max(axis=1) > TILE / 2
    enclosed_counts = (compute_iou(gt_boxes, detections.boxes, crowd=True) > 0.7).sum(axis=0)
    masks = {
        "small recalled": is_recalled & ~is_large & ~ignore,
        "small": ~is_large & ~ignore,
        "large recalled": is_recalled & is_large & ~ignore,
        "large": is_large & ~ignore,
        "false positives": is_false_positive,
        "around several objects": is_false_positive & (enclosed_counts > 1),
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("voc", type=Path)
    parser.add_argument("--model", default="rfcn-san-voc")
    parser.add_argument("--mosaics", type=int, default=18)
    args = parser.parse_args()
    detector = mmsan.load(args.model, tile=0)
    cache: dict[str, ImageDetections] = {}  # The methods share most of their forward passes.
    pass_counts: Counter[str] = Counter()

    def detect_tiles(tiles: Iterable[np.ndarray]) -> Iterator[ImageDetections]:
        for tile in tiles:
            pass_counts[method] += 1
            if (key := hashlib.md5(tile).hexdigest()) not in cache:
                cache[key] = next(detector.predict([Frame(tile)])).detections
            yield cache[key]

    methods = {"no tiling": (GRID * CELL_WIDTH, False), "NMS only": (TILE, False)}
    methods["verified"] = (TILE, True)
    for method, (size, verify) in methods.items():
        matches, counts = [], Counter[str]()
        for pixels, *ground_truth in generate_mosaics(args.voc, detector.classes, args.mosaics):
            detections = detect_in_tiles(detect_tiles, pixels, size, verify)
            columns = (detections.boxes, detections.scores, detections.labels)
            matches.append(match_image(*columns, *ground_truth))
            counts.update(count_outcomes(detections, *ground_truth))
        mean_ap = 100 * np.nanmean(list(compute_class_aps(matches, "voc12").values()))
        print(f"{method}: mAP {mean_ap:.1f}, forward passes {pass_counts[method]}, {dict(counts)}")


if __name__ == "__main__":
    main()
