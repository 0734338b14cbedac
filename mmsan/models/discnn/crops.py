"""Cropping the network's input from an image, in the same way for training and for detection."""

import numpy as np
from PIL import Image

PATCH_SIZE = 96  # Side of the network's input.
STRIDE = PATCH_SIZE // 3
PAD_VALUE = 128  # For pixels outside the image.


def crop_resized(
    image: Image.Image, size: tuple[int, int], corner: tuple[int, int], extent: tuple[int, int]
) -> np.ndarray:
    """Crop the resized image, computing only the pixels inside the crop.

    Args:
        image: The source image.
        size: The width and height to which it is resized.
        corner: x and y of the crop's top left corner in the resized image. It may be outside.
        extent: The crop's width and height.

    Returns:
        (height, width, 3) uint8, in the image's channel order.
    """
    (x, y), (width, height) = corner, extent
    x1, y1, x2, y2 = max(x, 0), max(y, 0), min(x + width, size[0]), min(y + height, size[1])
    pixels = np.full((height, width, 3), PAD_VALUE, dtype=np.uint8)
    if x1 < x2 and y1 < y2:
        source_box = (
            x1 * image.width / size[0],
            y1 * image.height / size[1],
            x2 * image.width / size[0],
            y2 * image.height / size[1],
        )
        crop = image.resize((x2 - x1, y2 - y1), Image.Resampling.BILINEAR, source_box)
        pixels[y1 - y : y2 - y, x1 - x : x2 - x] = np.asarray(crop)
    return pixels


def compute_scaled_size(image: Image.Image, side: float, stretch: float = 1) -> tuple[int, int]:
    """Compute the image size at which a window becomes one patch.

    Args:
        image: The source image.
        side: The window's side in its pixels.
        stretch: Multiplies the width and divides the height.

    Returns:
        The width and height.
    """
    width, height = image.width * stretch, image.height / stretch
    return max(round(width * PATCH_SIZE / side), 1), max(round(height * PATCH_SIZE / side), 1)


def resize_to_patch(pixels: np.ndarray) -> np.ndarray:
    """Resize a whole (H, W, 3) image to the network's input."""
    return crop_resized(
        Image.fromarray(pixels), (PATCH_SIZE, PATCH_SIZE), (0, 0), (PATCH_SIZE, PATCH_SIZE)
    )
