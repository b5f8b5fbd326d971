"""The training loop: it takes a batch of runs through their stream in lockstep."""

import math
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import MODALITIES, Modality
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream import DataStream, MomentCache
from oscmfh.experiment.config.sections import DatabaseMode
from oscmfh.experiment.encoding import encode_database, encode_queries, get_modalities
from oscmfh.experiment.failure import Failure
from oscmfh.experiment.run_result import RunResult, RunScores, name_code_arrays
from oscmfh.experiment.scoring import compute_scores
from oscmfh.experiment.seeding import seed_global_generators
from oscmfh.experiment.specs import RunSpec
from oscmfh.experiment.timing import measure_duration
from oscmfh.methods.base import Method
from oscmfh.methods.from_file import use_sibling_modules
from oscmfh.methods.sharing import memoization_scope
from oscmfh.retrieval.codes import pack_bits
from oscmfh.retrieval.evaluation import DIRECTIONS
from oscmfh.utils.errors import InputError
from oscmfh.utils.threads import blas_threads

# The runs of one method on one stream, by cache key. A timed run is alone in its batch.
type Batch = dict[str, RunSpec]
type RunOutput = tuple[RunResult, RunScores] | Failure

_WARM_UP_ROW_COUNT, _WARM_UP_FEATURE_COUNT, _WARM_UP_BITS = 160, 16, 16

_thread_state = threading.local()


def train_batch(
    batch: Batch, dataset: Dataset, cache_bytes: int = 0, debug: bool = False
) -> Iterator[tuple[str, RunOutput]]:
    """Train and score the runs of `batch`, and yield each key with its output.

    All runs receive the same Chunk object, so whatever they memoise on it is computed once per round.

    Args:
        batch: The runs.
        dataset: The data of their stream.
        cache_bytes: The memory for chunk moments that this thread retains for its next batch on the stream.
        debug: Whether to propagate a run's exception instead of yielding a Failure.
    """
    first = get_first_run(batch)
    with blas_threads(first.threads):
        stream = DataStream(dataset, *first.stream)
        moment_cache = _get_moment_cache(first, dataset, cache_bytes)
        trainers = {key: _Trainer(run, stream) for key, run in batch.items()}
        was_torch_imported, round_ = "torch" in sys.modules, 0
        while trainers:
            round_ += 1
            chunk = _make_chunk(first, stream, round_, moment_cache)
            for key in list(trainers):
                try:
                    output: RunOutput | None = trainers[key].run_round(chunk, round_)
                except (Exception, SystemExit) as error:
                    if debug:
                        raise
                    output = Failure.from_exception(error, round_)
                if first.is_user_defined and not was_torch_imported and "torch" in sys.modules:
                    # The method imported torch during the round, too late for its generator to be seeded.
                    yield from train_batch({key: batch[key] for key in trainers}, dataset, cache_bytes, debug)
                    return
                if output:
                    del trainers[key]
                    yield key, output
            del chunk  # Frees its memoised values before the next rows are gathered.


