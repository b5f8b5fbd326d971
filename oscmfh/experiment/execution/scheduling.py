"""Grouping runs into batches that train in lockstep, within a memory budget."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from oscmfh.data.dataset import Dataset
from oscmfh.experiment.specs import RunSpec, StreamSpec
from oscmfh.experiment.training import Batch, get_first_run
from oscmfh.utils.memory import check_available_memory

# An interrupted batch loses all its runs, and larger batches share little more work.
_MAX_BATCH_SIZE = 32
# A batch grows beyond the four default code lengths only while it needs less memory than this.
_DEFAULT_BATCH_SIZE, _MAX_GROWTH_BYTES = 4, 3 << 30


def check_memory(runs: Iterable[RunSpec], dataset: Dataset) -> None:
    """Reject any of `runs` that needs more memory than is available."""
    for run in runs:
        method, row_count = run.make_method(), _count_rows_per_round(run, dataset)
        if dataset.train.is_on_disk:
            check_available_memory(
                estimate_run_bytes(run, dataset),
                f"training {method.about.title} on {row_count:,} rows at once",
                "use an online method with a smaller chunk_size, a sample (the dataset's `train` key), "
                "or a larger machine",
            )
        method.check_memory(dataset.widths, row_count, dataset.train)


def estimate_run_bytes(run: RunSpec, dataset: Dataset) -> int:
    """Return the memory of the method, of the rows that it reads from disk, and of the run's result."""
    method, train, row_count = run.make_method(), dataset.train, _count_rows_per_round(run, dataset)
    chunk_bytes = train.nbytes * row_count // len(train) if train.is_on_disk else 0
    result_bytes: int = len(train) * (method.bits + train.labels.shape[1]) // 8
    return method.estimate_memory(train, row_count) + chunk_bytes + result_bytes + 1


def make_batches(runs: dict[str, RunSpec], dataset: Dataset, max_bytes: int) -> list[Batch]:
    """Group `runs` by stream and method, and split each group to need at most `max_bytes` if possible.

    The batches of a stream are consecutive, so that a worker can reuse its chunk moments.
    """
    streams: dict[Hashable, dict[Hashable, Batch]] = defaultdict(lambda: defaultdict(dict))
    for key, run in runs.items():
        streams[run.stream, run.threads][key if run.is_timed else run.method][key] = run
    batches: list[Batch] = []
    for group in (group for groups in streams.values() for group in groups.values()):
        run_bytes = max(estimate_run_bytes(run, dataset) for run in group.values())
        size = min(max(_DEFAULT_BATCH_SIZE, _MAX_GROWTH_BYTES // run_bytes), max(1, max_bytes // run_bytes))
        if get_first_run(group).model_key:
            # Batch methods train one at a time, and the code lengths of one setting share their work.
            size *= len({run.parameters["bits"] for run in group.values()})
        batches += _split_batch(group, math.ceil(len(_group_by_model(group)) / min(size, _MAX_BATCH_SIZE)))
    return batches


def balance_batches(batches: list[Batch], worker_count: int) -> list[Batch]:
    """Split `batches` until every worker has one, and order the largest first within each stream."""
    split_count = math.ceil(worker_count / len(batches))
    split_batches = [each for batch in batches for each in _split_batch(batch, split_count)]
    streams: dict[StreamSpec, list[Batch]] = defaultdict(list)
    for batch in sorted(split_batches, key=len, reverse=True):
        streams[get_first_run(batch).stream].append(batch)
    return [batch for stream_batches in streams.values() for batch in stream_batches]


def _split_batch(batch: Batch, max_count: int) -> list[Batch]:
    """Split `batch` into at most `max_count` batches of nearly equal size, keeping shared models together."""
    models = _group_by_model(batch)
    count = min(max_count, len(models))
    bounds = [len(models) * index // count for index in range(count + 1)]
    return [
        {key: batch[key] for keys in models[start:stop] for key in keys}
        for start, stop in itertools.pairwise(bounds)
    ]


def _group_by_model(batch: Batch) -> list[list[str]]:
    models = defaultdict(list)
    for key, run in batch.items():
        models[run.model_key or key].append(key)
    return list(models.values())


def _count_rows_per_round(run: RunSpec, dataset: Dataset) -> int:
    return run.stream.chunk_size if run.method.is_online and run.mode == "online" else len(dataset.train)
