"""The output directory of ``mmsan detect``: which files it gets, and which may be replaced."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mmsan.datasets.discovery import DETECTIONS_FILE
from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.datasets.video import is_video
from mmsan.evaluation.detections_file import DetectionsWriter, require_replaceable
from mmsan.inference.label_writer import LABEL_DIRECTORY, LabelWriter, require_replaceable_labels
from mmsan.inference.sources import Frame, Source
from mmsan.inference.video_writer import VideoWriter, get_video_path, is_annotated_video
from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError
from mmsan.visualization.boxes import (
    get_visualization_path,
    is_visualization,
    plot_detections,
    save_visualization,
)

FORMATS = ("coco", "yolo", "voc", "csv")


@dataclass(frozen=True)
class OutputOptions:
    """What a run writes.

    Attributes:
        directory: An absolute path.
        save_images: Write visualizations and annotated videos.
        label_format: One of ``FORMATS``. ``detections.json`` is written in any case.
    """

    directory: Path
    save_images: bool
    label_format: str

    def is_earlier_output(self, path: Path) -> bool:
        """Return whether ``path`` is an image or a video that mmsan wrote in the directory."""
        return path.is_relative_to(self.directory) and _has_signature(path)

    def require_writable(self, sources: Sequence[Source]) -> None:
        """Raise ``UserError`` if a run would overwrite an input, a user's file or its own file."""
        if self.label_format not in FORMATS:
            raise UserError(
                f"format must be one of {', '.join(FORMATS)}, got {self.label_format!r}."
            )
        existing = next(filter(Path.exists, [self.directory, *self.directory.parents]))
        if not existing.is_dir():
            raise UserError(f"--out: {existing} is not a directory.")
        require_replaceable(self.directory / DETECTIONS_FILE)
        if self.label_format != "coco":
            require_replaceable_labels(self.directory, self.label_format, sources)
        if self.save_images:
            self._require_replaceable_visualizations(sources)

    def _require_replaceable_visualizations(self, sources: Sequence[Source]) -> None:
        input_paths = {source.path for source in sources}
        owners: dict[Path, str] = {}
        for source in sources:
            get_path = get_video_path if source.is_video else get_visualization_path
            path = get_path(self.directory, source.name)
            if path in input_paths or (path.exists() and not _has_signature(path)):
                raise UserError(f"A visualization would overwrite {path}. Choose another --out.")
            if path in owners:
                raise UserError(f"{owners[path]} and {source.name} would share the file {path}.")
            owners[path] = source.name


class OutputWriter:
    """Writes each frame's results as they arrive. ``close`` completes the files."""

    def __init__(self, options: OutputOptions, classes: Sequence[str]) -> None:
        self._options, self._classes = options, classes
        options.directory.mkdir(parents=True, exist_ok=True)
        self._detections = DetectionsWriter(options.directory / DETECTIONS_FILE, classes)
        self._labels = None
        if options.label_format != "coco":
            self._labels = LabelWriter(options.directory, options.label_format, classes)
        self._video: VideoWriter | None = None
        self._video_source: Source | None = None

    def append(self, frame: Frame, stored: ImageDetections, displayed: ImageDetections) -> None:
        """Write ``stored`` to ``detections.json``, and ``displayed`` to the other files."""
        assert frame.source is not None
        position = frame.describe_position()
        self._detections.append(stored, position and {"source": frame.source.name, **position})
        if self._labels is not None:
            self._labels.append(displayed)
        if self._options.save_images:
            self._save_images(frame, frame.source, displayed)

    def close(self) -> None:
        """Complete every file, even if completing another one fails."""
        with ExitStack() as stack:
            stack.callback(self._close_video)
            if self._labels is not None:
                stack.callback(self._labels.close)
            self._detections.close()

    def _save_images(self, frame: Frame, source: Source, displayed: ImageDetections) -> None:
        directory = self._options.directory
        if frame.number is not None and self._options.label_format in ("yolo", "voc"):
            # A labeling tool needs a frame as an image file, without boxes.
            path = directory / LABEL_DIRECTORY / frame.file_name
            save_visualization(convert_to_pil(frame.pixels), path)
        pixels = plot_detections(frame.pixels, displayed, self._classes)
        if source != self._video_source:
            self._close_video()
        if frame.video_frame is None:
            path = get_visualization_path(directory, frame.file_name)
            save_visualization(convert_to_pil(pixels), path)
            return
        if self._video is None:
            self._video = VideoWriter(get_video_path(directory, source.name), frame.video_frame)
            self._video_source = source
        self._video.write(pixels, frame.video_frame.timestamp)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video is not None:
            video.close()


def _has_signature(path: Path) -> bool:
    return is_annotated_video(path) if is_video(path) else is_visualization(path)
