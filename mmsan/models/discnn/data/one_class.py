"""The base class of DisCNN's datasets, and the dataset for validation and testing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset

from mmsan.datasets.directory import SplitState
from mmsan.datasets.image_labels import Example, OneClassSplit, read_one_class
from mmsan.models.discnn.crops import resize_to_patch
from mmsan.structures.annotations import get_class_key
from mmsan.utils.sampling import sample_subset

MAX_LONG_SIDE = 640  # For training and calibration.


def read_downscaled(example: Example) -> np.ndarray:
    """Read an image as (H, W, 3) BGR uint8, with a long side of at most 640."""
    pixels = example.read_pixels()
    if max(pixels.shape) <= MAX_LONG_SIDE:
        return pixels
    return mmcv.imrescale(pixels, (MAX_LONG_SIDE, MAX_LONG_SIDE), interpolation="area")


class OneClassDataset(BaseDataset):
    """One split of the data under ``data_root``, as the images with and without one class.

    Args:
        split, positive, negatives, held_out, split_state: As in ``read_one_class``.
        **kwargs: Those of mmengine's ``BaseDataset``.
    """

    METAINFO = {"palette": "random"}  # noqa: RUF012

    def __init__(
        self,
        split: str,
        positive: str,
        negatives: Sequence[str] | None = None,
        held_out: float = 0.1,
        split_state: SplitState | None = None,
        **kwargs: Any,
    ) -> None:
        self.split, self.positive = split, str(positive)
        self.negatives, self.held_out = negatives, held_out
        self.split_state = split_state
        super().__init__(metainfo={"classes": [self.positive]}, serialize_data=False, **kwargs)

    def read_split(self) -> OneClassSplit:
        """Return the split's positive, negative and ignored images."""
        root = Path(self.data_root)
        return read_one_class(
            root, self.split, self.positive, self.negatives, self.held_out, self.split_state
        )

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """Return an entry without mmengine's deep copy, since nothing here modifies one."""
        return self.data_list[idx]

    def format_description(self, positive_count: int, negative_count: int) -> str:
        """Return the line that the training log shows for this split."""
        negative_classes = f" ({', '.join(self.negatives)})" if self.negatives else ""
        return (
            f"{self.split}: {positive_count} images with {self.positive}, "
            f"{negative_count} without{negative_classes}"
        )


@DATASETS.register_module()
class ScoredImages(OneClassDataset):
    """Images to evaluate on. Each sample has ``is_positive``, ``is_patch`` and ``has_boxes``.

    Args:
        centred: The images are object-centered, so each is scored as one patch, without sliding
            windows. This does not apply to test images that have ground-truth boxes.
        max_negatives: Use a seeded subset of the negative images.
        **kwargs: Those of ``OneClassDataset``.
    """

    def __init__(self, centred: bool, max_negatives: int | None = None, **kwargs: Any) -> None:
        self.is_centered, self.max_negatives = centred, max_negatives
        super().__init__(**kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        positives, negatives, ignored = self.read_split()
        negatives = sample_subset(negatives, self.max_negatives)
        self.description = self.format_description(len(positives), len(negatives))
        is_full_test_set = self.split == "test" and self.max_negatives is None
        groups = {True: positives, False: negatives, None: ignored if is_full_test_set else []}
        return [
            {"example": example, "is_positive": is_positive}
            for is_positive, examples in groups.items()
            for example in examples
        ]

    def prepare_data(self, idx: int) -> dict[str, Any]:
        entry = self.get_data_info(idx)
        example, instances = entry["example"], []
        has_boxes = (gt := example.ground_truth) is not None
        is_patch = self.is_centered and not has_boxes
        is_full_size = self.is_centered or self.split == "test"
        pixels = example.read_pixels() if is_full_size else read_downscaled(example)
        if has_boxes:
            instances = [
                {"bbox": box.tolist(), "bbox_label": 0, "ignore_flag": int(ignore)}
                for box, name, ignore in zip(gt.boxes, gt.names, gt.ignore, strict=True)
                if get_class_key(name) == get_class_key(self.positive)
            ]
        results = {"img_path": example.name, "ori_shape": pixels.shape[:2], "instances": instances}
        results["img"] = pixels = resize_to_patch(pixels) if is_patch else pixels
        results["img_shape"] = pixels.shape[:2]
        for transform in self.pipeline.transforms[1:]:  # The first would read the file.
            results = transform(results)
        results["data_samples"].set_metainfo(
            {"is_positive": entry["is_positive"], "is_patch": is_patch, "has_boxes": has_boxes}
        )
        return results
