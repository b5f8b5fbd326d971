"""Linear solvers for symmetric positive semi-definite (Gram) matrices."""

from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg

from oscmfh.methods.sharing import IdentityKey, memoize_for_rows, shared

EPSILON = float(np.finfo(np.float64).eps)
_MIN_INVERTIBLE_VALUE = 1e-300
_LAPACK_BLOCK_SIZE = 64
# Tridiagonalising a matrix that exceeds the CPU cache is slow, so with few shifts conjugate gradients (CG)
# are faster.
_CG_MIN_SIZE, _CG_MIN_ROWS_PER_SHIFT, _CG_MAX_ITERATIONS = 2000, 40, 200
# Below this size, solving takes too little of the training time to justify float32.
_FLOAT32_MIN_SIZE = 1000
_FLOAT32_MAX_RELATIVE_ERROR = 1e-3

# The entry in `About.departures` of each method that uses `create_approximate_solver`.
FLOAT32_DEPARTURE = (
    f"A regression on {_FLOAT32_MIN_SIZE:,} features or more is solved in float32 if a random test system "
    f"then has a relative error of at most {_FLOAT32_MAX_RELATIVE_ERROR}; the sums are kept in float64."
)


def add_ridge(gram: np.ndarray, ridge: float) -> np.ndarray:
    """Return gram + ridge · I, as a new array."""
    shifted = gram.copy()
    shifted.flat[:: len(gram) + 1] += ridge
    return shifted


