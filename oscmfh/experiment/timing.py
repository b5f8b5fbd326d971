"""The clocks of timed runs."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil


@dataclass
class Duration:
    """CPU seconds, which other processes' load does not inflate, and wall-clock seconds."""

    cpu: float = 0.0
    wall: float = 0.0


@contextmanager
def measure_duration(include_subprocesses: bool) -> Iterator[Duration]:
    """Yield a Duration that is filled in when the block ends. Its CPU time covers all threads."""
    # Listing subprocesses takes milliseconds, so it happens outside the measured interval.
    duration, subprocess_start = Duration(), _get_subprocess_cpu_time() if include_subprocesses else 0.0
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield duration
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()  # CUDA kernels run asynchronously, and would otherwise escape both clocks.
    duration.cpu, duration.wall = time.process_time() - cpu_start, time.perf_counter() - wall_start
    if include_subprocesses:
        duration.cpu += max(0.0, _get_subprocess_cpu_time() - subprocess_start)


def _get_subprocess_cpu_time() -> float:
    """Return the CPU seconds of all descendants of this process, running or terminated."""
    process = psutil.Process()
    seconds: float = sum(process.cpu_times()[2:4])  # children_user and children_system.
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # It may have exited since it was listed.
            seconds += sum(child.cpu_times()[:4])
    return seconds
