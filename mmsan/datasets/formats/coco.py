"""COCO JSON: a dataset's annotations, or detections."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.formats.base import (
    AnnotationFile,
    AnnotationFormat,
    LabeledImage,
    disambiguate_categories,
)
from mmsan.datasets.formats.parsing import (
    enclose_rotated_box,
    load_json,
    parse_flag,
    read_sample,
    wrap_parse_errors,
)
from mmsan.datasets.split_names import infer_split
from mmsan.structures.annotations import RawImage, RawObject
from mmsan.structures.boxes import compute_areas, convert_to_xywh
from mmsan.utils.errors import UserError

_SECTIONS = frozenset({"images", "annotations", "categories"})
_COCO_KEY = re.compile(r'"(images|categories|licenses|info|image_id)"\s*:')
_LAZY_BYTES = 8 * 2**20  # A larger file is parsed only when its own split is read.


class CocoFormat(AnnotationFormat):
    """One JSON file for each split."""

    name, title = "coco", "COCO JSON"

    def __init__(self, listing: DirectoryListing) -> None:
        super().__init__(listing)
        self._contents: dict[str, Any] = {}

    def recognize(self) -> list[str]:
        files = self.listing.get_files(".json")
        # COCO's own directory also has captions and keypoints for the same images.
        files = [file for file in files if Path(file).name.startswith("instances_")] or files
        files = [file for file in files if self._is_coco_file(file, is_only_file=len(files) == 1)]
        detections = list(filter(self._has_scores, files))
        if len(detections) == len(files):
            return files
        for file in detections:
            self.notes.report("COCO files of detections, not read", self.root / file)
        return [file for file in files if file not in detections]

    def _has_scores(self, file: str) -> bool:
        match self._contents.get(file):
            case {"annotations": [{"score": _}, *_]}:
                return True
        return "mmsan detections" in read_sample(self.root / file)

    def _is_coco_file(self, file: str, is_only_file: bool) -> bool:
        path = self.root / file
        sample = read_sample(path)
        has_coco_key = bool(_COCO_KEY.search(sample))
        if self.listing.has_image_for(file) and not has_coco_key:
            return False
        if path.stat().st_size > _LAZY_BYTES:
            return sample.lstrip().startswith("{")
        try:
            content = load_json(path)
        except UserError:  # ``read`` reports it, unless it is some other program's file.
            is_named = (
                is_only_file or "annotation" in file.lower() or infer_split(file, by_file_name=True)
            )
            return has_coco_key or (bool(is_named) and "vis_data/" not in file)
        if not is_coco(content):
            return False
        if "annotations" not in content and not is_only_file:
            self.notes.report("COCO files without annotations, not read", path)
            return False
        self._contents[file] = content
        return True

    def read(self, file: str) -> AnnotationFile:
        path = self.root / file
        return parse_coco(self._contents.pop(file, None) or load_json(path), path)

    @classmethod
    def write(
        cls, splits: Mapping[str, Sequence[LabeledImage]], classes: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        first_id = 1
        for split, images in splits.items():
            content = {"info": {}, "licenses": [], **build_sections(images, classes, first_id)}
            yield f"annotations/instances_{split}.json", json.dumps(content)
            first_id += len(images)


def is_coco(content: Any) -> bool:
    """Return whether parsed JSON has at least two of a COCO file's three sections."""
    return isinstance(content, dict) and len(_SECTIONS & content.keys()) > 1


def normalize_id(value: Any) -> str:
    """Return the same key for 7, 7.0 and "7", or raise ``ValueError``."""
    if type(value) in (int, str):
        return str(value)
    if not isinstance(value, float):
        raise ValueError(f"an id must be a number or a string, got {value!r}")
    return str(int(value) if value.is_integer() else value)


def parse_coco(content: Any, path: Path) -> AnnotationFile:
    """Parse the JSON ``content`` of the COCO file ``path``: ground truth or detections.

    Raises:
        UserError: An entry is missing or malformed, or an id is duplicated or undefined.
    """
    with wrap_parse_errors(path):
        categories = _read_categories(content)
        images = _index_by_id(content["images"], "image")
        rows = content["annotations"]
        labeled_rows = [row for row in rows if row.get("id") is not None and "score" not in row]
        _index_by_id(labeled_rows, "annotation")
        objects = parse_coco_results(rows, images, categories, path)
        raw_images = [
            RawImage(
                path,
                str(entry["file_name"]),
                (float(entry.get("width") or 0), float(entry.get("height") or 0)),
                objects[key],
                id=key,
            )
            for key, entry in images.items()
        ]
    return AnnotationFile(raw_images, categories)


