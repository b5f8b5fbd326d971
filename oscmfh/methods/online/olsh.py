"""OLSH: online latent semantic hashing, a reconstruction. Rows are samples.

Y holds the labels, X_m the standardised features of modality m and W_m its projection. C and P are the label
and code bases. Over all chunks, with only the current chunk's latent vectors V and codes B free, a round
minimises

    ‖Y − VCᵀ‖² + α‖V − BPᵀ‖² + β Σ_m (‖B − X_m W_m‖² + γ‖W_m‖²) + μ(‖C‖² + ‖V‖² + ‖P‖²).
"""

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import add_with_padding, pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction
from oscmfh.methods.centring import FirstChunkScaler
from oscmfh.methods.linalg import FLOAT32_DEPARTURE, RidgeSolver, ridge_solve
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs, sweep_bits
from oscmfh.methods.parts.regression import IncrementalCodeRegression, Regression
from oscmfh.methods.state import Schema, State


class OLSHStatistics(State):
    """ΣVᵀY, ΣVᵀV, ΣBᵀV and ΣBᵀB."""

    saved_as = Schema(
        "olsh_sums", {"latent_by_label": "vy", "latent_gram": "vv", "code_by_latent": "bv", "code_gram": "bb"}
    )

    def __init__(self, vy: np.ndarray, vv: np.ndarray, bv: np.ndarray, bb: np.ndarray) -> None:
        self.vy, self.vv, self.bv, self.bb = vy, vv, bv, bb

    def add_chunk(self, y: np.ndarray, v: np.ndarray, b: np.ndarray) -> OLSHStatistics:
        """Return new statistics that include this chunk's Y, V and B."""
        terms = (self.vy, v.T @ y), (self.vv, v.T @ v), (self.bv, b.T @ v), (self.bb, b.T @ b)
        return OLSHStatistics(*(add_with_padding(old, term) for old, term in terms))


