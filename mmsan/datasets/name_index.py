"""Resolving a name in an annotation, a split list or a detections file to a file."""

import functools
import itertools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from mmsan.datasets.images import IMAGE_SUFFIXES
from mmsan.utils.errors import UserError

Item = TypeVar("Item")

# These name a kind of file, not a group of images: Annotations/a/1.xml is for JPEGImages/a/1.jpg.
_CONTAINER = re.compile(
    r"\.*|(jpeg)?images?|imgs?|photos?|annotations?|anns?|annots|labels?|xmls?|(image|label)_2",
    re.IGNORECASE,
)
_ANNOTATION_SUFFIXES = frozenset({".xml", ".txt", ".json"})


def is_container_name(directory_name: str) -> bool:
    """Return whether a directory is named for a kind of file, as ``images`` and ``labels`` are."""
    return bool(_CONTAINER.fullmatch(directory_name))


def split_path(path: str) -> tuple[str, str]:
    """Return the directory and the file name, for paths from any operating system."""
    directory, _, file_name = unicodedata.normalize("NFC", path).replace("\\", "/").rpartition("/")
    return directory, file_name


def get_stem(path: str) -> str:
    """``labels/a.jpg.xml`` -> ``a``. Suffixes of neither images nor annotations are kept."""
    stem = split_path(path)[1]
    for suffixes in (_ANNOTATION_SUFFIXES, IMAGE_SUFFIXES):
        prefix, dot, suffix = stem.rpartition(".")
        if dot + suffix.lower() in suffixes:
            stem = prefix
    return stem


def get_annotated_name(file: str) -> str:
    """Return a name that has the stem of a per-image annotation ``file``, whatever its suffix."""
    name, suffix = posixpath.splitext(file)
    return file if suffix.lower() in _ANNOTATION_SUFFIXES else name


def get_directory_key(path: str) -> tuple[str, ...]:
    """``Set/Images/a/1.jpg`` -> ``("set", "a")``: the directories, without container names."""
    return _compute_directory_key(split_path(path)[0])


@functools.lru_cache(maxsize=2**12)
def _compute_directory_key(directory: str) -> tuple[str, ...]:
    return tuple(part for part in directory.casefold().split("/") if not is_container_name(part))


def count_shared_parts(paths: Iterable[tuple[str, ...]]) -> int:
    """Return the length of the prefix that all ``paths`` share."""
    columns = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))


def _compute_key(path: str) -> tuple[str, ...]:
    """It starts with the root, so that a match of the whole path beats a match of its end."""
    return "/", *get_directory_key(path), get_stem(path).casefold()


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))


class NameIndex(Generic[Item]):
    """Items by relative path. A lookup returns the one with the longest common path suffix.

    Case, the extension and directories that only one side has matter only to break a tie.
    """

    def __init__(self, named_items: Iterable[tuple[str, Item]]) -> None:
        self._by_suffix: dict[tuple[str, ...], list[tuple[str, Item]]] = defaultdict(list)
        for entry in named_items:
            key = _compute_key(entry[0])
            for start in range(len(key)):
                self._by_suffix[key[start:]].append(entry)

    def find(self, name: str, source: str = "") -> Item | None:
        """Return the item that ``name`` refers to, or None.

        Args:
            name: A path or a file name.
            source: The file that states ``name``. Its words, such as ``train``, break ties.

        Raises:
            UserError: Two items match equally well.
        """
        key = _compute_key(name)
        matches = (self._by_suffix.get(key[start:]) for start in range(len(key)))
        candidates = next(filter(None, matches), None)
        if candidates is None or len(candidates) == 1:
            return candidates[0][1] if candidates else None
        directory, file_name = split_path(name)
        words = _split_words(f"{directory} {source}")

        def score_path(path: str) -> tuple[int, bool, bool]:
            other_directory, other_name = split_path(path)
            shared_words = words & _split_words(other_directory)
            return len(shared_words), other_name == file_name, get_stem(path) == get_stem(name)

        ranked = sorted(candidates, key=lambda entry: score_path(entry[0]))
        (second_path, _), (best_path, item) = ranked[-2:]
        if score_path(best_path) == score_path(second_path):
            location = f" in {source}" if source and source != name else ""
            raise UserError(
                f"{name}{location} could be {second_path} or {best_path}. Rename one of them."
            )
        return item
