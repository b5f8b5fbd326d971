"""Implicitly centred feature matrices, which keep sparse rows sparse."""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from oscmfh.data.chunk import View
from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.methods.arrays import multiply_skinny, sum_gram_terms
from oscmfh.methods.hash_functions import Linear
from oscmfh.methods.sharing import IdentityKey, memoize_for_view, shared
from oscmfh.methods.state import Schema, State

_MIN_VARIANCE = 1e-280  # Dividing by a smaller value could overflow.


class Centred:
    """The matrix X = (view.rows − centre) / scale. Its moments derive from the view's, which are memoised.

    Args:
        view: One modality of a chunk.
        centre: One value per feature, or None for zeros.
        scale: The divisor of every element.
        block_size: If set, products convert this many rows at a time. Otherwise a float64 copy of all dense
            rows is memoised, which is faster for repeated products.
    """

    def __init__(
        self, view: View, centre: np.ndarray | None = None, scale: float = 1.0, block_size: int | None = None
    ) -> None:
        self.view, self.scale, self._block_size = view, scale, block_size
        self.centre = np.zeros(view.feature_count) if centre is None else centre

    @property
    def key(self) -> Hashable:
        """The centre and scale, as part of a memoisation key."""
        return self.centre.tobytes(), self.scale

    @property
    def is_wide(self) -> bool:
        """Whether X has so few rows that XXᵀ is cheaper to work with than XᵀX."""
        return bool(self.view.count < 0.6 * self.view.feature_count)

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        """Return X · weights."""
        if self.scale != 1:
            weights = weights / self.scale
        if self._block_size is None:
            product = multiply_skinny(self._shifted_rows, weights)
        else:
            product = np.empty((self.view.count, *weights.shape[1:]))
            for block in iter_row_blocks(self.view.count, self._block_size):
                product[block] = multiply_skinny(self.shift_rows(block), weights)
        product -= (self.centre - self.view.origin) @ weights
        return product

    def correlate(self, targets: Features | Callable[[slice], Features]) -> np.ndarray:
        """Return XᵀT. `targets` is T, or a function that returns a slice of its rows."""
        if self._block_size is None:
            return self._correlate_rows(
                self._shifted_rows, targets(slice(None)) if callable(targets) else targets
            )
        get_targets = targets if callable(targets) else targets.__getitem__
        blocks = iter_row_blocks(self.view.count, self._block_size)
        products = (self._correlate_rows(self.shift_rows(block), get_targets(block)) for block in blocks)
        return sum(products, start=next(products))

    @cached_property
    def class_sums(self) -> np.ndarray:
        """XᵀL, for the view's labels L."""
        return self.recentre_product(self.view.class_sums, self.view.labels.sum(axis=0, dtype=np.float64))

    @cached_property
    def squared_norm(self) -> float:
        """‖X‖², the trace of XᵀX."""
        correction = sum(weight * vector @ vector for weight, vector in self._list_gram_corrections())
        return max(0.0, float(self.view.gram.trace() + correction)) / self.scale**2

    def toarray(self) -> np.ndarray:
        """Return X as a dense array."""
        values: np.ndarray = (to_dense(self.view.rows) - self.centre) / self.scale
        return values

    def gram(self) -> np.ndarray:
        """Return XᵀX, as a new array."""
        return self.add_gram(None)

    def add_gram(self, total: np.ndarray | None, repeat_count: int = 1) -> np.ndarray:
        """Return total + repeat_count · XᵀX, as a new array. A `total` of None is zero."""
        weight = repeat_count / self.scale**2
        corrections = [(weight * count, vector) for count, vector in self._list_gram_corrections()]
        return sum_gram_terms(weight, self.view.gram, corrections, total)

    def accumulate_gram(self, total: np.ndarray, repeat_count: int = 1) -> np.ndarray:
        """Return `add_gram`, memoised by the identity of `total`. Neither matrix may be modified later.

        Runs that start from `get_zero_gram` therefore hold one Gram matrix between them in every round.
        """
        key = ("accumulated gram", IdentityKey(total), self.key, repeat_count)
        return memoize_for_view(self.view, key, lambda: self.add_gram(total, repeat_count))

    def shift_rows(self, block: slice) -> Features:
        """Return the view's rows in `block`, minus the view's origin. Sparse rows stay sparse."""
        if self._block_size is None or self.view.is_sparse:
            return self._shifted_rows[block]
        return self.view.rows[block] - self.view.origin

    def recentre_product(self, product: np.ndarray, target_sums: np.ndarray) -> np.ndarray:
        """Return XᵀT, from `product` = (rows − origin)ᵀT and the column sums of T."""
        result: np.ndarray = np.multiply.outer(self.view.origin - self.centre, target_sums)
        result += product
        if self.scale != 1:
            result /= self.scale
        return result

    def _correlate_rows(self, shifted_rows: Features, targets: Features) -> np.ndarray:
        return self.recentre_product(multiply_skinny(shifted_rows.T, targets), targets.sum(axis=0))

    def _list_gram_corrections(self) -> list[tuple[int, np.ndarray]]:
        """Return the rank-one terms that convert the Gram matrix about the origin to one about `centre`."""
        view = self.view
        if np.array_equal(self.centre, view.origin):
            return []
        terms = [(-view.count, view.mean - view.origin), (view.count, view.mean - self.centre)]
        return [(weight, vector) for weight, vector in terms if vector.any()]

    @cached_property
    def _shifted_rows(self) -> Features:
        if self.view.is_sparse:
            return self.view.rows
        return memoize_for_view(self.view, "shifted rows", lambda: self.view.rows - self.view.origin)


