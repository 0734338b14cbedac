"""Timing helpers. They import nothing from mmsan, so that the peer's Python can use them."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Job = Callable[[], object]


def read_clock() -> float:
    """Return the time in seconds, once a GPU has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_alternately(jobs: Sequence[Job], rounds: int) -> list[float]:
    """Return each job's median seconds. They alternate, so a busy moment slows them all alike."""

    def time_job(job: Job) -> float:
        start = read_clock()
        job()
        return read_clock() - start

    _, *timed = ([time_job(job) for job in jobs] for _ in range(1 + rounds))  # One to warm up.
    return [statistics.median(times) for times in zip(*timed, strict=True)]


def measure_throughput(runner: Any, warmup_seconds: float, seconds: float) -> float:
    """Return the images per second of a runner's own training loop, data loading included."""
    from mmengine.hooks import Hook

    class MeasurementComplete(Exception):
        pass

    class ThroughputHook(Hook):
        first_time = start_time = None
        image_count = 0

        def after_train_iter(self, runner: Any, data_batch: dict, **_: Any) -> None:
            now = time.perf_counter()
            self.first_time = self.first_time or now
            if self.start_time is not None:
                self.image_count += len(data_batch["data_samples"])
                if now > self.start_time + seconds:
                    raise MeasurementComplete(self.image_count / (read_clock() - self.start_time))
            elif now > self.first_time + warmup_seconds:
                self.start_time = read_clock()

    runner.register_hook(ThroughputHook())
    try:
        runner.train()
    except MeasurementComplete as result:
        return result.args[0]
    raise RuntimeError("Training ended before the measurement did.")
