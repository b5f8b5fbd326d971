"""LEMON: label embedding online hashing. Rows are samples.

G is L with rows of unit norm, S = 2GGᵀ − 1, and P maps the relaxed codes V to labels. A round minimises

    α‖VBᵀ − rS‖² + β(‖L − VP‖² + γ‖P‖²) + ‖B − VR‖²,   where RᵀR = I, VᵀV = nI and 1ᵀV = 0.
"""

# The objective is over all chunks, with only the current chunk's B and V free, and r is the code length.
# Because 1ᵀV = 0, the −1 of S cancels in the updates of V and B. Σ sums over all chunks, and white(Z) is the
# V nearest to Z that satisfies the constraints on V.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction, Linear
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import ridge_solve, solve_procrustes
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs, draw_random_rotation, draw_random_signs
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.parts.row_groups import RowGroups
from oscmfh.methods.parts.whitening import WHITENING_DEPARTURE, project_to_whitened
from oscmfh.methods.state import Schema, State


class LEMONStatistics(State):
    """VᵀV, BᵀV, LᵀV, GᵀB and GᵀV, over the earlier chunks."""

    saved_as = Schema(
        "lemon_sums",
        {
            "latent_gram": "vv",
            "code_by_latent": "bv",
            "label_by_latent": "lv",
            "unit_label_by_code": "gb",
            "unit_label_by_latent": "gv",
        },
    )

    def __init__(self, bits: int) -> None:
        self.vv, self.bv = np.zeros((bits, bits)), np.zeros((bits, bits))
        self.lv, self.gb, self.gv = (np.zeros((0, bits)) for _ in range(3))

    def extend_classes(self, class_count: int) -> None:
        """Pad the statistics with zeros to `class_count` classes."""
        self.lv, self.gb, self.gv = (
            pad_with_zeros(m, class_count, len(self.vv)) for m in (self.lv, self.gb, self.gv)
        )

    def add_chunk(self, rows: RowGroups, v: np.ndarray) -> None:
        """Add a chunk with its final B and V."""
        self.vv += rows.correlate(v, v)
        self.bv += rows.correlate(rows.codes, v)
        self.lv += rows.correlate(rows.labels, v)
        self.gb += rows.correlate(rows.unit_labels, rows.codes)
        self.gv += rows.correlate(rows.unit_labels, v)


class LEMON(FixedCodeMethod):
    """Label embedding online hashing."""

    about = About(
        "LEMON",
        "Wang, Luo and Xu, Label embedding online hashing for cross-modal retrieval, ACM Multimedia, 2020",
        Basis.CODE,
        departures=(
            WHITENING_DEPARTURE,
            "A chunk with no more rows than bits gives V one column fewer than it has rows.",
            "A tie gives the bit −1; the release gives 0.",
            "Remaining rows form a shorter last chunk; the release's demo merges them into the one before.",
        ),
    )
    gram_copies = 3
    copy_bytes_per_value = 8
    saved_as = Schema("lemon", {"regressions": "_regressions", "sums": "_statistics"})

    alpha: float = parameter(1e4, "α: weight of the label similarities", ge=0)
    beta: float = parameter(1e4, "β: weight of the regression from V to the labels", ge=0)
    gamma: float = parameter(0.1, "γ: ridge of that regression", gt=0)
    xi: float = parameter(1.0, "ξ: ridge on the hash functions", gt=0)
    iterations: int = parameter(5, "iterations per round", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._statistics = LEMONStatistics(self.bits)

    def _learn(self, chunk: Chunk) -> None:
        self._statistics.extend_classes(chunk.classes)
        rows = RowGroups.from_rows(chunk.labels, draw_random_signs(self._rng, chunk.count, self.bits))
        v = self._rng.standard_normal((chunk.count, self.bits))
        rotation = draw_random_rotation(self._rng, self.bits)
        for _ in range(self.iterations):
            p = self._solve_p(rows, v)
            rows = rows.merge_duplicates()
            v = self._solve_v(rows, rotation, p)
            if len(v) > len(rows.codes):  # V has random columns, so identical rows no longer have equal V.
                rows = rows.expand_rows()
            rotation = self._solve_rotation(rows, v)
            rows.codes = self._solve_b(rows, v, rotation)
        self._statistics.add_chunk(rows, v)
        b = rows.codes[rows.group_ids]
        for regression, view in zip(self._regressions, chunk.views, strict=True):
            regression.add_chunk(Centred(view), b)
        self._store_codes(b)

    def _solve_p(self, rows: RowGroups, v: np.ndarray) -> np.ndarray:
        """P = (ΣVᵀV + γI)⁻¹ ΣVᵀL."""
        vv = self._statistics.vv + rows.correlate(v, v)
        lv = self._statistics.lv + rows.correlate(rows.labels, v)
        return ridge_solve(vv, self.gamma, lv.T)

    def _solve_v(self, rows: RowGroups, rotation: np.ndarray, p: np.ndarray) -> np.ndarray:
        """V = white(BRᵀ + βLPᵀ + 2αrG ΣGᵀB)."""
        b, g = rows.codes, rows.unit_labels
        similarity = 2 * self.alpha * self.bits * (self._statistics.gb + rows.correlate(g, b))
        z = b @ rotation.T + rows.labels @ (self.beta * p.T) + g @ similarity
        return project_to_whitened(z, self._rng, rows.group_ids, relative_cutoff=0)

    def _solve_rotation(self, rows: RowGroups, v: np.ndarray) -> np.ndarray:
        """R = U₂U₁ᵀ, where ΣBᵀV has the left and right singular vectors U₁ and U₂."""
        return solve_procrustes(self._statistics.bv + rows.correlate(rows.codes, v)).T

    def _solve_b(self, rows: RowGroups, v: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """B = sgn(VR + 2αrG ΣGᵀV)."""
        g = rows.unit_labels
        similarity = 2 * self.alpha * self.bits * (self._statistics.gv + rows.correlate(g, v))
        return compute_signs(v @ rotation + g @ similarity)

    def _hash_functions(self) -> list[HashFunction]:
        """W = (ΣXᵀX + ξI)⁻¹ ΣXᵀB for each modality."""
        return [Linear(regression.solve_ridge(self.xi)) for regression in self._regressions]
