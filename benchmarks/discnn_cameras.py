"""Prints a DisCNN's car AP on views that VOC has few of: gray, wide, filled and truncated.

The views are made from a seeded subset of the images with cars in VOC 2007 val. With --coco, the
images with cars of a COCO dataset are evaluated too. Every image has a car, so these APs do not
compare with those on a whole split.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import mmsan
from mmsan.datasets.images import read_image
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.voc import compute_class_aps, match_image
from mmsan.inference.detector import Detector
from mmsan.structures.annotations import ImageRecord
from mmsan.structures.boxes import compute_areas
from mmsan.utils.memory import keep_freed_memory
from mmsan.utils.sampling import sample_subset
from mmsan.utils.tables import format_markdown_table

MOSAIC_LENGTH, TRUNCATED_FRACTION = 3, 0.35


class View(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    ignore: np.ndarray


def read_views(root: Path, splits: list[str], count: int | None) -> list[View]:
    def read_view(image: ImageRecord) -> View:
        is_car = np.array(image.names) == "car"
        return View(read_image(image.path), image.boxes[is_car], image.ignore[is_car])

    images = [x for x in read_splits(root, splits).images if "car" in x.list_positive_names()]
    return list(map(read_view, sample_subset(images, count)))


def convert_to_gray(view: View) -> View:
    return view._replace(pixels=np.dstack([cv2.cvtColor(view.pixels, cv2.COLOR_BGR2GRAY)] * 3))


def get_largest_box(view: View) -> np.ndarray:
    return view.boxes[(compute_areas(view.boxes) * ~view.ignore).argmax()]


def crop_view(view: View, region: Sequence[float] | np.ndarray) -> View:
    """Cars of which less than half remains are ignored."""
    x1, y1, x2, y2 = map(int, region)
    boxes = view.boxes.clip((x1, y1) * 2, (x2, y2) * 2) - (x1, y1) * 2
    ignore = view.ignore | (compute_areas(boxes) < compute_areas(view.boxes) / 2)
    return View(view.pixels[y1:y2, x1:x2].copy(), boxes, ignore)


def fill_with_car(view: View) -> View:
    return crop_view(view, get_largest_box(view))


def truncate_car(view: View) -> View:
    (x1, _, x2, _), (height, width) = get_largest_box(view), view.pixels.shape[:2]
    return crop_view(view, (x1 + TRUNCATED_FRACTION * (x2 - x1), 0, width, height))


def iterate_mosaics(views: list[View]) -> Iterator[View]:
    """Yield rows of images, each resized to the first one's height."""
    for start in range(0, len(views), MOSAIC_LENGTH):
        row, images, boxes = views[start : start + MOSAIC_LENGTH], [], []
        for view in row:
            scale, x = len(row[0].pixels) / len(view.pixels), sum(part.shape[1] for part in images)
            size = round(view.pixels.shape[1] * scale), len(row[0].pixels)
            images.append(cv2.resize(view.pixels, size))
            boxes.append(view.boxes * scale + (x, 0, x, 0))
        yield View(np.hstack(images), np.vstack(boxes), np.hstack([view.ignore for view in row]))


def compute_ap(detector: Detector, views: Iterable[View]) -> float:
    matches = []
    for pixels, boxes, ignore in views:
        instances = detector(pixels).pred_instances.numpy()
        detections = instances.bboxes, instances.scores, instances.labels
        matches.append(match_image(*detections, boxes, np.zeros(len(boxes)), ignore))
    return compute_class_aps(matches, "voc12")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--voc", type=Path, default=Path("data/VOCdevkit/VOC2007"))
    parser.add_argument("--coco", type=Path)
    parser.add_argument("--images", type=int, default=48)
    args = parser.parse_args()
    keep_freed_memory()
    detector, views = mmsan.load(args.model), read_views(args.voc, ["val"], args.images)
    groups = {
        "Unchanged": views,
        "Gray": list(map(convert_to_gray, views)),
        "Three side by side": list(iterate_mosaics(views)),
        "Cropped to the largest car": list(map(fill_with_car, views)),
        "35% of that car cut off": list(map(truncate_car, views)),
    }
    if args.coco:
        groups["COCO"] = read_views(args.coco, ["train", "val"], None)
    table = [["View", "Images", "Car AP"]]
    for name, group in groups.items():
        table.append([name, str(len(group)), f"{100 * compute_ap(detector, group):.1f}"])
    print(format_markdown_table(table), end="")


if __name__ == "__main__":
    main()