def parse_coco_results(
    rows: Collection[dict], image_ids: Iterable[str], categories: Mapping[str, str], path: Path
) -> dict[str, list[RawObject]]:
    """Parse a list of COCO annotations or results from the file ``path``.

    Returns:
        The objects of each of ``image_ids``. Their scores are None if no row has one.

    Raises:
        UserError: A row is malformed, or refers to an undefined id.
    """
    objects: dict[str, list[RawObject]] = {key: [] for key in image_ids}
    with wrap_parse_errors(path):
        has_scores = any("score" in row for row in rows)
        for row in rows:
            x, y, width, height = box = _read_box(row)
            score = float(row["score"]) if has_scores else None
            if not math.isfinite(sum(box) + (score or 0)):
                raise ValueError(f"a bbox and its score must be finite, got {box} and {score}")
            attributes = row.get("attributes")
            rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
            corners = enclose_rotated_box((x, y, x + width, y + height), float(rotation or 0))
            is_crowd = parse_flag(row.get("iscrowd"), "iscrowd")
            # ``build_sections`` marks a difficult object as both, so that pycocotools ignores it.
            is_difficult = is_crowd and parse_flag(row.get("difficult"), "difficult")
            area = float(row.get("area") or 0)
            area = area if 0 < area < math.inf else abs(width * height)
            name = _resolve_reference(row, "category", categories)
            _resolve_reference(row, "image", objects).append(
                RawObject(name, corners, is_crowd, is_crowd and not is_difficult, area, score)
            )
    return objects


def _read_categories(content: dict) -> dict[str, str]:
    entries = _index_by_id(content["categories"], "category")
    for key, entry in entries.items():
        if not isinstance(entry["name"], str | int):
            raise ValueError(f"the category with the id {key} has no name")
    # Roboflow declares a parent category without objects, often with its only class's name.
    parents = {key for key, entry in entries.items() if entry.get("supercategory") == "none"}
    keys = sorted(entries, key=lambda key: (key in parents, len(key), key))
    return disambiguate_categories({key: str(entries[key]["name"]) for key in keys})


def _index_by_id(entries: list[dict], kind: str) -> dict[str, dict]:
    by_id: dict[str, dict] = {}
    for entry in entries:
        if by_id.setdefault(key := normalize_id(entry["id"]), entry) is not entry:
            raise ValueError(f"the {kind} id {key} is a duplicate. Give each {kind} a unique id")
    return by_id


def _resolve_reference(row: dict, kind: str, by_id: Mapping[str, Any]) -> Any:
    if (key := normalize_id(row[f"{kind}_id"])) not in by_id:
        raise ValueError(f"an annotation has the {kind}_id {key}, and no {kind} has that id")
    return by_id[key]


def _read_box(row: dict) -> list[float]:
    box = row["bbox"]
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"a bbox must be [x, y, width, height], got {box!r}")
    return list(map(float, box))


def build_sections(
    images: Sequence[LabeledImage], classes: Sequence[str], first_image_id: int
) -> dict[str, list[dict]]:
    """Return the three sections of a COCO file. A category's id is its label plus 1."""
    entries, rows = [], list[dict]()
    for image_id, image in enumerate(images, first_image_id):
        size = {"width": image.width, "height": image.height}
        entries.append({"id": image_id, "file_name": image.file_name, **size})
        boxes = convert_to_xywh(image.boxes).round(3).tolist()
        areas = compute_areas(image.boxes) if image.areas is None else image.areas
        for index, (_, label, _, ignore, crowd) in enumerate(image.iterate_objects()):
            row = {"id": len(rows) + 1, "image_id": image_id, "category_id": label + 1}
            row |= {"bbox": boxes[index], "area": areas[index].item(), "iscrowd": int(ignore)}
            rows.append({**row, "difficult": 1} if ignore and not crowd else row)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
    return {"images": entries, "categories": categories, "annotations": rows}
