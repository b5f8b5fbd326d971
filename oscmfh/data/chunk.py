"""One round's rows, with their memoised moments and the memoised results of the runs that train on them."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from scipy import sparse

from oscmfh.data.dataset import Pairs
from oscmfh.data.features import Features, get_buffers, iter_row_blocks

# The moments of one chunk, keyed by (modality, moment name).
type Memo = dict[tuple[str, str], Features]

_BLOCK_SIZE = 512
_TILE_SIZE = 64


class View:
    """One modality of a chunk: its rows, and their float64 moments, each computed on first access.

    Second moments are about `origin`. That is the mean for dense rows, which avoids catastrophic
    cancellation, and zero for sparse rows, which keeps them sparse.
    """

    def __init__(self, modality: str, rows: Features, labels: np.ndarray, memo: Memo) -> None:
        self.modality, self.rows, self.labels = modality, rows, labels
        self.count, self.feature_count = rows.shape
        self.is_sparse: bool = sparse.issparse(rows)
        self._memo = memo

    @cached_property
    def mean(self) -> np.ndarray:
        return self._get_moment("mean", self._compute_mean)

    @cached_property
    def origin(self) -> np.ndarray:
        return np.zeros(self.feature_count) if self.is_sparse else self.mean

    @cached_property
    def gram(self) -> Features:
        """(X − origin)ᵀ(X − origin), sparse if the rows are."""
        if self.is_sparse:
            return self._get_moment("gram", lambda: (self.rows.T @ self.rows).T)
        return self._dense_products[: self.feature_count]

    @cached_property
    def class_sums(self) -> np.ndarray:
        """(X − origin)ᵀL: features × classes."""
        if self.is_sparse:
            return self._get_moment("class_sums", lambda: self.rows.T @ self.labels.astype(np.float64))
        return self._dense_products[self.feature_count :].T

    @cached_property
    def _dense_products(self) -> np.ndarray:
        return self._get_moment("products", partial(self._sum_over_blocks, self.origin))

    def _compute_mean(self) -> np.ndarray:
        mean: np.ndarray = self.rows.sum(axis=0, dtype=np.float64) / self.count
        return mean

    def _sum_over_blocks(self, origin: np.ndarray) -> np.ndarray:
        """Return the Gram matrix stacked on the class sums, from one pass over cache-sized blocks of rows."""
        from scipy.linalg.blas import dgemm, dsyrk

        products = np.zeros((self.feature_count + self.labels.shape[1], self.feature_count))
        gram, sums = products[: self.feature_count], products[self.feature_count :]
        buffer = np.empty((min(self.count, _BLOCK_SIZE), self.feature_count))
        for block in iter_row_blocks(self.count, _BLOCK_SIZE):
            x = buffer[: block.stop - block.start]
            x[:] = self.rows[block]
            x -= origin
            # The transposes are column-major, so BLAS updates them in place.
            dsyrk(1.0, x.T, 1.0, gram.T, overwrite_c=True)
            if len(sums):
                dgemm(1.0, x.T, self.labels[block], 1.0, sums.T, overwrite_c=True)
        for tile in iter_row_blocks(self.feature_count, _TILE_SIZE):  # dsyrk wrote only the lower triangle.
            gram[tile, tile] += np.tril(gram[tile, tile], -1).T
            gram[: tile.start, tile] = gram[tile, : tile.start].T
        return products

    def _get_moment[Moment: Features](self, name: str, compute: Callable[[], Moment]) -> Moment:
        moment = _get_or_compute(self._memo, (self.modality, name), lambda: _make_read_only(compute()))
        return cast(Moment, moment)


class Chunk:
    """A method's input for one round. The method must not modify it.

    Chunks of the same `pairs` that are given the same `memo` compute each moment only once.
    """

    def __init__(self, pairs: Pairs, memo: Memo | None = None) -> None:
        memo = {} if memo is None else memo
        self.pairs = pairs
        self.count, self.classes = pairs.labels.shape
        self.views = (
            View("image", pairs.image, pairs.labels, memo),
            View("text", pairs.text, pairs.labels, memo),
        )
        self._memoized_results: dict[Hashable, Any] = {}

    def shared[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, memoised under `key` for all the runs that train on this chunk in lockstep.

        Those runs have seen the same previous chunks, so `key` needs only a name and every parameter that the
        result depends on. Callers must not modify the result, and `compute` must not use a run's generator.
        """
        result: Result = _get_or_compute(self._memoized_results, key, compute)
        return result

    @cached_property
    def labels(self) -> np.ndarray:
        """L as float64: rows × classes."""
        return _make_read_only(self.pairs.labels.astype(np.float64))

    @property
    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Boolean masks of the rows that have an image, and of those that have a text."""
        return self.pairs.masks

    @cached_property
    def label_gram(self) -> np.ndarray:
        """LᵀL."""
        gram: np.ndarray = self.labels.T @ self.labels
        return _make_read_only(gram)


def _get_or_compute[Key, Value](store: dict[Key, Value], key: Key, compute: Callable[[], Value]) -> Value:
    if key not in store:
        store[key] = compute()
    return store[key]


def _make_read_only[Matrix: Features](matrix: Matrix) -> Matrix:
    """Clear the writeable flag of `matrix`, since a write by one run would change other runs' results."""
    get_buffers(matrix)[0].setflags(write=False)
    return matrix
