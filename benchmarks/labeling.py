"""CorLoc, precision and recall of ``mmsan label``, against the boxes that it does not read.

    python benchmarks/labeling.py data/VOCdevkit/VOC2007 labels.json

If the JSON file does not exist, this first runs ``label`` on the data, and times it.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from mmsan.apis import label
from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.splits import get_pool_name, plan_splits
from mmsan.structures.annotations import ImageRecord
from mmsan.structures.boxes import compute_iou

IOU_THRESHOLD = 0.5


def count_matches(generated: ImageRecord, gt: ImageRecord, name: str) -> list[int]:
    """Return 1, whether the first box is correct, true positives, boxes, and objects.

    As in VOC's protocol, a box on a difficult object is neither a true nor a false positive.
    """
    is_class = np.array(gt.names) == name
    ious = compute_iou(generated.boxes[np.array(generated.names) == name], gt.boxes[is_class])
    is_difficult = gt.ignore[is_class]
    matches = ious.argmax(1)[ious.max(1) >= IOU_THRESHOLD]
    return [
        1,
        int(ious[0].max() >= IOU_THRESHOLD),
        len(set(matches[~is_difficult[matches]])),
        len(ious) - is_difficult[matches].sum(),
        (~is_difficult).sum(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a dataset with boxes")
    parser.add_argument("labels", type=Path, help="the output of mmsan label for it")
    args = parser.parse_args()
    if not args.labels.exists():
        start = time.perf_counter()
        label(args.data, args.labels)
        print(f"label took {time.perf_counter() - start:.0f} s\n")

    directory = DataDirectory(args.data.resolve(), need_images=False)
    splits = set(map(get_pool_name, plan_splits(directory).values()))
    gt_images = {image.path: image for split in splits for image in directory.read(split).images}
    counts = defaultdict(lambda: np.zeros(5, dtype=int))
    for image in DataDirectory(args.labels, need_images=False).read("all").images:
        for name in set(image.names):
            counts[name] += count_matches(image, gt_images[image.path], name)

    print("| Class | Images | CorLoc | Precision | Recall |\n|---|---|---|---|---|")
    rows = {
        name: [images, correct / images, true_positives / max(boxes, 1), true_positives / objects]
        for name, (images, correct, true_positives, boxes, objects) in sorted(counts.items())
    }
    for name, (images, *metrics) in [*rows.items(), ("mean", np.mean([*rows.values()], axis=0))]:
        print(f"| {name} | {images:.0f} |", *(f"{100 * metric:.1f} |" for metric in metrics))


if __name__ == "__main__":
    main()
