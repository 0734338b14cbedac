"""The distance of objects' features from those at the reference size (Eq. 3 and 4, Fig. 7)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmsan.inference.detector import Detector
from mmsan.models.san.analysis.scales import list_object_classes
from mmsan.models.san.detector import SANDetector
from mmsan.models.san.roi_head import SANRoIHead
from mmsan.structures.annotations import Annotations
from mmsan.structures.boxes import compute_sizes
from mmsan.utils.progress import create_progress_bar

_PATCH_BATCH_SIZE = 16
_SIZE_BOUNDS = 2 ** np.arange(0, 16, 0.5)


def has_san(model: object) -> bool:
    """Return whether ``model`` has SAN's branches and can encode patches."""
    return isinstance(model, SANDetector) and isinstance(model.roi_head, SANRoIHead)


def compute_dataset_rmse(detector: Detector, annotations: Annotations) -> dict[str, Any]:
    """Measure the RMSE of every object that is not ignored.

    Args:
        detector: Its model must satisfy ``has_san``.
        annotations: The images. They must contain at least one such object.

    Returns:
        The result of ``summarize_rmse``, with SAN's ``partitions`` and ``reference_size``.
    """
    model, rows = detector.model, []
    with create_progress_bar("rmse", len(annotations.images), "image", keep=False) as progress_bar:
        for image in annotations.images:
            if not image.ignore.all():
                batch = model.data_preprocessor(detector.prepare(image.path))
                scale_factors = np.tile(batch["data_samples"][0].get("scale_factor", (1, 1)), 2)
                boxes = image.boxes[~image.ignore] * scale_factors
                rows.append(compute_box_rmse(model, batch["inputs"], boxes))
            progress_bar.update()
    return {
        "partitions": model.roi_head.partitions,
        "reference_size": model.roi_head.reference_size,
        **summarize_rmse(np.concatenate(rows), list_object_classes(annotations)),
    }


@torch.no_grad()
def compute_box_rmse(model: SANDetector, image: Tensor, boxes: np.ndarray) -> np.ndarray:
    """Compare each box's mean features with those of its patch at the reference size.

    Args:
        model: A detector with SAN, in evaluation mode.
        image: (1, 3, H, W), resized and preprocessed.
        boxes: (n, 4) in that image's pixels.

    Returns:
        (n, 3): the size of each box, and its RMSE before and after its branch.
    """
    head, feature_maps, errors = model.roi_head, model.extract_feat(image), []
    size = head.reference_size
    for rois in F.pad(image.new_tensor(boxes), (1, 0)).split(_PATCH_BATCH_SIZE):
        targets = head.average_patch_features(model.encode_patches(image, rois, size), size)
        pooled = head.pool_roi_features(feature_maps, rois)
        before, after = pooled.mean(dim=(2, 3)), head.apply_branches(pooled, rois)
        residuals = torch.stack([before, after], dim=1) - targets[:, None]
        errors.append(residuals.square().mean(dim=2).sqrt())  # Eq. 3 and Eq. 4.
    return np.column_stack([compute_sizes(boxes), torch.cat(errors).cpu().numpy()])


def summarize_rmse(rows: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """Average the rows of ``compute_box_rmse``, given the class name of each.

    Returns:
        The number of ``objects`` and the mean RMSE ``before`` and ``after`` the branch: for
        ``all``, ``by_class``, and ``by_size`` in half octaves bounded by ``from`` and ``to``.
    """

    def average_rows(mask: np.ndarray) -> dict[str, float]:
        before, after = rows[mask, 1:].mean(axis=0).tolist()
        return {"objects": int(mask.sum()), "before": before, "after": after}

    names, bounds = np.array(class_names), _SIZE_BOUNDS.tolist()
    bins = np.digitize(rows[:, 0].clip(1, bounds[-2]), bounds)
    return {
        "all": average_rows(np.ones(len(rows), dtype=bool)),
        "by_class": {name: average_rows(names == name) for name in sorted(set(class_names))},
        "by_size": [
            {"from": bounds[index - 1], "to": bounds[index], **average_rows(bins == index)}
            for index in np.unique(bins)
        ],
    }


def tabulate_rmse(summaries: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Tabulate the result of ``summarize_rmse`` for each model's name."""
    rows = [["RMSE", "Before", "After", "Classes lowered"]]
    for name, summary in summaries.items():
        classes = summary["by_class"].values()
        lowered_count = sum(means["after"] < means["before"] for means in classes)
        overall = (f"{summary['all'][key]:.3f}" for key in ("before", "after"))
        rows.append([name, *overall, f"{lowered_count} of {len(classes)}"])
    return rows
