"""The sizes of a dataset's objects (Fig. 6), and the partitions that they suggest for SAN."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsan.models.san.partitions import derive_sizes
from mmsan.structures.annotations import Annotations


def list_object_classes(annotations: Annotations) -> list[str]:
    """Return the class name of every object that is not ignored, image by image."""
    classes = annotations.classes
    return [
        classes[label]
        for image, labels in zip(annotations.images, annotations.get_labels(classes), strict=True)
        for label, ignore in zip(labels, image.ignore, strict=True)
        if not ignore
    ]


def summarize_sizes(sizes: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """Compute the statistics of object sizes.

    Args:
        sizes: (n,) sqrt(w * h) in the resized images, with n > 0.
        class_names: The class of each object.

    Returns:
        Statistics for ``all`` objects and ``by_class``, the ``median_of_classes``, and the
        ``suggested`` partitions and reference size.
    """
    names = np.array(class_names)
    by_class = {
        name: _compute_statistics(sizes[names == name]) for name in sorted(set(class_names))
    }
    return {
        "all": _compute_statistics(sizes),
        "median_of_classes": float(np.median([row["median"] for row in by_class.values()])),
        "by_class": by_class,
        "suggested": derive_sizes(sizes)._asdict(),
    }


def format_size_summary(summary: Mapping[str, Any], config: str | Path) -> str:
    """Describe the result of ``summarize_sizes`` for images that ``config`` has resized."""
    overall, suggested = summary["all"], summary["suggested"]
    first_quartile, third_quartile = overall["quartiles"]
    return (
        f"Size of {overall['objects']} objects at the input size of {config}: median "
        f"{overall['median']:.0f} pixels, quartiles {first_quartile:.0f} and "
        f"{third_quartile:.0f}.\nSuggested for SAN at that input size: "
        f"partitions={suggested['partitions']}, reference_size={suggested['reference_size']}."
    )


def _compute_statistics(sizes: np.ndarray) -> dict[str, Any]:
    first_quartile, median, third_quartile = np.percentile(sizes, [25, 50, 75]).tolist()
    return {
        "objects": len(sizes),
        "median": median,
        "mean": float(sizes.mean()),
        "std": float(sizes.std()),
        "quartiles": [first_quartile, third_quartile],
    }
