"""Times whole commands, each in a new process, and prints docs/performance.md's start-up table."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

from timing import time_alternately

from mmsan.utils.tables import format_markdown_table


def run_python(arguments: list[str], expected_status: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *(directory if x == "OUT" else x for x in arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != expected_status:
        raise SystemExit(f"{command} exited with {result.returncode}: {result.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("models", nargs="+", help="pretrained models, checkpoints or exports")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    jobs = {
        "`mmsan --help`": (["-m", "mmsan", "--help"], 0),
        "`mmsan train`, misspelled config": (["-m", "mmsan", "train", "san/rfcn_r5_voc"], 2),
        "`import torch`": (["-c", "import torch"], 0),
        "`import mmsan.models`": (["-c", "import mmsan.models"], 0),
    }
    for model in args.models:
        command = ["-m", "mmsan", "detect", model, args.image, "--out", "OUT"]
        jobs[f"`mmsan detect {model}`, one image"] = (command, 0)
    seconds = time_alternately([partial(run_python, *job) for job in jobs.values()], args.rounds)
    rows = [[name, f"{x:.2f}"] for name, x in zip(jobs, seconds, strict=True)]
    print(format_markdown_table([["Command", "Seconds"], *rows]), end="")


if __name__ == "__main__":
    main()
