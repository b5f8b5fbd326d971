"""Linear regression from one modality's features X to the codes B, from sufficient statistics."""

from functools import cached_property

import numpy as np

from oscmfh.methods.centring import Centred, get_zero_gram
from oscmfh.methods.linalg import MinimumNormSolver, get_approximate_solver, get_ridge_solver
from oscmfh.methods.parts.bit_flips import correlate_flips, find_flips
from oscmfh.methods.parts.float32 import Float32Features
from oscmfh.methods.sharing import IdentityKey, memoize_for_view, shared
from oscmfh.methods.state import Schema, State


class Regression(State):
    """ΣXᵀX and ΣXᵀB over all chunks so far. Other runs hold the same `gram`, so it must not be modified."""

    saved_as = Schema("regression", {"gram": "gram", "cross": "cross_product"})

    def __init__(self, feature_count: int, bits: int) -> None:
        self.gram = get_zero_gram(feature_count)
        self.cross_product = np.zeros((feature_count, bits))

    def add_chunk(self, x: Centred, codes: np.ndarray) -> None:
        """Add XᵀX and XᵀB."""
        self.add_gram(x)
        self.cross_product += x.correlate(codes)

    def add_gram(self, x: Centred, repeat_count: int = 1) -> None:
        """Add repeat_count · XᵀX."""
        self.gram = x.accumulate_gram(self.gram, repeat_count)

    def solve_ridge(self, ridge: float) -> np.ndarray:
        """Return the W that minimises ‖B − XW‖² + ridge · ‖W‖²."""
        return get_ridge_solver(self.gram, ridge).solve(self.cross_product)

    def solve_minimum_norm(self) -> np.ndarray:
        """Return the W of minimum norm that minimises ‖B − XW‖²."""
        solver = shared(("minimum norm", IdentityKey(self.gram)), lambda: MinimumNormSolver(self.gram))
        return solver.solve(self.cross_product)


class ChunkRegression:
    """The ridge regression of a round in which the chunk's real-valued targets T change in every iteration.

    Construction adds the chunk to ΣXᵀX, and `commit_targets` adds it to ΣXᵀT.
    """

    def __init__(self, regression: Regression, x: Centred, ridge: float) -> None:
        regression.add_gram(x)
        self.x, self._regression, self._solver = x, regression, get_ridge_solver(regression.gram, ridge)

    def solve_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return W = (ΣXᵀX + ridge · I)⁻¹ ΣXᵀT, with `targets` as this chunk's T."""
        cross_product = self._regression.cross_product + self.x.correlate(targets)
        return np.ascontiguousarray(self._solver.solve(cross_product))

    def commit_targets(self, targets: np.ndarray) -> None:
        """Add the chunk's final T to ΣXᵀT. Call this once."""
        self._regression.cross_product += self.x.correlate(targets)


class IncrementalCodeRegression:
    """The ridge regression of a round in which the chunk's ±1 codes B change in every iteration.

    XᵀB is updated for the flipped bits only. Each column of W is an independent regression, so only the
    columns with a flipped bit are solved again.
    """

    def __init__(self, regression: Regression, x: Centred, ridge: float) -> None:
        regression.add_gram(x)
        self._regression, self._x = regression, x
        self._solver = get_approximate_solver(regression.gram, ridge)
        self._bits: np.ndarray | None = None  # The codes that `_cross_product` includes.
        self._cross_product, self.weights, self._predictions = np.zeros((3, 0, 0))  # ΣXᵀB, W and XW
        self._is_stale = np.ones(regression.cross_product.shape[1], bool)  # By column of XW.

    def fit_codes(self, codes: np.ndarray) -> None:
        """Set `weights` to W = (ΣXᵀX + ridge · I)⁻¹ ΣXᵀB, with `codes` as this chunk's B."""
        is_changed = self._update_cross_product(codes)
        self._is_stale |= is_changed
        if is_changed.all():
            self.weights = np.ascontiguousarray(self._solver.solve(self._cross_product))
        elif is_changed.any():
            self.weights[:, is_changed] = self._solver.solve(self._cross_product[:, is_changed])

    @property
    def predictions(self) -> np.ndarray:
        """This chunk's XW for the current `weights`, to float32 precision."""
        if self._is_stale.all():
            self._predictions = self.predict_codes(self.weights)
        elif self._is_stale.any():
            self._predictions[:, self._is_stale] = self.predict_codes(self.weights[:, self._is_stale])
        self._is_stale[:] = False
        return self._predictions

    def predict_codes(self, weights: np.ndarray) -> np.ndarray:
        """Return this chunk's X · weights, to float32 precision."""
        return self._float32_x.multiply([weights])

    @property
    def explained_sum_of_squares(self) -> float:
        """‖B‖² minus the minimum of ‖B − XW‖² + ridge · ‖W‖², over all chunks."""
        return float(np.vdot(self.weights, self._cross_product))

    def commit_codes(self, codes: np.ndarray) -> None:
        """Add the chunk's final codes to the regression's ΣXᵀB. Call this once."""
        self._update_cross_product(codes)
        self._regression.cross_product = self._cross_product

    def _update_cross_product(self, codes: np.ndarray) -> np.ndarray:
        """Update ΣXᵀB for `codes`, and return a boolean mask of the columns that changed."""
        old_bits, self._bits = self._bits, codes > 0
        if old_bits is None:
            self._cross_product = self._x.correlate(codes)
            self._cross_product += self._regression.cross_product
            return np.ones(codes.shape[1], bool)
        is_changed: np.ndarray = (self._bits != old_bits).any(axis=0)
        if is_changed.any():
            self._cross_product += correlate_flips(self._x, find_flips(old_bits, self._bits))
        return is_changed

    @cached_property
    def _float32_x(self) -> Float32Features:
        return memoize_for_view(self._x.view, ("float32", self._x.key), lambda: Float32Features([self._x]))
