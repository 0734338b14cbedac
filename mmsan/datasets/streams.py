"""Reading cameras and network streams, which drop frames when the consumer is slower."""

import itertools
import re
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Generic, TypeVar

from mmsan.datasets.video import VideoDecoder, VideoFrame
from mmsan.utils.errors import UserError

Item = TypeVar("Item")

SCHEMES = ("http", "https", "rtmp", "rtmps", "rtsp", "rtsps", "srt", "tcp", "udp")
TIMEOUT_SECONDS = 10.0
_URL_OPTIONS = {"protocol_whitelist": ",".join([*SCHEMES, "crypto", "httpproxy", "rtp", "tls"])}
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}  # UDP loses packets, which smears the image.
# FFmpeg assumes 25 frames per second for these, since they carry no timestamps.
_UNTIMED_FORMATS = ("h264", "hevc", "mjpeg", "mpjpeg")
# The host is shown only where no "@" follows it, since a password may contain "/", "?" or "#".
_PUBLIC_URL_PART = re.compile(r"(\w+://)(?:(?:[^/?#]*@)?([\w.\-\[\]:]+)(?:[/?#][^@]*)?$)?")


def is_url(source: str) -> bool:
    """Return whether ``source`` starts with a URL scheme."""
    return _PUBLIC_URL_PART.match(source) is not None


def redact_url(url: str) -> str:
    """Return the scheme, host and port. Credentials may be in any other part of a URL."""
    match = _PUBLIC_URL_PART.match(url)
    return f"{match[1]}{match[2] or '...'}" if match else "..."


def require_supported_url(url: str) -> None:
    """Raise ``UserError`` unless the scheme of ``url`` is in ``SCHEMES``."""
    if url.partition("://")[0] not in SCHEMES:
        raise UserError(f"{redact_url(url)}: a URL's scheme must be one of {', '.join(SCHEMES)}.")


def read_url(url: str, stride: int = 1) -> Iterator[VideoFrame]:
    """Yield the newest of every ``stride``-th frame of a live stream, whenever one is requested.

    A URL with a known duration is a recording, of which no frame is dropped.

    Raises:
        UserError: The connection fails or breaks, or delivers nothing for ``TIMEOUT_SECONDS``.
    """
    import av

    require_supported_url(url)
    name = redact_url(url)
    options = _URL_OPTIONS | (_RTSP_OPTIONS if url.startswith("rtsp") else {})
    try:
        with av.open(url, container_options=options, timeout=TIMEOUT_SECONDS) as container:
            is_live = not container.duration
            decoder = VideoDecoder(container, name, is_live)
            if not is_live:
                yield from decoder.read_frames(stride)
                return
            frames = decoder.decode_frames(stride)
            if container.format.name in _UNTIMED_FORMATS:
                frames = _stamp_arrival_times(frames)
            with closing(_NewestItemReader(frames).read_items()) as newest_frames:
                yield from itertools.starmap(decoder.convert_frame, newest_frames)
    except av.FFmpegError as error:  # Its full message contains the URL.
        is_timeout = isinstance(error, av.ExitError)
        cause = f"no data for {TIMEOUT_SECONDS:g} seconds" if is_timeout else error.strerror
        raise UserError(f"{name} cannot be read as a video stream: {cause}") from None


def read_camera(index: int, stride: int = 1) -> Iterator[VideoFrame]:
    """Yield the newest of every ``stride``-th frame of a local camera, whenever one is requested.

    Raises:
        UserError: The camera cannot be opened, or stops delivering frames.
    """
    import cv2  # Unlike FFmpeg, it numbers cameras in the same way on every platform.

    def capture_frames() -> Iterator[tuple[Any, int]]:
        for number in itertools.count():
            is_read, pixels = camera.read()
            if not is_read:
                raise UserError(f"Camera {index} stopped delivering frames after {number}.")
            if number % stride == 0:
                yield pixels, number

    camera = cv2.VideoCapture(index)
    try:
        if not camera.isOpened():
            raise UserError(f"Camera {index} cannot be opened, and there is no file named {index}.")
        frames = itertools.starmap(VideoFrame, _stamp_arrival_times(capture_frames()))
        yield from _NewestItemReader(frames).read_items()
    finally:
        camera.release()


def _stamp_arrival_times(frames: Iterator[tuple]) -> Iterator[tuple[Any, int, float]]:
    start_time = None
    for frame, number, *_ in frames:
        now = time.monotonic()
        start_time = start_time or now
        yield frame, number, round(now - start_time, 6)


class _NewestItemReader(Generic[Item]):
    """Consumes ``items`` in a thread as fast as they arrive, and keeps only the newest."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._newest: Item | None = None
        self._error: Exception | None = None
        self._is_finished = False
        self._condition = threading.Condition()

    def read_items(self) -> Generator[Item, None, None]:
        thread = threading.Thread(target=self._receive_items, daemon=True)
        thread.start()
        try:
            while (item := self._take_newest()) is not None:
                yield item
        finally:
            self._is_finished = True
            thread.join()  # The source must not be closed while the thread reads it.
        if self._error is not None:
            raise self._error

    def _take_newest(self) -> Item | None:
        with self._condition:
            self._condition.wait_for(lambda: self._newest is not None or self._is_finished)
            item, self._newest = self._newest, None
            return item

    def _receive_items(self) -> None:
        try:
            for item in self._items:
                with self._condition:
                    if self._is_finished:
                        return
                    self._newest = item
                    self._condition.notify()
        except Exception as error:  # Raised again in the consumer's thread.
            self._error = error
        finally:
            with self._condition:
                self._is_finished = True
                self._condition.notify()
