"""OCEAN: online semantic embedding correlation for discrete cross-media hashing. Rows are samples.

G is L with rows of unit norm, and R mixes the labels. A_v projects the kernel features Φ_v, and P the relaxed
codes V. A round minimises

    μ‖VBᵀ − rGGᵀ‖² + ω‖B − V‖² + β‖LR − VP‖² + α‖L − LR‖² + θ Σ_v ‖B − Φ_v A_v‖²
        + δ(‖R‖² + ‖P‖² + Σ_v ‖A_v‖²),   where VᵀV = nI and 1ᵀV = 0.

The hash functions regress from kernel features to B.
"""

# The objective is over all chunks, with only the current chunk's B and V free, and r is the code length.
# white(Z) is the V nearest to Z that satisfies the constraints on V.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows, pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction
from oscmfh.methods.linalg import ridge_solve
from oscmfh.methods.online.kernel_method import CAUSAL_KERNEL_DEPARTURE, KernelMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.causal_kernel import KernelChunk
from oscmfh.methods.parts.discrete import compute_signs, draw_random_signs
from oscmfh.methods.parts.whitening import WHITENING_DEPARTURE, project_to_whitened
from oscmfh.methods.state import Schema, State


class OCEANStatistics(State):
    """LᵀL, VᵀV, GᵀB, GᵀV, LᵀVP and RᵀLᵀV over the earlier chunks, each with its own P and R."""

    saved_as = Schema(
        "ocean_sums",
        {
            "label_gram": "ll",
            "latent_gram": "vv",
            "unit_label_by_code": "gb",
            "unit_label_by_latent": "gv",
            "label_by_fitted_label": "lvp",
            "mixed_label_by_latent": "rlv",
        },
    )

    def __init__(self, bits: int) -> None:
        self.vv = np.zeros((bits, bits))
        self.ll, self.lvp = np.zeros((0, 0)), np.zeros((0, 0))
        self.gb, self.gv, self.rlv = (np.zeros((0, bits)) for _ in range(3))

    def extend_classes(self, class_count: int) -> None:
        """Pad the statistics with zeros to `class_count` classes."""
        self.ll, self.lvp = (pad_with_zeros(m, class_count, class_count) for m in (self.ll, self.lvp))
        self.gb, self.gv, self.rlv = (
            pad_with_zeros(m, class_count, len(self.vv)) for m in (self.gb, self.gv, self.rlv)
        )

    def add_chunk(
        self, chunk: Chunk, g: np.ndarray, b: np.ndarray, v: np.ndarray, p: np.ndarray, mixing: np.ndarray
    ) -> None:
        """Add a chunk with its final B, V, P and R."""
        lv = chunk.labels.T @ v
        self.ll += chunk.label_gram
        self.vv += v.T @ v
        self.gb += g.T @ b
        self.gv += g.T @ v
        self.lvp += lv @ p
        self.rlv += mixing.T @ lv


