"""The result of the Python API: mmdet's ``DetDataSample``, with drawing and serialization."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import mmsan.compat  # noqa: F401

# isort: split
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.datasets.images import read_image
from mmsan.inference.detector import Prediction, convert_to_detections, describe_image
from mmsan.inference.selection import Selection
from mmsan.structures.detections import ImageDetections
from mmsan.visualization.boxes import plot_detections, save_visualization


@dataclass(frozen=True)
class _Display:
    """A data field, which ``.cpu()`` and ``.numpy()`` pass on without copying or converting it.

    An image file is referred to by its path, so that a long list of results holds no pixels.
    """

    image: np.ndarray | Path = field(repr=False)
    classes: Sequence[str] = field(repr=False)
    thresholds: Sequence[float] = field(repr=False)


class DetectionResult(DetDataSample):
    """The detections of one image, in ``pred_instances``.

    A frame of a video also has ``frame_index`` and ``timestamp`` (seconds). The methods show the
    detections that reach the call's ``threshold``, or else the detector's ``thresholds``.
    """

    @property
    def image(self) -> np.ndarray:
        """The input as (H, W, 3) BGR uint8. An image file is read again."""
        image = self.display.image
        return read_image(image) if isinstance(image, Path) else image

    def plot(self) -> np.ndarray:
        """Return a copy of the image with the boxes drawn, as (H, W, 3) BGR uint8."""
        return plot_detections(self.image, self._select_displayed(), self.display.classes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result of ``plot`` as JPEG or PNG.

        Raises:
            UserError: ``path`` has another suffix, or is an image that mmsan did not write.
        """
        save_visualization(convert_to_pil(self.plot()), Path(path))

    def to_json(self) -> str:
        """Return a JSON list of objects with ``name``, ``label``, ``score`` and ``box``."""
        detections = self._select_displayed()
        boxes = detections.boxes.astype(np.float64).round(2).tolist()
        rows = zip(detections.labels.tolist(), detections.scores.tolist(), boxes, strict=True)
        return json.dumps(
            [
                {"name": self.display.classes[label], "label": label, "score": score, "box": box}
                for label, score, box in rows
            ],
            ensure_ascii=False,
        )

    def _select_displayed(self) -> ImageDetections:
        return convert_to_detections(self, "").filter_by_threshold(self.display.thresholds)


def create_result(
    prediction: Prediction, classes: Sequence[str], selection: Selection
) -> DetectionResult:
    """Wrap the selected detections. A PyTorch model's other outputs and its device are kept."""
    frame, detections, sample = prediction
    result = DetectionResult(metainfo=describe_image(frame) | frame.describe_position())
    if sample is None:
        instances = InstanceData(
            bboxes=torch.tensor(detections.boxes),
            scores=torch.tensor(detections.scores),
            labels=torch.tensor(detections.labels),
        )
    else:
        result.update(sample)
        instances = sample.pred_instances
    min_scores = instances.scores.new_tensor(selection.min_scores)
    result.pred_instances = instances[instances.scores >= min_scores[instances.labels]]
    path = frame.source.path if frame.source and frame.number is None else None
    image = path.absolute() if path else frame.pixels
    result.display = _Display(image, classes, selection.display_scores)
    return result
