"""HTTP downloads that time out, resume and verify their checksum."""

import hashlib
import http.client
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from mmsan.utils.errors import DownloadError
from mmsan.utils.progress import create_progress_bar

TIMEOUT_SECONDS = 60.0  # Without any data from the server.
_CHUNK_SIZE = 2**20


def download_file(url: str, path: Path, md5: str, timeout: float = TIMEOUT_SECONDS) -> None:
    """Download ``url`` to ``path``, unless a file with the checksum is already there.

    Data is appended to ``PATH.partial``. A dropped connection is retried for as long as each
    attempt adds to that file, and a later call resumes from it too.

    Args:
        url: The file's address.
        path: The output file.
        md5: The expected checksum, in hex.
        timeout: How many seconds to wait for the server to send anything.

    Raises:
        DownloadError: An attempt made no progress, or the complete file has another checksum.
    """
    partial_path = path.with_name(f"{path.name}.partial")
    if path.is_file():
        if _compute_md5(path) == md5:
            return
        path.replace(partial_path)  # Other download tools leave a truncated file under this name.
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        size_before = _get_file_size(partial_path)
        try:
            _append_remainder(url, partial_path, timeout)
            break
        except (OSError, http.client.HTTPException) as error:
            if _get_file_size(partial_path) <= size_before:
                raise DownloadError(
                    f"Could not download {url} ({error}). Run the command again to resume, or put "
                    f"the file at {path} yourself."
                ) from None
    if _compute_md5(partial_path) != md5:
        partial_path.unlink()
        raise DownloadError(f"{url} arrived corrupt: its MD5 sum is not {md5}. Try again.")
    partial_path.replace(path)


def _append_remainder(url: str, path: Path, timeout: float) -> None:
    offset = _get_file_size(path)
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=timeout)
    except urllib.error.HTTPError as error:
        error.close()
        if offset and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The file is already complete.
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # The server ignores ranges.
        offset = 0
    size = None if response.length is None else offset + response.length
    with (
        response,
        path.open("ab" if offset else "wb") as file,
        create_progress_bar("download", size and size // 10**6, "MB", offset // 10**6) as bar,
    ):
        # Unlike read, read1 loses nothing that arrived before a timeout.
        while chunk := response.read1(_CHUNK_SIZE):
            file.write(chunk)
            bar.update(file.tell() // 10**6 - bar.n)
        if size is not None and file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell()} of {size} bytes")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _compute_md5(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_SIZE):
            digest.update(chunk)
    return digest.hexdigest()
