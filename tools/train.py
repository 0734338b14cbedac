"""The same as ``mmsan train``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
