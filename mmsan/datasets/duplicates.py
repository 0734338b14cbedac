"""Grouping copies and near-duplicates of images, such as the frames of one clip."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from mmsan.datasets.images import IMAGE_SUFFIXES, THUMBNAIL_SIDE, inspect_image
from mmsan.datasets.perceptual_hash import find_similar_pairs
from mmsan.structures.annotations import ImageRecord


def compute_copy_keys(images: Sequence[ImageRecord]) -> list[Hashable]:
    """Return one key for each image, equal for copies of a file and for Roboflow's variants.

    Only files that share both their length and their thumbnail are opened.
    """
    signatures = {
        image.path: (
            image.path.stat().st_size,
            hash(image.thumbnail is None or image.thumbnail.tobytes()),
        )
        for image in images
        if image.path.is_file()
    }
    counts = Counter(signatures.values())
    digests = {
        path: hashlib.sha256(path.read_bytes()).digest()
        for path, signature in signatures.items()
        if counts[signature] > 1
    }

    def get_key(path: Path) -> Hashable:
        # Roboflow names the augmented variants of one image NAME.rf.HASH.jpg.
        original_name, separator, _ = path.name.partition(".rf.")
        return original_name if separator else digests.get(path, path)

    return [get_key(image.path) for image in images]


def group_near_duplicates(
    images: Sequence[ImageRecord], copy_keys: Sequence[Hashable]
) -> list[int]:
    """Return a group index for each image. A chain of copies and near-duplicates is one group.

    Args:
        images: Those without a thumbnail are decoded, if they exist.
        copy_keys: From ``compute_copy_keys``.
    """
    from scipy.sparse import coo_matrix, csgraph  # Slow to import.

    if not images:
        return []
    first_indices: dict[Hashable, int] = {}
    copies = [first_indices.setdefault(key, index) for index, key in enumerate(copy_keys)]
    path_keys = [get_path_order(image.path) for image in images]
    by_path = sorted(range(len(images)), key=path_keys.__getitem__)
    by_name = sorted(by_path, key=lambda index: path_keys[index][1:])  # Across split directories.
    thumbnails = np.stack(list(map(_get_thumbnail, images)))
    pairs = find_similar_pairs(thumbnails, [np.array(by_path), np.array(by_name)])
    edges = np.hstack([pairs, [range(len(images)), copies]])
    graph = coo_matrix((np.ones(edges.shape[1], dtype=bool), edges), shape=(len(images),) * 2)
    return csgraph.connected_components(graph, directed=False)[1].tolist()


def get_path_order(path: Path) -> tuple[str, int, str]:
    """Return a sort key under which ``frame9`` precedes ``frame10``."""
    directory, name = os.path.split(path)
    return directory, len(name), name


def _get_thumbnail(image: ImageRecord) -> np.ndarray:
    if image.thumbnail is not None:
        return image.thumbnail
    if image.path.suffix.lower() in IMAGE_SUFFIXES and image.path.is_file():
        return inspect_image(image.path).thumbnail
    return np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), dtype=np.uint8)
