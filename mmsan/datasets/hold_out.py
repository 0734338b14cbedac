"""Choosing validation images from a training split, identically on every machine."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from mmsan.datasets.discovery import RULES_VERSION
from mmsan.datasets.duplicates import compute_copy_keys, get_path_order, group_near_duplicates
from mmsan.structures.annotations import ImageRecord, get_class_key

HELD_OUT_FRACTION, MAX_HELD_OUT = 0.2, 1000
_HASH_LENGTH = 6
Group = list[ImageRecord]


def select_held_out(
    images: Sequence[ImageRecord],
    fraction: float = HELD_OUT_FRACTION,
    strata: Sequence[Hashable] | None = None,
    version: int = RULES_VERSION,
) -> set[ImageRecord]:
    """Choose about ``fraction`` of ``images``, up to ``MAX_HELD_OUT``, by a hash of the names.

    Near-duplicates stay on one side, every class keeps an image to train on, and the result has an
    object. If near-duplicates make that impossible, as in a single clip, the last images in path
    order are chosen instead, and only exact copies stay together.

    Args:
        images: The training split.
        fraction: Between 0 and 1.
        strata: One value for each image. The fraction and the guarantee for classes then apply to
            each stratum instead.
        version: 1 selects as release 0.3.0 did, which grouped only exact copies.

    Returns:
        The chosen images. Empty if there are too few to hold any out.
    """
    selector = _Selector(images, fraction, strata)
    copy_keys = compute_copy_keys(images)
    if version == 1:
        return selector.select(sorted(_group_images(images, copy_keys), key=_hash_group))

    groups = sorted(
        _group_images(images, group_near_duplicates(images, copy_keys)), key=_hash_group
    )
    size_limit = max(sum(selector.quotas.values()), 2)
    small_groups = [group for group in groups if len(group) <= size_limit]
    large_groups = sorted((group for group in groups if len(group) > size_limit), key=len)
    # A group of most of the images would leave too few to train on.
    minor_groups = [group for group in large_groups if 2 * len(group) <= len(images)]
    for candidates, min_fraction in ((small_groups, 0.5), (small_groups + minor_groups, 0)):
        held_out = selector.select(groups, candidates)
        if selector.is_sufficient(held_out, min_fraction):
            return held_out
    copies = _group_images(images, copy_keys)
    return selector.select(
        sorted(copies, key=lambda group: get_path_order(group[0].path), reverse=True)
    )


class _Selector:
    """Takes whole groups until each stratum has its quota."""

    def __init__(
        self, images: Sequence[ImageRecord], fraction: float, strata: Sequence[Hashable] | None
    ) -> None:
        self.is_stratified = strata is not None
        self.strata = dict(zip(images, strata or [None] * len(images), strict=True))
        self.quotas = {
            stratum: min(max(round(fraction * count), 1), MAX_HELD_OUT)
            for stratum, count in Counter(self.strata.values()).items()
        }

    def select(
        self, groups: list[Group], candidates: list[Group] | None = None
    ) -> set[ImageRecord]:
        """Choose among ``candidates``, in their order. They default to all ``groups``."""
        remaining = Counter(key for group in groups for key in self._get_classes(group))
        held_out, counts = set[ImageRecord](), Counter[Hashable]()
        for group in groups if candidates is None else candidates:
            strata = [self.strata[image] for image in group]
            if any(counts[stratum] < self.quotas[stratum] for stratum in strata):
                classes = self._get_classes(group)
                if (classes or held_out) and all(remaining[key] > 1 for key in classes):
                    held_out.update(group)
                    counts.update(strata)
                    remaining.subtract(classes)
        return held_out

    def is_sufficient(self, held_out: set[ImageRecord], min_fraction: float) -> bool:
        """Whether each stratum has an image, and at least ``min_fraction`` of its quota."""
        counts = Counter(self.strata[image] for image in held_out)
        return all(counts[key] >= max(min_fraction * n, 1) for key, n in self.quotas.items())

    def _get_classes(self, group: Group) -> set[Hashable]:
        if self.is_stratified:
            return {self.strata[image] for image in group}
        return {
            name if name in image.exact_names else get_class_key(name)
            for image in group
            for name in image.list_positive_names()
        }


def _group_images(images: Sequence[ImageRecord], keys: Sequence[Hashable]) -> list[Group]:
    groups = defaultdict(list)
    for image, key in zip(images, keys, strict=True):
        groups[key].append(image)
    return list(groups.values())


def _hash_group(group: Group) -> bytes:
    return hashlib.sha256(group[0].path.stem.encode(errors="replace")).digest()


def identify_images(images: Sequence[ImageRecord]) -> list[str]:
    """Return a hash of each image's file name and content. Edited labels do not change it."""
    return [_hash_name(image) + _hash_content(image) for image in images]


def find_identified_images(
    images: Sequence[ImageRecord], identifiers: Sequence[str]
) -> set[ImageRecord]:
    """Return the ``images`` that have one of the ``identifiers``. Only namesakes are opened."""
    known = set(identifiers)
    name_hashes = {identifier[:_HASH_LENGTH] for identifier in known}
    namesakes = [image for image in images if _hash_name(image) in name_hashes]
    pairs = zip(namesakes, identify_images(namesakes), strict=True)
    return {image for image, identifier in pairs if identifier in known}


def _hash_name(image: ImageRecord) -> str:
    return hashlib.sha256(image.path.name.encode(errors="replace")).hexdigest()[:_HASH_LENGTH]


def _hash_content(image: ImageRecord) -> str:
    return hashlib.sha256(image.path.read_bytes()).hexdigest()[:_HASH_LENGTH]
