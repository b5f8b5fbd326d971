"""Executing runs on this machine: in this process, or in joblib worker processes."""

import os
import secrets
import signal
import threading
import time
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing, suppress

import psutil

from oscmfh.data.dataset import Dataset
from oscmfh.experiment.execution.scheduling import balance_batches, estimate_run_bytes, make_batches
from oscmfh.experiment.execution.serialization import deserialize_batch, serialize_batch
from oscmfh.experiment.failure import Failure
from oscmfh.experiment.specs import RunSpec
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.experiment.training import (
    Batch,
    RunOutput,
    clear_moment_cache,
    get_first_run,
    train_batch,
    warm_up,
)
from oscmfh.utils.memory import get_available_memory
from oscmfh.utils.shutdown import skip_final_collection_at_exit

# A run's cache key, and its failure or None if it was stored.
type RunStatus = tuple[str, Failure | None]

# The limit for the chunk moments that one worker retains.
MAX_CACHE_BYTES = 3 << 29

_INTERPRETER_BYTES = 300 << 20
# The stream order and the other index vectors, and the working memory of scoring.
_STREAM_BYTES_PER_ROW = 64
_WORKER_FAILURE = Failure("its worker died, possibly out of memory; try fewer --jobs")


def execute_locally(
    runs: dict[str, RunSpec], dataset: Dataset, store: RunStore, job_count: int | None, debug: bool = False
) -> Generator[RunStatus]:
    """Train `runs` in up to `job_count` processes, and yield the status of each once it is stored."""
    max_run_bytes = max(estimate_run_bytes(run, dataset) for run in runs.values())
    # A worker may also hold a copy of the rows in memory, for a random split or an encoded database.
    job_bytes = max_run_bytes + 2 * sum(buffer.nbytes for buffer in dataset.train.buffers)
    job_bytes += _STREAM_BYTES_PER_ROW * len(dataset.train)
    job_count = job_count or get_default_job_count(job_bytes, max(run.threads for run in runs.values()))
    spare_bytes = max(0, get_available_memory() // job_count - job_bytes)
    batches = make_batches(runs, dataset, max_run_bytes + spare_bytes * 2 // 3)
    # Only a later batch on the same stream can use the cached moments.
    has_shared_stream = len({get_first_run(batch).stream for batch in batches}) < len(batches)
    cache_bytes = min(MAX_CACHE_BYTES, spare_bytes // 4) if has_shared_stream else 0
    if job_count > 1 and len(batches := balance_batches(batches, job_count)) > 1:
        yield from _execute_in_workers(batches, dataset, store, cache_bytes, min(job_count, len(batches)))
        return
    warmed_up = set()
    try:
        for batch in batches:
            run = get_first_run(batch)
            settings = (run.method, repr(run.parameters | {"bits": 0, "seed": 0}))
            if run.is_timed and settings not in warmed_up:  # Imports and compilation must not be timed.
                warmed_up.add(settings)
                warm_up(run, dataset)
            for key, output in train_batch(batch, dataset, cache_bytes, debug):
                yield save_output(store, key, output)
    finally:
        clear_moment_cache()


def save_output(store: RunStore, key: str, output: RunOutput) -> RunStatus:
    if isinstance(output, Failure):
        return key, output
    result, scores = output
    store.save_result(key, result)
    store.save_scores(key, scores)
    return key, None


def get_default_job_count(job_bytes: int, threads: int) -> int:
    """Return the number of workers that the usable cores and the available memory allow."""
    from joblib import cpu_count

    core_count: int = cpu_count()
    return max(1, min(core_count // threads, get_available_memory() // (_INTERPRETER_BYTES + job_bytes)))


def _execute_in_workers(
    batches: list[Batch], dataset: Dataset, store: RunStore, cache_bytes: int, job_count: int
) -> Generator[RunStatus]:
    """A dying worker breaks the pool, so the runs that were then in progress are retried one at a time."""
    from joblib import Parallel, delayed
    from joblib.externals.loky import BrokenProcessPool

    # joblib reuses its workers while the initializer arguments are equal. User-defined methods get new
    # workers, because old ones have outdated modules, environment variables and working directory.
    has_user_code = any(get_first_run(batch).is_user_defined for batch in batches)
    pool_token = secrets.token_hex() if has_user_code else ""

    def execute_in_pool(pool_batches: Iterable[Batch]) -> Generator[RunStatus]:
        # joblib passes large arrays as memory maps of one file, so the workers share a dataset that is
        # in memory. Features on disk are pickled as references to their files.
        parallel = Parallel(
            job_count,
            backend="loky",
            return_as="generator_unordered",
            batch_size=1,
            max_nbytes="100K",
            mmap_mode="c",
            initializer=_initialize_worker,
            initargs=(os.getpid(), pool_token),
        )
        tasks = (
            delayed(_execute_batch)(serialize_batch(batch), dataset, store, cache_bytes)
            for batch in pool_batches
        )
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*adjusting the input task iterator"
            )  # An intended early exit.
            # joblib mistakes the moment cache for a leak and replaces the worker, which loses no run.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            with closing(parallel(tasks)) as finished_batches:
                for statuses in finished_batches:
                    yield from statuses

    warm_up(get_first_run(batches[0]), dataset)  # Compiles most kernels once instead of in every worker.
    while batches:
        finished_keys = set()
        try:
            for key, failure in execute_in_pool(batches):
                finished_keys.add(key)
                yield key, failure
            return
        except BrokenProcessPool:
            unfinished = [batch for batch in batches if finished_keys.isdisjoint(batch)]
        interrupted, batches = unfinished[:job_count], unfinished[job_count:]
        for key, run in (item for batch in interrupted for item in batch.items()):
            try:
                yield from execute_in_pool([{key: run}])
            except BrokenProcessPool:
                yield key, _WORKER_FAILURE


def _execute_batch(content: bytes, dataset: Dataset, store: RunStore, cache_bytes: int) -> list[RunStatus]:
    outputs = train_batch(deserialize_batch(content), dataset, cache_bytes)
    return [save_output(store, key, output) for key, output in outputs]


def _initialize_worker(parent_pid: int, pool_token: str) -> None:
    """Leave SIGINT to the parent process, and exit when the parent does."""

    def wait_for_parent() -> None:
        # `os.getppid` keeps returning a dead parent's id on Windows.
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    skip_final_collection_at_exit()  # The parent would wait for that collection.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()
