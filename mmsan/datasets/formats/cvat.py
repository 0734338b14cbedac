"""CVAT for images XML."""

from pathlib import Path

from lxml import etree

from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat
from mmsan.datasets.formats.parsing import (
    compute_enclosing_box,
    enclose_rotated_box,
    parse_flag,
    parse_number,
    parse_xml,
    read_root_tag,
    wrap_parse_errors,
)
from mmsan.structures.annotations import Corners, RawImage, RawObject

MAX_XML_BYTES = 2**29


class CvatFormat(AnnotationFormat):
    """One XML file for a task or a project. Each image may state its subset."""

    name, title = "cvat", "CVAT for images XML"
    states_splits = True

    def recognize(self) -> list[str]:
        return [
            file
            for file in self.listing.get_files(".xml")
            if not self.listing.has_image_for(file)
            and read_root_tag(self.root / file) == "annotations"
        ]

    def read(self, file: str) -> AnnotationFile:
        path = self.root / file
        with wrap_parse_errors(path, self.title):
            root = parse_xml(path, "annotations", MAX_XML_BYTES)
            if root.find("track") is not None:
                raise ValueError("it is CVAT for video. Export it as CVAT for images")
            names = [name.text or "" for name in root.iterfind("meta//labels/label/name")]
            images = [_parse_image(element, path) for element in root.iterfind("image")]
        return AnnotationFile(images, {name: name for name in names})


def _parse_image(element: etree._Element, path: Path) -> RawImage:
    objects, warnings = [], []
    for shape in element.iterchildren("*"):
        corners = _parse_shape(shape)
        if corners is not None:
            difficult = shape.findtext("attribute[@name='difficult']")
            objects.append(
                RawObject(shape.attrib["label"], corners, parse_flag(difficult, "difficult"))
            )
        elif shape.tag != "tag":
            warnings.append(f"{shape.tag} shapes, which define no box, skipped")
    width, height = (parse_number(element.get(key), key, 0) for key in ("width", "height"))
    subset = element.get("subset", "")
    name = element.attrib["name"]
    return RawImage(
        path,
        f"{subset}/{name}" if subset else name,  # A project exports images/SUBSET/NAME.
        (width, height),
        objects,
        split=subset or None,
        warnings=tuple(warnings),
    )


def _parse_shape(shape: etree._Element) -> Corners | None:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(shape.get(key), f"{key} of <{shape.tag}>") for key in keys]

    rotation = parse_number(shape.get("rotation"), "rotation", 0)
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
            return enclose_rotated_box((x1, y1, x2, y2), rotation)
        case "ellipse":
            x, y, rx, ry = parse_attributes("cx", "cy", "rx", "ry")
            return enclose_rotated_box((x - rx, y - ry, x + rx, y + ry), rotation, is_ellipse=True)
        case "mask":
            x, y, width, height = parse_attributes("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "polygon":
            texts = shape.attrib["points"].replace(";", ",").split(",")
            values = [parse_number(text, "a polygon's coordinate") for text in texts]
            return compute_enclosing_box(values[::2], values[1::2])
    return None
