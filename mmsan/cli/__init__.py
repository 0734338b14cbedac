"""The ``mmsan`` command, which the scripts in ``tools/`` call too."""

import sys
from collections.abc import Sequence

from mmsan.cli.parser import build_parser
from mmsan.cli.process import suppress_upstream_warnings
from mmsan.utils.errors import Terminated, UserError
from mmsan.utils.memory import keep_freed_memory

_RESUME_HINTS = {
    "train": " --resume continues from the last checkpoint.",
    "study": " The same command continues from the last checkpoint.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program's name. By default those of the process.

    Returns:
        The exit status: 0, 2 for a ``UserError`` or ``OSError``, 130 for SIGINT, 143 for SIGTERM.
    """
    args = build_parser().parse_args(argv)
    keep_freed_memory()
    suppress_upstream_warnings()
    try:
        args.run(args)
    except (UserError, OSError) as error:
        print(f"mmsan: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        hint = _RESUME_HINTS.get(args.command, "")
        print(f"\nmmsan: interrupted.{hint}", file=sys.stderr)
        return 143 if isinstance(interrupt, Terminated) else 130
    return 0
