"""Encoding annotated frames as H.264 in MP4, which web browsers play."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from mmsan.datasets.video import VideoFrame, open_video
from mmsan.visualization.boxes import SIGNATURE

_TIME_BASE = Fraction(1, 90_000)
_DEFAULT_FRAME_TICKS = 3600  # The duration of a video's only frame.
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's AVCOL_SPC_SMPTE170M and AVCOL_RANGE_MPEG.
# Without lookahead the encoder holds no frames back, so a killed process loses none in it.
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "25", "g": "120"}
# The file is playable while it grows, and becomes an ordinary MP4 when it is closed.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """Writes frames at their timestamps, so variable rates and dropped frames keep their timing.

    The file is ``path`` plus ``.partial`` until ``close`` succeeds.
    """

    def __init__(self, path: Path, first_frame: VideoFrame) -> None:
        import av

        self._path, self._partial_path = path, path.with_name(f"{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(
            f"file:{self._partial_path}", "w", "mp4", container_options=_MUXER_OPTIONS
        )
        self._container.metadata["comment"] = SIGNATURE
        self._stream = self._container.add_stream("libx264", options=_ENCODER_OPTIONS)
        self._stream.time_base = _TIME_BASE
        encoder = self._stream.codec_context
        encoder.height, encoder.width, _ = _pad_to_even_size(first_frame.pixels).shape
        encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE
        encoder.colorspace, encoder.color_range = _BT601, _LIMITED_RANGE
        encoder.sample_aspect_ratio = first_frame.pixel_aspect_ratio
        self._last_pts: int | None = None
        self._frame_ticks, self._pts_offset = _DEFAULT_FRAME_TICKS, 0

    def write(self, pixels: np.ndarray, timestamp: float) -> None:
        """Encode (H, W, 3) BGR ``pixels``. Another size than the first frame's is rescaled."""
        import av
        import cv2

        planes: np.ndarray = cv2.cvtColor(_pad_to_even_size(pixels), cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
        frame.pts, frame.time_base = self._compute_pts(timestamp), _TIME_BASE
        self._mux_packets(self._stream.encode(frame))

    def close(self) -> None:
        """Finish the file and rename it. After an error, the partial file remains."""
        with self._container:
            self._mux_packets(self._stream.encode(None))
        self._partial_path.replace(self._path)

    def _compute_pts(self, timestamp: float) -> int:
        pts = round(timestamp / _TIME_BASE) + self._pts_offset
        if self._last_pts is not None:
            if pts <= self._last_pts:  # The source's clock restarted, as in joined recordings.
                self._pts_offset += self._last_pts + self._frame_ticks - pts
            else:
                self._frame_ticks = pts - self._last_pts
            pts = self._last_pts + self._frame_ticks
        self._last_pts = pts
        return pts

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._frame_ticks  # Only the last frame's is not implied by the next.
            self._container.mux(packet)


def get_video_path(directory: Path, name: str) -> Path:
    """Return the output path for a video: an MP4 keeps its name, and others gain ``.mp4``."""
    return directory / (name if name.lower().endswith(".mp4") else f"{name}.mp4")


def is_annotated_video(path: Path) -> bool:
    """Return whether ``VideoWriter`` wrote this file."""
    import av

    try:
        with open_video(path) as container:
            return container.metadata.get("comment") == SIGNATURE
    except av.FFmpegError:
        return False


def _pad_to_even_size(pixels: np.ndarray) -> np.ndarray:
    """4:2:0 chroma subsampling needs an even width and height."""
    padding = [(0, side % 2) for side in pixels.shape[:2]]
    return np.pad(pixels, [*padding, (0, 0)], "edge") if np.any(padding) else pixels
