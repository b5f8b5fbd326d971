"""Timing a call or a command, with its peak memory."""

import os
import resource
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter, process_time

import psutil
from numba.core.event import install_recorder

from scripts.benchmarks.reference_timings import measure_cpu_seconds

# Tracing memory slows Python down, so a call that is quicker than this, or compiles, is timed again.
_REPEAT_BELOW_SECONDS = 8


@dataclass(frozen=True)
class Cost:
    """`seconds` is CPU time. Only commands have `wall_seconds`."""

    interface: str
    seconds: float
    peak_bytes: int
    wall_seconds: float = 0


@dataclass(frozen=True)
class Measurement:
    """`limit` is the maximum ratio of `cost.seconds` to `reference_seconds`, if there is a target."""

    feature: str
    input: str
    cost: Cost
    reference: str
    reference_seconds: float
    limit: float | None = None

    @property
    def ratio(self) -> float:
        return self.cost.seconds / self.reference_seconds

    @property
    def exceeds_limit(self) -> bool:
        return self.limit is not None and bool(self.ratio > self.limit)


def measure_call(action: Callable[[], object], repeat: bool = True) -> Cost:
    """Measure the CPU time of `action`, and the peak of its Python and numpy allocations."""
    tracemalloc.start()
    start = process_time()
    with install_recorder("numba:compile") as compilations:
        action()
    seconds, peak = process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if repeat and (seconds < _REPEAT_BELOW_SECONDS or compilations.buffer):
        seconds = measure_cpu_seconds(action, 3 if seconds < 2.5 else 1)
    return Cost("library", seconds, peak)


def measure_command(*arguments: object, repeats: int = 1, **environment: str) -> Cost:
    """Measure the time of `oscmfh …` and its workers, and the peak resident memory of its main process."""
    return min(
        (measure_python("-m", "oscmfh", *arguments, **environment) for _ in range(repeats)),
        key=lambda c: c.seconds,
    )


def measure_python(*arguments: object, **environment: str) -> Cost:
    peak = 0

    def sample_memory() -> None:
        nonlocal peak
        with suppress(psutil.Error):
            while not done.wait(0.01):
                peak = max(peak, process.memory_info().rss)

    with tempfile.TemporaryFile() as errors:
        done, start, cpu_start = threading.Event(), perf_counter(), _get_child_cpu_seconds()
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        )
        threading.Thread(target=sample_memory).start()
        status = process.wait()
        wall_seconds = perf_counter() - start
        done.set()
        if status:
            errors.seek(0)
            raise RuntimeError(f"{arguments} failed: {errors.read().decode()}")
    return Cost("command", _get_child_cpu_seconds() - cpu_start, peak, wall_seconds)


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
