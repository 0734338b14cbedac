"""A trained model, ready to be called on images and videos."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from mmsan.inference.selection import Selection, create_selection
from mmsan.inference.sources import Frame, ImageInput, read_inputs, read_single_image
from mmsan.inference.tiling import detect_in_tiles
from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

    from mmsan.inference.result import DetectionResult

ClassNames = str | Iterable[str | int] | None


class Prediction(NamedTuple):
    """A frame and its detections. ``sample`` is a PyTorch model's output for a whole frame."""

    frame: Frame
    detections: ImageDetections
    sample: DetDataSample | None = None


class Detector:
    """A model with its preprocessing and class names, as ``mmsan.load`` returns it.

    Attributes:
        model: A PyTorch detector with mmdet's ``test_step``, or an exported graph whose ``run``
            maps a BGR array to boxes, scores and labels.
        classes: The class names, in label order.
        steps: The configs of the test pipeline's transforms, after the image is loaded.
        thresholds: For each class, the lowest score that is drawn.
        batch_size: The maximum number of consecutive images of one size that run together.
        tile: If set, a larger image is processed in overlapping tiles with this side in pixels.
        max_score: The upper bound of the scores.
    """

    def __init__(
        self,
        model: Any,
        classes: Sequence[str],
        steps: list[dict],
        thresholds: Sequence[float],
        batch_size: int = 1,
    ) -> None:
        self.model, self.classes, self.thresholds = model, tuple(classes), tuple(thresholds)
        self.steps, self.batch_size = steps, batch_size
        self.tile: int | None = None
        self.max_score = math.inf

    @overload
    def __call__(
        self, images: ImageInput, threshold: float | None = None, classes: ClassNames = None
    ) -> DetectionResult: ...
    @overload
    def __call__(
        self, images: list | tuple, threshold: float | None = None, classes: ClassNames = None
    ) -> list[DetectionResult]: ...
    def __call__(
        self, images: Any, threshold: float | None = None, classes: ClassNames = None
    ) -> DetectionResult | list[DetectionResult]:
        """Detect objects in one image, or in each image of a list.

        Args:
            images: A path, a PIL image, or a gray, BGR or BGRA array; or a list of those.
            threshold: The lowest score that is returned. By default, every detection is.
            classes: The names or indices of the classes that are returned. By default, all.

        Returns:
            A ``DetDataSample`` for each image. Its ``pred_instances`` has ``bboxes`` (x1, y1, x2,
            y2 in the upright image's pixels), ``scores`` and ``labels``, by descending score.

        Raises:
            UserError: An input is not one readable image, or an option is invalid.
        """
        selection = self.resolve_selection(threshold, classes)
        if isinstance(images, list | tuple):
            return list(self._create_results(map(read_single_image, images), selection))
        return next(self._create_results([read_single_image(images)], selection))

    def stream(
        self,
        images: ImageInput | int | Iterable[ImageInput],
        threshold: float | None = None,
        classes: ClassNames = None,
        frame_stride: int = 1,
    ) -> Iterator[DetectionResult]:
        """Yield results in order, with at most one batch of images in memory.

        Args:
            images: An image, a video, a directory, a stream URL, a camera index, or an iterable
                of paths and images. A camera or a live stream drops frames instead of lagging.
            threshold: As in ``__call__``.
            classes: As in ``__call__``.
            frame_stride: Process only every n-th frame of a video.

        Raises:
            UserError: An input is unreadable, or an option is invalid.
        """
        selection = self.resolve_selection(threshold, classes)
        return self._create_results(read_inputs(images, frame_stride), selection)

    def resolve_selection(
        self, threshold: float | None = None, classes: ClassNames = None
    ) -> Selection:
        """Validate the options of one call, and return the score thresholds that they imply."""
        return create_selection(self.classes, self.thresholds, self.max_score, threshold, classes)

    def predict(self, frames: Iterable[Frame]) -> Iterator[Prediction]:
        """Yield every detection of each frame as NumPy arrays, in order."""
        for batch in _create_batches(frames, self.batch_size):
            if self.tile is None or max(batch[0].pixels.shape[:2]) <= self.tile:
                yield from self._predict_batch(batch)
                continue
            for frame in batch:
                detections = detect_in_tiles(self._detect_tiles, frame.pixels, self.tile)
                yield Prediction(frame, detections._replace(file_name=frame.file_name))

    def prepare(self, image: ImageInput) -> dict[str, list]:
        """Return a batch of this one image, as the model's ``test_step`` takes it."""
        return self._collate([read_single_image(image)])

    def rescale(self, factor: float) -> Detector:
        """Return a detector that shares the model, and resizes to ``factor`` times the size.

        Raises:
            UserError: The pipeline has no ``Resize`` step.
        """
        return self._replace_scale(lambda scale, _: scale * factor)

    def resize(self, image_size: int) -> Detector:
        """Like ``rescale``, but resize every image's long side to ``image_size`` pixels."""
        return self._replace_scale(
            lambda scale, keep_ratio: scale * image_size / (scale if keep_ratio else scale.max())
        )

    def _replace_scale(self, compute_scale: Callable[[np.ndarray, bool], np.ndarray]) -> Detector:
        resize = None
        if self.steps:
            from mmsan.datasets.object_sizes import find_resize_transform

            resize = find_resize_transform(self.steps)
        if resize is None:
            raise UserError(
                "The image size cannot be changed: the model is exported, or its test pipeline "
                "has no Resize step."
            )
        scale = compute_scale(np.broadcast_to(resize["scale"], 2), resize.get("keep_ratio", False))
        new_resize = {**resize, "scale": tuple(map(round, scale.tolist()))}
        detector = copy.copy(self)
        detector.steps = [new_resize if step is resize else step for step in self.steps]
        vars(detector).pop("_pipeline", None)
        return detector

    def _create_results(
        self, frames: Iterable[Frame], selection: Selection
    ) -> Iterator[DetectionResult]:
        from mmsan.inference.result import create_result

        for prediction in self.predict(frames):
            yield create_result(prediction, self.classes, selection)

    def _detect_tiles(self, tiles: Iterable[np.ndarray]) -> Iterator[ImageDetections]:
        for batch in _create_batches(map(Frame, tiles), self.batch_size):
            yield from (prediction.detections for prediction in self._predict_batch(batch))

    def _predict_batch(self, batch: list[Frame]) -> Iterator[Prediction]:
        if not hasattr(self.model, "test_step"):
            for frame in batch:
                height, width, _ = frame.pixels.shape
                arrays = map(np.asarray, self.model.run(frame.pixels))
                yield Prediction(frame, ImageDetections(frame.file_name, width, height, *arrays))
            return
        import torch

        with torch.no_grad():
            samples = self.model.test_step(self._collate(batch))
        for frame, sample in zip(batch, samples, strict=True):
            yield Prediction(frame, convert_to_detections(sample, frame.file_name), sample)

    def _collate(self, batch: list[Frame]) -> dict[str, list]:
        items = [self._pipeline({"img": frame.pixels, **describe_image(frame)}) for frame in batch]
        return {key: [item[key] for item in items] for key in items[0]}

    @functools.cached_property
    def _pipeline(self) -> Callable[[dict], dict]:
        from mmcv.transforms import Compose
        from mmengine.registry import DefaultScope

        with DefaultScope.overwrite_default_scope("mmdet"):
            return Compose(self.steps)


