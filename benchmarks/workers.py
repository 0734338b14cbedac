"""Each job in a separate process, so that it can have another Python and allocator setting."""

import importlib.util
import json
import os
import subprocess
import sys
import warnings
from typing import Any

# What the mmsan command sets for itself, in the form that any program takes.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class Worker:
    """Sets up ``MODULE.FUNCTION(*arguments)``. Each call runs the job that this gave, once."""

    def __init__(self, python: str, keep_memory: bool, function: str, *arguments: Any) -> None:
        self._process = subprocess.Popen(
            [python, "-W", "ignore", __file__, function, json.dumps(arguments, default=str)],
            env=os.environ | (_KEEP_FREED_MEMORY if keep_memory else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.result: Any = None

    def __call__(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.result = json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def _serve_job(function: str, arguments: str) -> None:
    import torch

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")
    if importlib.util.find_spec("mmsan"):  # MMDetection can then run on mmsan's own PyTorch.
        importlib.import_module("mmsan.compat")
    module, name = function.split(".")
    job = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    for _ in sys.stdin:
        result = job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(
            json.dumps(result if isinstance(result, int | float) else None),
            file=replies,
            flush=True,
        )


if __name__ == "__main__":
    _serve_job(*sys.argv[1:])
