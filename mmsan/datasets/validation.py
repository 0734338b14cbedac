"""What a dataset contains and what is wrong with it, as training would read it."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.splits import find_split_overlaps, plan_splits, read_split
from mmsan.structures.annotations import Annotations, ImageRecord
from mmsan.structures.boxes import compute_areas

# COCO's upper limits, for the box's area in the original image.
_AREA_LIMITS = {"small": 32**2, "medium": 96**2, "large": np.inf}


def validate_directory(directory: DataDirectory) -> dict[str, Any]:
    """Read every split, and return the report that ``docs/data.md`` describes."""
    plan = plan_splits(directory)
    parts = {split: read_split(directory, split) for split in plan.values()}
    merged = Annotations()
    for part in (*parts.values(), find_split_overlaps(parts)):
        merged.extend(part)
    # The two parts of a held-out split carry the same errors.
    merged.errors = {kind: list(dict.fromkeys(cases)) for kind, cases in merged.errors.items()}
    if not merged.errors:
        used_paths = {image.path for image in merged.images}
        merged.extend(directory.report_unused(used_paths))
        if "train" in plan:
            _report_untrained_classes(parts[plan["train"]], merged)
        if not merged.classes:
            merged.report_error(
                "no objects", f"The annotations in {directory.root} have no objects."
            )
        for split, part in directory.read_unused_splits(used_paths).items():
            parts[split] = part
            merged.images += part.images
            for message in itertools.chain(*part.errors.values()):
                merged.report(f"errors in the unused split {split!r}", message)
    images = list({image.path: image for image in merged.images}.values())
    class_names, classes = merged.get_class_names(), merged.classes
    return {
        "format": directory.format.name,
        "format_description": directory.format.describe(),
        **_count_objects(images, class_names, classes),
        "splits": {
            split: _count_objects(part.images, class_names, classes)
            for split, part in parts.items()
        },
        "stages": plan,
        "problems": [
            {"kind": kind, "count": case_count, "example": example, "fatal": fatal}
            for kind, case_count, example, fatal in merged.list_problems()
        ],
    }


def _report_untrained_classes(training: Annotations, merged: Annotations) -> None:
    class_names = merged.get_class_names()
    trained = {class_names[name] for name in training.get_class_names()}
    for image in merged.images:
        for name in sorted({class_names[n] for n in image.names + image.image_labels} - trained):
            merged.report(f"images of the class {name!r}, which no training image has", image.path)


def _count_objects(
    images: list[ImageRecord], class_names: dict[str, str], classes: list[str]
) -> dict[str, Any]:
    counts = Counter(
        class_names[name] for image in images for name in image.names + image.image_labels
    )
    regions = [image.ignore_regions for image in images]
    boxes = np.concatenate([np.zeros((0, 4)), *(image.boxes for image in images), *regions])
    size_indices = np.searchsorted(list(_AREA_LIMITS.values()), compute_areas(boxes), "right")
    size_counts = np.bincount(size_indices, minlength=len(_AREA_LIMITS)).tolist()
    return {
        "images": len(images),
        "background": sum(not image.names + image.image_labels for image in images),
        "boxes": len(boxes),
        "ignored": sum(int(image.ignore.sum()) for image in images) + sum(map(len, regions)),
        "classes": {name: counts[name] for name in classes},
        "sizes": dict(zip(_AREA_LIMITS, size_counts, strict=True)),
    }
