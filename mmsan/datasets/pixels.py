"""Converting decoded pixels of any bit depth and channel count to BGR uint8."""

import numpy as np

from mmsan.utils.errors import UserError

MAX_ASPECT_RATIO = 200  # A narrower image could be resized to a side of zero pixels.
_OUTLIER_PERCENT = 0.02  # Clipped at both ends of the range, for clusters of defective pixels.
_MIN_SENSOR_RANGE_FRACTION = 0.25


def require_usable_size(size: tuple[int, ...], name: str) -> None:
    """Raise ``UserError`` if ``size`` is empty or exceeds ``MAX_ASPECT_RATIO``."""
    if not 0 < max(size) <= MAX_ASPECT_RATIO * min(size):
        raise UserError(
            f"{name} has sides of {size[0]} and {size[1]} pixels. The aspect ratio must be at "
            f"most {MAX_ASPECT_RATIO}: split the image."
        )


def require_bgr(pixels: object) -> None:
    """Raise ``UserError`` unless ``pixels`` is an (H, W, 3) uint8 array of a usable size."""
    if not isinstance(pixels, np.ndarray):
        raise UserError(f"Expected an image as a numpy array, got {type(pixels).__name__}.")
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise UserError(
            "An image array is BGR uint8 of shape (height, width, 3), "
            f"got {pixels.dtype} {pixels.shape}."
        )
    require_usable_size(pixels.shape[:2], "The array")


def convert_to_bgr(pixels: np.ndarray) -> np.ndarray:
    """Convert an image to 8-bit BGR, compositing its alpha channel over white.

    Args:
        pixels: (H, W), or (H, W, C) with gray, gray and alpha, BGR or BGRA channels.

    Returns:
        (H, W, 3) contiguous uint8. An input that is already in this form is not copied.
    """
    pixels = np.atleast_3d(pixels)
    has_alpha = pixels.shape[2] in (2, 4)
    color = pixels[..., :-1] if has_alpha else pixels
    if color.dtype != np.uint8:
        color = _scale_to_uint8(color)
    if has_alpha:
        opacity = pixels[..., -1:] / np.float32(np.iinfo(pixels.dtype).max)
        color = (255.5 - (255 - color) * opacity).astype(np.uint8)
    return np.ascontiguousarray(color if color.shape[2] == 3 else color.repeat(3, axis=2))


def _scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Map the value range of one high-bit-depth image to 0..255, equally for all channels."""
    import cv2  # Imported late: it is slow to load, and 8-bit images do not need it.

    values = pixels.astype(np.float32, order="C")
    is_finite = np.isfinite(values)
    values[~is_finite] = values.min(where=is_finite, initial=np.inf) if is_finite.any() else 0
    # The median removes hot and dead pixels and lines, but keeps small objects.
    filtered = cv2.medianBlur(values, 3)
    low, high = np.percentile(filtered, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    if pixels.dtype.kind in "iu" and low >= 0:
        # An image that spans much of an n-bit sensor's range keeps its brightness and contrast.
        sensor_max = 2 ** int(high).bit_length() - 1
        if low == high or high - low >= _MIN_SENSOR_RANGE_FRACTION * sensor_max:
            low, high = 0, sensor_max
    scaled = (values.clip(low, high) - low) * (255 / ((high - low) or 1))
    return scaled.round().astype(np.uint8)
