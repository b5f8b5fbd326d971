"""FOMH: flexible online multi-modal hashing, adapted to queries of one modality. Rows are samples.

Φ_m holds kernel features over all chunks, W_m their projection and μ_m their share of the error. S = 2YYᵀ − 1
for the chunk's labels Y with rows of unit norm. With k bits and the relaxed codes D, a round minimises

    Σ_m ‖B − Φ_m W_m‖² / μ_m + α‖BDᵀ − kS‖² + β‖B − D‖² + γ Σ_m ‖W_m‖².
"""

# The solver is the augmented Lagrangian method: Z is an auxiliary copy of B, and G holds the multipliers of B
# = Z.

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk, View
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import About, Basis, HashFunction, Linear
from oscmfh.methods.linalg import add_ridge, ridge_solve
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.bit_flips import Flips, correlate_flips, find_flips
from oscmfh.methods.parts.discrete import compute_signs, draw_random_signs
from oscmfh.methods.parts.fixed_kernel import KernelFeatures, get_first_chunk_kernel, get_kernel_features
from oscmfh.methods.parts.float32 import Float32Matrix
from oscmfh.methods.parts.kernel import Mapped, draw_anchors
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.state import Schema, State

_MIN_ERROR = 1e-12
_DTYPE = np.float32  # The dtype of Y, B, Z, D and G, which only determine signs.


class FOMHModalityState(State):
    """One modality's kernel and variables. `regression` holds K = ΣΦᵀΦ and F = ΣΦᵀB."""

    saved_as = Schema(
        "fomh_side",
        {
            "kernel": "kernel",
            "centre": "centre",
            "regression": "regression",
            "projection": "w",
            "error_share": "mu",
        },
    )

    def __init__(self, first_view: View, anchor_indices: np.ndarray, bits: int) -> None:
        self.kernel = get_first_chunk_kernel(first_view, anchor_indices)
        self.centre: np.ndarray | None = None
        self.regression = Regression(len(anchor_indices), bits)
        self.w = np.zeros((len(anchor_indices), bits))
        self.mu = 0.5

    def add_chunk(self, view: View) -> KernelFeatures:
        """K += ΦᵀΦ, and return the chunk's Φ. The first chunk sets the centre."""
        features = get_kernel_features(view, self.kernel, self.centre, self.regression.gram)
        self.centre, self.regression.gram = features.centre, features.gram
        return features

    def solve_w(self, features: KernelFeatures, b_change: Flips, gamma: float) -> np.ndarray:
        """F += Φᵀ · b_change, then W = (K + γμI)⁻¹ F. Return ΦW."""
        self.regression.cross_product += correlate_flips(features.phi, b_change)
        self.w = features.solve_ridge(self.regression.cross_product, gamma * self.mu)
        return features.phi @ self.w


