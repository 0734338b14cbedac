"""Running a detector over images, directories, videos and streams, and writing the results."""

import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsan.datasets.video import estimate_frame_count
from mmsan.inference.detector import ClassNames, Detector, Prediction
from mmsan.inference.outputs import OutputOptions, OutputWriter
from mmsan.inference.selection import Selection
from mmsan.inference.sources import Frame, find_sources, read_source, require_frame_stride
from mmsan.utils.errors import UserError
from mmsan.utils.progress import create_progress_bar

Inputs = str | Path | int | Sequence[str | Path | int]

# Every detection of an hour of video would take gigabytes.
_MIN_VIDEO_SCORE = 0.05


class DetectResult(NamedTuple):
    """The summary of a run.

    Attributes:
        images: The number of images and frames that were processed.
        boxes: The number of detections at or above the threshold.
        failures: A message for each input that could not be read completely.
        drawn: ``boxes`` by class name, the most frequent first.
    """

    images: int
    boxes: int
    failures: list[str]
    drawn: dict[str, int]


def detect_files(
    detector: Detector,
    inputs: Inputs,
    out: str | Path,
    classes: ClassNames = None,
    frame_stride: int = 1,
    save_images: bool = True,
    label_format: str = "coco",
) -> DetectResult:
    """Write ``detections.json``, and a visualization of each image or video.

    The detector's ``thresholds`` determine what is drawn and labeled. An interrupted run keeps its
    finished results.

    Args:
        detector: From ``mmsan.load``.
        inputs: Images, videos, and directories of them; or one stream URL or camera index.
        out: The output directory.
        classes: The names or indices of the classes that are kept. By default, all.
        frame_stride: Process only every n-th frame of a video.
        save_images: Write visualizations and annotated videos.
        label_format: ``"yolo"``, ``"voc"`` or ``"csv"`` also writes labels in that format.

    Returns:
        The counts, and the inputs that were unreadable. Those do not stop the run.

    Raises:
        UserError: An input is missing, an option is invalid, or a file would be overwritten.
        OSError: An output could not be written.
    """
    return DetectionJob(inputs, out, frame_stride, save_images, label_format).run(detector, classes)


class DetectionJob:
    """The arguments of ``detect_files``, validated before any model is loaded."""

    def __init__(
        self,
        inputs: Inputs,
        out: str | Path,
        frame_stride: int,
        save_images: bool,
        label_format: str,
    ) -> None:
        require_frame_stride(frame_stride)
        self._frame_stride = frame_stride
        self._output = OutputOptions(Path(os.path.abspath(out)), save_images, label_format)
        locations = [inputs] if isinstance(inputs, str | os.PathLike | int) else list(inputs)
        self._sources = find_sources(locations, self._output.is_earlier_output)
        self._output.require_writable(self._sources)
        self._is_live = self._sources[0].path is None

    def run(self, detector: Detector, classes: ClassNames = None) -> DetectResult:
        """Decode, detect and write in three threads, with a bounded queue between each pair."""
        selection = detector.resolve_selection(classes=classes)
        failures: list[str] = []
        frames = self._read_frames(failures)
        # A live frame is requested only when the model is ready for it, so that it is the newest.
        with closing(frames if self._is_live else _prefetch_frames(frames)) as queued_frames:
            image_count, counts = self._write_results(
                detector.predict(queued_frames), detector, selection
            )
        return DetectResult(image_count, counts.total(), failures, dict(counts.most_common()))

    def _write_results(
        self, predictions: Iterable[Prediction], detector: Detector, selection: Selection
    ) -> tuple[int, Counter[str]]:
        video_scores = np.minimum(selection.display_scores, _MIN_VIDEO_SCORE)
        video_scores = np.maximum(video_scores, selection.min_scores).tolist()
        image_count, counts = 0, Counter[str]()
        pending: deque[Future] = deque()
        # Signals interrupt only the main thread, so they never leave a write unfinished.
        with (
            closing(OutputWriter(self._output, detector.classes)) as writer,
            ThreadPoolExecutor(1) as executor,
            create_progress_bar("detect", self._estimate_total(), "image", keep=False) as progress,
        ):
            for frame, detections, _ in predictions:
                min_scores = selection.min_scores if frame.video_frame is None else video_scores
                stored = detections.filter_by_threshold(min_scores)
                displayed = stored.filter_by_threshold(selection.display_scores)
                pending.append(executor.submit(writer.append, frame, stored, displayed))
                while len(pending) > detector.batch_size:
                    pending.popleft().result()
                image_count += 1
                counts.update(detector.classes[label] for label in displayed.labels)
                progress.update()
            for future in pending:
                future.result()
        return image_count, counts

    def _read_frames(self, failures: list[str]) -> Generator[Frame, None, None]:
        for source in self._sources:
            try:
                yield from read_source(source, self._frame_stride)
            except UserError as error:
                failures.append(str(error))

    def _estimate_total(self) -> int | None:
        if self._is_live:
            return None
        return sum(
            len(range(0, estimate_frame_count(source.path), self._frame_stride))
            if source.path and source.is_video
            else 1
            for source in self._sources
        )


def _prefetch_frames(frames: Iterator[Frame]) -> Generator[Frame, None, None]:
    """Decode the next frame in another thread while the current one is in use."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, frames, None)
        while (frame := future.result()) is not None:
            future = executor.submit(next, frames, None)
            yield frame
