"""Atomic file writes, and unique relative file names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces ``path`` once it is complete and synced to disk.

    Args:
        path: The output file. Missing directories are created.
        shared: Other processes may be writing the same path.

    Raises:
        OSError: The write failed, and ``path`` is unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + (f".{os.getpid()}" if shared else "") + ".partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def compute_relative_names(paths: Sequence[str | Path]) -> list[str]:
    """Return each path relative to the deepest directory that contains them all, with ``/``."""
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]
    common_directory = os.path.commonpath({path.parent for path in absolute_paths})
    return [path.relative_to(common_directory).as_posix() for path in absolute_paths]
