"""Reading splits by name, and deciding which of them train, validate and test."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from mmsan.datasets.annotation_index import NoAnnotationsError
from mmsan.datasets.directory import DataDirectory, SplitState
from mmsan.datasets.discovery import RULES_VERSION, scan_directory
from mmsan.datasets.duplicates import compute_copy_keys, group_near_duplicates
from mmsan.datasets.split_names import UNSPLIT, get_split_role, infer_split
from mmsan.structures.annotations import Annotations
from mmsan.utils.errors import UserError

# Appended to a split's name, these select its training part or its validation part.
KEPT, HELD_OUT = ":kept", ":held-out"
_DIRECTORIES: ContextVar[dict[Hashable, DataDirectory] | None] = ContextVar(
    "directories", default=None
)


@contextmanager
def cache_annotations() -> Iterator[None]:
    """Within this context each split is read once, however many callers ask for it."""
    token = _DIRECTORIES.set({})
    try:
        yield
    finally:
        _DIRECTORIES.reset(token)


def open_directory(
    path: Path, split_state: SplitState | None = None, need_boxes: bool = True
) -> DataDirectory:
    """Return a ``DataDirectory``, from the cache inside ``cache_annotations``."""
    cache, split_state = _DIRECTORIES.get(), split_state or {}
    cache = {} if cache is None else cache
    key = (path, split_state.get("version", RULES_VERSION), need_boxes)
    if key not in cache:
        cache[key] = DataDirectory(path, need_boxes=need_boxes, split_state=split_state)
    return cache[key].with_split_state(split_state)


def _locate_split(root: Path, split: str) -> tuple[Path, str]:
    """A split is ``NAME``, or ``SUBDIRECTORY/NAME``."""
    subdirectory, _, name = split.rpartition("/")
    return root / subdirectory, name


def get_pool_name(split: str) -> str:
    """``all:kept`` -> ``all``."""
    return split.removesuffix(KEPT).removesuffix(HELD_OUT)


def has_split(root: Path, split: str, split_state: SplitState | None = None) -> bool:
    """Return whether the data at ``root`` has ``split``, which is named as in ``read_splits``."""
    path, name = _locate_split(root, split)
    return path.exists() and open_directory(path, split_state).has_split(get_pool_name(name))


def read_splits(
    root: Path, splits: Iterable[str], split_state: SplitState | None = None
) -> Annotations:
    """Read several splits as one set, in which each image occurs once.

    Args:
        root: The data.
        splits: Names such as ``train``, ``all:held-out`` or ``VOC2007/test``.
        split_state: What a checkpoint records of its splits.

    Raises:
        UserError: A split is missing or has a fatal problem. The message names the files.
    """
    merged, seen_paths = Annotations(), set[Path]()
    for split in splits:
        path, name = _locate_split(root, split)
        part = read_split(open_directory(path, split_state), name)
        merged.extend(replace(part, images=[]))
        for image in part.images:
            if image.path in seen_paths:
                merged.report("images listed twice, used once", image.path)
            else:
                seen_paths.add(image.path)
                merged.images.append(image)
    merged.require_no_errors()
    return merged


def read_split(directory: DataDirectory, split: str) -> Annotations:
    """Read a split, or its ``KEPT`` or ``HELD_OUT`` part. The former carries the problems.

    Raises:
        UserError: The split does not exist. Other problems are in the result.
    """
    name = get_pool_name(split)
    if not directory.has_split(name):
        known = ", ".join(sorted(directory.splits, key=len)[:8])
        raise UserError(f"{directory.root} has no split {name!r}. It has {known}.")
    pool = directory.read(name)
    if name == split:
        return pool
    held_out, is_held_out = directory.get_held_out(name), split.endswith(HELD_OUT)
    images = [image for image in pool.images if (image in held_out) == is_held_out]
    return replace(pool, images=images, problems={} if is_held_out else pool.problems)


def plan_splits(directory: DataDirectory) -> dict[str, str]:
    """Map ``train``, ``val`` and ``test`` to splits. Data without a training split has only some.

    Validation never uses the test split, nor images that are trained on.

    Raises:
        UserError: No split has a role.
    """
    names = ("train", "val", "trainval", "test", UNSPLIT)
    present = list(filter(directory.has_split, names))
    pool = next((name for name in ("trainval", "train", UNSPLIT) if name in present), None)
    if not present:
        raise UserError(
            f"{directory.root} has the splits {', '.join(list(directory.splits)[:5])}, and none is "
            "named train, val, trainval or test."
        )
    if "val" in present and ("train" in present or pool == UNSPLIT):
        plan = {"train": "train" if "train" in present else UNSPLIT, "val": "val"}
    elif pool:
        plan = {"train": pool + KEPT, "val": pool + HELD_OUT}
    else:
        plan = {"val": "val"} if "val" in present else {}
    return plan | {"test": "test" if "test" in present else plan["val"]}


def find_split_overlaps(parts: Mapping[str, Annotations]) -> Annotations:
    """Report each image of which an earlier one of the ``parts`` has a copy or a near-duplicate."""
    report = Annotations()
    if len(parts) < 2:
        return report
    splits = [name for name, part in parts.items() for _ in part.images]
    images = [image for part in parts.values() for image in part.images]
    copy_keys = compute_copy_keys(images)
    groups = group_near_duplicates(images, copy_keys)
    split_by_key, split_by_group = dict[Hashable, str](), dict[int, str]()
    for split, image, key, group in zip(splits, images, copy_keys, groups, strict=True):
        first_with_group = split_by_group.setdefault(group, split)
        if (first := split_by_key.setdefault(key, split)) != split:
            report.report(f"images shared between {first} and {split}", image.path)
        elif first_with_group != split:
            report.report(f"near-duplicates in {first_with_group} and {split}", image.path)
    return report


def list_training_images(data: Path) -> list[Path]:
    """Return the training split's images or, without annotations, all outside test directories.

    Raises:
        UserError: ``data`` is missing, or has a fatal problem.
    """
    try:
        directory = open_directory(data)
    except NoAnnotationsError:
        if not data.is_dir():
            raise
        images = scan_directory(data).images
        return [data / name for name in images if get_split_role(infer_split(name) or "") != "test"]
    plan = plan_splits(directory)
    annotations = read_split(directory, plan.get("train", plan["test"]))
    annotations.require_no_errors()
    return [image.path for image in annotations.images]


def read_all_splits(directory: DataDirectory) -> dict[str, Annotations]:
    """Read the splits that a stage uses, without any hold-out, and then the unused ones.

    Non-fatal problems are logged.

    Raises:
        UserError: A split has a fatal problem.
    """
    splits = {
        name: directory.read(name) for name in map(get_pool_name, plan_splits(directory).values())
    }
    used_paths = {image.path for split in splits.values() for image in split.images}
    splits |= directory.read_unused_splits(used_paths)
    merged = Annotations()
    for split in splits.values():
        merged.extend(split)
    merged.require_no_errors()
    merged.extend(directory.report_unused({image.path for image in merged.images}))
    merged.log_problems()
    return splits