def get_zero_gram(feature_count: int) -> np.ndarray:
    """Return the initial `total` of `Centred.accumulate_gram`: one array for all the runs on a stream."""
    return shared(("zero gram", feature_count), lambda: np.zeros((feature_count, feature_count)))


def recentre_gram(gram: np.ndarray, row_count: int, shift: np.ndarray) -> np.ndarray:
    """Return the memoised Gram matrix of `row_count` centred rows after `shift` is added to each."""
    key = ("recentred gram", IdentityKey(gram), row_count, shift.tobytes())
    recentred: np.ndarray = shared(key, lambda: gram + row_count * np.outer(shift, shift))
    return recentred


def compute_rms_radius(view: View) -> float:
    """Return the root mean squared distance of the rows from their mean, or 1 if all rows are equal."""
    variance = Centred(view, view.mean).squared_norm / view.count
    # The computed variance of equal rows is rounding error, not 0.
    rounding_error = max(1e-14 * float(view.mean @ view.mean), _MIN_VARIANCE)
    return float(variance**0.5) if variance > rounding_error else 1.0


class RunningMean(State):
    """The mean of all rows seen so far."""

    saved_as = Schema("running_mean", {"count": "count", "mean": "value"})

    def __init__(self, feature_count: int) -> None:
        self.count = 0
        self.value = np.zeros(feature_count)

    def update_and_centre(self, view: View) -> Centred:
        """Add the rows of `view` to the mean, and return them centred by the updated mean."""
        self.count += view.count
        self.value = self.value + (view.mean - self.value) * (view.count / self.count)
        return Centred(view, self.value)


class FirstChunkScaler(State):
    """Applies to every chunk the transform that gives the first one mean 0 and mean squared norm 1."""

    saved_as = Schema("frozen_scale", {"mean": "mean", "spread": "rms_radius"})

    def __init__(self, first_view: View) -> None:
        self.mean, self.rms_radius = first_view.mean.copy(), compute_rms_radius(first_view)

    def transform_view(self, view: View) -> Centred:
        """Return the rows of `view`, centred and scaled."""
        return Centred(view, self.mean, self.rms_radius)

    def make_hash_function(self, weights: np.ndarray) -> Linear:
        """Return the hash function for raw rows, from `weights` that were fitted to transformed rows."""
        return Linear(weights / self.rms_radius, self.mean)
