"""Float32 matrix products, for values that only determine signs or feed a float32 solve."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

import numpy as np

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.arrays import multiply_skinny
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import ApproximateSolver, Float32RidgeSolver, scale_to_float32
from oscmfh.methods.sharing import memoize_for_view

_BLOCK_SIZE = 1024


class Float32Matrix:
    """A matrix A that is stored and multiplied in float32. Operands are converted, and results are float32.

    With `block_size`, A · weights is computed that many rows at a time.
    """

    def __init__(self, values: Features, block_size: int | None = None) -> None:
        self.values, self._block_size = values.astype(np.float32, copy=False), block_size

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        products = list(self.iter_products(weights))
        return products[0] if len(products) == 1 else np.concatenate(products)

    def iter_products(self, weights: np.ndarray) -> Iterator[np.ndarray]:
        """Yield A · weights, one block of rows at a time."""
        weights = np.ascontiguousarray(weights, np.float32)
        return (rows @ weights for rows in self._blocks)

    def correlate(self, targets: np.ndarray) -> np.ndarray:
        """Return Aᵀ · targets."""
        return multiply_skinny(self.values.T, targets.astype(np.float32, copy=False))

    @cached_property
    def _blocks(self) -> list[Features]:
        if self._block_size is None:
            return [self.values]
        return [self.values[block] for block in iter_row_blocks(self.values.shape[0], self._block_size)]


class Float32Features:
    """Float32 copies of centred matrices X_t with equal row counts, for repeated products Σ X_t W_t."""

    def __init__(self, matrices: Sequence[Centred]) -> None:
        self.row_count = matrices[0].view.count
        self._offsets = [(x.centre - x.view.origin) / x.scale for x in matrices]
        self._copies, self._magnitudes = zip(*map(_convert_rows, matrices), strict=True)

    def iter_products(self, weights: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each block of rows with its part of Σ X_t W_t, where `weights` holds the W_t."""
        offset = reduce(np.add, map(np.matmul, self._offsets, weights, strict=True)).astype(np.float32)
        terms = [
            copy.iter_products(magnitude * w)
            for copy, magnitude, w in zip(self._copies, self._magnitudes, weights, strict=True)
        ]
        for block, total, *others in zip(iter_row_blocks(self.row_count, _BLOCK_SIZE), *terms, strict=True):
            for term in others:
                total += term
            total -= offset
            yield block, total

    def multiply(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """Return Σ X_t W_t as float64, where `weights` holds the W_t."""
        return np.concatenate([product for _, product in self.iter_products(weights)], dtype=np.float64)


class Float32Operator:
    """A centred matrix X whose products XW and XᵀT are computed in float32, and returned as float64."""

    def __init__(self, x: Centred) -> None:
        self._x, (self._rows, self._magnitude) = x, _convert_rows(x)

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        x, (scaled_weights, magnitude) = self._x, scale_to_float32(weights)
        product = (self._rows @ scaled_weights).astype(np.float64) * (magnitude * self._magnitude)
        product -= (x.centre - x.view.origin) / x.scale @ weights
        return product

    def correlate(self, targets: np.ndarray) -> np.ndarray:
        """Return Xᵀ · targets."""
        scaled_targets, magnitude = scale_to_float32(targets)
        product = self._rows.correlate(scaled_targets).astype(np.float64)
        product *= magnitude * self._magnitude * self._x.scale
        return self._x.recentre_product(product, targets.sum(axis=0))


def match_precision(x: Centred, solver: ApproximateSolver) -> Centred | Float32Operator:
    """Return X as a float32 operator if it is dense and wide and its regression's `solver` is float32."""
    if x.view.is_sparse or not (x.is_wide and isinstance(solver, Float32RidgeSolver)):
        return x
    return memoize_for_view(x.view, ("float32 operator", x.key), lambda: Float32Operator(x))


def _convert_rows(x: Centred) -> tuple[Float32Matrix, float]:
    """Return (rows − origin) / (scale · magnitude) in float32, and the magnitude.

    The subtraction is in float64, so a large mean costs no precision. The magnitude brings the values into
    the range of float32, and is a power of two, so it adds no rounding error.
    """
    view = x.view
    magnitude = math.ldexp(1, math.frexp(math.sqrt(view.gram.trace() / view.count) / x.scale)[1])
    factor = 1 / (x.scale * magnitude)
    if view.is_sparse:
        return Float32Matrix(view.rows * factor, _BLOCK_SIZE), magnitude
    values = np.empty(view.rows.shape, np.float32)
    for block in iter_row_blocks(view.count, _BLOCK_SIZE):
        np.multiply(x.shift_rows(block), factor, out=values[block])
    return Float32Matrix(values, _BLOCK_SIZE), magnitude
