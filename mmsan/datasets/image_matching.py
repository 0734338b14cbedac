"""Matching the image names in annotations to image files."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

from mmsan.datasets.name_index import (
    NameIndex,
    get_directory_key,
    is_container_name,
    split_path,
)
from mmsan.datasets.split_names import infer_split
from mmsan.utils.errors import UserError

_UNRELATED, _SAME_SPLIT, _SAME_DIRECTORY = range(3)


class ImageMatcher:
    """Finds images by name, and never substitutes another directory's for a missing one."""

    def __init__(self, images: Sequence[str]) -> None:
        self._index = NameIndex((image, image) for image in images)

    def find_image(self, name: str, source: str) -> str | None:
        """Return the image whose path is most like ``name``, as ``NameIndex.find`` does."""
        return self._index.find(name, source)

    def match_names(
        self, names: Sequence[str], source: str | None = None
    ) -> list[str | UserError | None]:
        """Find the image for each name.

        Names are compared by directory. Where some of a directory's names have their image in the
        corresponding image directory, an image in an unrelated one is only a namesake.

        Args:
            names: Relative paths: of per-image annotation files, or as ``source`` states them.
            source: The multi-image annotation file that states them, if any.

        Returns:
            For each name its image, None if that is missing, or the error if it is ambiguous.
        """
        results: list[str | UserError | None] = []
        indices_by_pair: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, name in enumerate(names):
            try:
                results.append(image := self._index.find(name, source or name))
            except UserError as error:
                results.append(error)
                continue
            if image is not None:
                indices_by_pair[split_path(name)[0]][split_path(image)[0]].append(index)

        annotated_keys = {get_directory_key(name) for name in names}
        for directory, indices_by_image_directory in indices_by_pair.items():
            split = infer_split(source, True) if source else infer_split(f"{directory}/")
            rate = functools.partial(_rate_directory, directory, split)
            best_rating = max(map(rate, indices_by_image_directory))
            for image_directory, indices in indices_by_image_directory.items():
                image_key = get_directory_key(f"{image_directory}/")
                if rate(image_directory) < best_rating:
                    # One flat annotation directory may serve the subdirectories of images/.
                    key = get_directory_key(f"{directory}/")
                    is_namesake = (
                        image_key[: len(key)] != key
                        or directory in indices_by_image_directory
                        or image_key in annotated_keys
                        or (
                            infer_split(f"{image_directory}/") not in (None, split)
                            and split is not None
                        )
                    )
                else:
                    is_namesake = (
                        source is None
                        and best_rating != _SAME_DIRECTORY
                        and (image_key in annotated_keys or _conflict(directory, image_directory))
                    )
                for index in indices if is_namesake else ():
                    results[index] = None
        return results


def _rate_directory(directory: str, split: str | None, image_directory: str) -> int:
    """Rate how closely ``image_directory`` corresponds to an annotation's ``directory``."""
    keys = (get_directory_key(f"{path}/") for path in (directory, image_directory))
    shorter, longer = sorted(keys, key=len)
    if longer[-len(shorter) :] == shorter:  # An empty key matches only an empty key.
        return _SAME_DIRECTORY
    return _SAME_SPLIT if split and split == infer_split(f"{image_directory}/") else _UNRELATED


def _conflict(directory: str, image_directory: str) -> bool:
    """Whether the names denote two groups of images, as camera1 and camera2 do.

    Other names, such as ``xml_files`` and ``pictures``, may denote two kinds of file.
    """
    paths = (directory, image_directory)
    key, image_key = (get_directory_key(f"{path}/") for path in paths)
    if set(key) <= set(image_key) or set(image_key) <= set(key):
        return False
    splits = {infer_split(f"{path}/") for path in paths}
    return (
        (len(splits) == 2 and None not in splits)
        or re.sub(r"\d+", "", str(key)) == re.sub(r"\d+", "", str(image_key))
        or all(any(map(is_container_name, path.split("/"))) for path in paths)
    )
