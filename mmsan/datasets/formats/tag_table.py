"""Image-level labels as CSV: a column of images, and their tags in one column or one each."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice

from mmsan.datasets.formats.base import AnnotationFile
from mmsan.datasets.formats.parsing import parse_flag, wrap_parse_errors
from mmsan.datasets.formats.table import (
    HEADINGS,
    Header,
    TableFormat,
    find_columns,
    iterate_header_candidates,
    normalize_heading,
    unescape_cell,
)
from mmsan.structures.annotations import RawImage, normalize_class_name
from mmsan.utils.errors import UserError

_HEADINGS = {
    "image": (*HEADINGS["filename"], "filepath", "imageid"),
    "tags": ("tags", "labels", "classes", "categories", "tag", *HEADINGS["class"]),
    "split": HEADINGS["split"],
}
_BOX_HEADINGS = frozenset({*HEADINGS["xmin"], "x", "bbox", "bboxx", "xcenter", "cx", "left"})
_FLAG = re.compile(r"[01](\.0)?|true|false", re.IGNORECASE)
_SAMPLE_ROW_COUNT = 50
_TAG_SEPARATOR = re.compile(r"[,;|\r\n]")


class TagTableFormat(TableFormat):
    """An image may have several rows. One without any tag shows none of the classes."""

    name, title = "tag-csv", "CSV of image tags"
    has_boxes = False

    def find_header(self, text: str) -> Header | None:
        """Without a tag column, at least half of the other values must be flags."""
        for line_index, delimiter, names in iterate_header_candidates(text):
            columns = find_columns(names, _HEADINGS)
            if "image" not in columns or len(names) < 2:
                continue
            if not _BOX_HEADINGS.isdisjoint(names):
                return None
            lines = io.StringIO(text, newline="").readlines()[line_index + 1 :]
            rows = islice(filter(None, csv.reader(lines, delimiter=delimiter)), _SAMPLE_ROW_COUNT)
            if "tags" in columns or _has_mostly_flags(rows, _list_flag_columns(names, columns)):
                return Header(line_index, delimiter, columns)
        return None

    def read(self, file: str) -> AnnotationFile:
        header, headings, rows = self.read_table(path := self.root / file)
        columns = header.column_indices
        tags_by_image: dict[tuple[str, str], list[str]] = {}
        for location, cells in rows:
            with wrap_parse_errors(location, "CSV"):
                if not (name := unescape_cell(cells[columns["image"]])):
                    raise ValueError("the filename is empty")
                split = cells[columns["split"]] if "split" in columns else ""
                tags = tags_by_image.setdefault((name, split), [])
                tags += _parse_tags(cells, headings, columns)
        if not tags_by_image:
            raise UserError(f"{path} has no row after its header.")
        images = [
            RawImage(path, name, (0, 0), [], split=split or None, image_labels=(*sorted({*tags}),))
            for (name, split), tags in tags_by_image.items()
        ]
        return AnnotationFile(images, {})


def _has_mostly_flags(rows: Iterable[list[str]], indices: list[int]) -> bool:
    """A few other values are allowed, so that reading the file reports their line and column."""
    cells = (row[index].strip() for row in rows for index in indices if index < len(row))
    is_flag = [bool(_FLAG.fullmatch(cell)) for cell in cells if cell]
    return 2 * sum(is_flag) >= len(is_flag) > 0


def _list_flag_columns(headings: list[str], columns: dict[str, int]) -> list[int]:
    """A column without a heading, such as the row index that pandas writes, is not a class."""
    return [
        index
        for index, heading in enumerate(headings)
        if normalize_heading(heading) and index not in columns.values()
    ]


def _parse_tags(cells: list[str], headings: list[str], columns: dict[str, int]) -> list[str]:
    if "tags" not in columns:
        indices = _list_flag_columns(headings, columns)
        tags = [headings[index] for index in indices if parse_flag(cells[index], headings[index])]
    elif (cell := unescape_cell(cells[columns["tags"]])).startswith("[") and cell.endswith("]"):
        tags = [tag.strip(" '\"") for tag in cell[1:-1].split(",")]  # A list, as pandas writes it.
    else:
        tags = _TAG_SEPARATOR.split(cell)
    return list(filter(None, map(normalize_class_name, tags)))
