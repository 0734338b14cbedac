"""Decoding video files with FFmpeg, and detecting corrupt and truncated ones.

PyAV is imported inside functions, so that detecting in images does not load it.
"""

import itertools
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsan.datasets.pixels import convert_to_bgr, require_usable_size
from mmsan.utils.errors import UserError

VIDEO_SUFFIXES = frozenset(
    ".3gp .asf .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
)
# Containers only: a playlist that is named like a video would make FFmpeg open other files or URLs.
_FILE_OPTIONS = {
    "format_whitelist": "asf,avi,flv,h264,hevc,matroska,mov,mpeg,mpegts,mpegvideo,ogg",
    "protocol_whitelist": "file",
}
_MATROSKA_DAMAGE = re.compile("ended prematurely|invalid as first byte|exceeds containing")
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF


class VideoFrame(NamedTuple):
    """One decoded frame.

    Attributes:
        pixels: (H, W, 3) BGR uint8, upright.
        number: The index of the frame in its video, from 0, counting skipped frames.
        timestamp: Seconds since the video's first frame.
        pixel_aspect_ratio: The displayed width of a pixel divided by its height.
    """

    pixels: np.ndarray
    number: int
    timestamp: float
    pixel_aspect_ratio: Fraction = Fraction(1)


class VideoDecoder:
    """Decodes the main video stream of an open PyAV ``container``, and skips corrupt packets.

    Attributes:
        is_corrupt: The demuxer or the decoder has reported corrupt data.
    """

    def __init__(self, container: Any, name: str, is_live: bool = False) -> None:
        from av.video.reformatter import VideoReformatter

        self._container, self._name, self._reformatter = container, name, VideoReformatter()
        self._stream = container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            raise UserError(f"{name} has no video stream that can be decoded.")
        # Frame threads add a frame of latency each.
        self._stream.codec_context.thread_type = "SLICE" if is_live else "AUTO"
        self._pixel_aspect_ratio = Fraction(self._stream.sample_aspect_ratio or 1)
        self._frame_interval = 1 / float(self._stream.guessed_rate or 25)
        self.is_corrupt = False

    def decode_frames(self, stride: int) -> Iterator[tuple[Any, int, float]]:
        """Yield the arguments of ``convert_frame`` for every ``stride``-th frame."""
        origin, timestamp = None, -self._frame_interval
        for number, frame in enumerate(self._decode_packets()):
            timestamp += self._frame_interval  # For frames without a presentation time.
            if frame.time is not None:
                origin = frame.time - timestamp if origin is None else origin
                timestamp = frame.time - origin
            if number % stride == 0:
                yield frame, number, round(timestamp, 6)

    def convert_frame(self, frame: Any, number: int, timestamp: float) -> VideoFrame:
        """Convert a PyAV frame to upright BGR. Frames that are dropped never pay for this."""
        require_usable_size((frame.width, frame.height), self._name)
        is_deep_gray = frame.format.name.startswith("gray1")  # 10 to 16 bits, as in thermal video.
        pixel_format = "gray16le" if is_deep_gray else "bgr24"
        pixels = self._reformatter.reformat(frame, format=pixel_format).to_ndarray()
        quarter_turns = round(frame.rotation / 90)
        ratio = self._pixel_aspect_ratio ** (-1 if quarter_turns % 2 else 1)
        return VideoFrame(convert_to_bgr(np.rot90(pixels, quarter_turns)), number, timestamp, ratio)

    def read_frames(self, stride: int) -> Iterator[VideoFrame]:
        """Yield every ``stride``-th frame, then raise ``UserError`` if data was corrupt."""
        frame = None
        for frame in itertools.starmap(self.convert_frame, self.decode_frames(stride)):
            yield frame
        if frame is None:
            raise UserError(f"{self._name} has no frame that can be decoded.")
        if self.is_corrupt:
            raise _create_corruption_error(self._name)

    def _decode_packets(self) -> Iterator[Any]:
        import av

        for packet in self._container.demux():  # A truncated file may end in an audio packet.
            self.is_corrupt |= packet.is_corrupt
            if packet.stream.index != self._stream.index:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self.is_corrupt = True
                continue
            self.is_corrupt |= any(frame.is_corrupt for frame in frames)
            yield from frames


def is_video(path: Path) -> bool:
    """Return whether ``path`` has the suffix of a video container."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def open_video(path: Path) -> Any:
    """Open a file as a PyAV container that cannot refer to other files or to the network."""
    import av

    return av.open(f"file:{path}", container_options=_FILE_OPTIONS)


def estimate_frame_count(path: Path) -> int:
    """Estimate the frame count from the header, for a progress bar. Return 0 if it is unknown."""
    import av

    try:
        with open_video(path) as container:
            stream = container.streams.video[0]
            duration = (container.duration or 0) / av.time_base
            return stream.frames or round(duration * float(stream.average_rate or 0))
    except (av.FFmpegError, IndexError):
        return 0


def read_frames(path: Path, stride: int = 1) -> Iterator[VideoFrame]:
    """Yield every ``stride``-th frame of a video file.

    Raises:
        UserError: The file is not a video. Or, after its readable frames: it is corrupt or
            truncated. The header's frame count is not used, since valid files contradict it.
    """
    import av

    try:
        with open_video(path) as container:
            yield from VideoDecoder(container, str(path)).read_frames(stride)
        if _is_container_truncated(path):
            raise _create_corruption_error(str(path))
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read as a video: {error.strerror}") from None


def _create_corruption_error(name: str) -> UserError:
    return UserError(f"{name} is corrupt or truncated, so frames are missing or damaged.")


def _is_container_truncated(path: Path) -> bool:
    """Detect a cut that leaves no partial packet, which demuxers treat as a normal end."""
    file_size = path.stat().st_size
    with open_video(path) as container:
        if container.format.name == "avi":
            with path.open("rb") as file:
                riff_size = int.from_bytes(file.read(8)[4:], "little")
            return file_size < riff_size < _UNKNOWN_RIFF_SIZE
        if "matroska" not in container.format.name:
            entries = (entry for stream in container.streams for entry in stream.index_entries)
            return any(entry.pos + entry.size > file_size for entry in entries)
    return any(map(_MATROSKA_DAMAGE.search, _collect_demuxer_errors(path)))


def _collect_demuxer_errors(path: Path) -> list[str]:
    """Demux without decoding: PyAV's log callback can deadlock with a decoder's threads."""
    import av.logging

    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as records:
            # PyAV withholds a message that repeats the last one, even from another file.
            av.logging.log(av.logging.ERROR, "mmsan", "Verifying the container.")
            records.clear()
            with open_video(path) as container:
                for _ in container.demux():
                    pass
    finally:
        av.logging.set_level(previous_level)
    return [message for _, _, message in records]
