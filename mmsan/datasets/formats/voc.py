"""PASCAL VOC XML, also as LabelImg, CVAT, VoTT and Roboflow write it."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lxml import etree

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat, LabeledImage
from mmsan.datasets.formats.parsing import (
    enclose_rotated_box,
    format_number,
    parse_flag,
    parse_number,
    parse_xml,
    read_root_tag,
    read_text,
    wrap_parse_errors,
)
from mmsan.datasets.name_index import get_stem
from mmsan.datasets.split_names import UNSPLIT
from mmsan.structures.annotations import RawImage, RawObject, normalize_class_name
from mmsan.utils.errors import UserError

MAX_XML_BYTES = 32 * 2**20
_SAMPLE_FILE_COUNT = 20
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
# Converters copy the official header into their own files, so the file name must match too.
_OFFICIAL_DATABASE = re.compile(r"The VOC20\d\d Database")
_OFFICIAL_STEM = re.compile(r"(20\d\d_)?\d{6}")
_LABEL_MAP, _LABEL_MAP_HEADER = "labelmap.txt", "# label:color_rgb:parts:actions"


class _ParsedXml(NamedTuple):
    """``origin`` is the coordinate of the first pixel, if the file itself determines it."""

    image: RawImage
    origin: int | None
    looks_zero_based: bool


class VocFormat(AnnotationFormat):
    """One XML file for each image.

    The corners count from 1, as in the official data, unless a file of the dataset has a corner
    of 0 or a fractional one.
    """

    name, title = "voc", "VOC or LabelImg XML"
    one_file_per_image = True
    empty_file_hint = "an XML file that holds only <annotation/>"

    def __init__(self, listing: DirectoryListing) -> None:
        super().__init__(listing)
        self._files: list[str] = []
        self._parsed: dict[str, _ParsedXml] = {}

    def recognize(self) -> list[str]:
        def is_annotation(file: str) -> bool:
            return read_root_tag(self.root / file) in ("annotation", None)  # None is invalid XML.

        files = self.listing.get_files(".xml")
        # Without an annotation among the first few, they are sidecar files of another kind.
        if any(map(is_annotation, filter(self.listing.has_image_for, files[:_SAMPLE_FILE_COUNT]))):
            self._files = [f for f in files if self.listing.has_image_for(f) or is_annotation(f)]
        else:
            self._files = list(filter(is_annotation, files))
        return self._files

    def read(self, file: str) -> AnnotationFile:
        image, origin, _ = self._parse_file(file)
        if origin is None and self._zero_based_file is None:
            image = image._replace(one_based=True)
        return AnnotationFile([image], self._categories)

    def describe(self) -> str:
        origins = {parsed.origin for parsed in self._parsed.values()}
        if None in origins and self._zero_based_file:
            return f"VOC XML, 0-based ({self._zero_based_file} has a corner of 0 or a fraction)"
        return f"VOC XML, {0 if origins == {0} else 1}-based"

    def _parse_file(self, file: str) -> _ParsedXml:
        if file not in self._parsed:
            self._parsed[file] = _parse_annotation(self.root / file)
        return self._parsed[file]

    @cached_property
    def _zero_based_file(self) -> str | None:
        """The first file that reveals 0-based corners. All splits share the one convention."""
        for file in self._files if self.listing.version > 1 else ():
            with suppress(UserError):  # Reported when its own split is read.
                if self._parse_file(file).looks_zero_based:
                    return file
        return None

    @cached_property
    def _categories(self) -> dict[str, str]:
        """The classes that CVAT's label map declares."""
        names = [
            line.rsplit(":", 3)[0]
            for file in self.listing.get_files(".txt")
            if posixpath.basename(file) == _LABEL_MAP
            for line in read_text(self.root / file).splitlines()
            if line != _LABEL_MAP_HEADER
        ]
        return {name: name for name in names}

    @classmethod
    def get_image_directory(cls, split: str) -> str:
        return "JPEGImages"

    @classmethod
    def write(
        cls, splits: Mapping[str, Sequence[LabeledImage]], classes: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        yield _LABEL_MAP, "\n".join([_LABEL_MAP_HEADER, *(f"{name}:::" for name in classes), ""])
        for split, images in splits.items():
            stems = [get_stem(image.file_name) for image in images]
            for stem, image in zip(stems, images, strict=True):
                yield f"Annotations/{stem}.xml", serialize_voc(image, classes)
            if list(splits) != [UNSPLIT]:
                yield get_split_list_path(Path(), split).as_posix(), "\n".join([*stems, ""])


def get_split_list_path(tree: Path, split: str) -> Path:
    """Return the path of the list of ``split`` in a VOC tree."""
    return tree / "ImageSets" / "Main" / f"{split}.txt"


def _parse_annotation(path: Path) -> _ParsedXml:
    with wrap_parse_errors(path, "VOC XML"):
        root = parse_xml(path, "annotation", MAX_XML_BYTES)
        # Not a person's <part>, which also has a name and a box.
        parsed = [_parse_object(element) for element in root.iter("{*}object")]
        fields, size = _get_fields(root), _get_fields(root.find("size"))
        width, height = (parse_number(size.get(tag), f"<{tag}>", 0) for tag in ("width", "height"))
        origin = {"0": 0, "1": 1}.get(fields.get("origin", ""))
        objects = [_transform_object(stated, origin or 0, rotation) for stated, rotation in parsed]
    image = RawImage(path, path.name, (width, height), objects)
    if (
        origin is None
        and _OFFICIAL_STEM.fullmatch(path.stem)
        and _OFFICIAL_DATABASE.fullmatch(root.findtext("source/database", ""))
    ):
        origin, image = 1, image._replace(one_based=True)
    looks_zero_based = origin is None and any(_is_zero_based(stated) for stated, _ in parsed)
    return _ParsedXml(image, origin, looks_zero_based)


def _get_fields(element: etree._Element | None) -> dict[str, str]:
    return {} if element is None else {child.tag: child.text or "" for child in element}


def _parse_object(element: etree._Element) -> tuple[RawObject, float]:
    """Return the object, and CVAT's rotation of its box in degrees."""
    boxes = element.findall("bndbox")
    if len(boxes) != 1:
        raise ValueError("each <object> needs one <bndbox>, with xmin, ymin, xmax and ymax")
    fields, box = _get_fields(element), _get_fields(boxes[0])
    x1, y1, x2, y2 = (parse_number(box.get(tag), f"<{tag}>") for tag in _CORNER_TAGS)
    is_crowd = parse_flag(fields.get("iscrowd"), "<iscrowd>")
    ignore = is_crowd or parse_flag(fields.get("difficult"), "<difficult>")
    rotation = None
    if "attributes" in fields:
        rotation = element.findtext("attributes/attribute[name='rotation']/value")
    stated = RawObject(fields.get("name", ""), (x1, y1, x2, y2), ignore, is_crowd)
    return stated, parse_number(rotation, "the rotation", 0)


def _transform_object(stated: RawObject, origin: int, rotation: float) -> RawObject:
    """A stated origin is subtracted before validation, so a box may be narrower than a pixel."""
    x1, y1, x2, y2 = stated.corners
    corners = enclose_rotated_box((x1 - origin, y1 - origin, x2, y2), rotation)
    return stated._replace(corners=corners) if origin or rotation else stated


def _is_zero_based(stated: RawObject) -> bool:
    x1, y1, x2, y2 = stated.corners
    return x1 != x2 and y1 != y2 and any(value == 0 or value % 1 > 0 for value in stated.corners)


def serialize_voc(image: LabeledImage, classes: Sequence[str]) -> str:
    """Return the XML of one image, with 1-based corners and an ``<origin>`` that says so."""
    root = etree.Element("annotation")
    _append_fields(root, filename=normalize_class_name(posixpath.basename(image.file_name)))
    _append_fields(etree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
    _append_fields(root, origin=1)
    for (x1, y1, x2, y2), label, score, ignore, crowd in image.iterate_objects():
        element = etree.SubElement(root, "object")
        name = normalize_class_name(classes[label])
        _append_fields(element, name=name, pose="Unspecified", truncated=0, difficult=int(ignore))
        if crowd:
            _append_fields(element, iscrowd=1)
        if score is not None:
            _append_fields(element, score=format_number(score, 6))
        corners = dict(zip(_CORNER_TAGS, map(format_number, (x1 + 1, y1 + 1, x2, y2)), strict=True))
        _append_fields(etree.SubElement(element, "bndbox"), **corners)
    return etree.tostring(root, encoding="unicode", pretty_print=True)


def _append_fields(parent: etree._Element, **fields: object) -> None:
    for tag, value in fields.items():
        # A file name that is not valid Unicode has surrogates, which XML cannot hold.
        etree.SubElement(parent, tag).text = str(value).encode(errors="replace").decode()
