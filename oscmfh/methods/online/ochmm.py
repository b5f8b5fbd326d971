"""OCH-MM: online cross-modal hashing with multi-level memory. Rows are samples.

Each new row gets two codes of r bits, B and V. S_ij is 1 if rows i and j share a label, a = λ/r, and ℓ(s, z)
is the logistic loss log(1 + exp z) − sz. For anchors j with weights w_j and second codes v_j, B minimises

    Σ_ij w_j ℓ(S_ij, a · b_i v_jᵀ) + α Σ_v ‖X_v W_v − B − E_v‖².

The anchors are rows of previous chunks (long-term memory) and of the new chunk (short-term memory). V, which
the database stores, minimises only the logistic loss, against the B of the new anchors. The hash functions
W_v and the sparse slack E_v minimise ‖X_v W_v − B − E_v‖² + θ‖W_v‖² + 2μ‖E_v‖₁ over all chunks.

The long-term memory has q anchors per previous chunk, so the time per round grows linearly with the number
of rounds.
"""

import math

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import About, Basis, HashFunction, Linear
from oscmfh.methods.centring import Centred
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.classes import LabelSets
from oscmfh.methods.parts.discrete import draw_random_signs
from oscmfh.methods.parts.kernel import draw_anchors
from oscmfh.methods.parts.logistic import CodedAnchors, sweep_logistic
from oscmfh.methods.parts.regression import ChunkRegression, Regression
from oscmfh.methods.parts.shrinkage import soft_threshold
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import group_labels

_SHORT_TERM_WEIGHT = 0.1


class SlackRegression:
    """One modality's W and E during a round. Both are initialised from a standard normal distribution."""

    def __init__(self, regression: ChunkRegression, bits: int, rng: np.random.Generator) -> None:
        self._regression, x = regression, regression.x
        self.w = rng.standard_normal((x.view.feature_count, bits))
        self.e = rng.standard_normal((x.view.count, bits))
        self._xw = x @ self.w

    def predict_codes(self) -> np.ndarray:
        """Return XW − E."""
        predictions: np.ndarray = self._xw - self.e
        return predictions

    def solve_w_and_e(self, b: np.ndarray, mu: float) -> None:
        """W = (ΣXᵀX + θI)⁻¹ ΣXᵀ(B + E), then E = soft(XW − B, μ)."""
        self.w = self._regression.solve_weights(b + self.e)
        self._xw = self._regression.x @ self.w
        self.e = soft_threshold(self._xw - b, mu)

    def commit_codes(self, b: np.ndarray) -> None:
        """Add the chunk to ΣXᵀ(B + E), with its final B and E."""
        self._regression.commit_targets(b + self.e)


class OCHMM(FixedCodeMethod):
    """Online cross-modal hashing with multi-level memory.

    Under `features: auto`, features with an RMS radius below 1, such as Wiki's, are scaled to radius 2.
    """

    about = About(
        "OCH-MM",
        "Online cross-modal hashing with multi-level memory, ACM Multimedia, 2025 (as the release cites it; "
        "its authors are unconfirmed)",
        Basis.CODE,
        departures=(
            "The release sets λ and α for 16, 32 and 64 bits; other lengths follow the same pattern.",
            "Where there are fewer rows than anchors, all are used; the release fails on a short chunk.",
            "A tie in a query's code gives the bit −1; the release gives 0.",
            "Remaining rows form a shorter last chunk; the release's demo merges them into the one before.",
        ),
    )
    input_scale = 2.0  # The defaults were chosen for MIRFlickr, whose tags have about this RMS radius.
    gram_copies = 4
    copy_bytes_per_value = 16
    saved_as = Schema(
        "ochmm", {"regressions": "_regressions", "weights": "_weights", "label_sets": "_label_sets"}
    )

    lambda_: float | None = parameter(
        None, "λ: scale of the logistic loss; if unset, 2 log₂(bits) − 3, and at least 1", gt=0
    )
    alpha: float | None = parameter(
        None, "α: weight of the hash functions in B; if unset, 0.01 up to 16 bits and 0.1 above", ge=0
    )
    theta: float = parameter(50.0, "θ: ridge on the hash functions", gt=0)
    mu: float = parameter(1.5, "μ: the residual above which the slack is non-zero", ge=0)
    anchors: int = parameter(
        50, "q: anchors for each chunk so far, so the time per round grows linearly", ge=1
    )
    iterations: int = parameter(15, "iterations per round, each with new anchors", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._weights: list[np.ndarray] = []
        self._label_sets = LabelSets()

    def _learn(self, chunk: Chunk) -> None:
        scale = (self.lambda_ or max(1, 2 * math.log2(self.bits) - 3)) / self.bits
        alpha = self.alpha
        if alpha is None:
            alpha = 0.01 if self.bits <= 16 else 0.1
        first_indices, set_ids = group_labels(chunk.pairs.labels)
        label_sets = chunk.labels[first_indices]
        b, v = (draw_random_signs(self._rng, chunk.count, self.bits) for _ in range(2))
        image, text = (
            SlackRegression(ChunkRegression(regression, Centred(view), self.theta), self.bits, self._rng)
            for regression, view in zip(self._regressions, chunk.views, strict=True)
        )
        for _ in range(self.iterations):
            v_anchors, new_indices = self._sample_anchors(chunk, v)
            linear_terms = v_anchors.compute_linear_term(label_sets, scale)[set_ids]
            linear_terms += 2 * alpha * (image.predict_codes() + text.predict_codes())
            sweep_logistic(b, linear_terms, v_anchors, scale)

            b_anchors = CodedAnchors.from_codes(b[new_indices], chunk.labels[new_indices])
            sweep_logistic(v, b_anchors.compute_linear_term(label_sets, scale)[set_ids], b_anchors, scale)

            image.solve_w_and_e(b, self.mu)
            text.solve_w_and_e(b, self.mu)
        image.commit_codes(b)
        text.commit_codes(b)
        self._weights = [image.w, text.w]
        self._store_codes(v)
        self._label_sets.append(chunk.pairs.labels)

    def _sample_anchors(self, chunk: Chunk, v: np.ndarray) -> tuple[CodedAnchors, np.ndarray]:
        """Return both memories as anchors with their codes V, and the short-term memory's row indices."""
        if not self.rounds_:
            new_indices = draw_anchors(self._rng, chunk.count, self.anchors)
            return CodedAnchors.from_codes(v[new_indices], chunk.labels[new_indices]), new_indices
        old_indices = draw_anchors(self._rng, self._codes.count, self.anchors * self.rounds_)
        new_indices = draw_anchors(self._rng, chunk.count, self.anchors)
        long_term = CodedAnchors.from_history(
            self._codes.array, self._label_sets, old_indices, self.bits, chunk.classes
        )
        short_term = CodedAnchors.from_codes(v[new_indices], chunk.labels[new_indices], _SHORT_TERM_WEIGHT)
        return long_term.concatenate(short_term), new_indices

    def _hash_functions(self) -> list[HashFunction]:
        """Return the last iteration's W. As in the released code, it is not solved again with the final E."""
        return [Linear(weights) for weights in self._weights]
