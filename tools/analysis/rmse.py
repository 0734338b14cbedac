"""The same as ``mmsan analyze rmse``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "rmse", *sys.argv[1:]]))
