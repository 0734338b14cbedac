"""Progress bars that suit both a terminal and a log file."""

import sys
import threading

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30  # Between lines, where standard error is not a terminal.


class _ProgressBar(tqdm):
    # tqdm's own lock is shared between processes, which starts a resource tracker process.
    _lock = threading.RLock()


def create_progress_bar(
    name: str, total: int | None, unit: str, done: int = 0, keep: bool = True
) -> tqdm:
    """Create a bar that shows the remaining time.

    Args:
        name: The label before the bar.
        total: The final count, or None if it is unknown.
        unit: What is counted.
        done: The initial count, for a resumed job.
        keep: Leave the bar on screen when it closes. If false, a short job logs nothing.

    Returns:
        The bar, which is also a context manager.
    """
    options = {"desc": name, "total": total, "unit": unit, "initial": done, "smoothing": 0.02}
    if sys.stderr.isatty():
        return _ProgressBar(**options, leave=keep, dynamic_ncols=True)
    return _ProgressBar(
        **options,
        bar_format="{desc}: {n}/{total} [{elapsed}<{remaining}, {rate_fmt}{postfix}]\n",
        position=0,
        delay=0 if keep else _LOG_INTERVAL_SECONDS,
        mininterval=_LOG_INTERVAL_SECONDS,
        miniters=1,
    )
