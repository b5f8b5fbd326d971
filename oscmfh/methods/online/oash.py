"""OASH: online adaptive supervised hashing, a reconstruction. Rows are samples.

L holds the labels, W one code per class, X_v the centred features of modality v and P_v its projection.
Over all chunks, with only the current chunk's codes B free, a round minimises

    ‖B − LW‖² + λ‖W‖² + μ Σ_v (‖B − X_v P_v‖² + ξ‖P_v‖²).
"""

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction, Linear, Method
from oscmfh.methods.centring import RunningMean
from oscmfh.methods.linalg import FLOAT32_DEPARTURE, RidgeSolver, get_approximate_solver
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.classes import LabelSets
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.parts.regression import IncrementalCodeRegression, Regression
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class OASH(Method):
    """Online adaptive supervised hashing (a reconstruction)."""

    about = About(
        "OASH",
        "Su, Wang, Huang, Liu and An, Online adaptive supervised hashing for large-scale cross-modal "
        "retrieval, IEEE Access 8, 2020",
        Basis.RECONSTRUCTION,
        departures=(
            "Neither code nor equations were available: the objective, every update and the initialisation "
            "are ours.",
            "All defaults are ours; μ and ξ were varied on held-out training rows, and had little effect.",
            "Features are centred by the running mean, as in OSCMFH.",
            "Old rows are re-encoded from their labels only, so one without labels has no bit set.",
            "On single-label data it reduces to a random code for each class, and ridge regression.",
            FLOAT32_DEPARTURE,
        ),
    )
    refreshes_codes = True
    takes_sparse = True
    gram_copies = 4
    copy_bytes_per_value = 16
    saved_as = Schema(
        "oash",
        {
            "means": "_means",
            "regressions": "_regressions",
            "label_gram": "_ll",
            "label_by_code": "_lb",
            "class_codes": "_w",
            "label_sets": "_label_sets",
            "newest_codes": "_newest_codes",
        },
    )

    lambda_: float = parameter(1.0, "λ: ridge on the map from labels to codes", gt=0)
    mu: float = parameter(0.01, "μ: weight of the features, relative to the labels, in the codes", ge=0)
    xi: float = parameter(0.1, "ξ: ridge on the hash functions", gt=0)
    iterations: int = parameter(5, "maximum iterations per round; it ends early once no bit changes", ge=1)

    def _start(self, chunk: Chunk) -> None:
        self._means = [RunningMean(feature_count) for feature_count in self.widths_]
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._ll = np.zeros((0, 0))  # LᵀL
        self._lb = np.zeros((0, self.bits))  # LᵀB
        self._w = np.zeros((0, self.bits))
        self._label_sets = LabelSets()

    def _learn(self, chunk: Chunk) -> None:
        labels = chunk.labels
        self._initialize_classes(chunk.classes)
        self._ll += chunk.label_gram
        label_solver = RidgeSolver(self._ll, self.lambda_)
        fits = [
            IncrementalCodeRegression(regression, mean.update_and_centre(view), self.xi)
            for regression, mean, view in zip(self._regressions, self._means, chunk.views, strict=True)
        ]

        b = compute_signs(labels @ self._w, zero=1)
        self.objective_ = []
        for _ in range(self.iterations):
            lb = self._lb + labels.T @ b
            self._w = label_solver.solve(lb)  # W = (LᵀL + λI)⁻¹ LᵀB
            for fit in fits:
                fit.fit_codes(b)  # P = (XᵀX + ξI)⁻¹ XᵀB
            self.objective_.append(self._compute_objective(lb, fits))
            previous_b, b = b, self._solve_b(labels, fits)
            if np.array_equal(b, previous_b):
                break

        self._lb += labels.T @ b
        self._w = label_solver.solve(self._lb)
        for fit in fits:
            fit.commit_codes(b)
        self._label_sets.append(chunk.pairs.labels)
        self._newest_codes = pack_bits(b)

    def _initialize_classes(self, class_count: int) -> None:
        """Draw random rows of W for unseen classes, whose solved rows are zero and tie every bit."""
        self._ll = pad_with_zeros(self._ll, class_count, class_count)
        self._lb = pad_with_zeros(self._lb, class_count, self.bits)
        self._w = pad_with_zeros(self._w, class_count, self.bits)
        unseen = np.flatnonzero(self._ll.diagonal() == 0)
        self._w[unseen] = self._rng.standard_normal((len(unseen), self.bits))

    def _solve_b(self, labels: np.ndarray, fits: list[IncrementalCodeRegression]) -> np.ndarray:
        """B = sgn(LW + μ Σ_v X_v P_v)."""
        return compute_signs(labels @ self._w + self.mu * (fits[0].predictions + fits[1].predictions), zero=1)

    def _compute_objective(self, lb: np.ndarray, fits: list[IncrementalCodeRegression]) -> float:
        """Return the objective. W and P must be the solutions for the current B."""
        bb = self._means[0].count * self.bits
        hash_loss = sum(bb - fit.explained_sum_of_squares for fit in fits)
        return float(bb - np.vdot(self._w, lb) + self.mu * hash_loss)

    def _hash_functions(self) -> list[HashFunction]:
        return [
            Linear(get_approximate_solver(sums.gram, self.xi).solve(sums.cross_product), mean.value)
            for sums, mean in zip(self._regressions, self._means, strict=True)
        ]

    def _database_codes(self, modality: int) -> np.ndarray:
        """Return sgn(LW) with the current W for previous chunks, and the learned B for the last chunk."""
        old_codes = self._label_sets.compute_codes(self._w, slice(-len(self._newest_codes)))
        return np.vstack([old_codes, self._newest_codes])
