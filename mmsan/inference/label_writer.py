"""Writing detections as YOLO, VOC or CSV labels, without replacing labels that a user edited."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from mmsan.inference.sources import FRAMES_SUFFIX, Source
from mmsan.structures.detections import ImageDetections
from mmsan.utils.errors import UserError
from mmsan.utils.files import atomic_write

LABEL_DIRECTORY = "labels"
_SUFFIXES = {"yolo": ".txt", "voc": ".xml"}
_CLASSES_NAME, _CSV_NAME = f"{LABEL_DIRECTORY}/classes.txt", "detections.csv"
# Label formats have no field for a signature, so this file lists a hash of each one written.
_MANIFEST_NAME = ".mmsan-labels"


class LabelWriter:
    """Writes the labels of one run into ``directory``, in the format yolo, voc or csv."""

    def __init__(self, directory: Path, label_format: str, classes: Sequence[str]) -> None:
        self._directory, self._format, self._classes = directory, label_format, classes
        self._open_files = ExitStack()
        self._csv_file: BinaryIO | None = None
        self._is_started = False

    def append(self, detections: ImageDetections) -> None:
        """Write one image's labels. Only CSV has scores, which labeling tools would reject."""
        # Imported late, since this loads every format's parser.
        from mmsan.datasets.formats import csv_table, voc, yolo
        from mmsan.datasets.formats.base import LabeledImage

        image = LabeledImage(**detections._asdict())
        if self._format == "csv":
            header = "" if self._csv_file else csv_table.serialize_csv_header()
            self._append_csv_rows(header + csv_table.serialize_csv_rows(image, self._classes))
            return
        image = image._replace(scores=None)
        if self._format == "voc":
            text = voc.serialize_voc(image, self._classes)
        else:
            text = yolo.serialize_yolo(image)
            if not self._is_started:
                self._write_file(_CLASSES_NAME, yolo.serialize_class_names(self._classes))
        self._is_started = True
        self._write_file(_get_label_name(detections.file_name, self._format), text)

    def close(self) -> None:
        """Complete the CSV file, if there is one."""
        self._open_files.close()
        if self._csv_file is not None:
            self._record_hash(_hash_file(self._directory, _CSV_NAME))

    def _append_csv_rows(self, rows: str) -> None:
        if self._csv_file is None:
            path = self._directory / _CSV_NAME
            self._csv_file = self._open_files.enter_context(atomic_write(path))
        self._csv_file.write(rows.encode(errors="surrogateescape"))

    def _write_file(self, name: str, text: str) -> None:
        content = text.encode(errors="surrogateescape")
        self._record_hash(_hash_content(name, [content]))  # First, in case the process is killed.
        with atomic_write(self._directory / name) as file:
            file.write(content)

    def _record_hash(self, digest: bytes) -> None:
        with (self._directory / _MANIFEST_NAME).open("ab") as manifest:
            manifest.write(b"\n" + digest)


def require_replaceable_labels(
    directory: Path, label_format: str, sources: Sequence[Source]
) -> None:
    """Check that labels for ``sources`` can be written into ``directory``.

    Raises:
        UserError: Two images would share a label file, or a label file exists that mmsan did not
            write or that was edited since.
    """
    manifest_path = directory / _MANIFEST_NAME
    digests = set(manifest_path.read_bytes().split()) if manifest_path.exists() else set()
    for name in _list_label_names(directory, label_format, sources):
        if (directory / name).exists() and _hash_file(directory, name) not in digests:
            raise UserError(
                f"{directory / name} was edited or was not written by mmsan, and would be "
                "overwritten. Choose another --out."
            )


def _list_label_names(
    directory: Path, label_format: str, sources: Sequence[Source]
) -> Iterator[str]:
    if label_format == "csv":
        yield _CSV_NAME
        return
    owners = {_CLASSES_NAME: "the class list"} if label_format == "yolo" else {}
    for source in sources:
        name = _get_label_name(source.name, label_format)
        if not source.is_video and owners.setdefault(name, source.name) != source.name:
            raise UserError(f"{owners[name]} and {source.name} would share the file {name}.")
        frames_directory = directory / LABEL_DIRECTORY / (source.name + FRAMES_SUFFIX)
        for path in frames_directory.glob(f"*{_SUFFIXES[label_format]}"):
            yield path.relative_to(directory).as_posix()
    yield from owners


def _get_label_name(image_name: str, label_format: str) -> str:
    return str(PurePosixPath(LABEL_DIRECTORY, image_name).with_suffix(_SUFFIXES[label_format]))


def _hash_file(directory: Path, name: str) -> bytes:
    with (directory / name).open("rb") as file:
        return _hash_content(name, file)


def _hash_content(name: str, chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest().encode()