def warm_up(run: RunSpec, dataset: Dataset) -> None:
    """Train the run's method on a small slice of `dataset`, to trigger its imports and JIT compilation."""
    rows = dataset.train.take(slice(_WARM_UP_ROW_COUNT))
    columns = np.s_[:, :_WARM_UP_FEATURE_COUNT]
    pairs = Pairs(rows.image[columns].copy(), rows.text[columns].copy(), rows.labels)
    stream = run.stream._replace(chunk_size=_WARM_UP_ROW_COUNT // 2, scenario=Scenario())
    last_round = stream.scenario.count_chunks(len(pairs), stream.chunk_size)
    small_run = replace(
        run,
        parameters=run.parameters | {"bits": _WARM_UP_BITS},
        stream=stream,
        mode="online",
        score_requests={
            (ties, last_round): metrics for (ties, _), metrics in run.score_requests.items() if metrics
        },
    )
    # A real failure is reported by the run itself.
    with suppress(Exception), np.errstate(all="ignore"):
        list(train_batch({"": small_run}, Dataset("", "", pairs, pairs)))


def create_empty_result(stream: DataStream, last_round: int, database: DatabaseMode) -> RunResult:
    """Return a result with the true labels and the masks of `stream` up to `last_round`, and no codes."""
    query_labels = stream.queries.labels
    arrays = {
        "query_labels": pack_bits(query_labels),
        "database_labels": pack_bits(stream.get_database_labels(last_round)),
    }
    for split, indices in zip(("query", "database"), stream.get_row_indices(last_round), strict=True):
        arrays[f"{split}_indices"] = indices.astype(np.min_scalar_type(indices.max()))
    if stream.task_ends:
        arrays["query_tasks"] = stream.query_tasks
    masks = {"query": stream.queries.masks, "database": stream.get_database_masks(last_round)}
    for direction in DIRECTIONS:
        for split, modality in zip(masks, get_modalities(direction, database), strict=True):
            if not (mask := masks[split][MODALITIES.index(modality)]).all():
                arrays[f"{direction}/{split}_mask"] = mask
    return RunResult(arrays, query_labels.shape[1], stream.task_ends)


def list_encoded_rounds(stream: DataStream, rounds: Iterable[int]) -> list[int]:
    """Return `rounds` and the earlier rounds in which a task ends, in ascending order."""
    requested = set(rounds)
    return sorted(requested | {end for end in stream.task_ends if 0 < end <= max(requested)})


def get_first_run(batch: Batch) -> RunSpec:
    return next(iter(batch.values()))


def clear_moment_cache() -> None:
    _thread_state.moment_caches = {}


def _get_moment_cache(run: RunSpec, dataset: Dataset, cache_bytes: int) -> MomentCache:
    """Return this thread's previous cache if it is for the same stream. Timed runs share nothing."""
    if run.is_timed or not cache_bytes:
        return MomentCache(0)
    key = (dataset.content_hash, run.stream, run.threads)
    cache = getattr(_thread_state, "moment_caches", {}).get(key) or MomentCache(cache_bytes)
    _thread_state.moment_caches = {key: cache}
    return cache


def _make_chunk(run: RunSpec, stream: DataStream, round_: int, moment_cache: MomentCache) -> Chunk:
    """Return the rows that the run's method trains on. In offline mode these are all the rows so far."""
    indices = stream.get_indices_until(round_) if run.mode == "offline" else stream.get_chunk_indices(round_)
    pairs = stream.get_training_pairs(indices, round_)
    if not (pairs.is_complete or run.method.accepts_incomplete_rows):
        pairs = pairs.take(np.flatnonzero(np.logical_and(*pairs.masks)))
        pairs = Pairs(pairs.image, pairs.text, pairs.labels)
        for buffer in pairs.buffers:
            buffer.setflags(write=False)
    # The cache holds the moments of the complete pairs, which are the same for every method.
    return Chunk(pairs, moment_cache.get_memo(round_) if pairs.is_complete else None)


class _Trainer:
    """One run in progress: its model, and its result so far."""

    def __init__(self, run: RunSpec, stream: DataStream) -> None:
        self._run, self._stream = run, stream
        self._encoded_rounds = list_encoded_rounds(stream, run.rounds)
        self._result = create_empty_result(stream, max(run.rounds), run.database)
        self._frozen_codes: dict[Modality, list[np.ndarray]] = {modality: [] for modality in MODALITIES}

    def run_round(self, chunk: Chunk, round_: int) -> tuple[RunResult, RunScores] | None:
        """Train and encode. After the last requested round, return the result and its scores."""
        run = self._run
        seeding = seed_global_generators(run.stream.seed, round_) if run.is_user_defined else nullcontext()
        with use_sibling_modules(run.method), seeding:
            if round_ == 1 or run.mode == "offline":
                self._method = run.make_method()
            self._train(chunk, round_)
            if not self._method.rounds_ and (run.frozen_codes or round_ in self._encoded_rounds):
                raise InputError("no row so far has both modalities, which this method requires for training")
            with memoization_scope(chunk):
                if round_ in self._encoded_rounds:
                    self._encode(round_)
                elif run.frozen_codes:
                    self._encode_databases(round_)
        if round_ < self._encoded_rounds[-1]:
            return None
        return self._result, compute_scores(self._result, run.score_requests, self._method.bits)

    def _train(self, chunk: Chunk, round_: int) -> None:
        run, result = self._run, self._result

        def train() -> Method:
            self._method.learn(chunk)
            return self._method

        with measure_duration(run.is_timed and run.is_user_defined) as duration:
            if chunk.count:  # A chunk may have no complete pair.
                # Of the runs with one `model_key`, the first trains and the others receive its model.
                self._method = chunk.shared(("model", run.model_key), train) if run.model_key else train()
                if run.is_timed or round_ in self._encoded_rounds:
                    self._method.hash_functions()
        if run.is_timed:
            result.seconds.append(duration.cpu)
            result.wall_seconds.append(duration.wall)
            result.query_seconds.append(math.nan)
        if round_ == 1:
            result.objective.extend(map(float, self._method.objective_))

    def _encode(self, round_: int) -> None:
        """Add the query and database codes of both directions to the result."""
        run, stream, result = self._run, self._stream, self._result
        with measure_duration(run.is_timed and run.is_user_defined) as duration:
            queries = {modality: encode_queries(self._method, stream, modality) for modality in MODALITIES}
        if run.is_timed:
            result.query_seconds[-1] = duration.cpu
        databases, codes = self._encode_databases(round_), {}
        for direction in DIRECTIONS:
            query_modality, database_modality = get_modalities(direction, run.database)
            codes[direction] = queries[query_modality], np.concatenate(databases[database_modality])
        self._result = replace(result, arrays={**result.arrays, **name_code_arrays(round_, codes)})

    def _encode_databases(self, round_: int) -> dict[Modality, list[np.ndarray]]:
        """Return each modality's database codes, in blocks of rows. Frozen blocks are not encoded again."""
        run = self._run
        databases = self._frozen_codes if run.frozen_codes else {modality: [] for modality in MODALITIES}
        for modality, blocks in databases.items():
            start = sum(map(len, blocks))
            blocks.append(encode_database(self._method, self._stream, modality, run.database, round_, start))
        return databases