def convert_to_detections(result: DetDataSample, name: str) -> ImageDetections:
    """Return a result's ``pred_instances`` as NumPy arrays, for the image file ``name``."""
    import torch

    instances, (height, width) = result.pred_instances, result.ori_shape
    columns = (instances.bboxes, instances.scores, instances.labels)
    return ImageDetections(
        name, width, height, *(torch.as_tensor(x).cpu().numpy() for x in columns)
    )


def describe_image(frame: Frame) -> dict[str, Any]:
    """Return the metadata that mmcv's ``LoadImageFromFile`` would provide."""
    path, shape = frame.source and frame.source.path, frame.pixels.shape[:2]
    return {"img_path": path and str(path), "img_shape": shape, "ori_shape": shape}


def _create_batches(frames: Iterable[Frame], batch_size: int) -> Iterator[list[Frame]]:
    """Never mix sizes, since padding would make a result depend on the other images."""
    for (_, is_live), group in itertools.groupby(frames, lambda x: (x.pixels.shape, x.is_live)):
        while True:
            batch: list[Frame] = []
            try:
                batch.extend(itertools.islice(group, 1 if is_live else batch_size))  # noqa: B031
            except UserError:  # The frames that precede an unreadable input still get results.
                yield from filter(None, [batch])
                raise
            if not batch:
                break
            yield batch
