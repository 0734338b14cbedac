"""The ``mmsan`` logger. Information goes to standard output and warnings to standard error."""

import logging
import os
import sys

from tqdm import tqdm


def is_rank_zero() -> bool:
    """Read the launcher's environment variables, which are set before any process group exists."""
    ranks = (os.environ.get(name) for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    return next(filter(None, ranks), "0") == "0"


class _ConsoleHandler(logging.Handler):
    """Writes through tqdm, so that a message does not break a progress bar on a terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        text = ("warning: " if is_warning else "") + self.format(record)
        if sys.stderr.isatty():
            tqdm.write(text, file=stream)
        else:
            print(text, file=stream, flush=True)


logger = logging.getLogger("mmsan")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(_ConsoleHandler())
logger.addFilter(lambda _: is_rank_zero())
