"""Finding and reading the datasets that a config names."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mmengine.config import Config, ConfigDict

from mmsan.datasets.downloads import find_standard_dataset
from mmsan.datasets.splits import has_split, read_splits
from mmsan.structures.annotations import Annotations
from mmsan.utils.errors import UserError

STAGES = ("train", "val", "test")


def get_dataset_configs(cfg: Config, stages: Sequence[str] = STAGES) -> Iterator[ConfigDict]:
    """Yield the ``DetectionDataset`` section of each stage that has one. They are not copies."""
    for stage in stages:
        if (loader := cfg.get(f"{stage}_dataloader")) and loader.dataset.type == "DetectionDataset":
            yield loader.dataset


def get_splits(cfg: Config, stages: Sequence[str]) -> list[str]:
    """Return the names of the splits that ``stages`` read."""
    return [split for dataset in get_dataset_configs(cfg, stages) for split in _as_list(dataset)]


def get_configured_classes(cfg: Config) -> Sequence[str]:
    """Return the classes that the config's datasets declare, which may be none."""
    return next(get_dataset_configs(cfg)).get("metainfo", {}).get("classes", ())


def read_stage(cfg: Config, stage: str) -> Annotations | None:
    """Read the annotations of ``stage``, or return None if it has none or a split is missing."""
    for dataset in get_dataset_configs(cfg, [stage]):
        if not _list_missing_splits(dataset):
            return read_splits(
                Path(dataset.data_root), _as_list(dataset), dataset.get("split_state")
            )
    return None


def require_data(cfg: Config, stages: Sequence[str]) -> None:
    """Check that the splits of ``stages`` exist, before anything is built or downloaded.

    Raises:
        UserError: The message lists every missing split, and how to download it.
    """
    missing = dict.fromkeys(
        (dataset.data_root, split)
        for dataset in get_dataset_configs(cfg, stages)
        for split in _list_missing_splits(dataset)
    )
    if missing:
        lines = ["These splits are missing:", *(f"  {split} in {root}" for root, split in missing)]
        names = filter(None, (find_standard_dataset(split) for _, split in missing))
        lines += [f"`mmsan download {name}` gets them." for name in sorted(set(names))]
        raise UserError("\n".join([*lines, "If the data is elsewhere, pass --data DIR."]))


def _list_missing_splits(dataset: ConfigDict) -> list[str]:
    root, state = Path(dataset.data_root), dataset.get("split_state")
    return [split for split in _as_list(dataset) if not has_split(root, split, state)]


def _as_list(dataset: ConfigDict) -> list[str]:
    return [dataset.splits] if isinstance(dataset.splits, str) else list(dataset.splits)