class OLSH(FixedCodeMethod):
    """Online latent semantic hashing (a reconstruction)."""

    about = About(
        "OLSH",
        "Yao, Wang, Yan, Kong, Su, Zhang and Tian, Online latent semantic hashing for cross-media retrieval, "
        "Pattern Recognition 89, 2019",
        Basis.RECONSTRUCTION,
        departures=(
            "Neither code nor equations were available: the objective, its coordinate descent and the "
            "initialisation are ours.",
            "All defaults are ours; β and μ were chosen on held-out Wiki training rows.",
            "Features are centred and scaled by the first chunk's mean and RMS radius.",
            "The latent space has one dimension per class. A class that first appears after round 1 adds "
            "one, with random maps as the first ones had; otherwise labels would not affect its codes.",
            FLOAT32_DEPARTURE,
        ),
    )
    gram_copies = 4
    copy_bytes_per_value = 16
    saved_as = Schema(
        "olsh",
        {
            "scales": "_scalers",
            "regressions": "_regressions",
            "projections": "_w",
            "label_basis": "_c",
            "code_basis": "_p",
            "sums": "_statistics",
            "class_counts": "_class_counts",
        },
    )

    alpha: float = parameter(1.0, "α: couples the codes to the latent vectors", gt=0)
    beta: float = parameter(0.01, "β: weight of the features, relative to the labels, in the codes", ge=0)
    mu: float = parameter(1.0, "μ: ridge on the latent vectors and on both maps", gt=0)
    gamma: float = parameter(1.0, "γ: ridge on the hash functions", gt=0)
    iterations: int = parameter(5, "iterations per round, each with one sweep over the bits", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._scalers = [FirstChunkScaler(view) for view in chunk.views]
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._w = [np.zeros((feature_count, self.bits)) for feature_count in self.widths_]
        self._c, self._p = np.zeros((0, 0)), np.zeros((0, self.bits))
        self._statistics = OLSHStatistics(*np.zeros((4, 0, 0)))
        self._class_counts = np.zeros(0)

    def _learn(self, chunk: Chunk) -> None:
        y = chunk.labels
        self._initialize_classes(y.sum(axis=0))
        xs = [scaler.transform_view(view) for scaler, view in zip(self._scalers, chunk.views, strict=True)]
        fits = [
            IncrementalCodeRegression(regression, x, self.gamma)
            for regression, x in zip(self._regressions, xs, strict=True)
        ]

        v = y @ ridge_solve(self._c.T @ self._c, self.mu, self._c.T).T
        predictions = [fit.predict_codes(w) for fit, w in zip(fits, self._w, strict=True)]
        targets = self._compute_targets(v, predictions)
        b = compute_signs(targets)
        self.objective_ = []
        for iteration in range(self.iterations):
            if iteration:  # V is solved first, because a V solved after the last sweep would be unused.
                v = self._solve_v(y, b)
                targets = self._compute_targets(v, [fit.predictions for fit in fits])
            self._sweep_b(b, targets)
            statistics = self._statistics.add_chunk(y, v, b)
            self._solve_c_and_p(statistics)
            for fit in fits:
                fit.fit_codes(b)  # W = (XᵀX + γI)⁻¹ XᵀB
            self.objective_.append(self._compute_objective(statistics, fits))

        self._statistics, self._w = statistics, [fit.weights for fit in fits]
        for fit in fits:
            fit.commit_codes(b)
        self._store_codes(b)

    def _initialize_classes(self, counts: np.ndarray) -> None:
        """Draw C and P for all classes in round 1. Later, add a latent dimension for each new class."""
        previous_counts, latent_size = pad_with_zeros(self._class_counts, len(counts)), len(self._p)
        new_classes = (
            np.flatnonzero((previous_counts == 0) & (counts > 0)) if self.rounds_ else np.arange(len(counts))
        )
        self._class_counts = previous_counts + counts
        self._c = pad_with_zeros(self._c, len(counts), latent_size + len(new_classes))
        self._c[new_classes, latent_size:] = self._rng.standard_normal((len(new_classes), len(new_classes)))
        self._p = np.vstack(
            [self._p, self._rng.standard_normal((len(new_classes), self.bits)) / self.bits**0.5]
        )

    def _compute_targets(self, v: np.ndarray, predictions: list[np.ndarray]) -> np.ndarray:
        """R = αVP + β Σ_m X_m W_m: the linear term of the objective in B."""
        targets: np.ndarray = np.add(*predictions)
        targets *= self.beta
        targets += v @ (self.alpha * self._p)
        return targets

    def _solve_v(self, y: np.ndarray, b: np.ndarray) -> np.ndarray:
        """V = (YC + αBPᵀ) (CᵀC + (α + μ)I)⁻¹."""
        solver = RidgeSolver(self._c.T @ self._c, self.alpha + self.mu)
        v: np.ndarray = y @ solver.divide(self._c) + b @ solver.divide(self.alpha * self._p.T)
        return v

    def _sweep_b(self, b: np.ndarray, targets: np.ndarray) -> None:
        """b_j = sgn(r_j − α Σ_{i≠j} (PᵀP)_ij b_i) for each bit j in turn, in place. R is `targets`."""
        sweep_bits(b, targets, self.alpha * (self._p.T @ self._p))

    def _solve_c_and_p(self, statistics: OLSHStatistics) -> None:
        """C = ΣYᵀV (ΣVᵀV + μI)⁻¹ and P = ΣVᵀB (ΣBᵀB + μ/α I)⁻¹."""
        self._c = ridge_solve(statistics.vv, self.mu, statistics.vy).T
        self._p = ridge_solve(statistics.bb, self.mu / self.alpha, statistics.bv).T

    def _compute_objective(self, statistics: OLSHStatistics, fits: list[IncrementalCodeRegression]) -> float:
        """Return the objective. C, P and W must be the solutions for `statistics`."""
        label_loss = self._class_counts.sum() - np.vdot(self._c.T, statistics.vy)
        latent_loss = (self.alpha + self.mu) * statistics.vv.trace()
        latent_loss -= self.alpha * np.vdot(self._p.T, statistics.bv)
        hash_loss = sum(statistics.bb.trace() - fit.explained_sum_of_squares for fit in fits)
        return float(label_loss + latent_loss + self.beta * hash_loss)

    def _hash_functions(self) -> list[HashFunction]:
        return [scaler.make_hash_function(w) for scaler, w in zip(self._scalers, self._w, strict=True)]
