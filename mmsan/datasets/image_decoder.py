"""The decoder that determines the size, orientation and pixels of every image file.

Orientation comes from EXIF or from the container (TIFF, AVIF), and never from XMP, as in web
browsers. The functions here raise the libraries' errors, to which ``images`` adds the path.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageSequence

from mmsan.datasets.pixels import convert_to_bgr

# Pillow's raster formats. EPS is excluded because reading it executes PostScript.
SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp .dib",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "GIF": ".gif",
    "PPM": ".pbm .pgm .ppm .pnm .pfm",
    "JPEG2000": ".jp2 .j2k .jpf .jpx",
    "QOI": ".qoi",
    "SGI": ".sgi",
    "SUN": ".ras",
    "PCX": ".pcx",
    "TGA": ".tga",
}
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_CORRUPTION = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_JPEG_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_MAX_JPEG_SLACK_BYTES = 16  # Many cameras leave a few unused bytes after the last block.
_REDUCED_RESOLUTION_OR_MASK = 0b101  # Bits of TIFF's NewSubfileType.


def decode_pages(data: bytes) -> Iterator[np.ndarray]:
    """Yield every page or animation frame as upright (H, W, 3) BGR uint8."""
    if (pixels := _decode_jpeg(data, "BGR")) is not None:
        yield apply_orientation(pixels, _read_jpeg_orientation(data))
        return
    with open_image(data) as image:
        for page in _iterate_pages(image):
            yield _decode_page(page, data)


def decode_preview(data: bytes, min_side: int) -> tuple[tuple[int, int], Image.Image, int]:
    """Return the upright size, a gray image that may be downscaled, and the page count."""
    gray = _decode_jpeg(data, "GRAY", min_height=min_side, min_width=min_side)
    if gray is not None:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data)
        orientation = _read_jpeg_orientation(data)
        preview = Image.fromarray(apply_orientation(gray[..., 0], orientation))
        return _orient_size((width, height), orientation), preview, 1
    pages = decode_pages(data)
    preview = convert_to_pil(next(pages)).convert("L")
    return preview.size, preview, 1 + sum(1 for _ in pages)


def decode_size(data: bytes) -> tuple[int, int]:
    """Return the upright width and height, from the header alone where it determines them."""
    with open_image(data) as image:
        # A PNG may store its EXIF data after the pixels.
        if image.format in ("JPEG", "MPO") or (image.format == "PNG" and b"eXIf" not in data):
            return _orient_size(image.size, get_orientation(image))
        height, width, _ = _decode_page(image, data).shape
        return width, height


def open_image(data: bytes) -> Image.Image:
    """Parse the header. Pillow refuses an image with too many pixels here."""
    Image.init()
    return Image.open(io.BytesIO(data), formats=[*filter(Image.OPEN.get, SUFFIXES_BY_FORMAT)])


def convert_upright(image: Image.Image) -> np.ndarray:
    """Return a Pillow image of any mode as (H, W, 3) BGR uint8, with its orientation applied."""
    return _orient_page(_convert_from_pil(image), image)


def convert_to_pil(pixels: np.ndarray) -> Image.Image:
    """Return (H, W, 3) BGR uint8 ``pixels`` as an RGB Pillow image."""
    height, width, _ = pixels.shape
    return Image.frombytes("RGB", (width, height), np.ascontiguousarray(pixels).data, "raw", "BGR")


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied. ``getexif`` would include XMP's."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # Malformed metadata does not affect the pixels.
        return 1
    return orientation if orientation in range(1, 9) else 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the stored ``pixels`` upright, for an EXIF ``orientation`` from 1 to 8."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def _orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation >= 5 else size


def _iterate_pages(image: Image.Image) -> Iterator[Image.Image]:
    yield image
    if image.format == "MPO":  # Its other images are previews, depth maps or gain maps.
        return
    pages = ImageSequence.Iterator(image)
    next(pages)
    for page in pages:
        subfile_type = getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
        if not subfile_type & _REDUCED_RESOLUTION_OR_MASK:
            _require_pixel_limit(*page.size)
            yield page


def _decode_page(page: Image.Image, data: bytes) -> np.ndarray:
    if _is_deep_color(page):
        return _orient_page(_decode_deep_color(page, data), page)
    return convert_upright(page)


def _convert_from_pil(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return convert_to_bgr(np.asarray(image))
    if image.has_transparency_data:
        return convert_to_bgr(np.asarray(image.convert("RGBA"))[..., [2, 1, 0, 3]])
    pixels = np.frombuffer(bytearray(image.convert("RGB").tobytes("raw", "BGR")), np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def _orient_page(pixels: np.ndarray, page: Image.Image) -> np.ndarray:
    # Both libraries rotate a TIFF while they decode it.
    return pixels if page.format == "TIFF" else apply_orientation(pixels, get_orientation(page))


def _is_deep_color(page: Any) -> bool:
    """Whether ``page`` has several channels of over 8 bits, which Pillow would truncate."""
    if page.mode not in ("RGB", "RGBA"):
        return False
    match page.format:
        case "PNG":
            return any(";16" in tile[3] for tile in page.tile)
        case "TIFF":
            return max(page.tag_v2[ExifTags.Base.BitsPerSample]) > 8
        case "PPM":
            return page.tile[0][0] != "raw" and page.tile[0][3][-1] > 255
    return page.format == "JPEG2000"  # Pillow does not report its bit depth.


def _decode_deep_color(page: Image.Image, data: bytes) -> np.ndarray:
    import cv2

    if page.format == "PNG":
        page.load()  # Reads EXIF data that follows the pixels.
    buffer, index = np.frombuffer(data, np.uint8), page.tell()
    is_decoded, pages = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED, range=(index, index + 1))
    if not is_decoded:
        raise ValueError("its pixel data is corrupt or truncated")
    return convert_to_bgr(pages[0])


def _decode_jpeg(data: bytes, colorspace: str, **min_size: int) -> np.ndarray | None:
    """Decode strictly. Return None for other formats, and for JPEG variants left to Pillow."""
    if not data.startswith(_JPEG_START):
        return None
    try:
        height, width, stored_colorspace, _ = simplejpeg.decode_jpeg_header(data)
        _require_pixel_limit(width, height)
        # A missing end marker is harmless. With one appended, missing blocks are still reported.
        terminated = data if data.endswith(_JPEG_END) else data + _JPEG_END
        pixels = simplejpeg.decode_jpeg(terminated, colorspace, **min_size)
    except ValueError as error:
        if _is_jpeg_corruption(str(error), data):
            raise
        return None
    return None if stored_colorspace in ("CMYK", "YCCK") else pixels


def _is_jpeg_corruption(message: str, data: bytes) -> bool:
    """Whether libjpeg's ``message`` means wrong pixels, as opposed to a harmless irregularity."""
    if not (extra := _JPEG_EXTRA_BYTES.search(message)):
        return bool(_JPEG_CORRUPTION.search(message))
    count, marker = int(extra[1]), int(extra[2], 16)
    follows_pixel_data = 0xD0 <= marker <= 0xD9
    is_zero_padding = bytes(count) + bytes([0xFF, marker]) in data
    return follows_pixel_data and count > _MAX_JPEG_SLACK_BYTES and not is_zero_padding


def _read_jpeg_orientation(data: bytes) -> int:
    if b"Exif\0\0" not in data:  # Parsing the header in Python costs as much as a preview.
        return 1
    with open_image(data) as image:
        return get_orientation(image)


def _require_pixel_limit(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS and width * height > (limit := 2 * Image.MAX_IMAGE_PIXELS):
        raise Image.DecompressionBombError(f"{width}x{height} exceeds the limit of {limit} pixels")
