"""Regularised canonical correlation analysis (CCA) between the rotated vectors of images and texts."""

import math

import numpy as np

from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.linalg import RidgeSolver
from oscmfh.methods.state import Schema, State

# The ridge penalties of the image and the text scatter matrix, as multiples of the mean diagonal.
_RIDGE_FACTORS = (2.0, 0.5)
# A model of at least this many rows is not solved again until its data have changed by this fraction.
MIN_ROWS_TO_DEFER, MAX_DEFERRED_FRACTION = 10_000, 0.01


def compute_ridge(scatter: np.ndarray, row_count: int, ridge_factor: float) -> float:
    """Return (`ridge_factor` + dimension / `row_count`) times the mean diagonal of `scatter`."""
    return (ridge_factor + len(scatter) / row_count) * abs(float(scatter.diagonal().mean())) + 1e-20


def make_ridge_solver(scatter: np.ndarray, row_count: int, ridge_factor: float) -> RidgeSolver:
    scatter = scatter.astype(np.float64)
    return RidgeSolver(scatter, compute_ridge(scatter, row_count, ridge_factor))


class RegularizedCCA(State):
    """The sufficient statistics of the image-text pairs, and the bilinear map that is solved from them.

    With each pair of canonical directions weighted by its correlation, the map is
    (Σ_ii + r·I)⁻¹ Σ_it (Σ_tt + r·I)⁻¹, which needs no eigendecomposition.
    """

    saved_as = Schema(
        "pairing",
        {
            "pairs": "pair_count",
            "means": "_means",
            "scatters": "_scatters",
            "image_by_text": "_cross_product",
        },
        cache={"map": "_map"},
    )

    def __init__(self, image_dimension: int, text_dimension: int) -> None:
        dimensions = image_dimension, text_dimension
        self.pair_count = 0
        self._means = [np.zeros(dimension) for dimension in dimensions]
        self._scatters = [np.zeros((dimension, dimension), np.float32) for dimension in dimensions]
        self._cross_product = np.zeros(dimensions, np.float32)
        self._map: np.ndarray | None = None

    def update_statistics(self, vectors: list[np.ndarray], sign: int = 1) -> None:
        """Add the pairs in `vectors` = [image rows, text rows], or subtract them if `sign` is −1.

        The centred update of Chan, Golub and LeVeque (1979) avoids cancellation when the mean is large.
        """
        batch_size = len(vectors[0])
        total = self.pair_count + sign * batch_size
        if not total:
            RegularizedCCA.__init__(self, *self._cross_product.shape)
            return
        centred = []
        for mean, batch in zip(self._means, vectors, strict=True):
            batch_mean = batch.mean(axis=0, dtype=np.float64)
            shift = batch_mean - mean
            correction = shift * math.sqrt(self.pair_count * batch_size / total)
            centred.append(np.vstack([batch - batch_mean, correction], dtype=np.float32))
            mean += shift * (sign * batch_size / total)
        for scatter, rows in zip(self._scatters, centred, strict=True):
            scatter += sign * (rows.T @ rows)
        self._cross_product += sign * (centred[0].T @ centred[1])
        # The map is solved again whenever the count crosses a power of 1 + MAX_DEFERRED_FRACTION.
        exponents = {
            int(math.log(max(count, 1), 1 + MAX_DEFERRED_FRACTION)) for count in (self.pair_count, total)
        }
        if sign < 0 or total < MIN_ROWS_TO_DEFER or len(exponents) > 1:
            self._map = None
        self.pair_count = total

    def solve_map(self) -> np.ndarray:
        """Return the cached map, of shape (image dimension, text dimension)."""
        if self._map is None:
            image, text = (
                make_ridge_solver(scatter, self.pair_count, ridge_factor)
                for scatter, ridge_factor in zip(self._scatters, _RIDGE_FACTORS, strict=True)
            )
            solution = text.solve(image.solve(self._cross_product.astype(np.float64)).T).T
            self._map = np.ascontiguousarray(solution / max(np.abs(solution).max(), 1e-300), np.float32)
        return self._map

    def predict_directions(self, vectors: np.ndarray, modality: int) -> np.ndarray:
        """Map `vectors` of `modality` to unit directions in the space of the other modality."""
        centred = (vectors - self._means[modality]).astype(np.float32)
        matrix = self.solve_map().T if modality else self.solve_map()
        # One product per row, so that float32 rounding does not depend on the batch size.
        directions: np.ndarray = normalize_rows((centred[:, None] @ matrix)[:, 0])
        return directions
