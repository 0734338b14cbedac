"""Entry points that read a dataset and need no model."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmsan.config.paths import resolve_config_path
from mmsan.datasets.conversion import build_labeled_images, require_empty_output, write_dataset
from mmsan.datasets.directory import DataDirectory
from mmsan.datasets.formats import get_writable_formats
from mmsan.datasets.splits import cache_annotations, read_all_splits
from mmsan.datasets.validation import validate_directory
from mmsan.utils.errors import UserError
from mmsan.utils.sampling import sample_subset

if TYPE_CHECKING:
    from mmsan.visualization.browsing import Tile


def check(data: str | Path) -> dict[str, Any]:
    """Count the images and objects of a dataset, and list its problems.

    Args:
        data: A directory, a multi-image annotation file or a YOLO ``data.yaml``.

    Returns:
        The report that ``mmsan check --json`` prints, which ``docs/data.md`` describes.

    Raises:
        UserError: ``data`` is missing, or has no annotations in a supported format. Other fatal
            problems are in the report.
    """
    return validate_directory(DataDirectory(Path(data), need_boxes=False))


def convert(data: str | Path, to: str, out: str | Path) -> Path:
    """Write a dataset in another annotation format, with its splits and copies of its images.

    Args:
        data: As for ``check``.
        to: ``coco``, ``yolo`` or ``voc``.
        out: A new or empty directory outside ``data``.

    Returns:
        The output directory.

    Raises:
        UserError: The data has a fatal problem, or ``to`` or ``out`` is invalid.
    """
    formats = get_writable_formats()
    if to not in formats:
        raise UserError(f"--to must be one of {', '.join(formats)}, got {to!r}.")
    directory = DataDirectory(Path(data))
    require_empty_output(Path(out), directory.root)
    write_dataset(directory, read_all_splits(directory), formats[to], Path(out))
    return Path(out)


@cache_annotations()
def browse(
    data: str | Path, out: str | Path, config: str | Path | None = None, max_images: int = 200
) -> list[Path]:
    """Draw the ground truth of a dataset on contact sheets.

    Args:
        data: As for ``check``.
        out: The directory for the sheets. Those of an earlier call are replaced.
        config: A config file or built-in name. With it, the sheets show the training images as its
            pipeline resizes and augments them.
        max_images: The size of a fixed random sample from each split. 0 draws every image.

    Returns:
        The sheets.

    Raises:
        UserError: The data has a fatal problem, or ``config`` does not train on boxes.
    """
    from mmsan.visualization.browsing import load_tiles, write_contact_sheets

    if max_images < 0:
        raise UserError(f"--max-images must be >= 0, got {max_images}.")
    limit = max_images or None
    if config is not None:
        # Both paths are checked before PyTorch is imported.
        config_path = resolve_config_path(config)
        if not Path(data).exists():
            raise UserError(f"There is no directory or file {data}.")
        samples, classes = _sample_training_pipeline(config_path, Path(data), limit)
        return write_contact_sheets({"augmented": samples}, classes, Path(out))
    splits = read_all_splits(DataDirectory(Path(data), need_boxes=False))
    labeled_splits, classes = build_labeled_images(splits)
    tiles = {
        name: load_tiles(sample_subset(list(zip(splits[name].images, images, strict=True)), limit))
        for name, images in labeled_splits.items()
    }
    return write_contact_sheets(tiles, classes, Path(out))


def _sample_training_pipeline(
    config: str | Path, data: Path, limit: int | None
) -> tuple[Iterator["Tile"], list[str]]:
    import mmsan.models  # noqa: F401

    # isort: split
    from mmdet.registry import DATASETS
    from mmengine.registry import init_default_scope

    from mmsan.config.family import get_family
    from mmsan.config.loading import load_config
    from mmsan.visualization.browsing import convert_training_sample

    cfg = load_config(config)
    cfg = get_family(cfg.model).configure_training(cfg, data)
    init_default_scope(cfg.get("default_scope", "mmdet"))
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    samples = map(dataset.__getitem__, sample_subset(range(len(dataset)), limit))
    return map(convert_training_sample, samples), list(dataset.metainfo["classes"])
