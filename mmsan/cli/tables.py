"""The report of ``mmsan check`` as text."""

from typing import Any

from mmsan.utils.tables import format_text_table

_COUNT_TITLES = {
    "images": "images",
    "background": "  without objects",
    "boxes": "boxes",
    "ignored": "  difficult or crowd",
}
_SIZE_TITLES = {"small": "  under 32x32", "medium": "  to 96x96", "large": "  larger"}


def format_check_report(report: dict[str, Any]) -> str:
    """Return the format, a table of counts with one column for each split, and the problems."""
    columns = [*report["splits"].values(), report]
    rows = [["", *report["splits"], "total"]]
    for key, title in _COUNT_TITLES.items():
        if key == "images" or report["boxes"]:
            rows.append([title, *(str(column[key]) for column in columns)])
    for key, title in _SIZE_TITLES.items() if report["boxes"] else ():
        rows.append([title, *(str(column["sizes"][key]) for column in columns)])
    for name in report["classes"]:
        rows.append([name, *(str(column["classes"][name]) for column in columns)])
    lines = [f"Format: {report['format_description']}", "", format_text_table(rows)]
    lines.append("Problems:" if report["problems"] else "No problems.")
    for problem in report["problems"]:
        severity = "ERROR " if problem["fatal"] else ""
        lines.append(f"  {severity}{problem['kind']}: {problem['count']}\n    {problem['example']}")
    return "\n".join(lines)