def compute_positive_eigenpairs(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of `gram` above size · ε · the largest eigenvalue, and their eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    is_positive = values > max(len(gram) * EPSILON * values.max(initial=0), _MIN_INVERTIBLE_VALUE)
    return values[is_positive], vectors[:, is_positive]


def compute_pseudo_inverse(gram: np.ndarray) -> np.ndarray:
    """Return gram⁺, with the rank cutoff of `compute_positive_eigenpairs`."""
    values, vectors = compute_positive_eigenpairs(gram)
    inverse: np.ndarray = (vectors / values) @ vectors.T
    return inverse


def compute_inverse_sqrt(gram: np.ndarray, ridge: float) -> np.ndarray:
    """Return (gram + ridge · I)^(−1/2). Eigenvalues that are negative through rounding are set to 0."""
    values, vectors = np.linalg.eigh(gram)
    inverse_sqrt: np.ndarray = (vectors / np.sqrt(values.clip(0) + ridge)) @ vectors.T
    return inverse_sqrt


def solve_procrustes(cross_product: np.ndarray) -> np.ndarray:
    """Return the orthogonal R that minimises ‖AR − B‖, where `cross_product` is AᵀB."""
    left, _, right = np.linalg.svd(cross_product)
    rotation: np.ndarray = left @ right
    return rotation


class RidgeSolver:
    """A Cholesky factorisation of gram + ridge · I, for any number of right-hand sides."""

    def __init__(self, gram: np.ndarray, ridge: float) -> None:
        # The transpose of a symmetric matrix is the same matrix in LAPACK's column-major order.
        shifted = add_ridge(gram, ridge).T
        self._factor, error_code = linalg.lapack.dpotrf(shifted, lower=True, clean=False, overwrite_a=True)
        # With large, linearly dependent features, rounding error can exceed the ridge.
        self._pseudo_inverse = compute_pseudo_inverse(add_ridge(gram, ridge)) if error_code else None

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Return (gram + ridge · I)⁻¹ · right."""
        solution = right
        if self._pseudo_inverse is not None:
            solution = self._pseudo_inverse @ right
        elif right.size:
            solution = linalg.lapack.dpotrs(self._factor, right, lower=True)[0]
        return solution

    def divide(self, rows: np.ndarray) -> np.ndarray:
        """Return rows · (gram + ridge · I)⁻¹. For many rows, multiplying by the inverse is faster."""
        return rows @ self._inverse if len(rows) > 2 * rows.shape[1] else self.solve(rows.T).T

    def compute_quadratic_form(self, right: np.ndarray) -> np.ndarray:
        """Return rightᵀ (gram + ridge · I)⁻¹ right, with one triangular solve."""
        form: np.ndarray
        if self._pseudo_inverse is not None:
            form = right.T @ self._pseudo_inverse @ right
        else:
            whitened = linalg.blas.dtrsm(1.0, self._factor, right, lower=True)
            form = whitened.T @ whitened
        return form

    @cached_property
    def _inverse(self) -> np.ndarray:
        return self.solve(np.eye(len(self._factor)))


class Float32RidgeSolver:
    """A `RidgeSolver` that factorises and solves in float32, in half the time. Its results are float64.

    `relative_error` is that of the solution of one random system, or infinity if the factorisation fails.
    """

    def __init__(self, gram: np.ndarray, ridge: float) -> None:
        # Scaling the matrix and each right-hand side keeps any finite input within the range of float32.
        self._scale = gram.diagonal().max() + ridge
        shifted = np.multiply(gram, 1 / self._scale, out=np.empty(gram.shape, np.float32))
        shifted.flat[:: len(gram) + 1] += ridge / self._scale
        self._factor, error_code = linalg.lapack.spotrf(shifted.T, lower=True, clean=False, overwrite_a=True)
        self.relative_error = np.inf
        if not error_code:
            expected = np.random.default_rng(0).standard_normal(len(gram))
            error = self.solve(gram @ expected + ridge * expected) - expected
            self.relative_error = float(np.linalg.norm(error) / np.linalg.norm(expected))

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Return (gram + ridge · I)⁻¹ · right."""
        scaled_right, magnitude = scale_to_float32(right)
        solution = linalg.lapack.spotrs(self._factor, scaled_right, lower=True, overwrite_b=True)[0]
        return np.asarray(np.multiply(solution, magnitude / self._scale, dtype=np.float64))

    def compute_quadratic_form(self, right: np.ndarray) -> np.ndarray:
        """Return rightᵀ (gram + ridge · I)⁻¹ right, with one triangular solve."""
        scaled_right, magnitude = scale_to_float32(right)
        whitened = linalg.blas.strsm(1.0, self._factor, scaled_right, lower=True, overwrite_b=True)
        return np.asarray(np.multiply(whitened.T @ whitened, magnitude**2 / self._scale, dtype=np.float64))


type ApproximateSolver = RidgeSolver | Float32RidgeSolver


def scale_to_float32(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return values / magnitude in float32, and that magnitude, which is the largest absolute value."""
    magnitude = float(max(values.max(), -values.min(), _MIN_INVERTIBLE_VALUE))
    return np.multiply(values, 1 / magnitude, out=np.empty_like(values, np.float32)), magnitude


def create_approximate_solver(gram: np.ndarray, ridge: float) -> ApproximateSolver:
    """Return a float32 solver if `gram` is large and well-conditioned, and otherwise a float64 solver."""
    if len(gram) >= _FLOAT32_MIN_SIZE:
        solver = Float32RidgeSolver(gram, ridge)
        if solver.relative_error <= _FLOAT32_MAX_RELATIVE_ERROR:
            return solver
        del solver  # Frees its factor before the float64 one is allocated.
    return get_ridge_solver(gram, ridge)


def get_approximate_solver(gram: np.ndarray, ridge: float) -> ApproximateSolver:
    """Return `create_approximate_solver`, memoised as `get_ridge_solver` is."""
    return shared(("approximate", IdentityKey(gram), ridge), lambda: create_approximate_solver(gram, ridge))


def ridge_solve(gram: np.ndarray, ridge: float, right: np.ndarray) -> np.ndarray:
    """Return (gram + ridge · I)⁻¹ · right."""
    return RidgeSolver(gram, ridge).solve(right)


def shared_ridge(gram: np.ndarray, ridge: float) -> RidgeSolver:
    """Return a `RidgeSolver` that is memoised by the contents of `gram`, for the runs on one stream."""
    return memoize_for_rows(gram, ("ridge", ridge), lambda: RidgeSolver(gram, ridge))


def get_ridge_solver(gram: np.ndarray, ridge: float) -> RidgeSolver:
    """Return a `RidgeSolver` that is memoised by the identity of `gram`, which must never be modified."""
    return shared(("ridge", IdentityKey(gram), ridge), lambda: RidgeSolver(gram, ridge))


class MinimumNormSolver:
    """Applies gram⁺. If the rank is unambiguous it uses pivoted Cholesky, 10× faster than eigenvectors."""

    def __init__(self, gram: np.ndarray) -> None:
        factor, self._pivots, rank, _ = linalg.lapack.dpstrf(gram.T, lower=True)
        self._factor = np.asfortranarray(factor[:rank, :rank])
        self._null_space = np.zeros((len(gram), 0))
        self._pseudo_inverse: np.ndarray | None = None
        if not rank or gram.trace() < _MIN_INVERTIBLE_VALUE:
            self._pseudo_inverse = np.zeros(gram.shape)
        # dpocon only estimates the condition number, hence the factor of 100.
        elif linalg.lapack.dpocon(self._factor, linalg.norm(gram, 1), "L")[0] < 100 * len(gram) * EPSILON:
            self._pseudo_inverse = compute_pseudo_inverse(gram)
        elif rank < len(gram):
            dependence = linalg.solve_triangular(self._factor, factor[rank:, :rank].T, trans="T", lower=True)
            self._null_space = np.linalg.qr(np.vstack([dependence, -np.eye(len(gram) - rank)]))[0]

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Return gram⁺ · right."""
        if self._pseudo_inverse is not None:
            return np.asarray(self._pseudo_inverse @ right)
        rank, null_space = len(self._factor), self._null_space
        solution: np.ndarray = right[self._pivots - 1].astype(np.float64)
        solution -= null_space @ (null_space.T @ solution)
        solution[:rank] = linalg.lapack.dpotrs(self._factor, solution[:rank], lower=True)[0]
        solution[rank:] = 0
        solution -= null_space @ (null_space.T @ solution)
        return np.asarray(solution[np.argsort(self._pivots)])


class TridiagonalSolver:
    """Solves (gram + shift · I) x = y for many shifts, from one reduction gram = QTQᵀ with T tridiagonal.

    The reduction reads only the upper triangle, and takes about a third of an eigendecomposition's time.
    """

    def __init__(self, gram: np.ndarray) -> None:
        reduced, self._diagonal, self._off_diagonal, self._reflector_scales, _ = linalg.lapack.dsytrd(
            gram.T, lower=True, lwork=_LAPACK_BLOCK_SIZE * len(gram)
        )
        # Q is the identity on the first row. For the other rows it is stored as in a QR factorisation.
        self._reflectors = np.asfortranarray(reduced[1:, :-1])

    def solve(self, right: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Return the X with gram · X + X · diag(shifts) = right."""
        # A smaller shift would be below the rounding error of `gram`.
        min_shift = len(self._diagonal) * EPSILON * self._diagonal.max()
        solution = self.rotate(right)
        for column, shift in enumerate(np.maximum(shifts, min_shift)):
            solution[:, column] = self.solve_rotated(shift, solution[:, column])
        return self.unrotate(solution)

    def solve_rotated(self, shift: float, right: np.ndarray) -> np.ndarray:
        """Return (T + shift · I)⁻¹ · right."""
        diagonal, off_diagonal = self._diagonal + shift, self._off_diagonal
        solution: np.ndarray
        if right.size and off_diagonal.size:
            solution = linalg.lapack.dgtsv(off_diagonal, diagonal, off_diagonal, right)[3]
        else:  # scipy's wrapper rejects empty arrays.
            solution = right / diagonal[0]
        return solution

    def compute_eigenvalues(self) -> np.ndarray:
        """Return the eigenvalues of `gram` in ascending order, clipped at 0."""
        values: np.ndarray = linalg.eigvalsh_tridiagonal(
            self._diagonal, self._off_diagonal, lapack_driver="sterf"
        )
        return values.clip(0)

    def rotate(self, columns: np.ndarray) -> np.ndarray:
        """Return Qᵀ · columns, as a new array."""
        return self._apply_reflectors(columns, "T")

    def unrotate(self, columns: np.ndarray) -> np.ndarray:
        """Return Q · columns, as a new array."""
        return self._apply_reflectors(columns, "N")

    def _apply_reflectors(self, columns: np.ndarray, transpose: Literal["N", "T"]) -> np.ndarray:
        if not (columns.size and self._reflectors.size):
            return columns.copy()
        workspace_size = _LAPACK_BLOCK_SIZE * (columns.shape[1] + _LAPACK_BLOCK_SIZE + 1)
        lower_rows = linalg.lapack.dormqr(
            "L", transpose, self._reflectors, self._reflector_scales, columns[1:], workspace_size
        )[0]
        return np.vstack([columns[:1], lower_rows])


def solve_shifted(gram: np.ndarray, right: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return the X with gram · X + X · diag(shifts) = right, for a `gram` that is used only once."""
    size = len(gram)
    is_large = size >= max(_CG_MIN_SIZE, _CG_MIN_ROWS_PER_SHIFT * len(shifts))
    if is_large and len(shifts) and shifts.min() > size * EPSILON * gram.trace():
        solution = _solve_shifted_by_conjugate_gradients(gram, right, shifts)
        if solution is not None:
            return solution
    return TridiagonalSolver(gram).solve(right, shifts)


def _solve_shifted_by_conjugate_gradients(
    gram: np.ndarray, right: np.ndarray, shifts: np.ndarray
) -> np.ndarray | None:
    """Solve (I + (shift − σ)K) x = K · right by column, where K = (gram + σI)⁻¹ and σ is the median shift.

    The system's eigenvalues lie between 1 and shift / σ, so it converges to machine precision in few
    iterations. Return None if it has not converged after `_CG_MAX_ITERATIONS`.
    """
    median_shift = float(np.median(shifts))
    preconditioner = RidgeSolver(gram, median_shift)
    residual = np.array(preconditioner.solve(right))
    solution, directions = np.zeros_like(residual), residual.copy()
    squared_norms = np.sum(residual**2, axis=0)
    tolerances = EPSILON**2 * squared_norms
    for _ in range(_CG_MAX_ITERATIONS):
        if not len(active := np.flatnonzero(squared_norms > tolerances)):
            return solution
        direction = directions[:, active]
        product = direction + (shifts[active] - median_shift) * preconditioner.solve(direction)
        step_sizes = squared_norms[active] / np.sum(direction * product, axis=0)
        solution[:, active] += step_sizes * direction
        residual[:, active] -= step_sizes * product
        new_squared_norms = np.sum(residual[:, active] ** 2, axis=0)
        directions[:, active] = residual[:, active] + new_squared_norms / squared_norms[active] * direction
        squared_norms[active] = new_squared_norms
    return None
