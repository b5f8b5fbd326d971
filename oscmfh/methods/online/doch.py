"""DOCH: discrete online cross-modal hashing. Rows are samples.

Anchors are rows with fixed codes A, S_ij is 1 if new row i and anchor j share a label, and Θ = αBAᵀ.
P maps codes to labels over all chunks. A round minimises

    Σ_ij [ log(1 + exp Θ_ij) − S_ij Θ_ij ] + θ‖L − BP‖².
"""

import math

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import add_with_padding
from oscmfh.methods.base import About, Basis, HashFunction, Linear
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import MinimumNormSolver
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.classes import LabelSets
from oscmfh.methods.parts.discrete import draw_random_signs
from oscmfh.methods.parts.kernel import draw_anchors
from oscmfh.methods.parts.logistic import CodedAnchors, sweep_logistic
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.parts.row_groups import RowGroups
from oscmfh.methods.state import Schema

_RELEASED_ALPHAS = {8: 0.45, 16: 0.35, 32: 0.25, 64: 0.15, 128: 0.10}


def get_released_alpha(bits: int) -> float:
    """Return the released code's α for the code length that is nearest to `bits` on a log scale."""
    return _RELEASED_ALPHAS[min(_RELEASED_ALPHAS, key=lambda length: abs(math.log2(length / bits)))]


class DOCH(FixedCodeMethod):
    """Discrete online cross-modal hashing."""

    about = About(
        "DOCH",
        "Zhan, Wang, Sun, Wu, Luo and Xu, Discrete online cross-modal hashing, Pattern Recognition 122, 2022",
        Basis.CODE,
        departures=(
            "The release sets α for 8, 16, 32, 64 and 128 bits; another length takes the nearest by ratio.",
            "Anchors are sampled at row offsets that exist in every earlier chunk; the release fails on a "
            "short chunk.",
            "A tie gives the bit +1; the release gives 0.",
            "Remaining rows form a shorter last chunk; the release's demo merges them into the one before.",
        ),
    )
    gram_copies = 4
    copy_bytes_per_value = 8
    saved_as = Schema(
        "doch",
        {
            "regressions": "_regressions",
            "code_gram": "_bb",
            "code_by_label": "_bl",
            "label_sets": "_label_sets",
            "chunk_bounds": "_bounds",
        },
    )

    alpha: float | None = parameter(
        None, "α: scale of the logistic loss; if unset, the released code's value for the code length", gt=0
    )
    theta: float = parameter(0.1, "θ: weight of the regression from codes to labels", ge=0)
    anchors: int = parameter(
        50, "q: anchors from each earlier chunk, so the time per round grows linearly", ge=1
    )
    iterations: int = parameter(7, "outer iterations per round", ge=1)
    sweeps: int = parameter(3, "sweeps over the bits per iteration, each with new anchors", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._bb = np.zeros((self.bits, self.bits))  # BᵀB
        self._bl = np.zeros((self.bits, 0))  # BᵀL
        self._label_sets = LabelSets()
        self._bounds = np.zeros(1, np.int64)  # The row index of each chunk boundary.

    def _learn(self, chunk: Chunk) -> None:
        alpha = self.alpha or get_released_alpha(self.bits)
        rows = RowGroups.from_rows(chunk.labels, draw_random_signs(self._rng, chunk.count, self.bits))
        p = self._rng.standard_normal((self.bits, chunk.classes))
        for iteration in range(self.iterations):
            if iteration:  # P is solved first, because a P solved after the last sweep would be unused.
                p = self._solve_p(rows)
            for _ in range(self.sweeps):
                self._sweep_b(rows, self._sample_anchors(rows, chunk), p, alpha)
            rows = rows.merge_duplicates()
        self._commit_chunk(rows, chunk)

    def _sample_anchors(self, rows: RowGroups, chunk: Chunk) -> CodedAnchors:
        """Sample this chunk's rows in round 1, and later the same row offsets of every previous chunk."""
        row_count = np.diff(self._bounds).min() if self.rounds_ else chunk.count
        offsets = draw_anchors(self._rng, row_count, self.anchors)
        if not self.rounds_:
            sample = rows.expand_rows(offsets)
            return CodedAnchors.from_codes(sample.codes, sample.labels)
        row_indices = np.add.outer(self._bounds[:-1], offsets).ravel()
        return CodedAnchors.from_history(
            self._codes.array, self._label_sets, row_indices, self.bits, chunk.classes
        )

    def _sweep_b(self, rows: RowGroups, anchors: CodedAnchors, p: np.ndarray, alpha: float) -> None:
        """Update each bit of B once, for the linear term αSA + 2θLPᵀ and the quadratic term θ‖BP‖²."""
        label_sets, set_ids = rows.label_sets
        linear_terms = anchors.compute_linear_term(label_sets, alpha) + label_sets @ (2 * self.theta * p.T)
        sweep_logistic(rows.codes, linear_terms[set_ids], anchors, alpha, (2 * self.theta) ** 0.5 * p)

    def _solve_p(self, rows: RowGroups) -> np.ndarray:
        """P = (ΣBᵀB)⁺ ΣBᵀL, with the sums over all chunks."""
        bb, bl = self._compute_sums(rows)
        return MinimumNormSolver(bb).solve(bl)

    def _compute_sums(self, rows: RowGroups) -> tuple[np.ndarray, np.ndarray]:
        """Return ΣBᵀB and ΣBᵀL including the current chunk."""
        bb, bl = rows.correlate(rows.codes, rows.codes), rows.correlate(rows.labels, rows.codes).T
        return self._bb + bb, add_with_padding(self._bl, bl)

    def _commit_chunk(self, rows: RowGroups, chunk: Chunk) -> None:
        """Add the chunk to the sums, and store its codes and labels."""
        self._bb, self._bl = self._compute_sums(rows)
        b = rows.codes[rows.group_ids]
        for regression, view in zip(self._regressions, chunk.views, strict=True):
            regression.add_chunk(Centred(view), b)
        self._store_codes(b)
        self._label_sets.append(chunk.pairs.labels)
        self._bounds = np.append(self._bounds, self._codes.count)

    def _hash_functions(self) -> list[HashFunction]:
        """W = (ΣXᵀX)⁺ ΣXᵀB for each modality: least squares with no ridge."""
        return [Linear(regression.solve_minimum_norm()) for regression in self._regressions]
