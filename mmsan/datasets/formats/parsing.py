"""Reading text, JSON and XML within size limits, and parsing the values that formats share."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lxml import etree

from mmsan.structures.annotations import Corners
from mmsan.utils.errors import UserError

MAX_TEXT_BYTES = 256 * 2**20
MAX_JSON_BYTES = 2**31
_SAMPLE_BYTES = 4096
_XML_OPTIONS = {"resolve_entities": False, "no_network": True, "remove_comments": True}
_XML_PARSER = etree.XMLParser(**_XML_OPTIONS)
_FLAGS = dict.fromkeys(("1", "1.0", "true"), True)
_FLAGS |= dict.fromkeys(("", "0", "0.0", "false", "none", "unspecified"), False)


@contextmanager
def wrap_parse_errors(path: Path | str, title: str = "COCO JSON") -> Iterator[None]:
    """Convert an error from a missing or malformed value into a ``UserError`` that names it."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} is not valid {title}: an entry has no {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError, etree.XMLSyntaxError) as error:
        raise UserError(f"{path} is not valid {title}: {error}.") from None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, or raise ``UserError`` if it is larger than ``max_bytes``."""
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes // 2**20} MB.")
    return path.read_bytes()


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return a text file's content, or raise ``UserError`` if it is not Unicode or too large."""
    data = read_bytes(path, max_bytes)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_sample(path: Path, max_bytes: int = _SAMPLE_BYTES) -> str:
    """Return the start of a text file, which is enough to recognize its format."""
    with path.open("rb") as file:
        data = file.read(max_bytes)
    return data.decode(json.detect_encoding(data), errors="replace")


def load_json(path: Path) -> Any:
    """Parse a JSON file without its ``segmentation`` entries, most of a COCO file's memory.

    Raises:
        UserError: The file is invalid or too large.
    """

    def drop_segmentation(entry: dict) -> dict:
        entry.pop("segmentation", None)
        return entry

    try:
        return json.loads(read_text(path, MAX_JSON_BYTES), object_hook=drop_segmentation)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def parse_xml(path: Path, root_tag: str, max_bytes: int) -> etree._Element:
    """Parse an XML file in its declared encoding. Call it inside ``wrap_parse_errors``."""
    root = etree.fromstring(read_bytes(path, max_bytes).lstrip(), _XML_PARSER)
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise ValueError("it declares entities, which are not expanded")
    if root.tag != root_tag:
        raise ValueError(f"its root element is <{root.tag}>, not <{root_tag}>")
    return root


def read_root_tag(path: Path) -> str | None:
    """Return the name of an XML file's root element, or None if the start is not valid XML."""
    try:
        with path.open("rb") as file:
            return next(etree.iterparse(file, events=("start",), **_XML_OPTIONS))[1].tag
    except etree.XMLSyntaxError:
        return None


def parse_flag(value: object, name: str) -> bool:
    """Parse a Boolean field called ``name``, or raise ``ValueError``."""
    if (text := str(value).strip().lower()) not in _FLAGS:
        raise ValueError(f"{name} must be 0 or 1, got {value!r}")
    return _FLAGS[text]


def parse_number(text: str | None, name: str, default: float | None = None) -> float:
    """Parse a numeric field called ``name``, or raise ``ValueError``. Empty means ``default``."""
    text = (text or "").strip()
    if not text and default is not None:
        return default
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} must be a number such as 45 or 45.7, got {text!r}") from None


def format_number(value: float, digits: int = 3) -> str:
    """Round to ``digits`` decimal places, and omit trailing zeros."""
    return f"{value:.{digits}f}".rstrip("0").rstrip(".")


def compute_enclosing_box(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the smallest box that contains the points, or raise ``ValueError``."""
    if not xs or not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError(f"a shape needs finite points, got {list(zip(xs, ys, strict=True))}")
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(corners: Corners, degrees: float, is_ellipse: bool = False) -> Corners:
    """Return the box that encloses a box, or its inscribed ellipse, rotated about its center."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = abs(x2 - x1), abs(y2 - y1)
    terms = ((width * cos, height * sin), (width * sin, height * cos))
    dx, dy = ((math.hypot(*pair) if is_ellipse else sum(pair)) / 2 for pair in terms)
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - dx, y - dy, x + dx, y + dy
