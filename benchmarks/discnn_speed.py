"""Times ``discnn-car`` from file to boxes, in this checkout and in another one, in turns.

Create the other with `git worktree add ../baseline COMMIT`.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from mmsan.datasets.images import find_images
from mmsan.utils.sampling import sample_subset
from mmsan.utils.tables import format_markdown_table

PROGRAM = """
import sys, time
import mmsan
from mmsan.utils.memory import keep_freed_memory
keep_freed_memory()
detector, paths = mmsan.load("discnn-car", "cpu"), sys.argv[1:]
detector(paths[0])
wall_start, cpu_start = time.perf_counter(), time.process_time()
for path in paths:
    detector(path)
print(time.perf_counter() - wall_start, time.process_time() - cpu_start)
"""


def measure_seconds(checkout: Path, paths: list[Path]) -> list[float]:
    """Return the wall time and the CPU time for an image."""
    command = [sys.executable, "-c", PROGRAM, *map(str, paths)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    return [float(seconds) / len(paths) for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("images", type=Path, help="a directory, of which a seeded subset is used")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = sample_subset(find_images(args.images.resolve()), args.count)
    checkouts = (args.baseline.resolve(), Path(__file__).resolve().parents[1])
    rounds = [[measure_seconds(root, paths) for root in checkouts] for _ in range(args.rounds)]
    table = [["Time for an image", "Baseline, s", "This checkout, s", "Speed-up"]]
    for index, name in enumerate(("Wall", "CPU")):
        baseline, current = (
            statistics.median(row[side][index] for row in rounds) for side in (0, 1)
        )
        table.append([name, f"{baseline:.3f}", f"{current:.3f}", f"{baseline / current:.2f}"])
    print(format_markdown_table(table), end="")


if __name__ == "__main__":
    main()
