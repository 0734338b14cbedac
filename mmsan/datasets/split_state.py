"""What a checkpoint records so that resuming and testing use the splits that it was trained with.

A split state is a dictionary in each dataset's config. Its ``version`` is that of the rules for
directories, coordinates and the hold-out. Its ``held_out`` identifies the held-out images, so they
stay the same when images are added or labels are edited.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmsan.datasets.directory import SplitState
from mmsan.datasets.discovery import RULES_VERSION
from mmsan.datasets.hold_out import find_identified_images, identify_images
from mmsan.datasets.splits import (
    HELD_OUT,
    get_pool_name,
    open_directory,
    plan_splits,
    read_splits,
)
from mmsan.structures.annotations import ImageRecord
from mmsan.utils.errors import UserError

_FINGERPRINT_COUNT = 32


def record_split_state(root: Path, validation_splits: Sequence[str]) -> dict[str, Any]:
    """Return the split state of a new run that validates on ``validation_splits`` of ``root``."""
    state: dict[str, Any] = {"version": RULES_VERSION}
    if splits := [split for split in validation_splits if split.endswith(HELD_OUT)]:
        state["held_out"] = " ".join(sorted(identify_images(read_splits(root, splits).images)))
    return state


def get_split_state(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the split state in a checkpoint's ``config``. Release 0.3.0 stored none."""
    if not config:
        return {"version": RULES_VERSION}
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    return dict(dataset.get("split_state") or {"version": 1})


def compute_fingerprints(images: Iterable[ImageRecord]) -> list[str]:
    """Return the ``trained_on`` of a config: hashes of a few training images' names and boxes."""
    return sorted(map(_compute_fingerprint, images))[:_FINGERPRINT_COUNT]


def _compute_fingerprint(image: ImageRecord) -> str:
    name = image.path.stem.encode(errors="replace")
    return hashlib.sha256(name + image.boxes.tobytes()).hexdigest()[:16]


def plan_test_split(root: Path, config: Mapping[str, Any] | None) -> tuple[str, SplitState | None]:
    """Choose the split of ``root`` on which to test the checkpoint that stores ``config``.

    Returns:
        The split, and the split state to read it with. On the data that it was trained on, a
        checkpoint is tested on images that it has not seen. Other data without a validation or
        test split is tested whole.
    """
    split = plan_splits(open_directory(root))["test"]
    state = get_split_state(config)
    if fingerprints := set((config or {}).get("trained_on", ())):
        try:
            directory = open_directory(root, state)
            plan = plan_splits(directory)
        except UserError:  # Release 0.3.0 cannot read this data, so it was not trained on it.
            plan = {}
        if "train" in plan and (split.endswith(HELD_OUT) or plan["test"] != split):
            pool = directory.read(get_pool_name(plan["train"])).images
            was_trained_on = not fingerprints.isdisjoint(map(_compute_fingerprint, pool))
            if was_trained_on or find_identified_images(pool, state.get("held_out", "").split()):
                return plan["test"], state
    return get_pool_name(split), None
