"""Contact sheets of a dataset's boxes, for ``mmsan browse`` and ``mmsan label``."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from mmsan.datasets.discovery import CONTACT_SHEET_PREFIX
from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.image_decoder import convert_to_pil
from mmsan.datasets.image_labels import read_labeled_pixels
from mmsan.structures.annotations import IGNORE_REGION_NAME, ImageRecord
from mmsan.utils.errors import UserError
from mmsan.visualization.boxes import draw_boxes, is_visualization, save_visualization
from mmsan.visualization.contact_sheet import create_contact_sheet
from mmsan.visualization.fonts import render_text

_TILES_PER_SHEET = 12
_IMAGE_SIZE = (480, 360)
_TITLE_HEIGHT, _TITLE_FONT_SIZE = 20, 13


class Tile(NamedTuple):
    """One cell of a sheet: BGR ``pixels``, and the boxes of ``image`` in those pixels."""

    title: str
    pixels: np.ndarray
    image: LabeledImage


def load_tiles(images: Iterable[tuple[ImageRecord, LabeledImage]]) -> Iterator[Tile]:
    """Decode one image at a time. A title has the path's end, and any image-level labels."""
    for record, image in images:
        title = ": ".join([*record.image_labels, "/".join(record.path.parts[-2:])])
        yield Tile(title, read_labeled_pixels(record.path), image)


def convert_training_sample(item: Mapping[str, Any]) -> Tile:
    """Convert the output of ``PackDetInputs``, or raise ``UserError`` if it has no boxes."""
    sample = item["data_samples"]
    if "gt_instances" not in sample:
        raise UserError("--config must be that of a detector which trains on boxes.")
    pixels = item["inputs"].permute(1, 2, 0).clamp(0, 255).byte().numpy()
    groups = [sample.gt_instances, sample.ignored_instances]
    boxes = [getattr(group.bboxes, "tensor", group.bboxes).numpy() for group in groups]
    labels = np.concatenate([group.labels.numpy() for group in groups])
    is_crowd = np.arange(len(labels)) >= len(groups[0])
    height, width, _ = pixels.shape
    name = Path(sample.img_path).name
    image = LabeledImage(name, width, height, np.vstack(boxes), labels, None, is_crowd, is_crowd)
    return Tile(f"{name} at {width}x{height}", pixels, image)


def write_contact_sheets(
    splits: Mapping[str, Iterator[Tile]], classes: Sequence[str], output_directory: Path
) -> list[Path]:
    """Write the tiles of each split on numbered sheets, and return their paths."""
    paths = []
    for split, tiles in splits.items():
        prefix = CONTACT_SHEET_PREFIX + re.sub(r"\W", "_", split)
        cells = (_draw_tile(tile, classes) for tile in tiles)
        for number in itertools.count(1):
            path = output_directory / f"{prefix}-{number:03}.jpg"
            if page := list(itertools.islice(cells, _TILES_PER_SHEET)):
                save_visualization(create_contact_sheet(page, cell_size=page[0].size), path)
                paths.append(path)
            elif is_visualization(path):  # Left by an earlier call that drew more images.
                path.unlink()
            else:
                break
    return paths


def _draw_tile(tile: Tile, classes: Sequence[str]) -> Image.Image:
    """The image is resized first, so that captions are legible whatever its size."""
    resized = ImageOps.contain(convert_to_pil(tile.pixels), _IMAGE_SIZE)
    boxes = tile.image.boxes * np.tile(np.divide(resized.size, tile.pixels.shape[1::-1]), 2)
    captions = [
        classes[label]
        + ("" if score is None else f" {score:.2f}")
        + ((" (crowd)" if crowd else " (difficult)") if ignore else "")
        if classes[label] != IGNORE_REGION_NAME
        else "ignored region"
        for _, label, score, ignore, crowd in tile.image.iterate_objects()
    ]
    drawn = draw_boxes(np.asarray(resized)[..., ::-1], boxes, tile.image.labels, captions)
    width, height = _IMAGE_SIZE
    cell = Image.new("RGB", (width, height + _TITLE_HEIGHT))
    cell.paste(convert_to_pil(drawn), (0, _TITLE_HEIGHT))
    cell.paste("white", (2, 2), render_text(tile.title, _TITLE_FONT_SIZE))
    return cell
