"""Which split a file belongs to, from the names of its directories or its own."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from mmsan.datasets.name_index import count_shared_parts, get_directory_key

Item = TypeVar("Item")

UNSPLIT = "all"
_UNASSIGNED = "unassigned"
_ROLES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT = re.compile(r"(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:[-_ ]?set)?(\d*)")
# What may surround a split's name in a directory's name: train_images, pets-val.
_AFFIXES = re.compile(r"^.*[-_ ](?=train|val|test)|[-_ ](images?|annotations?|labels?|data(set)?)$")
_GENERIC_WORD = re.compile(
    r"instances|annotations?|labels?|images?|data|(data)?set|coco|json|xml|csv"
)
# A name with one of these words has the role only where no split has the standard name.
_FALLBACK_WORDS = {
    "test": re.compile(r"test(ing)?\d*|holdout|heldout"),
    "val": re.compile(r"val(id|idate|idating|idation)?\d*|dev|devel|eval|evaluate|evaluation"),
    "train": re.compile(r"train(ing)?\d*"),
}


def parse_split_name(word: str) -> str | None:
    """``Valid`` -> ``val``, ``train2017`` -> ``train2017``, ``cats`` -> None."""
    match = _SPLIT.fullmatch(word.casefold())
    return match and _ROLES.get(match[1], match[1]) + match[2]


def get_split_role(name: str) -> str:
    """``train2017`` -> ``train``."""
    return name.rstrip("0123456789")


def infer_split(path: str, by_file_name: bool = False) -> str | None:
    """Return the split that the outermost matching directory of a relative ``path`` names.

    With ``by_file_name``, a word of the file's name takes precedence.
    """
    return _find_split_component(path, by_file_name)[0]


def _find_split_component(path: str, by_file_name: bool) -> tuple[str | None, str]:
    """Return the split, and the directory's or file's name that states it."""
    directory, file_name = posixpath.split(path)
    for word in re.split(r"[\W_]+", file_name) if by_file_name else ():
        if split := parse_split_name(word):
            return split, file_name
    return _find_split_directory(directory)


@functools.lru_cache(maxsize=2**12)
def _find_split_directory(directory: str) -> tuple[str | None, str]:
    for name in directory.split("/"):
        if split := parse_split_name(_AFFIXES.sub("", name.casefold())):
            return split, name
    return None, ""


@functools.lru_cache(maxsize=2**12)
def infer_fallback_role(name: str) -> str | None:
    """``test-dev`` -> ``test``, ``validate`` -> ``val``, ``train_night`` -> ``train``."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", name.casefold()))
    roles = (role for role, word in _FALLBACK_WORDS.items() if any(map(word.fullmatch, words)))
    return next(roles, None)


def name_splits(
    groups: Mapping[str, Sequence[Item]], declared: Collection[str] = (), use_fallback: bool = True
) -> dict[str, list[Item]]:
    """Turn groups with arbitrary names, such as directories or lists, into splits.

    A group with a split's name is that split. Beside a training split, every other group stays a
    split of its own name, and is never trained on. Without one, they form the split ``UNSPLIT``.

    Args:
        groups: Name -> items.
        declared: The splits that the data defines in another way, which take precedence.
        use_fallback: Whether a name such as ``holdout`` may fill a role that no group has.
    """
    splits: dict[str, list[Item]] = defaultdict(list)
    others = {}
    for name, items in groups.items():
        if split := parse_split_name(name):
            splits[f"{split}-undeclared" if split in declared else split] += items
        else:
            others[name] = items
    roles = set(map(get_split_role, [*splits, *declared]))
    roles |= {"train"} if "trainval" in roles else set()
    # A name says nothing about the role of the only group.
    can_fall_back = use_fallback and len(groups) + len(declared) > 1
    fallback_roles = {name: can_fall_back and infer_fallback_role(name) for name in others}
    has_training_split = "train" in {*roles, *fallback_roles.values()}
    for name, items in others.items():
        if (role := fallback_roles[name]) and role not in roles:
            splits[str(role)] += items
        elif has_training_split or role:
            splits[_UNASSIGNED if name == UNSPLIT else name.replace("/", "-")] += items
        else:
            splits[UNSPLIT] += items
    return dict(splits)


def group_by_path(files: Sequence[str], multi_image_files: Collection[str]) -> dict[str, list[str]]:
    """Group annotation files by the split that their path names, or else by their directory.

    A qualified name, such as ``old_train`` or ``train_night.json``, is a group of its own if the
    unqualified one exists too.

    Args:
        files: Relative paths.
        multi_image_files: Those that annotate many images, and whose own name counts too.
    """
    shared_depth = count_shared_parts(set(map(get_directory_key, files)))
    names, qualifiers = [], defaultdict(set)
    for file in files:
        is_multi_image = file in multi_image_files
        split, component = _find_split_component(file, is_multi_image)
        if split is None:
            parts = list(get_directory_key(file)[shared_depth:])
            if is_multi_image:
                parts.append("_".join(_get_words(posixpath.basename(file))) or _UNASSIGNED)
            split = next(filter(infer_fallback_role, parts), parts[0] if parts else _UNASSIGNED)
        words = _get_words(component)
        qualifier = frozenset(word for word in words if not parse_split_name(word))
        qualifiers[split].add(qualifier)
        names.append((split, qualifier, words))
    variants = {
        (split, qualifier)
        for split, group in qualifiers.items()
        for qualifier in group
        if any(other < qualifier for other in group)
    }
    groups = defaultdict(list)
    for file, (split, qualifier, words) in zip(files, names, strict=True):
        groups["_".join(words) if (split, qualifier) in variants else split].append(file)
    return dict(groups)


@functools.lru_cache(maxsize=2**12)
def _get_words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", name.casefold())
    return [word for word in words if not _GENERIC_WORD.fullmatch(word)]


def assign_version_1_splits(
    files: Sequence[str], multi_image_files: Collection[str]
) -> dict[str, list[str]]:
    """Group annotation files as release 0.3.0 did, for the runs that it trained."""
    splits: dict[str, list[str]] = defaultdict(list)
    for file in files:
        splits[infer_split(file, file in multi_image_files) or UNSPLIT].append(file)
    training_splits = [name for name in splits if get_split_role(name) == "train"]
    if training_splits and not multi_image_files:
        splits[training_splits[0]] += splits.pop(UNSPLIT, [])
    return dict(splits)
