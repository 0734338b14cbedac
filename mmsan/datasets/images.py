"""Finding and reading image files, identically for ``check``, training and detection."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from mmsan.datasets import image_decoder
from mmsan.datasets.pixels import require_usable_size
from mmsan.utils.errors import UserError

# HEIF cannot be decoded. It is listed so that such a file is reported instead of skipped.
IMAGE_SUFFIXES = frozenset(
    " ".join([*image_decoder.SUFFIXES_BY_FORMAT.values(), ".heic .heif"]).split()
)
MAX_FILE_BYTES = 2**30
THUMBNAIL_SIDE = 32
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    TypeError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)


class ImageInfo(NamedTuple):
    """The result of ``inspect_image``.

    Attributes:
        size: Width and height of the first page, upright.
        thumbnail: (32, 32) gray uint8 of that page, upright, regardless of its aspect ratio.
        page_count: More than 1 for a multi-page TIFF or an animation.
    """

    size: tuple[int, int]
    thumbnail: np.ndarray
    page_count: int


def find_images(directory: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List the files with one of ``suffixes`` in ``directory`` and below it, sorted.

    Hidden files and directories, such as macOS's ``._*``, are skipped. Symbolic links are followed,
    except those that lead back to a directory that contains them.

    Raises:
        OSError: A directory cannot be listed.
    """

    def walk_directory(current: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        real_path = current.resolve()
        if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
            return
        for entry in list(os.scandir(current)):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk_directory(current / entry.name, ancestors | {real_path})
            elif os.path.splitext(entry.name)[1].lower() in suffixes:
                yield current / entry.name

    return sorted(walk_directory(directory, frozenset())) if directory.is_dir() else []


def read_image(path: Path) -> np.ndarray:
    """Decode an image, or the first page of one that has several.

    Returns:
        (H, W, 3) BGR uint8, upright. Alpha is composited over white, and more than 8 bits per
        channel are scaled to the image's value range.

    Raises:
        UserError: The file is missing, corrupt, too large or in an unsupported format.
    """
    return next(read_image_pages(path))


def read_image_pages(path: Path) -> Iterator[np.ndarray]:
    """Yield every page of a TIFF or frame of an animation, as ``read_image`` returns the first."""
    with _read_file(path) as data:
        for pixels in image_decoder.decode_pages(data):
            require_usable_size(pixels.shape[1::-1], str(path))
            yield pixels


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of ``read_image(path)``, from the header for JPEG and PNG.

    Raises:
        UserError: The header is unreadable. Only ``inspect_image`` verifies the pixel data.
    """
    with _read_file(path) as data:
        size = image_decoder.decode_size(data)
    require_usable_size(size, str(path))
    return size


def inspect_image(path: Path) -> ImageInfo:
    """Verify an image with one decode, at reduced scale for JPEG. Decoding releases the GIL.

    Raises:
        UserError: ``read_image`` would raise it.
    """
    with _read_file(path) as data:
        size, preview, page_count = image_decoder.decode_preview(data, THUMBNAIL_SIDE)
    require_usable_size(size, str(path))
    thumbnail = preview.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return ImageInfo(size, np.asarray(thumbnail), page_count)


def replace_image_loader(pipeline: Sequence[Any]) -> list[Any]:
    """Return a data ``pipeline`` whose ``LoadImageFromFile`` steps decode with ``read_image``.

    A step with a ``color_type`` other than ``"color"`` asks for other pixels, and stays mmcv's.
    """
    return [
        _ImageLoader(step.get("to_float32", False))
        if isinstance(step, dict)
        and str(step["type"]).endswith("LoadImageFromFile")
        and step.get("color_type", "color") == "color"
        else step
        for step in pipeline
    ]


@dataclass(frozen=True)
class _ImageLoader:
    to_float32: bool

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        pixels = read_image(Path(results["img_path"]))
        results["img"] = pixels.astype(np.float32) if self.to_float32 else pixels
        results["img_shape"] = results["ori_shape"] = pixels.shape[:2]
        return results


@contextmanager
def _read_file(path: Path) -> Iterator[bytes]:
    """Yield the file's content, and convert decoding errors into a ``UserError`` that names it."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**30} GB")
        if not path.is_file():
            raise ValueError("it is not a regular file")
        yield path.read_bytes()
    except _DECODING_ERRORS as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is not in a known format" if is_unknown else error
        raise UserError(f"{path} cannot be read as an image: {cause}") from None
