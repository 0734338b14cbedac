"""What decoding, drawing and encoding add to a model's time on video, and memory growth.

python benchmarks/video.py IMAGE [--model rfcn-san-voc] [--frames 60] [--memory-frames 3000]

The video pans across IMAGE at 1080p. Overhead compares ``detect_files`` with the detector alone,
on frames that are already decoded. Memory is measured at 360p with random detections,
so that thousands of frames take seconds; ``--memory-frames 108000`` is an hour at 30 per second.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np

import mmsan
from mmsan.apis import Detector, detect_files
from mmsan.datasets.images import read_image
from mmsan.inference.sources import read_inputs
from mmsan.utils.memory import keep_freed_memory

FRAME_RATE = 30
CLIP_FRAMES = 30
CLASSES = ("person", "car", "bicycle")


class RandomModel:
    """Returns 20 random detections, and samples the resident memory (Linux) at each frame."""

    def __init__(self, frame_count: int) -> None:
        self.rng, self.index = np.random.default_rng(0), 0
        self.megabytes = np.zeros(frame_count)

    def run(self, _: np.ndarray) -> tuple[np.ndarray, ...]:
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.megabytes[self.index] = resident_pages * resource.getpagesize() / 1e6
        self.index += 1
        boxes = np.sort(self.rng.uniform(0, 360, (20, 2, 2)), axis=1).reshape(20, 4)
        return boxes, self.rng.uniform(0, 1, 20), self.rng.integers(0, len(CLASSES), 20)


def write_video(path: Path, image: np.ndarray, height: int, frame_count: int) -> Path:
    """Encode one second of panning as H.264, and repeat its packets up to ``frame_count``."""
    width = height * 16 // 9
    scene = cv2.resize(image, (width + 4 * CLIP_FRAMES, height))
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "bf": "0", "b": str(height**2 * 7)}  # 8 Mbit/s at 1080p.
        stream = container.add_stream("libx264", FRAME_RATE, options=options)
        stream.codec_context.width, stream.codec_context.height = width, height
        packets = []
        for index in range(CLIP_FRAMES):
            pixels = np.ascontiguousarray(scene[:, 4 * index : 4 * index + width])
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24"))
        packets += stream.encode()
        for index in range(frame_count):
            packet = av.Packet(bytes(packets[index % CLIP_FRAMES]))
            packet.stream, packet.time_base = stream, stream.codec_context.time_base
            packet.pts = packet.dts = index
            packet.duration, packet.is_keyframe = 1, index % CLIP_FRAMES == 0
            container.mux(packet)
    return path


def measure_overhead(detector: Detector, video: Path, out: Path) -> None:
    frames = list(read_inputs(video))
    list(detector.predict(frames[:2]))  # Warm-up.
    seconds: dict[str, list[float]] = {"model": [], "detect": []}
    for _ in range(2):  # Alternating, so that a change in machine load affects both.
        start_time = time.perf_counter()
        list(detector.predict(frames))
        seconds["model"].append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        detect_files(detector, [video], out)
        seconds["detect"].append(time.perf_counter() - start_time)
    model_ms, total_ms = (1000 * min(values) / len(frames) for values in seconds.values())
    print(
        f"1080p, per frame: model {model_ms:.1f} ms, with input and output {total_ms:.1f} ms, "
        f"overhead {total_ms / model_ms - 1:+.1%}"
    )


def measure_memory(video: Path, frame_count: int, out: Path) -> None:
    model = RandomModel(frame_count)
    detect_files(Detector(model, CLASSES, [], [0.5] * len(CLASSES)), [video], out)
    _, early, *_, late = map(np.median, np.array_split(model.megabytes, 10))
    print(
        f"Resident memory over {frame_count} frames: {early:.1f} MB in the second tenth, "
        f"{late:.1f} MB in the last ({late - early:+.1f} MB)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path)
    parser.add_argument("--model", default="rfcn-san-voc")
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--memory-frames", type=int, default=3000)
    args = parser.parse_args()
    keep_freed_memory()  # As the command line does.
    image = read_image(args.image)
    with tempfile.TemporaryDirectory() as directory:
        # Memory comes first, since a leak could hide in the heap that a model has freed.
        video = write_video(Path(directory, "long.mp4"), image, 360, args.memory_frames)
        measure_memory(video, args.memory_frames, Path(directory, "memory"))
        video = write_video(Path(directory, "short.mp4"), image, 1080, args.frames)
        measure_overhead(mmsan.load(args.model), video, Path(directory, "overhead"))


if __name__ == "__main__":
    main()
