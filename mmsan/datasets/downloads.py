"""Downloading the standard datasets into the layout that the built-in configs expect."""

import os
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from mmsan.datasets.formats import stl10
from mmsan.utils.errors import UserError
from mmsan.utils.logging import logger
from mmsan.utils.progress import create_progress_bar
from mmsan.utils.transfer import TIMEOUT_SECONDS, download_file


class Archive(NamedTuple):
    """An archive, which is extracted into ``subdirectory`` of the data directory."""

    url: str
    md5: str
    subdirectory: str = ""


_VOC, _COCO = "https://thor.robots.ox.ac.uk/pascal/VOC", "http://images.cocodataset.org"
STANDARD_DATASETS = {
    "voc": [
        Archive(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        Archive(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
        Archive(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
    ],
    "coco": [
        Archive(
            f"{_COCO}/annotations/annotations_trainval2017.zip",
            "f4bbac642086de4f52a3fdda2de5fa2c",
            "coco",
        ),
        Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", "coco"),
        Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", "coco"),
    ],
    "stl10": [Archive(stl10.ARCHIVE, "91f7769df0f17e558f3565bffb0c7dfb")],
}


def find_standard_dataset(split: str) -> str | None:
    """Return the name of the standard dataset that has ``split``, if there is one."""
    if split.startswith(("VOC2007/", "VOC2012/")):
        return "voc"
    return "coco" if split in ("train2017", "val2017") else None


def download(name: str, out: str | Path = "data", timeout: float = TIMEOUT_SECONDS) -> None:
    """Download and extract a standard dataset. An interrupted download is resumed.

    Args:
        name: ``voc``, ``coco`` or ``stl10``.
        out: The data directory. Archives are kept in ``out/archives``. No extracted file that
            already exists is replaced.
        timeout: How many seconds to wait for the server to send anything.

    Raises:
        UserError: An argument is invalid, or an archive cannot be downloaded or extracted.
    """
    if name not in STANDARD_DATASETS:
        raise UserError(f"name must be one of {', '.join(STANDARD_DATASETS)}, got {name!r}.")
    if not 0 < timeout <= 86400:
        raise UserError(f"timeout must be > 0 and <= 86400 seconds, got {timeout}.")
    for archive in STANDARD_DATASETS[name]:
        path = Path(out, "archives", archive.url.rpartition("/")[2])
        logger.info(f"Downloading {archive.url}")
        download_file(archive.url, path, archive.md5, timeout)
        _extract_archive(path, Path(out, archive.subdirectory))


def _extract_archive(path: Path, output_directory: Path) -> None:
    """Extract through a temporary directory, so that an interruption leaves no truncated file."""
    output_directory.mkdir(parents=True, exist_ok=True)
    logger.info(f"Extracting {path.name}")
    with tempfile.TemporaryDirectory(prefix=".extracting", dir=output_directory) as directory:
        (_extract_zip if path.suffix == ".zip" else _extract_tar)(path, directory)
        _move_missing_files(Path(directory), output_directory)


def _extract_zip(path: Path, output_directory: str) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        with create_progress_bar("extract", len(members), "file", keep=False) as bar:
            for member in members:
                archive.extract(member, output_directory)  # Drops any ".." and leading "/".
                bar.update()


def _extract_tar(path: Path, output_directory: str) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise UserError(f"This Python cannot extract {path} safely. Update it, or use tar.")
    try:
        with tarfile.open(path) as archive:
            archive.extractall(output_directory, filter="data")
    except tarfile.TarError as error:
        raise UserError(f"Could not extract {path}: {error}") from None


def _move_missing_files(source: Path, target: Path) -> None:
    for entry in source.iterdir():
        if not os.path.lexists(target / entry.name):
            entry.rename(target / entry.name)
        elif entry.is_dir() and not entry.is_symlink():
            _move_missing_files(entry, target / entry.name)
