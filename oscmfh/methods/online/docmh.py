"""DOCMH: discrete online cross-modal hashing with consistency preservation. Rows are samples.

M has one prototype per class in the space of the concatenated features, and U is the enriched labels LMᵀ
with columns of unit norm. W_v and h_v are projections and offsets. The codes and their relaxation V minimise

    β‖VBᵀ − r(2UUᵀ − 1)‖² + ‖V − BR‖² + ξ Σ_v ‖B − (X_v W_v − 1h_v)‖² + γ Σ_v ‖W_v‖²,

where RᵀR = I, VᵀV = nI and 1ᵀV = 0.
"""

# X is the concatenated features, and r the code length. 1ᵀV = 0 cancels the −1. U is never formed: it is LNᵀ,
# where N is M with each row divided by the norm of the corresponding column of Y = LMᵀ. white(Z) is the V
# nearest to Z that satisfies the constraints on V.

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import add_with_padding
from oscmfh.methods.base import About, Basis, HashFunction, Linear
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import solve_procrustes, solve_shifted
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs, draw_random_rotation, draw_random_signs
from oscmfh.methods.parts.latent import get_cross_gram
from oscmfh.methods.parts.regression import ChunkRegression, Regression
from oscmfh.methods.parts.whitening import WHITENING_DEPARTURE, project_to_whitened
from oscmfh.methods.sharing import memoize_by_parameters
from oscmfh.methods.state import Schema

_MIN_COLUMN_NORM = 1e-7


class OffsetRegression:
    """One modality's W and offset h during a round. h is initialised to zero."""

    def __init__(self, regression: ChunkRegression, bits: int) -> None:
        self._regression = regression
        self.w, self.h = np.zeros((regression.x.view.feature_count, bits)), np.zeros(bits)

    def solve_w_and_h(self, b: np.ndarray, xi: float) -> np.ndarray:
        """W = (ΣXᵀX + (γ/ξ)I)⁻¹ ΣXᵀ(B − 1h), then h = ξ · the mean row of XW − B. Return XW − 1h.

        The sign of h differs between the fit and the prediction, as in the released code.
        """
        self.w = self._regression.solve_weights(b - self.h)
        xw = self._regression.x @ self.w
        self.h = xi * (xw - b).mean(axis=0)
        xw -= self.h
        return xw

    def commit_codes(self, b: np.ndarray) -> None:
        """Add the chunk to ΣXᵀ(B − 1h), with its final B and h."""
        self._regression.commit_targets(b - self.h)