def multiply_similarities(y: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return S · values, without forming S = 2YYᵀ − 1."""
    ones = np.ones((len(y), 1), y.dtype)
    product: np.ndarray = np.hstack([2 * y, -ones]) @ (np.hstack([y, ones]).T @ values)
    return product


class FOMH(FixedCodeMethod):
    """Flexible online multi-modal hashing, adapted to cross-modal retrieval."""

    about = About(
        "FOMH",
        "Lu, Zhu, Cheng, Li, Nie and Zhang, Flexible online multi-modal hashing for large-scale multimedia "
        "retrieval, ACM Multimedia, 2019",
        Basis.ADAPTED,
        departures=(
            "γ is 1, chosen on held-out training rows; the release has 0.001.",
            "Up to 500 anchors come from the first chunk; the release uses future chunks, and samples 1000 "
            "from all training rows.",
            "The kernel's bandwidth is the mean distance from the first chunk to the anchors; the release "
            "has constants that suit only its own features.",
            "Kernel features are centred by the first chunk's mean; the release appends a constant instead.",
            "A query has one modality and searches the learned codes; the release encodes both queries and "
            "database from both modalities.",
            "Label rows are scaled to unit norm, as in the paper; the release does not scale them.",
            "The products that decide the codes' signs are in float32; the sums are kept in float64.",
            "Chunks may differ in length; the release drops a shorter last one.",
        ),
    )
    copy_bytes_per_value = 8
    code_copies = 5
    saved_as = Schema(
        "fomh",
        {
            "sides": "_states",
            "last_codes": "_b",
            "last_copies": "_z",
            "last_relaxed_codes": "_d",
            "last_multipliers": "_g",
        },
    )

    alpha: float = parameter(1e-5, "α: weight of the label similarities; it acts as α · bits · rows", gt=0)
    beta: float = parameter(0.1, "β: couples the codes to their continuous relaxation", gt=0)
    gamma: float = parameter(1.0, "γ: ridge on the hash functions", gt=0)
    rho: float = parameter(0.1, "ρ: penalty of the augmented Lagrangian", gt=0)
    anchors: int = parameter(500, "maximum kernel anchors, drawn from the first chunk", ge=1, le=20_000)
    iterations: int = parameter(10, "iterations per round", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add a chunk's kernel features, the anchors, and several anchors × anchors matrices."""
        anchor_count = min(self.anchors, rows)
        kernel_bytes = 8 * anchor_count * (2 * rows + 6 * anchor_count + 2 * sum(widths))
        return super().memory_needed(widths, rows) + kernel_bytes

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        anchor_indices = draw_anchors(self._rng, chunk.count, self.anchors)
        self._states = [FOMHModalityState(view, anchor_indices, self.bits) for view in chunk.views]
        self._b, self._z, self._d, self._g = np.zeros((4, 0, self.bits), _DTYPE)

    def _learn(self, chunk: Chunk) -> None:
        y = normalize_rows(chunk.labels).astype(_DTYPE)
        phis = [state.add_chunk(view) for state, view in zip(self._states, chunk.views, strict=True)]
        self._initialize_variables(chunk.count)
        b_change, penalty = self._b, self._compute_penalty()
        for _ in range(self.iterations):
            predictions = [
                state.solve_w(phi, b_change, self.gamma)
                for state, phi in zip(self._states, phis, strict=True)
            ]
            previous_b = self._b
            self._solve_b(y, predictions, penalty)
            b_change = find_flips(previous_b > 0, self._b > 0)
            self._solve_d(y)
            penalty = self._compute_penalty()
            self._solve_z_and_g(penalty)
            self._solve_mu(predictions)
        self._store_codes(self._b)

    def _initialize_variables(self, row_count: int) -> None:
        """Warm-start B, Z, D and G from the previous chunk's, as released. Extra rows are random."""
        shape = max(0, row_count - len(self._b)), self.bits
        b, z = draw_random_signs(self._rng, *shape), draw_random_signs(self._rng, *shape)
        extra_rows = b, z, self._rng.standard_normal(shape), b - z
        self._b, self._z, self._d, self._g = (
            np.vstack([previous[:row_count], extra], dtype=_DTYPE)
            for previous, extra in zip((self._b, self._z, self._d, self._g), extra_rows, strict=True)
        )

    def _compute_penalty(self) -> np.ndarray:
        """Return ρI − αDᵀD, which occurs in the updates of B and Z."""
        return add_ridge(-self.alpha * (self._d.T @ self._d), self.rho)

    def _solve_b(self, y: np.ndarray, predictions: list[np.ndarray], penalty: np.ndarray) -> None:
        """B = sgn(Σ_m 2Φ_m W_m / μ_m + 2αk SD + 2βD + Z (ρI − αDᵀD) − G)."""
        total = self._z @ penalty - self._g
        total += 2 * self.alpha * self.bits * multiply_similarities(y, self._d) + 2 * self.beta * self._d
        for state, phi_w in zip(self._states, predictions, strict=True):
            total += 2 / state.mu * phi_w
        self._b = compute_signs(total, dtype=_DTYPE)

    def _solve_d(self, y: np.ndarray) -> None:
        """D = (αk SB + βB) (αBᵀB + βI)⁻¹."""
        right = self.alpha * self.bits * multiply_similarities(y, self._b) + self.beta * self._b
        gram = self.alpha * (self._b.T @ self._b).astype(float)
        self._d = Float32Matrix(right) @ ridge_solve(gram, self.beta, np.eye(self.bits))

    def _solve_z_and_g(self, penalty: np.ndarray) -> None:
        """Z = sgn(B (ρI − αDᵀD) + G), then G += ρ(B − Z)."""
        self._z = compute_signs(self._b @ penalty + self._g, dtype=_DTYPE)
        self._g += self.rho * (self._b - self._z)

    def _solve_mu(self, predictions: list[np.ndarray]) -> None:
        """μ_m = ‖B − Φ_m W_m‖, normalised to sum to 1."""
        errors = [max(float(np.linalg.norm(self._b - phi_w)), _MIN_ERROR) for phi_w in predictions]
        for state, error in zip(self._states, errors, strict=True):
            state.mu = error / sum(errors)

    def _hash_functions(self) -> list[HashFunction]:
        return [Mapped(state.kernel, Linear(state.w.astype(float), state.centre)) for state in self._states]
