"""Measures which changed copies near-duplicate grouping finds among real images."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmsan.datasets.duplicates import group_near_duplicates
from mmsan.datasets.images import find_images, inspect_image, read_image
from mmsan.utils.tables import format_markdown_table

COPY_COUNT = 200


class Thumbnail(NamedTuple):
    """The fields of an ``ImageRecord`` that grouping reads."""

    path: Path
    thumbnail: np.ndarray


def pan_image(pixels: np.ndarray, fraction: float = 0) -> np.ndarray:
    """Crop 95% of the width, starting at ``fraction`` of it."""
    width = pixels.shape[1]
    start = int(width * fraction)
    return pixels[:, start : start + width - int(width * 0.05)]


def replace_patch(pixels: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    changed, patch = pan_image(pixels).copy(), pixels[: height // 4, : width // 4]
    changed[height // 3 :, width // 3 :][: height // 4, : width // 4] = patch
    return changed


def halve_image(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pan_image(pixels), None, fx=0.5, fy=0.5)


# Title -> the change and the JPEG quality.
CHANGES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    "Half the size, JPEG quality 30": (halve_image, 30),
    "A sixteenth of the area replaced": (replace_patch, 90),
    **{
        f"Panned by {n}% of the width": (partial(pan_image, fraction=n / 100), 90)
        for n in (1, 2, 3)
    },
}


def compute_thumbnails(paths: list[Path], change: Callable, quality: int) -> list[np.ndarray]:
    thumbnails = []
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "copy.jpg")
        for path in paths:
            cv2.imwrite(str(copy), change(read_image(path)), [cv2.IMWRITE_JPEG_QUALITY, quality])
            thumbnails.append(inspect_image(copy).thumbnail)
    return thumbnails


def group_images(images: list[Any]) -> np.ndarray:
    return np.array(group_near_duplicates(images, range(len(images))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help=f"a directory of at least {COPY_COUNT} images")
    paths = find_images(parser.parse_args().images)
    images = [Thumbnail(path, inspect_image(path).thumbnail) for path in paths]
    group_count = sum(size > 1 for size in Counter(group_images(images).tolist()).values())
    print(f"{len(images):,} unchanged images have {group_count} groups of near-duplicates.\n")

    rows = [["Change", "Found", "Found with adjacent names"]]
    originals = compute_thumbnails(paths[:COPY_COUNT], pan_image, 90)
    for title, (change, quality) in CHANGES.items():
        versions = (originals, compute_thumbnails(paths[:COPY_COUNT], change, quality))
        rows.append([title])
        for name in ("a{version}{index:04}", "a{index:04}{version}"):
            pairs = [
                Thumbnail(Path(name.format(version=version, index=index)), thumbnail)
                for version, thumbnails in enumerate(versions)
                for index, thumbnail in enumerate(thumbnails)
            ]
            first, second = group_images(pairs + images[COPY_COUNT:])[: len(pairs)].reshape(2, -1)
            rows[-1].append(f"{(first == second).mean():.1%}")
    print(format_markdown_table(rows), end="")


if __name__ == "__main__":
    main()
