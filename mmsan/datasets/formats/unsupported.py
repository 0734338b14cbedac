"""Signatures of annotation formats that mmsan does not read, so that an error can name them."""

import re

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.formats.parsing import read_sample

_SAMPLE_FILE_COUNT = 20
# Suffixes, a pattern for the start of the file, and the format's name.
_SIGNATURES = [
    (".json", r'"_via_|"shape_attributes"', "VGG Image Annotator (VIA) JSON"),
    (".json", r'"from_name"|"rectanglelabels"', "Label Studio JSON"),
    (".json", r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"', "Create ML JSON"),
    (".json", r'"classTitle"|"geometryType"', "Supervisely JSON"),
    (".json .vott", r'"asset"\s*:|"sourceConnection"', "VoTT JSON"),
    (".json", r'"dm_format_version"|"label_id"', "Datumaro JSON"),
    (".json", r'"box2d"', "BDD100K (Scalabel) JSON"),
    (".json .geojson", r'"FeatureCollection"', "GeoJSON"),
    (".json .ndjson", r'"data_row"|"Labeled Data"', "Labelbox JSON"),
    (".csv", r"ImageID,.*XMin", "Open Images CSV"),
    (".csv", r"region_shape_attributes", "VGG Image Annotator (VIA) CSV"),
    (".csv", r"", "CSV without filename, class, xmin, ymin, xmax and ymax columns"),
    (".txt", r"(?m)^(-?[\d.]+ ){8}[^\W\d]", "DOTA"),
    (".txt", r"^(-?[\d.]+, ?){7}-?[\d.]", "MOT or VisDrone text"),
    (".txt", r"(?i)^\S+\.(jpe?g|png) \d+,\d+,\d+,\d+,\d+", "YOLO Keras text"),
    (".xml", r"<dataset\b", "dlib XML"),
    (".tfrecord .tfrecords .record", r"", "TFRecord"),
    (".jsonl .ndjson .manifest .odgt", r"", "JSON Lines"),
    (".parquet .arrow", r"", "Parquet or Arrow"),
    (".mat", r"", "MATLAB"),
    (".xlsx .xls .ods", r"", "spreadsheet"),
    (".zip .tar .tgz .7z .rar", r"", "unextracted archive"),
]


def identify_unsupported_format(
    listing: DirectoryListing, by_content: bool = False
) -> tuple[str, str] | None:
    """Return the first file in a known but unsupported format, and that format's name.

    With ``by_content``, a suffix alone does not identify a format.
    """
    for suffixes, pattern, title in _SIGNATURES:
        if by_content and not pattern:
            continue
        for file in listing.get_files(*suffixes.split())[:_SAMPLE_FILE_COUNT]:
            if re.search(pattern, read_sample(listing.root / file)):
                return file, title
    return None
