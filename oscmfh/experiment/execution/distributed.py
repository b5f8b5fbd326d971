"""Executing runs on a Dask cluster, with or without a shared file system."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from oscmfh.data.dataset import Dataset
from oscmfh.experiment.execution.local import MAX_CACHE_BYTES, RunStatus, save_output
from oscmfh.experiment.execution.scheduling import make_batches
from oscmfh.experiment.execution.serialization import deserialize_batch, is_pickled_by_value, serialize_batch
from oscmfh.experiment.failure import Failure
from oscmfh.experiment.specs import RunSpec
from oscmfh.experiment.storage.cache_key import compute_package_hash, compute_source_hash
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.experiment.training import Batch, RunOutput, get_first_run, train_batch
from oscmfh.io.formats.mapped_files import disable_map_reuse
from oscmfh.utils.errors import InputError, add_error_context

try:
    from distributed import Client, Future, WorkerPlugin, get_client, get_worker
except ImportError:
    raise InputError("--scheduler needs Dask; install oscmfh with its extra: pip install '.[dask]'") from None

_CONNECT_TIMEOUT = 10
_WORKER_POLL_INTERVAL = 5
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado.application")
# The workers' available memory is unknown here.
_MAX_BATCH_BYTES = 2 << 30

_dataset_lock = threading.Lock()


class _DatasetPlugin(WorkerPlugin):  # type: ignore[misc]
    """Holds the dataset on each worker, including those that join later, until the grid ends.

    A worker reads the dataset's files if it can. Otherwise it fetches the dataset from the scheduler, because
    a plugin is sent as one message of at most 4 GiB.
    """

    def __init__(self, loader: Callable[[], Dataset] | None, content_hash: str) -> None:
        self._loader, self._content_hash = loader, content_hash
        self._dataset: Dataset | None = None

    def load_dataset(self, published_name: str | None) -> Dataset | None:
        """Return the dataset, or None if this worker cannot read it and the scheduler does not have it."""
        disable_map_reuse()  # Dask pauses or restarts a worker by its resident size.
        with _dataset_lock:
            loader, self._loader = self._loader, None
            with suppress(InputError, OSError):
                if loader and (dataset := loader()).content_hash == self._content_hash:
                    self._dataset = dataset
            if self._dataset is None and published_name:
                self._dataset = get_client().get_dataset(published_name)
            return self._dataset


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Client]:
    """Connect to the scheduler, and silence Dask's loggers, which print a traceback per lost connection."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _DASK_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"--scheduler {address}: {error}; is `dask scheduler` running there?") from None
        with client:
            yield client
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def execute_on_cluster(
    runs: dict[str, RunSpec], dataset: Dataset, store: RunStore, client: Client
) -> Generator[RunStatus]:
    """Train `runs` on the workers of `client`, and yield the status of each once it is stored."""
    for key, output in _iter_outputs(make_batches(runs, dataset, _MAX_BATCH_BYTES), dataset, client):
        yield save_output(store, key, output)


def _iter_outputs(batches: list[Batch], dataset: Dataset, client: Client) -> Iterator[tuple[str, RunOutput]]:
    name, address = f"oscmfh-{client.id}", client.scheduler.address
    try:
        client.register_plugin(_DatasetPlugin(dataset.loader, dataset.content_hash), name=name)
        if dataset.loader:
            batches = yield from _submit_batches(batches, client, name, is_published=False)
        if batches:
            with add_error_context(
                f"--scheduler {address}: sending the dataset to workers that lack its files"
            ):
                client.publish_dataset(_load_all_rows(dataset), name=name)
            yield from _submit_batches(batches, client, name, is_published=True)
    except OSError, CancelledError:
        raise InputError(
            f"--scheduler {address}: the scheduler was lost. Finished runs are stored, "
            "so restart it and run the same command with --resume to continue"
        ) from None
    finally:
        if client.status == "running":
            for release in (client.unpublish_dataset, client.unregister_worker_plugin):
                with suppress(OSError, KeyError, ValueError):
                    release(name)


def _submit_batches(
    batches: list[Batch], client: Client, name: str, is_published: bool
) -> Generator[tuple[str, RunOutput], None, list[Batch]]:
    """Yield the outputs of `batches`, and return those whose worker had no access to the dataset."""
    futures, declined = {}, []
    for batch in batches:
        arguments = serialize_batch(batch), name, is_published, _hash_installed_code(batch)
        futures[client.submit(_execute_batch, *arguments, pure=False)] = batch
    for future in _iter_completed(list(futures), client):
        batch = futures.pop(future)
        if future.status == "error":
            yield from ((key, Failure.from_exception(future.exception())) for key in batch)
        elif (outputs := future.result()) is None:
            declined.append(batch)
        else:
            yield from outputs
    return declined


def _load_all_rows(dataset: Dataset) -> Dataset:
    splits = zip(("train", "queries", "database"), dataset.parts, strict=False)
    changes: dict[str, Any] = {name: pairs.to_memory() for name, pairs in splits}
    return replace(dataset, **changes)


def _iter_completed(futures: list[Future], client: Client) -> Iterator[Future]:
    """Yield `futures` as they finish. Warn when there is no worker, but wait: a job queue may start one."""
    completed, remaining_count, had_workers = SimpleQueue[Future](), len(futures), True
    while futures:  # Drops the references, so that the cluster can free each result once it is stored.
        futures.pop().add_done_callback(completed.put)
    while remaining_count:
        try:
            yield completed.get(timeout=_WORKER_POLL_INTERVAL)
            remaining_count -= 1
        except Empty:
            has_workers, address = bool(client.nthreads()), client.scheduler.address
            if had_workers and not has_workers:
                logging.getLogger(__name__).warning(
                    "The scheduler has no worker. Waiting for one: run `dask worker %s`, or press Ctrl-C.",
                    address,
                )
            had_workers = has_workers


def _execute_batch(
    content: bytes, name: str, is_published: bool, expected_hash: str
) -> list[tuple[str, RunOutput]] | None:
    batch, plugin = deserialize_batch(content), get_worker().plugins[name]
    if _hash_installed_code(batch) != expected_hash:
        raise RuntimeError("the worker has different code or library versions; install the same ones")
    dataset = plugin.load_dataset(name if is_published else None)
    return None if dataset is None else list(train_batch(batch, dataset, MAX_CACHE_BYTES // 2))


def _hash_installed_code(batch: Batch) -> str:
    """Hash the code that a worker must have installed, as opposed to the code that is sent with `batch`."""
    method = get_first_run(batch).method
    return compute_package_hash() if is_pickled_by_value(method) else compute_source_hash(method)
