"""SCM: semantic correlation maximisation, with sequential learning. Rows are samples.

With S = 2 L Lᵀ − 1 and rows of L of unit norm, it minimises, greedily by bit,

    ‖sgn(X_1 P_1) sgn(X_2 P_2)ᵀ − r S‖².
"""

# S occurs only in M = r R_1 X_1ᵀ S X_2 R_2, where R_t whitens X_t.

from typing import ClassVar

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.matrices import compute_cross_gram, make_linear_hash
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import compute_inverse_sqrt
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits

# Canonical correlations below this value are rounding error.
_MIN_CORRELATION = 1e-3


class LowRankResidual:
    """M = left · rightᵀ, stored as its thin SVD. Its rank is at most classes + learned bits."""

    def __init__(self, left: np.ndarray, right: np.ndarray) -> None:
        self._decompose_product(left, right)

    def get_leading_triplet(self) -> tuple[float, list[np.ndarray]]:
        """Return the largest singular value of M, and its left and right singular vectors v_t."""
        return self._singular_values[0], [self._u[:, 0], self._v[:, 0]]

    def subtract_outer(self, left: np.ndarray, right: np.ndarray) -> None:
        """Set M −= left · rightᵀ, for two vectors."""
        self._decompose_product(
            np.column_stack([self._u * self._singular_values, -left]), np.column_stack([self._v, right])
        )

    def _decompose_product(self, left: np.ndarray, right: np.ndarray) -> None:
        (left_q, left_r), (right_q, right_r) = np.linalg.qr(left), np.linalg.qr(right)
        u, self._singular_values, vt = np.linalg.svd(left_r @ right_r.T, full_matrices=False)
        self._u, self._v = left_q @ u, right_q @ vt.T


class SCM(BatchMethod):
    """Semantic correlation maximisation. It is deterministic, so the seed has no effect."""

    about = About(
        "SCM",
        "Zhang and Li, Large-scale supervised multimodal hashing with semantic correlation maximization, "
        "AAAI 2014",
        Basis.CODE,
        departures=(
            "Each bit comes from a singular value decomposition, which is equivalent to the release's "
            "eigenproblem.",
            "The fallback to standard CCA uses only correlations above 0.001, and then sequential "
            "learning continues; the release fills all remaining bits from CCA, with rounding error beyond "
            "its rank.",
            "There is no shared code: the database has each modality's encoded training rows.",
        ),
    )
    takes_sparse = True
    gram_copies = 6
    copy_bytes_per_value = 8
    saved_as = Schema("scm")
    is_random: ClassVar[bool] = False
    shares_codes: ClassVar[bool] = False

    epsilon: float = parameter(1e-6, "ε: ridge of the whitening", gt=0)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        # Every bit multiplies by X twice, so these matrices keep a float64 copy instead of using blocks.
        xs = [Centred(view, view.mean) for view in chunk.views]
        direction_pairs = self._solve_directions(xs, normalize_rows(chunk.labels))
        p = [np.column_stack(directions) for directions in zip(*direction_pairs, strict=True)]
        codes = [pack_bits(x @ p_t) for x, p_t in zip(xs, p, strict=True)]
        return Trained(list(map(make_linear_hash, xs, p, strict=True)), codes)

    def _solve_directions(self, xs: list[Centred], labels: np.ndarray) -> list[list[np.ndarray]]:
        """Return the image and text projection vectors p_t = R_t v_t of each bit."""
        whiteners = [compute_inverse_sqrt(x.gram(), self.epsilon) for x in xs]
        left, right = (r @ x.correlate(labels) for x, r in zip(xs, whiteners, strict=True))
        # The −1 in S contributes nothing, since the features are centred.
        residual = LowRankResidual(2 * self.bits * left, right)
        pairs: list[list[np.ndarray]] = []
        previous_value, can_fall_back = np.inf, True
        while len(pairs) < self.bits:
            singular_value, vectors = residual.get_leading_triplet()
            if can_fall_back and singular_value > previous_value:
                pairs += _solve_cca(xs, whiteners)
                can_fall_back = False
                continue
            previous_value = singular_value
            pairs.append([r @ vector for r, vector in zip(whiteners, vectors, strict=True)])
            residual.subtract_outer(*map(_correlate_bit, xs, whiteners, pairs[-1], strict=True))
        return pairs[: self.bits]


def _solve_cca(xs: list[Centred], whiteners: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return the CCA directions by decreasing correlation: R_t × the singular vectors of R_1 X_1ᵀX_2 R_2."""
    r_1, r_2 = whiteners
    u, correlations, vt = np.linalg.svd(r_1 @ compute_cross_gram(*xs) @ r_2, full_matrices=False)
    return [[r_1 @ u[:, j], r_2 @ vt[j]] for j in np.flatnonzero(correlations > _MIN_CORRELATION)]


def _correlate_bit(x: Centred, whitener: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Return R Xᵀ sgn(X p). Each bit subtracts the outer product of the two modalities' results from M."""
    correlations: np.ndarray = whitener @ x.correlate(compute_signs(x @ direction, zero=1))
    return correlations
