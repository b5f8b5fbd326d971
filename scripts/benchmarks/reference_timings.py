"""The reference operations that the benchmarks compare with, in the same run and on one thread."""

from collections.abc import Callable
from time import process_time

import faiss
import numpy as np

from oscmfh.data.dataset import Dataset
from oscmfh.data.features import to_dense
from scripts.benchmarks.inputs import iter_chunks


def measure_cpu_seconds(action: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum CPU time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = process_time()
        action()
        times.append(process_time() - start)
    return min(times)


def measure_gram_seconds(dataset: Dataset, chunk_size: int) -> float:
    """Time numpy's `x.T @ x` over every chunk of both modalities, as dense float64."""
    total = 0.0
    for chunk in iter_chunks(dataset.train, chunk_size):
        for view in chunk.views:
            x = to_dense(view.rows).astype(np.float64)
            total += measure_cpu_seconds(lambda x=x: x.T @ x, repeats=1)
    return total


def measure_faiss_seconds(queries: np.ndarray, database: np.ndarray, k: int, repeats: int = 3) -> float:
    """Time `IndexBinaryFlat.search`, in the faster of its heap and counting modes."""
    index = faiss.IndexBinaryFlat(8 * database.shape[1])
    index.add(database)
    times = []
    for index.use_heap in (True, False):
        times.append(measure_cpu_seconds(lambda: index.search(queries, k), repeats))
    return min(times)
