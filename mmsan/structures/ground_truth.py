"""The ground truth of one image, in the form that every evaluation protocol takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmsan.structures.annotations import Annotations
from mmsan.structures.boxes import compute_areas


class GroundTruth(NamedTuple):
    """The n objects of one image.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in the original image's pixels.
        labels: (n,) class indices.
        ignore: (n,) true for difficult objects and crowd regions, which are never false negatives.
        crowd: (n,) true for crowd regions.
        areas: (n,) in pixels: the annotated area if there is one, otherwise that of the box.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignore: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray


def build_ground_truths(annotations: Annotations, classes: Sequence[str]) -> list[GroundTruth]:
    """Return the ground truth of each image, with labels that index ``classes``.

    Raises:
        UserError: An object's class is not in ``classes``.
    """
    annotations = annotations.expand_ignore_regions(classes)
    return [
        GroundTruth(
            image.boxes, np.array(labels, dtype=int), image.ignore, image.crowd, image.areas
        )
        for image, labels in zip(annotations.images, annotations.get_labels(classes), strict=True)
    ]


def extract_ground_truth(sample: Mapping[str, Any]) -> GroundTruth:
    """Read the ground truth from a data sample, as an mmengine metric receives it.

    Only the ``instances`` of ``DetectionDataset`` have crowd flags and annotated areas.
    """
    if "instances" in sample:
        instances = sample["instances"]
    else:
        instances = [
            {"bbox": box, "bbox_label": label, "ignore_flag": key == "ignored_instances"}
            for key in ("gt_instances", "ignored_instances")
            for box, label in zip(
                sample[key]["bboxes"].cpu().numpy().tolist(),
                sample[key]["labels"].tolist(),
                strict=True,
            )
        ]
    boxes = np.array([row["bbox"] for row in instances], dtype=np.float32).reshape(-1, 4)
    box_areas = compute_areas(boxes)
    return GroundTruth(
        boxes,
        np.array([row["bbox_label"] for row in instances], dtype=int),
        np.array([row["ignore_flag"] for row in instances], dtype=bool),
        np.array([row.get("crowd", False) for row in instances], dtype=bool),
        np.array([row.get("area", area) for row, area in zip(instances, box_areas, strict=True)]),
    )
