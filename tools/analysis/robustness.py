"""The same as ``mmsan analyze robustness``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["analyze", "robustness", *sys.argv[1:]]))
