"""Tables of strings as text. The first row is the header."""

from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def format_text_table(rows: Rows) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) + "\n"
        for first, *cells in rows
    )


def format_markdown_table(rows: Rows) -> str:
    """Return a pipe table. Cells are not escaped."""
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body])
