"""The same as ``mmsan analyze errors``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "errors", *sys.argv[1:]]))
