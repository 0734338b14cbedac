"""Reading a detections file, and pairing it with the ground truth by file name and class name."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.formats.coco import (
    CocoFormat,
    is_coco,
    normalize_id,
    parse_coco,
    parse_coco_results,
)
from mmsan.datasets.formats.parsing import load_json, wrap_parse_errors
from mmsan.datasets.splits import get_pool_name, read_split
from mmsan.evaluation.detections_file import DESCRIPTION, FORMAT_VERSION
from mmsan.evaluation.split_selection import SplitMatch, match_split_by_names, select_split_by_ids
from mmsan.structures.annotations import (
    MIN_BOX_SIZE,
    Annotations,
    ImageRecord,
    RawImage,
    RawObject,
    match_classes,
)
from mmsan.structures.detections import ImageDetections
from mmsan.structures.ground_truth import GroundTruth, build_ground_truths
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger


class PairedSplit(NamedTuple):
    """The images of a split, each with its ground truth and detections.

    The labels index ``classes``: those of the ground truth, then those that are only detected.
    """

    split: str
    classes: list[str]
    images: list[ImageRecord]
    ground_truths: list[GroundTruth]
    detections: list[ImageDetections]


def pair_detections(
    gt_path: Path, detections_path: Path, split: str | None, find_images: bool = False
) -> PairedSplit:
    """Read the ground truth and the detections of one split.

    Args:
        gt_path: A dataset in any format.
        detections_path: A COCO file with scores, or a list of COCO results.
        split: By default, the split that the detections cover.
        find_images: Search for the image files even if ``gt_path`` is a single annotation file.

    Returns:
        Every image of the split. One that the file lacks has no detections.

    Raises:
        UserError: A file is missing or invalid, or the detections fit no split or several.
    """
    if not detections_path.is_file():
        raise UserError(f"There is no detections file {detections_path}.")
    # The hold-out depends on the pixels, because it keeps near-duplicates together.
    need_images = split is not None and split != get_pool_name(split)
    directory = DataDirectory(gt_path, need_images, find_images or need_images)
    content = load_json(detections_path)
    read = _read_results_list if isinstance(content, list) else _read_coco_file
    split, annotations, objects_by_image = read(content, detections_path, directory, split)
    annotations.log_problems()
    names = sorted({raw.name for objects in objects_by_image for raw in objects})
    classes, labels = _assign_labels(names, annotations)
    detections = [
        _build_detections(image, objects, labels)
        for image, objects in zip(annotations.images, objects_by_image, strict=True)
    ]
    ground_truths = build_ground_truths(annotations, classes)
    return PairedSplit(split, classes, annotations.images, ground_truths, detections)


def _read_results_list(
    rows: Any, path: Path, directory: DataDirectory, split: str | None
) -> tuple[str, Annotations, list[list[RawObject]]]:
    if split is None:
        with wrap_parse_errors(path, CocoFormat.title):
            image_ids = {normalize_id(row["image_id"]) for row in rows}
        split = select_split_by_ids(directory, image_ids)
    annotations = read_split(directory, split)
    annotations.require_no_errors()
    ids = [image.id or "" for image in annotations.images]
    if rows and (not all(ids) or len(set(ids)) < len(ids)):
        raise UserError(
            f"{path} is a list of results, which names images and classes by id. That needs one "
            "COCO file as the ground truth. Otherwise give a COCO file with images and categories."
        )
    objects = parse_coco_results(rows, ids, annotations.categories, path)
    return split, annotations, [objects[image_id] for image_id in ids]


def _read_coco_file(
    content: Any, path: Path, directory: DataDirectory, split: str | None
) -> tuple[str, Annotations, list[list[RawObject]]]:
    if not is_coco(content):
        raise UserError(f"{path} is neither a COCO file with scores nor a list of COCO results.")
    match content.get("info"):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UserError(f"{path} has detections format {version}. Upgrade mmsan.")
    entries = parse_coco(content, path).images
    is_from_mmsan = DESCRIPTION in str(content.get("info"))
    match = match_split_by_names(directory, [entry.name for entry in entries], split, is_from_mmsan)
    match.annotations.require_no_errors()
    _validate_match(match, entries, path)
    objects = [[] if index is None else entries[index].objects for index in match.indices]
    return match.split, match.annotations, objects


def _validate_match(match: SplitMatch, entries: Sequence[RawImage], path: Path) -> None:
    """Reject names that fit two images or another size, and warn of unmatched images."""
    images, missing_paths = match.annotations.images, []
    paths_by_index: dict[int, Path] = {}
    for image, index in zip(images, match.indices, strict=True):
        if index is None:
            missing_paths.append(image.path)
            continue
        entry, gt_size = entries[index], (image.width, image.height)
        if index in paths_by_index:
            raise UserError(
                f"{entry.name} in {path} could be {paths_by_index[index]} or {image.path}. Run "
                "detection on a directory that contains both, so that their names differ."
            )
        paths_by_index[index] = image.path
        if any(a and b and a != b for a, b in zip(entry.size, gt_size, strict=True)):
            raise UserError(
                f"{entry.name} is {entry.size[0]:g}x{entry.size[1]:g} in {path}, and {image.width}x"
                f"{image.height} in the ground truth. Run detection on the labeled images."
            )
    if entries and not paths_by_index:
        raise UserError(
            f"No image in {path}, such as {entries[0].name}, has the name of one in the ground "
            f"truth, such as {images[0].path.name}."
        )
    if missing_paths:
        logger.warning(
            f"images not in {path}, whose objects are false negatives: {len(missing_paths)} "
            f"(such as {missing_paths[0]})"
        )
    if extra := [entry.name for index, entry in enumerate(entries) if index not in paths_by_index]:
        logger.warning(
            f"images not in this split, not evaluated: {len(extra)} (such as {extra[0]})"
        )


def _assign_labels(
    names: Sequence[str], annotations: Annotations
) -> tuple[list[str], dict[str, int]]:
    """Return all classes, and the label of each of the detected class ``names``."""
    classes = annotations.classes
    # If both Q and q are declared, a detected q is never Q, even where no object is a q.
    exact_names = set[str]().union(*{image.exact_names for image in annotations.images})
    matches = match_classes(names, classes + sorted(exact_names.difference(classes)))
    labels = {
        name: label
        for name, label in zip(names, matches, strict=True)
        if label is not None and label < len(classes)
    }
    if unknown_classes := [name for name in names if name not in labels]:
        logger.warning(
            "The ground truth has no objects of these detected classes: "
            f"{', '.join(unknown_classes)}."
        )
    labels |= {name: label for label, name in enumerate(unknown_classes, len(classes))}
    return classes + unknown_classes, labels


def _build_detections(
    image: ImageRecord, objects: Sequence[RawObject], labels: Mapping[str, int]
) -> ImageDetections:
    detections = ImageDetections(
        image.path.name,
        image.width,
        image.height,
        np.array([raw.corners for raw in objects]).reshape(-1, 4),
        np.array([1.0 if raw.score is None else raw.score for raw in objects]),
        np.array([labels[raw.name] for raw in objects], dtype=int),
    )
    if not image.was_sanitized:
        return detections
    # Otherwise a box that equals the stated one could be a false positive and a false negative.
    limits = [image.width or math.inf, image.height or math.inf]
    corners = np.sort(detections.boxes.reshape(-1, 2, 2), axis=1).clip(0, limits)
    keep = (corners[:, 1] - corners[:, 0]).min(axis=1) >= MIN_BOX_SIZE
    return detections._replace(boxes=corners.reshape(-1, 4)).select(keep)