class DOCMH(FixedCodeMethod):
    """Discrete online cross-modal hashing with consistency preservation.

    Under `features: auto`, features with an RMS radius below 1, such as Wiki's, are scaled to radius 2.
    """

    about = About(
        "DOCMH",
        "Kang, Liu, Xue, Zhang, Nie and Yin, Discrete online cross-modal hashing with consistency "
        "preservation, Pattern Recognition, 2024",
        Basis.CODE,
        departures=(
            "The regression from enriched labels to codes is omitted: with the release's weight of 10⁻⁴ "
            "and ridge of 10⁵, the other terms dominate it.",
            "R is the optimal rotation; the release's depends on the arbitrary signs of a decomposition.",
            WHITENING_DEPARTURE,
            "A tie gives the bit −1; the release gives 0.",
            "Remaining rows form a shorter last chunk; the release's demo merges them into the one before.",
        ),
    )
    input_scale = 2.0  # The defaults were chosen for MIRFlickr, whose tags have about this RMS radius.
    copy_bytes_per_value = 12
    saved_as = Schema(
        "docmh",
        {
            "regressions": "_regressions",
            "image_by_text": "_cross_gram",
            "feature_by_label": "_xl",
            "label_gram": "_ll",
            "enriched_label_by_latent": "_uv",
            "weights": "_weights",
            "offsets": "_offsets",
        },
    )

    beta: float = parameter(10.0, "β: weight of the enriched labels' similarities", ge=0)
    eta: float = parameter(0.1, "η: weight of reconstructing the features from the prototypes", gt=0)
    gamma: float = parameter(10.0, "γ: ridge on the prototypes and the hash functions", gt=0)
    xi: float = parameter(0.5, "ξ: weight of the hash functions in the codes", gt=0)
    smoothing: float = parameter(0.7, "the newest round's weight in the hash functions' offsets", ge=0, le=1)
    iterations: int = parameter(5, "iterations per round", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add five square matrices over the concatenated features."""
        return super().memory_needed(widths, rows) + 8 * 5 * sum(widths) ** 2

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._cross_gram = np.zeros(self.widths_)  # ΣX₁ᵀX₂
        self._xl, self._ll = np.zeros((sum(self.widths_), 0)), np.zeros((0, 0))  # ΣXᵀL and ΣLᵀL
        self._uv = np.zeros((sum(self.widths_), self.bits))  # ΣUᵀV
        self._weights: list[np.ndarray] = []
        self._offsets = np.zeros((2, self.bits))

    def _learn(self, chunk: Chunk) -> None:
        fits = self._add_moments(chunk)
        labels, n = chunk.labels, self._solve_prototypes(chunk)
        nn, n_uv = n.T @ n, n.T @ self._uv
        rotation = draw_random_rotation(self._rng, self.bits)
        b = draw_random_signs(self._rng, chunk.count, self.bits)
        for _ in range(self.iterations):
            v = self._solve_v(labels, nn, b, rotation)
            predictions = np.add(*(fit.solve_w_and_h(b, self.xi) for fit in fits))
            b = self._solve_b(labels, n_uv + nn @ (labels.T @ v), v @ rotation.T, predictions)
            rotation = solve_procrustes(b.T @ v)  # R minimises ‖V − BR‖.
        self._uv += n @ (labels.T @ v)
        self._commit_chunk(fits, b)

    def _add_moments(self, chunk: Chunk) -> list[OffsetRegression]:
        """Add the chunk to ΣXᵀX, ΣXᵀL and ΣLᵀL, and return each modality's regression for this round."""
        xs = [Centred(view) for view in chunk.views]
        self._cross_gram += get_cross_gram(chunk)
        self._xl = add_with_padding(self._xl, np.vstack([x.class_sums for x in xs]))
        self._ll = add_with_padding(self._ll, chunk.label_gram)
        return [
            OffsetRegression(ChunkRegression(regression, x, self.gamma / self.xi), self.bits)
            for regression, x in zip(self._regressions, xs, strict=True)
        ]

    @memoize_by_parameters("eta", "gamma")
    def _solve_prototypes(self, chunk: Chunk) -> np.ndarray:
        """Return N, from the M with ΣXᵀX · M + ηM(ΣLᵀL + γI) = (1 + η) ΣXᵀL.

        The columns of Y are normalised, as in the released code; a cosine would normalise its rows.
        """
        image, text = (regression.gram for regression in self._regressions)
        gram = np.block([[image, self._cross_gram], [self._cross_gram.T, text]])
        values, vectors = np.linalg.eigh(self._ll)
        shifts = self.eta * (values + self.gamma)
        m: np.ndarray = solve_shifted(gram, (1 + self.eta) * self._xl @ vectors, shifts) @ vectors.T
        squared_norms = np.sum((m @ chunk.label_gram) * m, axis=1, keepdims=True)
        m /= np.sqrt(np.maximum(squared_norms, _MIN_COLUMN_NORM**2))
        return m

    def _solve_v(self, labels: np.ndarray, nn: np.ndarray, b: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """V = white(BR + 2βrUUᵀB), where UUᵀ = L · nn · Lᵀ and `nn` is NᵀN."""
        similarity = labels @ (2 * self.beta * self.bits * nn @ (labels.T @ b))
        return project_to_whitened(b @ rotation + similarity, self._rng)

    def _solve_b(
        self, labels: np.ndarray, n_uv: np.ndarray, vr: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        """B = sgn(VRᵀ + 2βrU ΣUᵀV + ξ Σ_v (X_v W_v − 1h_v)), where `n_uv` is Nᵀ ΣUᵀV and `vr` is VRᵀ."""
        return compute_signs(vr + labels @ (2 * self.beta * self.bits * n_uv) + self.xi * predictions)

    def _commit_chunk(self, fits: list[OffsetRegression], b: np.ndarray) -> None:
        """Store the codes and the last W, and update the exponential moving average h̄ of the offsets."""
        for fit in fits:
            fit.commit_codes(b)
        weight = self.smoothing if self.rounds_ else 1
        self._offsets = weight * np.array([fit.h for fit in fits]) + (1 - weight) * self._offsets
        self._weights = [fit.w for fit in fits]
        self._store_codes(b)

    def _hash_functions(self) -> list[HashFunction]:
        """Return xW − h̄ for each modality, with the W of the last iteration."""
        return [Linear(w, threshold=h) for w, h in zip(self._weights, self._offsets, strict=True)]
