"""Writing ``detections.json``: a COCO file whose annotations have a ``score``."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write

FORMAT_VERSION = 1
DESCRIPTION = "mmsan detections"
_HEADER_BYTES = 200  # A file's description is within this prefix.
_MIN_SNAPSHOT_INTERVAL_SECONDS = 0.5
_MAX_SNAPSHOT_TIME_FRACTION = 0.01
# A journal line is these three parts around an image and its annotations. JSON escapes quotes
# within strings, so a file name cannot contain the separator.
_LINE_START, _LINE_SEPARATOR, _LINE_END = b'{"image": ', b', "annotations": [', b"]}\n"


def require_replaceable(path: Path, description: str = DESCRIPTION) -> None:
    """Raise ``UserError`` if ``path`` exists and does not have ``description`` in its header."""
    if path.exists():
        with path.open("rb") as file:
            if description.encode() not in file.read(_HEADER_BYTES):
                raise UserError(
                    f"{path} was not written by mmsan, and would be overwritten. "
                    "Choose another --out."
                )


def write_detections(path: Path, images: Sequence[ImageDetections], classes: Sequence[str]) -> None:
    """Write the file atomically.

    Args:
        path: The output file.
        images: The detections of every image, including images that have none.
        classes: The class names, in label order.
    """

    def serialize_all_annotations() -> Iterator[bytes]:
        annotation_count = 0
        for image_id, image in enumerate(images, 1):
            yield _serialize_annotations(image, image_id, annotation_count + 1)
            annotation_count += len(image.boxes)

    records = (_serialize_image(image, image_id, {}) for image_id, image in enumerate(images, 1))
    _write_file(path, classes, records, serialize_all_annotations())


class DetectionsWriter:
    """Writes the file an image at a time, in constant memory, so that a crash loses no result.

    Each image is appended at once to a JSON Lines journal beside ``path``. ``path`` is rebuilt from
    the journal periodically and by ``close``, which then deletes the journal.
    """

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self._path, self._classes = path, classes
        self._journal_path = path.with_suffix(".journal.jsonl")
        self._image_count = self._annotation_count = 0
        self._next_snapshot_time = -math.inf

    def append(self, image: ImageDetections, extra_fields: Mapping[str, Any]) -> None:
        """Add an image's detections. ``extra_fields`` go into its entry of ``images``."""
        image_id = self._image_count + 1
        record = _serialize_image(image, image_id, extra_fields)
        annotations = _serialize_annotations(image, image_id, self._annotation_count + 1)
        with self._journal_path.open("ab" if self._image_count else "wb") as journal:
            if not self._image_count:
                journal.write(_serialize_header(self._classes) + b"}\n")
            journal.write(_LINE_START + record + _LINE_SEPARATOR + annotations + _LINE_END)
        self._image_count = image_id
        self._annotation_count += len(image.boxes)
        if (start_time := time.monotonic()) >= self._next_snapshot_time:
            self._write_snapshot()
            interval = (time.monotonic() - start_time) / _MAX_SNAPSHOT_TIME_FRACTION
            self._next_snapshot_time = start_time + max(interval, _MIN_SNAPSHOT_INTERVAL_SECONDS)

    def close(self) -> None:
        """Write the final file, unless no image was added.

        Raises:
            UserError: The write failed. The journal is kept.
        """
        if not self._image_count:
            return
        try:
            self._write_snapshot()
        except OSError as error:
            raise UserError(
                f"{self._path} could not be completed: {error.strerror}. The results of all "
                f"{self._image_count} finished images are in {self._journal_path}."
            ) from None
        self._journal_path.unlink()

    def _write_snapshot(self) -> None:
        _write_file(self._path, self._classes, self._read_column(0), self._read_column(1))

    def _read_column(self, column: int) -> Iterator[bytes]:
        with self._journal_path.open("rb") as journal:
            next(journal)
            for line, _ in zip(journal, range(self._image_count), strict=False):
                yield line[len(_LINE_START) : -len(_LINE_END)].split(_LINE_SEPARATOR)[column]


def _write_file(
    path: Path, classes: Sequence[str], images: Iterable[bytes], annotations: Iterable[bytes]
) -> None:
    """Stream the serialized chunks, since the whole content could take gigabytes."""
    with atomic_write(path) as file:
        file.write(_serialize_header(classes))
        for key, chunks in ((b"images", images), (b"annotations", annotations)):
            file.write(b', "%s": [' % key)
            for index, chunk in enumerate(filter(None, chunks)):
                file.write(b", " + chunk if index else chunk)
            file.write(b"]")
        file.write(b"}")


def _serialize_header(classes: Sequence[str]) -> bytes:
    """Return the start of the JSON object, without its closing brace."""
    info = {"description": DESCRIPTION, "format_version": FORMAT_VERSION}
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    return json.dumps({"info": info, "categories": categories})[:-1].encode()


def _serialize_image(image: ImageDetections, image_id: int, fields: Mapping[str, Any]) -> bytes:
    size = {"width": image.width, "height": image.height}
    return json.dumps({"id": image_id, "file_name": image.file_name, **size, **fields}).encode()


def _serialize_annotations(image: ImageDetections, image_id: int, first_id: int) -> bytes:
    """Ids count from 1, because pycocotools takes an annotation id of 0 for "no match"."""
    corners = image.boxes.astype(np.float64).round(4)
    boxes = np.hstack([corners[:, :2], (corners[:, 2:] - corners[:, :2]).round(4)]).tolist()
    rows = zip(boxes, image.scores.tolist(), image.labels.tolist(), strict=True)
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": label + 1,
            "bbox": box,
            "area": round(box[2] * box[3], 2),
            "iscrowd": 0,
            "score": score,
        }
        for annotation_id, (box, score, label) in enumerate(rows, first_id)
    ]
    return json.dumps(annotations)[1:-1].encode()
