"""The detections of one image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ImageDetections(NamedTuple):
    """NumPy detections, with the name and size of their image.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in the original image's pixels.
        scores: (n,) confidence scores.
        labels: (n,) class indices.
    """

    file_name: str
    width: int
    height: int
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def filter_by_threshold(self, thresholds: Sequence[float]) -> "ImageDetections":
        """Return the detections whose score is at least ``thresholds[label]``."""
        return self.select(
            self.scores >= np.array(thresholds, dtype=self.scores.dtype)[self.labels]
        )

    def select(self, index: np.ndarray) -> "ImageDetections":
        """Return the detections that a boolean mask or an array of indices selects."""
        return self._replace(
            boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index]
        )
