"""What the CSV formats share: finding the header, parsing rows, and escaping formulas."""

import csv
import io
import re
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mmsan.datasets.formats.base import AnnotationFormat
from mmsan.datasets.formats.parsing import read_sample, read_text, wrap_parse_errors
from mmsan.utils.errors import UserError

# Column -> its accepted headings, without case and punctuation, the preferred one first.
HEADINGS = {
    "filename": ("filename", "imagepath", "imagename", "image", "file", "path"),
    "class": ("class", "classname", "labelname", "label", "category"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "difficult": ("difficult",),
    "split": ("split", "subset"),
}
_FORMULA_START = re.compile(r"[' ]*[=+\-@\t\r]")  # A spreadsheet evaluates such a cell.
# A table with one column for each class has long lines.
_SAMPLE_BYTES, _MAX_HEADER_LINES = 2**16, 100

# Each non-empty row: its location for messages, and at least one stripped cell for each heading.
Rows = Iterator[tuple[str, list[str]]]


class Header(NamedTuple):
    """The line that names a table's columns, and the index of each column that was recognized."""

    line_index: int
    delimiter: str
    column_indices: dict[str, int]


class TableFormat(AnnotationFormat):
    """A format of CSV files, which are recognized by their header. A title may precede it."""

    states_splits = True

    @abstractmethod
    def find_header(self, text: str) -> Header | None:
        """Return this format's header in ``text``, the start of a file, if it has one."""

    def _read_header(self, path: Path) -> Header | None:
        return self.find_header(read_sample(path, _SAMPLE_BYTES))

    def recognize(self) -> list[str]:
        files = self.listing.get_files(".csv", ".tsv")
        return [file for file in files if self._read_header(self.root / file)]

    def read_table(self, path: Path) -> tuple[Header, list[str], Rows]:
        """Return a recognized file's header, its headings, and its rows.

        Iteration raises ``UserError`` at a malformed row.
        """
        header = self._read_header(path)
        assert header is not None
        return header, *_parse_rows(read_text(path), header.line_index, header.delimiter, path)


def _parse_rows(text: str, header_index: int, delimiter: str, path: Path) -> tuple[list[str], Rows]:
    lines = io.StringIO(text, newline="").readlines()[header_index:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def iterate_cells() -> Iterator[list[str]]:
        try:
            for cells in reader:
                yield [cell.strip() for cell in cells]
        except csv.Error as error:
            raise UserError(f"{path} is not valid CSV: {error}.") from None

    def iterate_rows() -> Rows:
        for cells in rows:
            location = f"{path}, line {header_index + reader.line_num},"
            with wrap_parse_errors(location, "CSV"):
                if any(cells[len(headings) :]):
                    raise ValueError(f"expected {len(headings)} cells, got {len(cells)}")
            if any(cells) and cells != headings:
                yield location, cells + [""] * (len(headings) - len(cells))

    rows = iterate_cells()
    headings = next(rows)
    return headings, iterate_rows()


def normalize_heading(cell: str) -> str:
    """Return a heading without case and punctuation."""
    return re.sub(r"[\W_]", "", cell).casefold()


def iterate_header_candidates(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the index, delimiter and normalized cells of the first lines, for each delimiter."""
    for line_index, line in enumerate(
        io.StringIO(text, newline="").readlines()[:_MAX_HEADER_LINES]
    ):
        for delimiter in ",;\t|":
            yield line_index, delimiter, list(map(normalize_heading, line.split(delimiter)))


def find_columns(
    names: list[str], headings_by_column: dict[str, tuple[str, ...]]
) -> dict[str, int]:
    """Return the index in the normalized ``names`` of each column that has one of its headings."""
    return {
        column: names.index(matches[0])
        for column, headings in headings_by_column.items()
        if (matches := [heading for heading in headings if heading in names])
    }


def escape_cell(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate the cell."""
    return f"'{text}" if _FORMULA_START.match(text) else text


def unescape_cell(text: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from evaluating a cell."""
    return text[1:] if text.startswith("'") and _FORMULA_START.match(text) else text
