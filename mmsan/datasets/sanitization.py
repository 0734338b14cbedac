"""The checks and corrections that the annotations of every format go through."""

import math
from pathlib import Path

import numpy as np

from mmsan.datasets.images import ImageInfo, read_image_size
from mmsan.structures.annotations import (
    IGNORE_REGION_NAME,
    MIN_BOX_SIZE,
    Annotations,
    Corners,
    ImageRecord,
    RawImage,
    RawObject,
    get_class_key,
    normalize_class_name,
)
from mmsan.utils.errors import UserError

_EDGE_TOLERANCE = 0.05  # Pixels by which rounding may move a box past the edge, unreported.


def build_image_record(
    path: Path,
    size: tuple[int, int],
    raw: RawImage,
    log: Annotations,
    exact_names: frozenset[str] = frozenset(),
    thumbnail: np.ndarray | None = None,
) -> ImageRecord:
    """Convert the boxes of ``raw`` to pixels, then order, clip and deduplicate them.

    Args:
        path: The image file.
        size: Its actual width and height. Either is 0 if it is unknown.
        raw: Its annotation.
        log: Receives a report of every correction.
        exact_names, thumbnail: As in ``ImageRecord``.

    Raises:
        UserError: An object has no name, or a coordinate that is not finite.
    """
    for warning in raw.warnings:
        log.report(warning, raw.source)
    objects: dict[tuple, RawObject] = {}
    regions, was_sanitized = [], False
    for stated in raw.objects:
        if not get_class_key(stated.name) or not all(map(math.isfinite, stated.corners)):
            raise UserError(
                f"{raw.source}: an object needs a name and a finite box, got {stated.name!r} at "
                f"{stated.corners}."
            )
        box, problems = _sanitize_box(stated.corners, size, raw)
        for problem in problems:
            log.report(problem, raw.source)
        was_sanitized |= bool(problems)
        if box is None:
            continue
        if stated.crowd and stated.name == IGNORE_REGION_NAME:
            regions.append(box)
            continue
        spelling = normalize_class_name(stated.name)
        class_key = spelling if spelling in exact_names else spelling.casefold()
        if (key := (class_key, box, stated.ignore, stated.crowd)) in objects:
            log.report("duplicate boxes, merged", raw.source)
        else:
            area = stated.area or (box[2] - box[0]) * (box[3] - box[1])
            objects[key] = RawObject(stated.name, box, stated.ignore, stated.crowd, area)
    names, boxes, ignore, crowd, areas, _ = list(zip(*objects.values(), strict=True)) or [()] * 6
    return ImageRecord(
        path,
        *size,
        boxes=np.array(boxes, dtype=np.float32).reshape(-1, 4),
        names=names,
        ignore=np.array(ignore, dtype=bool),
        crowd=np.array(crowd, dtype=bool),
        areas=np.array(areas, dtype=np.float64),
        was_sanitized=was_sanitized,
        id=raw.id,
        ignore_regions=np.array(regions, dtype=np.float32).reshape(-1, 4),
        image_labels=raw.image_labels,
        exact_names=exact_names,
        thumbnail=thumbnail,
    )


def _sanitize_box(
    corners: Corners, size: tuple[int, int], raw: RawImage
) -> tuple[Corners | None, list[str]]:
    """Return the box in 0-based pixels, or None if it is unusable, and its problems."""
    x1, y1, x2, y2 = corners
    width, height = size[0] or math.inf, size[1] or math.inf
    if raw.normalized:
        x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
    problems = []
    if x1 > x2 or y1 > y2:
        problems.append("boxes with swapped corners, reordered")
        (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
    if min(x2 - x1, y2 - y1) < MIN_BOX_SIZE:
        return None, [*problems, "zero-size boxes, dropped"]
    offset = int(raw.one_based)
    box = (max(x1 - offset, 0), max(y1 - offset, 0), min(x2, width), min(y2, height))
    if min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIZE:
        return None, [*problems, "boxes outside their image, dropped"]
    if max(-x1, -y1, x2 - width, y2 - height) > _EDGE_TOLERANCE:
        problems.append("boxes over the image's edge, clipped")
    return box, problems


def determine_image_size(path: Path, raw: RawImage, info: ImageInfo | None) -> tuple[int, int]:
    """Return the image's width and height, which ``info`` has if the image was decoded.

    Raises:
        UserError: ``raw`` states another size, or needs the size of an image that is missing.
    """
    if not all(0 <= side < 2**31 for side in raw.size):
        raise UserError(f"{raw.source} gives {raw.name} the impossible size {raw.size}.")
    is_available = info is not None or (path != raw.source and path.is_file())
    if raw.normalized and not is_available:
        raise UserError(f"{raw.source} has normalized boxes, so its image is needed for its size.")
    if info is None and (all(raw.size) or not is_available):
        return round(raw.size[0]), round(raw.size[1])
    size = info.size if info else read_image_size(path)
    if any(stated and stated != actual for stated, actual in zip(raw.size, size, strict=True)):
        raise UserError(
            f"{raw.source} is for an image of {raw.size[0]:g}x{raw.size[1]:g}, but {path} is "
            f"{size[0]}x{size[1]}. Was it resized or rotated after labeling? If the boxes do "
            "fit it, correct or remove the stated size."
        )
    return size


def report_ignored_classes(annotations: Annotations) -> None:
    """Report each image of a class whose boxes are all crowds or difficult."""
    class_names = annotations.get_class_names()
    positive_names = {name for image in annotations.images for name in image.list_positive_names()}
    trainable = {class_names[name] for name in positive_names}
    for image in annotations.images:
        for name in sorted({class_names[name] for name in image.names} - trainable):
            kind = f"images of the class {name!r}, which has only crowd or difficult boxes"
            annotations.report(kind, image.path)


def require_usable_split(split: str, annotations: Annotations, source: Path) -> None:
    """Raise ``UserError``, naming the file ``source``, if a split has nothing usable."""
    if annotations.errors:
        return
    if not annotations.images:
        raise UserError(f"The {split} split is empty: {source} names no images.")
    images = [image for image in annotations.images if len(image.boxes)]
    if images and not any(image.boxes.max() > 1 for image in images):
        raise UserError(
            f"{source}: no box extends past pixel 1. Give boxes in pixels, not in 0..1."
        )
    if images and all(image.ignore.all() for image in images):
        raise UserError(
            f"Every box of the {split} split, such as in {source}, is a crowd or difficult, and so "
            "is ignored in training and evaluation. Set iscrowd or difficult to 0."
        )
