"""The same as ``mmsan test``."""

import sys

from mmsan.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
