"""Generated scenes of shapes that vary widely in size, written as a VOC tree."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.formats.voc import get_split_list_path, serialize_voc

WIDTH, HEIGHT = 192, 144
MIN_OBJECT_SIZE, MAX_OBJECT_SIZE = 18, 120  # Pixels.


def _build_polygon(vertex_count: int, start_angle: float) -> np.ndarray:
    """Return the vertices of a regular polygon, stretched to fill the unit square."""
    angles = start_angle + np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    return (points - points.min(axis=0)) / np.ptp(points, axis=0)


SHAPES = {
    "disc": _build_polygon(48, 0),
    "square": _build_polygon(4, np.pi / 4),
    "triangle": _build_polygon(3, -np.pi / 2),
}


def generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw up to eight shapes that do not overlap.

    Returns:
        The BGR image, (n, 4) boxes, and (n,) labels that index ``SHAPES``.
    """
    background = rng.integers(0, 110, (5, 6, 3), dtype=np.uint8)
    pixels = cv2.resize(background, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    is_occupied = np.zeros((HEIGHT, WIDTH), dtype=bool)
    boxes, labels = [], []
    # Log-uniform sizes, the largest first, so that the others can fit around it.
    sizes = np.sort(np.exp(rng.uniform(np.log(MIN_OBJECT_SIZE), np.log(MAX_OBJECT_SIZE), 8)))[::-1]
    for size in sizes[rng.integers(4) :]:
        sides = (size * rng.uniform(0.87, 1.15, 2)).astype(int)
        x1, y1 = corner = rng.integers(0, (WIDTH, HEIGHT) - sides)
        x2, y2 = corner + sides + 1
        if is_occupied[y1:y2, x1:x2].any():
            continue
        is_occupied[y1:y2, x1:x2] = True
        label = int(rng.choice(len(SHAPES)))
        points = (corner + list(SHAPES.values())[label] * sides).round().astype(np.int32)
        cv2.fillPoly(pixels, [points], rng.integers(110, 256, 3).tolist(), cv2.LINE_AA)
        boxes.append([x1, y1, x2, y2])
        labels.append(label)
    return pixels, np.array(boxes), np.array(labels)


def write_scenes(tree: Path, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write ``counts[split]`` different scenes for each split into the VOC ``tree``."""
    rng = np.random.default_rng(seed)
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tree / directory).mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        stems = [f"{split}_{index:04}" for index in range(count)]
        get_split_list_path(tree, split).write_text("".join(f"{stem}\n" for stem in stems))
        for stem in stems:
            pixels, boxes, labels = generate_scene(rng)
            image = LabeledImage(f"{stem}.jpg", WIDTH, HEIGHT, boxes, labels)
            (tree / "JPEGImages" / image.file_name).write_bytes(
                cv2.imencode(".jpg", pixels)[1].tobytes()
            )
            (tree / "Annotations" / f"{stem}.xml").write_text(serialize_voc(image, list(SHAPES)))
