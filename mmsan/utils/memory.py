"""Control over when glibc returns freed memory to the kernel. No-ops with another C library."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Keep freed memory in the heap, so that each layer's output causes no new page faults.

    The setting lasts for the whole process, so only commands apply it, and never an import.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return all free pages to the kernel, including those in the middle of the heap."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