class OCEAN(KernelMethod):
    """Online semantic embedding correlation for discrete cross-media hashing."""

    about = About(
        "OCEAN",
        "Online semantic embedding correlation for discrete cross-media hashing, a manuscript of 2025 "
        "(the title is the release's; its authors and journal are unconfirmed)",
        Basis.CODE,
        departures=(
            CAUSAL_KERNEL_DEPARTURE,
            "The term in θ is omitted if all of a chunk's rows have labels: the term in μ dominates it.",
            "ω holds in every round; the release reads it in round 1 and uses 1 afterwards.",
            WHITENING_DEPARTURE,
            "A tie gives the bit −1; the release gives 0.",
            "Remaining rows form a shorter last chunk; the release's demo merges them into the one before.",
        ),
    )
    saved_as = Schema("ocean", {"sums": "_statistics"})

    mu: float = parameter(1e5, "μ: weight of the label similarities", ge=0)
    omega: float = parameter(1.0, "ω: weight of the coupling between B and V", ge=0)
    beta: float = parameter(1.0, "β: weight of the regression from V to the mixed labels", ge=0)
    alpha: float = parameter(1e4, "α: weight of the coupling between the labels and their mixture", ge=0)
    theta: float = parameter(0.5, "θ: weight of the features, in a chunk with unlabelled rows", gt=0)
    delta: float = parameter(0.1, "δ: ridge on R, P and A", gt=0)
    xi: float = parameter(1.0, "ξ: ridge on the hash functions", gt=0)
    anchors: int = parameter(1500, "m: kernel features of each modality", ge=2)
    iterations: int = parameter(5, "iterations per round", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._statistics = OCEANStatistics(self.bits)

    def _learn(self, chunk: Chunk) -> None:
        kernel_chunk = self._get_kernel_chunk(chunk, centred=False)
        labels, g = chunk.labels, normalize_rows(chunk.labels)
        has_unlabelled_rows = not labels.any(axis=1).all()
        self._statistics.extend_classes(chunk.classes)
        b = draw_random_signs(self._rng, chunk.count, self.bits)
        v = self._rng.standard_normal(b.shape)
        mixing = self._rng.standard_normal((chunk.classes, chunk.classes))
        p = self._solve_p(labels, v, mixing)
        sums = self._code_sums.compute_previous_sums(kernel_chunk, self.bits) if has_unlabelled_rows else []
        for _ in range(self.iterations):
            predictions = self._predict_codes(kernel_chunk, sums, b) if has_unlabelled_rows else 0.0
            mixing = self._solve_mixing(chunk, v, p)
            p = self._solve_p(labels, v, mixing)
            v = self._solve_v(labels, g, b, mixing @ p.T)
            b = self._solve_b(g, v, predictions)
        self._statistics.add_chunk(chunk, g, b, v, p, mixing)
        self._commit_chunk(kernel_chunk, b)

    def _predict_codes(
        self, kernel_chunk: KernelChunk, previous_sums: list[np.ndarray], b: np.ndarray
    ) -> np.ndarray:
        """Return Σ_v Φ_v A_v, where A_v = (ΣΦ_vᵀΦ_v + (δ/θ)I)⁻¹ ΣΦ_vᵀB."""
        return kernel_chunk.predict_targets(previous_sums, b, self.delta / self.theta)

    def _solve_mixing(self, chunk: Chunk, v: np.ndarray, p: np.ndarray) -> np.ndarray:
        """R = ((α + β) ΣLᵀL + δI)⁻¹(β ΣLᵀVP + α ΣLᵀL)."""
        ll, lvp = self._statistics.ll + chunk.label_gram, self._statistics.lvp + (chunk.labels.T @ v) @ p
        return ridge_solve((self.alpha + self.beta) * ll, self.delta, self.beta * lvp + self.alpha * ll)

    def _solve_p(self, labels: np.ndarray, v: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        """P = (β ΣVᵀV + δI)⁻¹ ΣVᵀLR. The released code omits the objective's factor β on the right."""
        vlr = self._statistics.rlv.T + (v.T @ labels) @ mixing
        return ridge_solve(self.beta * (self._statistics.vv + v.T @ v), self.delta, vlr)

    def _solve_v(self, labels: np.ndarray, g: np.ndarray, b: np.ndarray, rp: np.ndarray) -> np.ndarray:
        """V = white(ωB + βLRPᵀ + μrG ΣGᵀB), where `rp` is RPᵀ."""
        similarity = self.mu * self.bits * (self._statistics.gb + g.T @ b)
        return project_to_whitened(self.omega * b + labels @ (self.beta * rp) + g @ similarity, self._rng)

    def _solve_b(self, g: np.ndarray, v: np.ndarray, predictions: np.ndarray | float) -> np.ndarray:
        """B = sgn(θ Σ_v Φ_v A_v + ωV + μrG ΣGᵀV)."""
        similarity = self.mu * self.bits * (self._statistics.gv + g.T @ v)
        return compute_signs(self.theta * predictions + self.omega * v + g @ similarity)

    def _hash_functions(self) -> list[HashFunction]:
        return self._fit_hash_functions(self.xi)
