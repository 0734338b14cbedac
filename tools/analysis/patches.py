"""The same as ``mmsan analyze patches``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "patches", *sys.argv[1:]]))
