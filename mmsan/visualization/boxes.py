"""Drawing boxes on an image, and saving the visualization.

mmdet's visualizer is not used: it renders each image through matplotlib, at a fixed text size,
and parses a ``$`` in a class name as mathematics.
"""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write
from mmsan.visualization.fonts import render_text

SIGNATURE = "mmsan detect"  # In an output's metadata, to distinguish it from the user's files.
_GOLDEN_RATIO = 0.618  # Hue steps of this size give consecutive labels distinct colors.
_SUFFIXES = (".jpg", ".jpeg", ".png")


def draw_boxes(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str]
) -> np.ndarray:
    """Draw captioned boxes, later ones on top.

    Args:
        pixels: (H, W, 3) BGR uint8. It is not modified.
        boxes: (n, 4) x1, y1, x2, y2 in pixels.
        labels: (n,) class indices, which determine the colors.
        captions: One text for each box, in any script.

    Returns:
        A new BGR array.
    """
    canvas = pixels.copy()
    height, width, _ = canvas.shape
    line_width, font_size = max(2, max(height, width) // 400), max(12, max(height, width) // 55)
    corners = np.round(boxes).clip(0, (width, height) * 2).astype(int).tolist()
    colors = [_compute_color(label) for label in labels]
    for (x1, y1, x2, y2), color in zip(corners, colors, strict=True):
        region = canvas[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)]
        region[:line_width] = region[-line_width:] = color
        region[:, :line_width] = region[:, -line_width:] = color
    # Captions come last, so that no box crosses one.
    for (x, y, _, _), color, caption in zip(corners, colors, captions, strict=True):
        mask = np.asarray(render_text(f" {caption} ", font_size))[:height, :width]
        mask_height, mask_width = mask.shape
        x, y = min(x, width - mask_width), max(0, y - mask_height)
        shades = np.linspace(color, 0, 256).astype(np.uint8)
        canvas[y : y + mask_height, x : x + mask_width] = shades.take(mask, axis=0)
    return canvas


def plot_detections(
    pixels: np.ndarray, detections: ImageDetections, classes: Sequence[str]
) -> np.ndarray:
    """Return a copy of the BGR ``pixels`` with ``detections`` drawn, the highest score on top.

    A caption has the class name, and the score unless that is NaN.
    """
    detections = detections.select(np.argsort(detections.scores, kind="stable"))
    captions = [
        classes[label] if math.isnan(score) else f"{classes[label]} {score:.2f}"
        for label, score in zip(detections.labels, detections.scores, strict=True)
    ]
    return draw_boxes(pixels, detections.boxes, detections.labels, captions)


def draw_detections(
    pixels: np.ndarray, detections: ImageDetections, classes: Sequence[str]
) -> Image.Image:
    """Return the result of ``plot_detections`` as a Pillow image."""
    return convert_to_pil(plot_detections(pixels, detections, classes))


def get_visualization_path(directory: Path, name: str) -> Path:
    """Return the output path for an image: JPEG and PNG keep their name, others gain ``.jpg``."""
    return directory / (name if name.lower().endswith(_SUFFIXES) else f"{name}.jpg")


def require_replaceable_image(path: Path) -> None:
    """Raise ``UserError`` if ``path`` exists and is not a visualization that mmsan wrote."""
    if path.exists() and not is_visualization(path):
        raise UserError(f"A visualization would overwrite {path}. Choose another output path.")


def save_visualization(image: Image.Image, path: Path) -> None:
    """Write ``image`` atomically, with mmsan's signature in its EXIF data.

    Raises:
        UserError: ``path`` is not a JPEG or PNG name, or is a file that mmsan did not write.
    """
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"A visualization's suffix is one of {', '.join(_SUFFIXES)}, got {path}.")
    require_replaceable_image(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    image_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with atomic_write(path) as file:
        image.save(file, image_format, exif=exif, quality=90, compress_level=1)


def is_visualization(path: Path) -> bool:
    """Return whether ``save_visualization`` wrote this file."""
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            # PNG's override of getexif would decode the pixels, to look for a later chunk.
            return Image.Image.getexif(image).get(ExifTags.Base.Software) == SIGNATURE
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return False


def _compute_color(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.6, 1)
    return tuple(round(255 * channel) for channel in reversed(rgb))
