"""CSV with one box in each row, as TensorFlow's tutorials and Roboflow write it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmsan.datasets.formats.base import AnnotationFile, LabeledImage
from mmsan.datasets.formats.parsing import (
    format_number,
    parse_flag,
    parse_number,
    wrap_parse_errors,
)
from mmsan.datasets.formats.table import (
    HEADINGS,
    Header,
    TableFormat,
    escape_cell,
    find_columns,
    iterate_header_candidates,
    unescape_cell,
)
from mmsan.structures.annotations import RawImage, RawObject

CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED_COLUMNS = ("filename", "class", *CORNER_COLUMNS)
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d?,\d{3}")


class CsvFormat(TableFormat):
    """A table with corners in 0-based pixels. A row without a box states a background image."""

    name, title = "csv", "CSV"

    def find_header(self, text: str) -> Header | None:
        for line_index, delimiter, names in iterate_header_candidates(text):
            indices = find_columns(names, HEADINGS)
            if indices.keys() >= set(_REQUIRED_COLUMNS):
                return Header(line_index, delimiter, indices)
        return None

    def read(self, file: str) -> AnnotationFile:
        header, _, rows = self.read_table(path := self.root / file)
        images: dict[tuple, RawImage] = {}
        for location, cells in rows:
            with wrap_parse_errors(location, "CSV"):
                image = _parse_row(cells, header, path)
            first = images.setdefault((image.name, image.size, image.split), image)
            if first is not image:
                first.objects.extend(image.objects)
        return AnnotationFile(list(images.values()), {})


def _parse_row(cells: list[str], header: Header, path: Path) -> RawImage:
    row = {
        column: cells[index] if index < len(cells) else ""
        for column, index in header.column_indices.items()
    }

    def parse_cell(column: str, default: float | None = None) -> float:
        text = row.get(column, "")
        if header.delimiter != "," and not _AMBIGUOUS_COMMA.fullmatch(text):
            text = text.replace(",", ".")  # The decimal comma of a European spreadsheet.
        return parse_number(text, column, default)

    if not row["filename"]:
        raise ValueError("the filename is empty")
    objects = []
    if any(row[column] for column in ("class", *CORNER_COLUMNS)):
        x1, y1, x2, y2 = map(parse_cell, CORNER_COLUMNS)
        difficult = parse_flag(row.get("difficult"), "difficult")
        objects.append(RawObject(unescape_cell(row["class"]), (x1, y1, x2, y2), difficult))
    size = (parse_cell("width", 0), parse_cell("height", 0))
    split = row.get("split") or None
    return RawImage(path, unescape_cell(row["filename"]), size, objects, split=split)


def serialize_csv_header() -> str:
    """Return the first line, after the byte order mark that tells a spreadsheet it is UTF-8."""
    columns = ["filename", "width", "height", "class", *CORNER_COLUMNS, "score"]
    return "\ufeff" + _serialize_rows([columns])


def serialize_csv_rows(image: LabeledImage, classes: Sequence[str]) -> str:
    """Return one row for each box, or one row without a box. No cell is a spreadsheet formula."""
    prefix = [escape_cell(image.file_name), image.width, image.height]
    rows = [
        [
            *prefix,
            escape_cell(classes[label]),
            *(format_number(value, 2) for value in box),
            "" if score is None else format_number(score, 6),
        ]
        for box, label, score, *_ in image.iterate_objects()
    ]
    return _serialize_rows(rows or [prefix + [""] * 6])


def _serialize_rows(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()
