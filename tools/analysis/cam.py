"""The same as ``mmsan analyze cam``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "cam", *sys.argv[1:]]))
