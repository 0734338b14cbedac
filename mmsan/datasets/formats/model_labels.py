"""The COCO JSON that ``mmsan label`` writes. Its ``info`` says where its images are."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from mmsan.datasets.formats.base import LabeledImage
from mmsan.datasets.formats.coco import CocoFormat, build_sections
from mmsan.datasets.formats.parsing import load_json, read_sample, wrap_parse_errors
from mmsan.datasets.split_names import UNSPLIT
from mmsan.utils.errors import UserError

_MARK = "model-labelled by mmsan label"


class ModelLabelsFormat(CocoFormat):
    """One file that is given alone. The listing's root is its ``info.image_root``."""

    title = "model-labelled COCO JSON"
    has_exact_names = True

    def recognize(self) -> list[str]:
        return self.listing.get_files(".json")

    def get_declared_splits(self, files: Sequence[str]) -> dict[str, list[str]]:
        return {UNSPLIT: list(files)}


def is_model_labelled(path: Path) -> bool:
    """Return whether ``path`` is a JSON file with the mark of ``mmsan label``."""
    return path.suffix.lower() == ".json" and path.is_file() and _MARK in read_sample(path)


def read_image_locations(path: Path) -> tuple[Path, list[str]]:
    """Return the directory of a model-labelled file's images, and their relative paths.

    Raises:
        UserError: The file is invalid, or the directory does not exist.
    """
    content = load_json(path)
    with wrap_parse_errors(path):
        root = (path.resolve().parent / content["info"]["image_root"]).resolve()
        names = [str(image["file_name"]) for image in content["images"]]
    if not root.is_dir():
        raise UserError(
            f"{path} expects its images in {root}, which does not exist. Set its info.image_root "
            "to their directory: an absolute path, or one relative to the file."
        )
    return root, sorted(names)


def serialize_model_labels(
    images: Sequence[LabeledImage], classes: Sequence[str], image_root: Path, path: Path
) -> bytes:
    """Return the content of the file ``path``.

    Args:
        images: With scores. Each ``file_name`` is relative to ``image_root``.
        classes: The class names, in label order.
        image_root: Stored relative to ``path``, so that the two can be moved together.
        path: Where the content will be written.
    """
    root, directory = image_root.resolve(), path.resolve().parent
    if root.drive == directory.drive:
        root = Path(os.path.relpath(root, directory))
    sections = build_sections(images, classes, first_image_id=1)
    scores = (score for image in images for _, _, score, *_ in image.iterate_objects())
    for row, score in zip(sections["annotations"], scores, strict=True):
        row["score"] = round(score or 0, 4)
    info = {"description": _MARK, "image_root": root.as_posix()}
    return json.dumps({"info": info, "licenses": [], **sections}).encode()
