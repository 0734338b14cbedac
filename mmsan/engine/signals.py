"""Deferring SIGINT and SIGTERM until the current iteration is complete and can be saved."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

import torch
from torch import distributed

from mmsan.utils.errors import Terminated

_TIME_LIMIT = 1  # Below every handled signal's number, so that a signal takes precedence.


class StopRequests:
    """Records a signal while entered, and raises it on exit. A second SIGINT raises at once.

    Args:
        group: A gloo process group, or None for a single process.
        deadline: The value of ``time.monotonic()`` after which training stops without an error.
    """

    def __init__(self, group: Any, deadline: float) -> None:
        self._group, self._deadline = group, deadline
        self._received_signal = 0
        self._agreed_request = 0
        self._pending_vote: tuple[torch.Tensor, Any] | None = None
        self._previous_handlers: dict[int, Any] = {}

    @property
    def is_interrupted(self) -> bool:
        return self._agreed_request > _TIME_LIMIT

    @property
    def is_past_deadline(self) -> bool:
        return self._agreed_request == _TIME_LIMIT

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        number = self._agreed_request if self.is_interrupted else self._received_signal
        if number and exception_type is None:
            raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    def _record_signal(self, number: int, _: FrameType | None) -> None:
        # torchrun forwards the terminal's SIGINT, so its processes receive each one twice.
        if self._received_signal and number == signal.SIGINT and "RANK" not in os.environ:
            raise KeyboardInterrupt
        self._received_signal = self._received_signal or number

    def poll(self, wait: bool = False) -> bool:
        """Return whether to stop. All processes must call this, and all get the same result.

        Args:
            wait: Wait for this call's all-reduce. By default the previous call's is read, so
                that no process blocks on another.
        """
        request = self._received_signal or (_TIME_LIMIT if time.monotonic() > self._deadline else 0)
        if self._group is None:
            self._agreed_request = request
            return bool(request)
        self._collect_vote()
        vote = torch.tensor([request])
        work = distributed.all_reduce(vote, distributed.ReduceOp.MAX, self._group, async_op=True)
        self._pending_vote = (vote, work)
        if wait:
            self._collect_vote()
        return bool(self._agreed_request)

    def _collect_vote(self) -> None:
        if self._pending_vote is not None:
            (vote, work), self._pending_vote = self._pending_vote, None
            work.wait()
            self._agreed_request = max(self._agreed_request, int(vote))


def ignore_stop_signals() -> None:
    """Keep a data loader worker alive when its whole process group or job is signaled.

    The training process may be waiting for this worker's batch, and must finish the iteration
    before it can save. A SIGTERM from that process itself still ends the worker.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from, args=(os.getppid(),), daemon=True).start()


def _exit_on_sigterm_from(pid: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != pid:
        pass
    os._exit(0)
