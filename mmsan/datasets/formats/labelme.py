"""LabelMe JSON."""

import math
import posixpath
import re
from collections import defaultdict
from typing import Any

from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat
from mmsan.datasets.formats.parsing import (
    compute_enclosing_box,
    load_json,
    parse_flag,
    read_sample,
    wrap_parse_errors,
)
from mmsan.structures.annotations import IGNORE_REGION_NAME, Corners, RawImage, RawObject

_OUTLINE_TYPES = frozenset({"rectangle", "polygon", "mask", "rotation", "oriented_rectangle"})
_TYPES_WITHOUT_AREA = frozenset({"point", "points", "line", "linestrip"})
_LABELME_KEY = re.compile(r'"(shapes|imageData)"\s*:')
_IGNORE_LABEL = "__ignore__"


class LabelMeFormat(AnnotationFormat):
    """One JSON file for each image. Polygons with one label and ``group_id`` are one object."""

    name, title = "labelme", "LabelMe JSON"
    one_file_per_image = True
    empty_file_hint = 'a JSON file that holds only {"shapes": []}'

    def recognize(self) -> list[str]:
        files = self.listing.get_files(".json")
        directories = set[str]()
        for file in files:
            if posixpath.dirname(file) not in directories and self._has_labelme_key(file):
                directories.add(posixpath.dirname(file))
        return [
            file
            for file in files
            if posixpath.dirname(file) in directories
            and (self.listing.has_image_for(file) or self._has_labelme_key(file))
        ]

    def _has_labelme_key(self, file: str) -> bool:
        return bool(_LABELME_KEY.search(read_sample(self.root / file)))

    def read(self, file: str) -> AnnotationFile:
        path = self.root / file
        content, warnings = load_json(path), []
        instances: dict[tuple, list[RawObject]] = defaultdict(list)
        with wrap_parse_errors(path, self.title):
            for index, shape in enumerate(content["shapes"]):
                shape_type = (shape.get("shape_type") or "polygon").strip().lower()
                if shape_type in _TYPES_WITHOUT_AREA:
                    warnings.append(f"{shape_type} shapes, which define no box, skipped")
                    continue
                stated = _parse_shape(shape, shape_type)
                is_part = shape_type != "rectangle" and shape.get("group_id") is not None
                instances[(stated.name, shape["group_id"]) if is_part else (index,)].append(stated)
            size = (float(content.get("imageWidth") or 0), float(content.get("imageHeight") or 0))
        objects = [parts[0]._replace(corners=_enclose_parts(parts)) for parts in instances.values()]
        image = RawImage(path, path.name, size, objects, warnings=tuple(warnings))
        return AnnotationFile([image], {})


def _parse_shape(shape: dict[str, Any], shape_type: str) -> RawObject:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if shape_type == "circle":
        (x, y), edge = points
        radius = math.dist((x, y), edge)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    elif shape_type not in _OUTLINE_TYPES:
        raise ValueError(f"the shape_type {shape_type!r} is unknown")
    corners = compute_enclosing_box([x for x, _ in points], [y for _, y in points])
    if shape["label"] == _IGNORE_LABEL:
        return RawObject(IGNORE_REGION_NAME, corners, ignore=True, crowd=True)
    difficult = shape.get("difficult") or (shape.get("flags") or {}).get("difficult")
    name = "" if shape["label"] is None else str(shape["label"])
    return RawObject(name, corners, parse_flag(difficult, "difficult"))


def _enclose_parts(parts: list[RawObject]) -> Corners:
    values = [value for part in parts for value in part.corners]
    return compute_enclosing_box(values[::2], values[1::2])
