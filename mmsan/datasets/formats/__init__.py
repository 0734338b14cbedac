"""Annotation formats, one module each."""

from mmsan.datasets.formats.base import AnnotationFormat
from mmsan.datasets.formats.class_directories import ClassDirectoriesFormat
from mmsan.datasets.formats.coco import CocoFormat
from mmsan.datasets.formats.csv_table import CsvFormat
from mmsan.datasets.formats.cvat import CvatFormat
from mmsan.datasets.formats.kitti import KittiFormat
from mmsan.datasets.formats.labelme import LabelMeFormat
from mmsan.datasets.formats.stl10 import Stl10Format
from mmsan.datasets.formats.tag_table import TagTableFormat
from mmsan.datasets.formats.voc import VocFormat
from mmsan.datasets.formats.yolo import YoloFormat

# The registered formats, in order of precedence where a directory holds several.
FORMATS: list[type[AnnotationFormat]] = [
    VocFormat,
    CocoFormat,
    CvatFormat,
    LabelMeFormat,
    YoloFormat,
    KittiFormat,
    CsvFormat,
    Stl10Format,
    ClassDirectoriesFormat,
    TagTableFormat,
]


def get_writable_formats() -> dict[str, type[AnnotationFormat]]:
    """Return the formats that implement ``write``, by name."""
    return {cls.name: cls for cls in FORMATS if "write" in vars(cls)}
