"""The same as ``mmsan analyze scales``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "scales", *sys.argv[1:]]))
