"""Ranks a DisCNN's detection settings by car AP on a seeded subset of VOC 2007 val.

Half of its images have cars. The network runs once, and its outputs are kept in --cache.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import mmsan
from mmsan.datasets.images import read_image
from mmsan.datasets.splits import read_splits
from mmsan.evaluation.voc import compute_class_aps, match_image
from mmsan.models.discnn.clustering import GreedyOverlap, LengthThreshold, LinkedCentres
from mmsan.models.discnn.detector import DisCNNDetector, scan_windows
from mmsan.models.discnn.metric import compute_corloc
from mmsan.structures.annotations import ImageRecord
from mmsan.utils.memory import keep_freed_memory
from mmsan.utils.progress import create_progress_bar
from mmsan.utils.sampling import sample_subset
from mmsan.utils.tables import format_markdown_table

# For each clustering stage: values of min_size, thresholds, its options, and the box stage's.
SEARCH_GRIDS = {
    LinkedCentres: (
        (64, 80, 112, 150),
        (6, 9, 12, 15, 18, 21),
        [{"reach": reach} for reach in (0.2, 0.35, 0.5, 1.0)],
        [{}],
    ),
    GreedyOverlap: (
        (70,),
        (3.5, 4.5),
        [{"iou": iou, "inside": inside} for iou in (0.35,) for inside in (0.6, 0.8, 2)],
        [{"iou": iou, "sharpness": sharpness} for iou in (0.3, 0.5) for sharpness in (0.5, 1.5)],
    ),
}


def read_validation_images(root: Path, count: int) -> list[ImageRecord]:
    images = read_splits(root, ["val"]).images
    positives = [image for image in images if "car" in image.list_positive_names()]
    negatives = [image for image in images if "car" not in image.names]
    return sample_subset(positives, count // 2) + sample_subset(negatives, count // 2)


@torch.no_grad()
def compute_window_outputs(model: DisCNNDetector, images: list[ImageRecord]) -> list[torch.Tensor]:
    """Return (W, 20) for each image: the windows, and the network's outputs."""
    results = []
    with create_progress_bar("score", len(images), "image") as bar:
        for image in images:
            tiles = scan_windows([model], model.windows, read_image(image.path))
            rows = [torch.hstack([boxes, outputs.cpu()]) for boxes, (outputs,) in tiles]
            results.append(torch.cat(rows))
            bar.update()
    return results


def compute_ap_and_corloc(
    model: DisCNNDetector, images: list[ImageRecord], positives: list[np.ndarray]
) -> tuple[float, float]:
    all_matches = []
    for image, windows in zip(images, positives, strict=True):
        detections = model.merge_windows(windows, (image.width, image.height))
        is_car = np.array(image.names) == "car"
        ground_truth = image.boxes[is_car], np.zeros(is_car.sum()), image.ignore[is_car]
        labels = np.zeros(len(detections))
        all_matches.append(match_image(detections[:, :4], detections[:, 4], labels, *ground_truth))
    corloc = compute_corloc([matches for matches in all_matches if len(matches.gt_labels)])
    return compute_class_aps(all_matches, "voc07")[0], corloc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, default=Path("data/VOCdevkit/VOC2007"))
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--cache", type=Path, required=True, help="a file for this model only")
    args = parser.parse_args()
    keep_freed_memory()
    model, images = mmsan.load(args.model).model, read_validation_images(args.data, args.images)
    min_sizes, thresholds, clustering_grid, box_grid = SEARCH_GRIDS[type(model.clustering)]
    model.windows = replace(model.windows, min_size=min(min_sizes))
    if not args.cache.exists():
        torch.save(compute_window_outputs(model, images), args.cache)
    window_outputs = torch.load(args.cache, weights_only=True)
    model.cpu().selector = LengthThreshold()
    results = []
    for min_size, threshold in itertools.product(min_sizes, thresholds):
        model.threshold.fill_(threshold)
        filtered = [rows[rows[:, 2] - rows[:, 0] > min_size] for rows in window_outputs]
        positives = [
            model.select_positive_windows(rows[:, :4], rows[:, 4:]).numpy() for rows in filtered
        ]
        for clustering_options, box_options in itertools.product(clustering_grid, box_grid):
            model.clustering = type(model.clustering)(**clustering_options)
            model.box_builder = type(model.box_builder)(**box_options)
            settings = list(map(str, (min_size, threshold, clustering_options, box_options)))
            results.append((*compute_ap_and_corloc(model, images, positives), settings))
    table = [["AP", "CorLoc", "min_size", "Threshold", "Clustering", "Box"]]
    for ap, corloc, settings in sorted(results, reverse=True):
        table.append([f"{100 * ap:.1f}", f"{100 * corloc:.1f}", *settings])
    print(format_markdown_table(table), end="")


if __name__ == "__main__":
    main()
