"""One modality's statistics in a round that adds its chunk to them in every iteration, as OCMFH does.

The statistics are E = ΣXᵀV, and G = ΣXᵀX and F = ΣXᵀV of the regression P = (G + γI)⁻¹F.
"""

from typing import NamedTuple

import numpy as np

from oscmfh.methods.arrays import multiply_skinny
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import (
    ApproximateSolver,
    Float32RidgeSolver,
    RidgeSolver,
    create_approximate_solver,
    get_approximate_solver,
    scale_to_float32,
)
from oscmfh.methods.parts.float32 import match_precision
from oscmfh.methods.parts.latent import FeatureOperator, LatentVectors
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.sharing import IdentityKey, memoize_for_view


class BasisMatrix(NamedTuple):
    """A basis U, in the coordinates that the modality's feature operator multiplies, and UᵀU."""

    coordinates: np.ndarray
    gram: np.ndarray


class RepeatedUpdate:
    """The direct form of the update, in which a features × bits matrix is its own coordinates.

    `x @ coordinates` is XM for the matrix M with those coordinates. `p` holds the coordinates of P.
    """

    def __init__(
        self, x: Centred, e: np.ndarray, p: np.ndarray, regression: Regression, ridge: float, modality: int
    ) -> None:
        self.x: FeatureOperator = x
        self.p, self._e, self._modality = p, e, modality
        self._centred, self._regression, self._ridge, self._repeat_count = x, regression, ridge, 0
        self._key = ("repeated update", IdentityKey(regression.gram), x.key, ridge)

    def to_coordinates(self, matrix: np.ndarray) -> np.ndarray:
        """Return the coordinates of a features × bits matrix."""
        return matrix

    def solve_basis(self, v: LatentVectors, solver: RidgeSolver) -> BasisMatrix:
        """E += XᵀV, then return U = E (C + γI)⁻¹, where `solver` factorises C + γI."""
        self._e = self._e + v.cross_products[self._modality]
        u = solver.divide(self._e)
        return BasisMatrix(u, u.T @ u)

    def solve_projection(self, v: LatentVectors) -> None:
        """G += XᵀX and F += XᵀV, then P = (G + γI)⁻¹F."""
        self._regression.cross_product += v.cross_products[self._modality]
        self.p = self._get_next_solver().solve(self._regression.cross_product)

    def commit_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Write G and F to the regression, and return E and P as features × bits matrices."""
        self._regression.add_gram(self._centred, self._repeat_count)
        return self._e, self.p

    def _get_next_solver(self) -> ApproximateSolver:
        self._repeat_count += 1
        return memoize_for_view(self._centred.view, (self._key, self._repeat_count), self._create_solver)

    def _create_solver(self) -> ApproximateSolver:
        gram = self._centred.add_gram(self._regression.gram, self._repeat_count)
        return create_approximate_solver(gram, self._ridge)


class _RowSpaceOperator:
    """X for coordinates in which a matrix M is represented by XM. XᵀV is then represented by XXᵀV."""

    def __init__(self, rows: np.ndarray, use_float32: bool) -> None:
        rows, self._magnitude = scale_to_float32(rows) if use_float32 else (rows, 1.0)
        self._row_gram = rows @ rows.T

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def correlate(self, targets: np.ndarray) -> np.ndarray:
        if self._row_gram.dtype == np.float64:
            return multiply_skinny(self._row_gram, targets)
        targets, magnitude = scale_to_float32(targets)
        product = multiply_skinny(self._row_gram, targets)
        return np.asarray(np.multiply(product, magnitude * self._magnitude**2, dtype=np.float64))


class WoodburyUpdate(RepeatedUpdate):
    """The form for a chunk with far fewer rows than features, in which the coordinates of M are XM.

    The Woodbury identity makes each factorisation rows × rows. With G₀ and P₀ from before the chunk, and
    O = X (G₀ + γI)⁻¹ Xᵀ, j additions give P = P₀ + (G₀ + γI)⁻¹ XᵀS for S = (I + jO)⁻¹ Σ(V − XP₀).
    """

    def __init__(
        self, x: Centred, e: np.ndarray, p: np.ndarray, regression: Regression, ridge: float, modality: int
    ) -> None:
        super().__init__(x, e, p, regression, ridge, modality)
        self._initial_solver = get_approximate_solver(regression.gram, ridge)
        self.x, self._o = memoize_for_view(x.view, self._key, self._compute_row_matrices)
        self._initial_e, self._initial_p = e, p
        self._rows = match_precision(x, self._initial_solver)
        self._e, self.p = self._rows @ e, self._rows @ p
        self._initial_xe, self._initial_xp = self._e, self.p
        # ΣV over the additions to E, ΣV over the additions to F, and S.
        self._e_increment, self._f_increment, self._s = np.zeros((3, *self.p.shape))

    def to_coordinates(self, matrix: np.ndarray) -> np.ndarray:
        return self._rows @ matrix

    def solve_basis(self, v: LatentVectors, solver: RidgeSolver) -> BasisMatrix:
        """U = U₀ + XᵀN, with U₀ = E₀ (C + γI)⁻¹ and N = ΣV (C + γI)⁻¹."""
        self._e_increment += v.rows
        self._e = self._e + v.cross_products[self._modality]
        u_0, xu_0 = solver.divide(self._initial_e), solver.divide(self._initial_xe)
        n, xu = solver.divide(self._e_increment), solver.divide(self._e)
        return BasisMatrix(xu, u_0.T @ u_0 + xu_0.T @ n + n.T @ xu)

    def solve_projection(self, v: LatentVectors) -> None:
        self._f_increment += v.rows
        solver, mean_v = self._get_next_solver(), self._f_increment / self._repeat_count
        self._s = solver.solve(mean_v - self._initial_xp)
        self.p = mean_v - self._s / self._repeat_count  # This equals XP₀ + OS.

    def commit_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        super().commit_statistics()
        x = self._rows
        self._regression.cross_product += x.correlate(self._f_increment)
        e = self._initial_e + x.correlate(self._e_increment)
        return e, self._initial_p + self._initial_solver.solve(x.correlate(self._s))

    def _compute_row_matrices(self) -> tuple[_RowSpaceOperator, np.ndarray]:
        rows, solver = self._centred.toarray(), self._initial_solver
        # With features of deficient rank, which have a float64 solver, rounding error would leave their span.
        operator = _RowSpaceOperator(rows, use_float32=isinstance(solver, Float32RidgeSolver))
        return operator, solver.compute_quadratic_form(rows.T)

    def _create_solver(self) -> ApproximateSolver:
        return create_approximate_solver(self._o, 1 / self._repeat_count)


def create_repeated_update(
    x: Centred, e: np.ndarray, p: np.ndarray, regression: Regression, ridge: float, modality: int
) -> RepeatedUpdate:
    """Return the form of the update that is cheaper for the shape of `x`."""
    return (WoodburyUpdate if x.is_wide else RepeatedUpdate)(x, e, p, regression, ridge, modality)
