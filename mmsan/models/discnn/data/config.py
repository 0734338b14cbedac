"""Applying ``--data`` and the class options to a DisCNN config."""

import copy
from collections.abc import Sequence
from pathlib import Path

from mmengine.config import Config

from mmsan.datasets.image_labels import collect_classes, read_examples
from mmsan.datasets.split_state import record_split_state
from mmsan.structures.annotations import get_class_key


def _migrate_pseudo_box_hook(cfg: Config) -> None:
    """Remove the settings of the ResNet box generator, which stored and dumped configs may have."""
    for hook in cfg.get("custom_hooks") or ():
        if hook.get("type") == "FindObjectsHook":
            hook.pop("finder", None)
            hook.pop("fit_on", None)


def configure_one_class_data(
    cfg: Config,
    split: str,
    data: str | Path | None,
    positive: str | None = None,
    negatives: Sequence[str] | None = None,
    hard_negatives: str | Path | None = None,
) -> Config:
    """Point a config at a dataset and a class. An argument that is None keeps the config's value.

    Args:
        cfg: The config, which is not modified. When resuming, it has ``resumed_split_state``.
        split: The split that must exist: ``train`` or ``test``.
        data: The dataset's directory.
        positive: The class to detect.
        negatives: The classes of the negative images. The config's apply only to its own positive
            class, in data that has them all. Otherwise every image without the object is negative.
        hard_negatives: A directory of further negative images, for hard negative mining.

    Returns:
        The new config.

    Raises:
        UserError: The data has no such split.
    """
    cfg = copy.deepcopy(cfg)
    _migrate_pseudo_box_hook(cfg)
    dataset = cfg[f"{split}_dataloader"].dataset
    data_root = Path(data or dataset.data_root)
    split_state = cfg.pop("resumed_split_state", None) or record_split_state(data_root, [])
    classes = collect_classes(read_examples(data_root, split, split_state))
    positive = positive or str(dataset.positive)
    if negatives is None and get_class_key(positive) == get_class_key(str(dataset.positive)):
        default_negatives = dataset.get("negatives") or ()
        if data is None or set(map(get_class_key, default_negatives)) <= classes:
            negatives = default_negatives
    for stage in ("train", "val", "test"):
        if dataloader := cfg.get(f"{stage}_dataloader"):
            dataloader.dataset.update(
                data_root=str(data_root.resolve()),
                positive=positive,
                negatives=list(negatives) if negatives else None,
                split_state=split_state,
            )
    if hard_negatives is not None:
        cfg.train_dataloader.dataset.hard_negatives = str(Path(hard_negatives).resolve())
    return cfg
