"""Compares the default of ``mmsan train --data`` with the other recipes for small datasets.

python benchmarks/default_recipe.py DATA... [--recipes default r18 voc] [--device cpu]

Each recipe trains with its default settings, and its best checkpoint is evaluated once on the test
split. The times are those of training and validation, without the start of Python.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from mmsan import apis
from mmsan.config.paths import DEFAULT_CONFIG
from mmsan.utils.memory import keep_freed_memory
from mmsan.utils.tables import format_markdown_table

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "frozen": {"config": DEFAULT_CONFIG},  # The CPU's, on any device.
    "r18": {"config": "san/rfcn_r18_small"},
    "voc": {"start_from": "rfcn-san-voc"},
}
HEADER = ("Data", "Recipe", "Minutes", "Core-minutes", "Validation AP", "Test AP", "Test AP50")


def measure_recipe(data: Path, work_dir: Path, device: str | None, **arguments: Any) -> list[str]:
    """Train and test, and return the numeric cells of a row. ``arguments`` go to ``apis.train``."""
    start, cpu_start = time.perf_counter(), time.process_time()
    checkpoint, validation = apis.train(data=data, work_dir=work_dir, device=device, **arguments)
    seconds = (time.perf_counter() - start, time.process_time() - cpu_start)
    test = apis.evaluate(checkpoint, data=data, work_dir=work_dir / "test", device=device)
    metrics = (validation["coco/mAP"], test["coco/mAP"], test["coco/AP50"])
    return [*(f"{x / 60:.1f}" for x in seconds), *(f"{100 * x:.1f}" for x in metrics)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+", help="datasets that have a test split")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["default", "r18", "voc"])
    parser.add_argument("--device")
    parser.add_argument("--work-dir", type=Path, help="keep the runs here")
    args = parser.parse_args()
    keep_freed_memory()  # As the command does.
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for data in args.data:
            for name in args.recipes:
                work_dir = Path(args.work_dir or directory, f"{data.name}_{name}")
                cells = measure_recipe(data, work_dir, args.device, **RECIPES[name])
                rows.append([data.name, name, *cells])
    print(format_markdown_table([HEADER, *rows]), end="")


if __name__ == "__main__":
    main()
