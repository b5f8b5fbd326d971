"""Kernel logistic regression from features to code bits."""

import numpy as np
from scipy import linalg, special

from oscmfh.data.chunk import View
from oscmfh.data.features import iter_row_blocks
from oscmfh.methods.centring import compute_rms_radius
from oscmfh.methods.hash_functions import HashFunction, Linear
from oscmfh.methods.linalg import add_ridge
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.parts.kernel import Anchors, GaussianFeatures, Mapped

# Two products read each block in turn, so it should fit in the CPU cache.
_BLOCK_SIZE = 1024


class KernelLogisticRegression:
    """Minimises Σ log(1 + exp(−h · k w)) + C wᵀK_0 w for every bit, by gradient steps preconditioned by T⁻¹.

    T = KᵀK/4 + 2C K_0 bounds the Hessian, and is ill-conditioned. The kernel features K are therefore
    whitened by T once, in float64. The steps then have no solve and no cancellation, so they use float32.
    """

    def __init__(self, view: View, anchor_rows: np.ndarray, penalty: float) -> None:
        anchors = view.rows[anchor_rows]
        self._kernel = GaussianFeatures(Anchors(anchors), compute_rms_radius(view))
        self._slices = list(iter_row_blocks(view.count, _BLOCK_SIZE))
        self._blocks = [self._kernel(view.rows[rows]).astype(np.float32) for rows in self._slices]
        penalty_hessian = 2 * penalty * self._kernel(anchors)
        float64_blocks = (block.astype(np.float64) for block in self._blocks)
        bound = sum(block.T @ block for block in float64_blocks) / 4 + penalty_hessian
        factor = linalg.cholesky(add_ridge(bound, 1e-10 * bound.trace() / len(bound)))
        self._whitener = linalg.solve_triangular(factor, np.eye(len(factor)))
        self._penalty_hessian = self._whitener.T @ penalty_hessian @ self._whitener
        for block in self._blocks:
            # Computes block · whitener in half the time, since the whitener is triangular.
            block[:] = linalg.blas.dtrmm(1.0, self._whitener, block.T, trans_a=True).T

    def fit(self, bits: np.ndarray, step_count: int) -> tuple[HashFunction, np.ndarray]:
        """Return the hash function, and its predicted probability that each training bit is +1.

        Each step starts from a point extrapolated by the optimised gradient method (Kim and Fessler,
        Mathematical Programming 159, 2016), whose error bound is O(1 / steps²) instead of O(1 / steps).
        """
        targets = [compute_signs(bits[rows], dtype=np.float32) for rows in self._slices]
        w = point = np.zeros((len(self._whitener), bits.shape[1]))
        theta = 1.0
        for _ in range(step_count):
            step = self._compute_likelihood_gradient(point, targets) - self._penalty_hessian @ point
            previous_w, w = w, point + step
            previous_theta, theta = theta, (1 + (1 + 4 * theta**2) ** 0.5) / 2
            point = w + ((previous_theta - 1) * (w - previous_w) + previous_theta * step) / theta
        scores = np.vstack([block @ w.astype(np.float32) for block in self._blocks])
        return Mapped(self._kernel, Linear(self._whitener @ w)), special.expit(scores, out=scores)

    def _compute_likelihood_gradient(self, w: np.ndarray, targets: list[np.ndarray]) -> np.ndarray:
        """Return Kᵀ[H ∘ logistic(−H ∘ Kw)], where the bracket equals (H − tanh(Kw / 2)) / 2."""
        half_w, total = (w / 2).astype(np.float32), np.zeros(w.T.shape)
        for block, signs in zip(self._blocks, targets, strict=True):
            residuals = block @ half_w
            np.subtract(signs, np.tanh(residuals, out=residuals), out=residuals)
            total += residuals.T @ block
        return total.T / 2
