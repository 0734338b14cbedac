"""A per-user disk cache of compiled models, since compiling takes longer than an inference.

An entry is a CRC-32, one line of JSON metadata, and the runtime's blob. Its name is a hash of the
model's content, so a stale entry is never read. The cache is optional: where it is unusable, the
model is compiled each time.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmsan.utils.files import atomic_write

DIRECTORY_VARIABLE = "MMSAN_MODEL_CACHE"
MIN_MODEL_BYTES = 4 * 2**20  # A smaller model compiles quickly.
MAX_ENTRY_COUNT = 4
_SUFFIX = ".mmsan-compiled"


def get_entry_path(content: bytes, environment: Any) -> Path | None:
    """Return the entry's path, creating its directory, or None if the model is not to be cached.

    Args:
        content: The serialized model.
        environment: Everything else that the compiled model depends on. Its ``repr`` is hashed.
    """
    setting = os.environ.get(DIRECTORY_VARIABLE)
    if setting == "" or len(content) < MIN_MODEL_BYTES:
        return None
    try:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        directory = Path(setting or Path(base, "mmsan", "compiled")).expanduser()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):  # The latter: there is no home directory.
        return None
    # Entries hold the weights, and the runtime trusts them: no other user may read or write one.
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        return None
    digest = hashlib.sha256(content)
    digest.update(repr(environment).encode())
    return directory / f"{digest.hexdigest()}{_SUFFIX}"


def read_entry(path: Path) -> tuple[dict[str, str], bytes] | None:
    """Return an entry's metadata and blob, or None if it is missing or corrupt."""
    try:
        with path.open("rb") as file:
            checksum, header, blob = file.read(4), file.readline(), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(header, blob):
        return None
    with suppress(OSError):
        os.utime(path)
    return json.loads(header), blob


def write_entry(path: Path, metadata: Mapping[str, str], blob: bytes) -> None:
    """Store an entry, and delete the least recently used ones beyond ``MAX_ENTRY_COUNT``."""
    header = json.dumps(metadata).encode() + b"\n"
    with suppress(OSError):
        with atomic_write(path, shared=True) as file:
            file.writelines([_compute_checksum(header, blob), header, blob])
        entries = sorted(path.parent.glob(f"*{_SUFFIX}*"), key=os.path.getmtime)
        for entry in entries[:-MAX_ENTRY_COUNT]:
            entry.unlink()


def _compute_checksum(header: bytes, blob: bytes) -> bytes:
    return zlib.crc32(blob, zlib.crc32(header)).to_bytes(4, "little")
