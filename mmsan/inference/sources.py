"""Turning paths, URLs, camera indices and in-memory images into frames."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from mmsan.datasets import image_decoder, streams
from mmsan.datasets.images import IMAGE_SUFFIXES, find_images, read_image_pages
from mmsan.datasets.pixels import convert_to_bgr, require_usable_size
from mmsan.datasets.video import VIDEO_SUFFIXES, VideoFrame, is_video, read_frames
from mmsan.utils.errors import UserError
from mmsan.utils.files import compute_relative_names

ImageInput = str | os.PathLike[str] | np.ndarray | Image.Image
FRAMES_SUFFIX = ".frames"


@dataclass(frozen=True)
class Source:
    """An image file, a video file, a stream or a camera.

    Attributes:
        name: A relative path that is unique in one run, and has no part of a URL.
        location: A file, a URL or a camera index.
    """

    name: str
    location: Path | str | int

    def __repr__(self) -> str:  # Omits the location, which may hold a password.
        return f"Source({self.name!r})"

    @property
    def path(self) -> Path | None:
        """The file, or None for a stream or a camera."""
        return self.location if isinstance(self.location, Path) else None

    @property
    def is_video(self) -> bool:
        """Whether the frames have timestamps."""
        return self.path is None or is_video(self.path)


class Frame(NamedTuple):
    """One input of the model.

    Attributes:
        pixels: (H, W, 3) BGR uint8, upright.
        source: None for an image that was given in memory.
        number: The index within a video or a multi-page image, from 0.
        video_frame: The timing, for a frame of a video.
    """

    pixels: np.ndarray
    source: Source | None = None
    number: int | None = None
    video_frame: VideoFrame | None = None

    @property
    def file_name(self) -> str:
        """The name that identifies the frame in output files."""
        name = self.source.name if self.source else ""
        return name if self.number is None else f"{name}{FRAMES_SUFFIX}/{self.number:06}.jpg"

    @property
    def is_live(self) -> bool:
        """Whether reading further frames before this one is processed would add latency."""
        return self.source is not None and self.source.path is None

    def describe_position(self) -> dict[str, int | float]:
        """Return ``frame_index`` and ``timestamp``, where they apply."""
        position: dict[str, int | float] = {}
        if self.number is not None:
            position["frame_index"] = self.number
        if self.video_frame is not None:
            position["timestamp"] = self.video_frame.timestamp
        return position


def find_sources(
    inputs: Sequence[str | os.PathLike[str] | int],
    is_excluded: Callable[[Path], bool] = lambda _: False,
) -> list[Source]:
    """List what ``inputs`` refer to, without decoding anything.

    Args:
        inputs: Images, videos and directories of them; or one stream URL or camera index.
        is_excluded: Selects files in a directory that are skipped.

    Raises:
        UserError: An input is missing or empty, or a stream is combined with other inputs.
    """
    if not inputs:
        raise UserError("Expected at least one image, video or directory.")
    paths: list[Path] = []
    for location in inputs:
        if (live_source := _parse_live_source(location)) is not None:
            if len(inputs) > 1:
                raise UserError("A camera index or a stream URL must be the only input.")
            return [live_source]
        path = Path(os.path.abspath(str(location)))
        if not str(location) or not path.exists():
            raise UserError(f"There is no image, video or directory {str(location)!r}.")
        files = [path]
        if path.is_dir():
            candidates = find_images(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            files = list(itertools.filterfalse(is_excluded, candidates))
        if not files:
            raise UserError(f"{location} contains no images or videos.")
        paths += files
    paths = list(dict.fromkeys(paths))
    return list(map(Source, compute_relative_names(paths), paths))


def read_source(source: Source, frame_stride: int = 1) -> Iterator[Frame]:
    """Yield every page of an image, or every ``frame_stride``-th frame of a video.

    Raises:
        UserError: The source is unreadable, possibly after some frames.
    """
    match source.location:
        case int(index):
            video_frames = streams.read_camera(index, frame_stride)
        case str(url):
            video_frames = streams.read_url(url, frame_stride)
        case path if source.is_video:
            video_frames = read_frames(path, frame_stride)
        case path:
            pages = read_image_pages(path)
            first_pages = list(itertools.islice(pages, 2))
            for number, pixels in enumerate(itertools.chain(first_pages, pages)):
                yield Frame(pixels, source, number if len(first_pages) > 1 else None)
            return
    for frame in video_frames:
        yield Frame(frame.pixels, source, frame.number, frame)


def read_inputs(
    inputs: ImageInput | int | Iterable[ImageInput], frame_stride: int = 1
) -> Iterator[Frame]:
    """Yield the frames of one input, or lazily those of each item of an iterable."""
    require_frame_stride(frame_stride)
    if isinstance(inputs, str | os.PathLike | int):
        for source in find_sources([inputs]):
            yield from read_source(source, frame_stride)
    elif _is_single_image(inputs):
        yield Frame(_convert_image(inputs))
    else:
        for item in inputs:  # type: ignore[union-attr]
            if isinstance(item, str | os.PathLike):
                yield from read_inputs(item, frame_stride)
            else:
                yield Frame(_convert_image(item))


def read_single_image(image: ImageInput) -> Frame:
    """Read an input that is exactly one image.

    Raises:
        UserError: It is unreadable, or is a video, a stream, a directory or a multi-page image.
    """
    if not isinstance(image, str | os.PathLike):
        return Frame(_convert_image(image))
    if streams.is_url(str(image)):
        name = streams.redact_url(str(image))
    else:
        name, path = str(image), Path(image)
        source = Source(path.name, path)
        is_image = not (source.is_video or path.is_dir())
        if is_image and (frame := next(read_source(source))).number is None:
            return frame
    raise UserError(f"{name} is not a single image file. Iterate over detector.stream(...).")


def require_frame_stride(frame_stride: int) -> None:
    """Raise ``UserError`` unless ``frame_stride`` is a positive integer."""
    if not isinstance(frame_stride, int) or frame_stride < 1:
        raise UserError(f"frame_stride must be an integer >= 1, got {frame_stride!r}.")


def _parse_live_source(location: str | os.PathLike[str] | int) -> Source | None:
    # A recording cannot be repeated, so its name has the time, and no later run replaces it.
    start_time = time.strftime("%Y%m%d-%H%M%S")
    if isinstance(location, str) and streams.is_url(location):
        streams.require_supported_url(location)
        return Source(f"stream-{start_time}", location)
    if isinstance(location, str) and location.isdecimal() and not os.path.exists(location):
        location = int(location)
    if not isinstance(location, int):
        return None
    if not 0 <= location < 100:  # OpenCV reads the hundreds as the number of a backend.
        raise UserError(f"There is no file {location}, and a camera index must be from 0 to 99.")
    return Source(f"camera{location}-{start_time}", location)


def _is_single_image(value: object) -> bool:
    return value.ndim != 4 if isinstance(value, np.ndarray) else not isinstance(value, Iterable)


def _convert_image(image: object) -> np.ndarray:
    """Return a BGR copy, since the caller may reuse its buffer while a result refers to it."""
    if isinstance(image, Image.Image):
        require_usable_size(image.size, "The image")
        return image_decoder.convert_upright(image)
    if not isinstance(image, np.ndarray):
        raise UserError(
            f"An image is a path, a PIL image or a NumPy array, got {type(image).__name__}."
        )
    has_channels = image.ndim == 2 or image.shape[2:] in ((1,), (3,), (4,))
    if image.dtype not in (np.uint8, np.uint16) or not has_channels:
        raise UserError(
            "An image array is uint8 or uint16, and gray (H, W), BGR (H, W, 3) or BGRA (H, W, 4), "
            f"got {image.dtype} {image.shape}."
        )
    require_usable_size(image.shape[:2], "The image array")
    return convert_to_bgr(image.copy())
