"""A detector with known outputs, and video files. Importing this does not import PyTorch."""

import json
import time
from fractions import Fraction

import av
import cv2
import numpy as np

from mmsan.inference.box_detector import configure_box_detector
from mmsan.inference.detector import Detector

CLASSES = ("blue", "green", "=red")
SCORES = np.array([0.9, 0.3, 0.01], np.float32)


class BlobModel:
    """Detects each bright region of channel i as class i, with the score ``SCORES[i]``."""

    def __init__(self, delay=0.0):
        self.delay = delay

    def run(self, pixels):
        time.sleep(self.delay)
        rows = [
            (x, y, x + width, y + height, label)
            for label in range(3)
            for x, y, width, height, _ in cv2.connectedComponentsWithStats(
                (pixels[..., label] > 127).astype(np.uint8)
            )[2][1:]
        ]
        table = np.array(rows, int).reshape(-1, 5)
        return table[:, :4].astype(np.float32), SCORES[table[:, 4]], table[:, 4]


def create_blob_detector(delay=0.0, threshold=None, **options):
    detector = Detector(BlobModel(delay), CLASSES, [], [0.5] * 3)
    return configure_box_detector([detector], threshold, **options)


def draw_blobs(offset=0, size=(160, 120)):
    """Blue at [20 + offset, 40, 60 + offset, 70], green and red below it."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[40:70, 20 + offset : 60 + offset, 0] = 255
    pixels[90:110, 10:40, 1] = pixels[90:110, 100:130, 2] = 255
    return pixels


def write_video(path, frames, milliseconds=None, codec="libx264", options=None, rotation=0):
    """Encode BGR ``frames``, at 25 per second unless their times are given."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25)
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = frames[0].shape
        encoder.pix_fmt = "yuv444p" if encoder.width % 2 else "yuv420p"
        if milliseconds:
            encoder.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="bgr24")
            frame.pts = milliseconds[index] if milliseconds else 40 * index
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_detections(directory):
    return json.loads((directory / "detections.json").read_text())
