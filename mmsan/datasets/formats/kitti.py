"""KITTI's object labels."""

import re

from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat
from mmsan.datasets.formats.parsing import parse_number
from mmsan.datasets.formats.text_labels import find_text_labels, parse_text_labels
from mmsan.structures.annotations import IGNORE_REGION_NAME, RawImage, RawObject

_NUMBER = re.compile(r"[-+]?[\d.][\d.eE+-]*")
# A class name, which is neither YOLO's index nor a calibration file's key, and 14 or 15 numbers.
_LINE = re.compile(rf"(?![\d.]+\s)[^:\n]{{1,100}}?([ \t]+{_NUMBER.pattern}){{14,15}}\s*$", re.M)


class KittiFormat(AnnotationFormat):
    """One line for each object: class, 3 attributes, the box in pixels, 7 3D values, [score]."""

    name, title = "kitti", "KITTI"
    one_file_per_image = True

    def recognize(self) -> list[str]:
        return find_text_labels(self.listing, _LINE)

    def read(self, file: str) -> AnnotationFile:
        path = self.root / file
        objects = parse_text_labels(path, self.title, _parse_fields)
        return AnnotationFile([RawImage(path, path.name, (0, 0), objects)], {})


def _parse_fields(fields: list[str]) -> RawObject:
    # A class name may have several words.
    start = next((i for i in range(1, len(fields)) if _NUMBER.fullmatch(fields[i])), len(fields))
    name, values = " ".join(fields[:start]), fields[start:]
    if len(values) not in (14, 15):
        raise ValueError(f"expected a class name and 14 or 15 numbers, got {len(values)} numbers")
    x1, y1, x2, y2 = (parse_number(value, "a corner") for value in values[3:7])
    is_region = name.casefold() == IGNORE_REGION_NAME.casefold()
    name = IGNORE_REGION_NAME if is_region else name
    return RawObject(name, (x1, y1, x2, y2), ignore=is_region, crowd=is_region)
