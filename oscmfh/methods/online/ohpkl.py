"""OHPKL: online hashing with partially known labels. Rows are samples.

W_v regresses the known labels on kernel features Φ_v, and an unlabelled (hidden) row gets the labels
max(0, (φ₁W₁ + φ₂W₂) / 2). G is the completed labels with rows of unit norm. B and its relaxation V minimise

    α‖VBᵀ − rGGᵀ‖² + β‖B − V‖²,   where VᵀV = nI and 1ᵀV = 0.

The hash functions regress from kernel features to B.
"""

# r is the code length, and white(Z) is the V nearest to Z that satisfies the constraints on V.

import numpy as np
from scipy import linalg

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows, pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction
from oscmfh.methods.linalg import TridiagonalSolver, ridge_solve
from oscmfh.methods.online.kernel_method import CAUSAL_KERNEL_DEPARTURE, QUERY_DEPARTURE, KernelMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.causal_kernel import KernelChunk, KernelSums
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.parts.whitening import WHITENING_DEPARTURE, project_to_whitened
from oscmfh.methods.sharing import memoize_by_parameters
from oscmfh.methods.state import Schema, State

_MIN_SINGULAR_VALUE = 1e-2


class HiddenRowSums(State):
    """ΣΦᵀΦ over the hidden rows, for each modality; the list is empty until a row has been hidden.

    `mask` marks the hidden rows while the kernel map is provisional, and is None afterwards.
    """

    saved_as = Schema("ohpkl_hidden_rows", {"grams": "grams", "flags": "mask"})

    def __init__(self, grams: list[np.ndarray], mask: np.ndarray | None) -> None:
        self.grams, self.mask = grams, mask

    def add_chunk(self, kernel_chunk: KernelChunk, is_hidden: np.ndarray) -> HiddenRowSums:
        """Return new sums that include the rows of `kernel_chunk` where `is_hidden` is true."""
        mask = None
        if self.mask is not None and kernel_chunk.is_provisional:
            mask = np.concatenate([self.mask, is_hidden])
        if not (self.grams or is_hidden.any()):
            return HiddenRowSums([], mask)
        grams = []
        for modality, view in enumerate(kernel_chunk.views):
            rows = view.phi[is_hidden]
            if view.previous_phi is not None:
                rows = np.vstack([view.previous_phi[self.mask], rows])
            gram = rows.T @ rows
            if view.previous_phi is None and self.grams:
                gram += self.grams[modality]
            grams.append(gram)
        return HiddenRowSums(grams, mask)


class CompletionStatistics(State):
    """The sufficient statistics of label completion: the hidden rows' sums, S_v = ΣΦ_vᵀT and A = ΣUᵀU."""

    saved_as = Schema(
        "ohpkl_completion", {"hidden_rows": "hidden", "feature_by_target": "phi_t", "label_gram": "uu"}
    )

    def __init__(self, hidden: HiddenRowSums, phi_t: KernelSums, uu: np.ndarray) -> None:
        self.hidden, self.phi_t, self.uu = hidden, phi_t, uu


class OHPKL(KernelMethod):
    """Online hashing with partially known labels."""

    about = About(
        "OHPKL",
        "Shu, Li and Yu, Online hashing with partially known labels for cross-modal retrieval, Engineering "
        "Applications of Artificial Intelligence 138, 2024",
        Basis.CODE,
        departures=(
            CAUSAL_KERNEL_DEPARTURE,
            QUERY_DEPARTURE,
            "A row counts as hidden if it has no label; the release hides the last fifth of every chunk.",
            "Label completion is not solved for until a row is hidden. Rounds before that enter its sums "
            "with the known labels in place of U. If round 1 or 2 hides a row, as in the release, this "
            "changes nothing.",
            "Each eigenvector has its entry of largest magnitude positive; the release leaves the signs to "
            "its eigensolver.",
            WHITENING_DEPARTURE,
            "A tie gives the bit −1; the release gives +1.",
        ),
    )
    saved_as = Schema("ohpkl", {"completion": "_completion", "unit_label_by_latent": "_gv"})

    lambda_: float = parameter(0.1, "λ: weight of the column sparsity of the label regressions", gt=0)
    theta: float = parameter(1e-3, "θ: weight of the label similarities in completion", ge=0)
    alpha: float = parameter(1.0, "α: weight of the label similarities in the codes", ge=0)
    beta: float = parameter(0.01, "β: weight of the coupling between B and V", ge=0)
    sigma: float = parameter(0.1, "σ: ridge on the hash functions", gt=0)
    iterations: int = parameter(5, "iterations per round, for the labels and again for the codes", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._completion = CompletionStatistics(
            HiddenRowSums([], np.zeros(0, bool)), KernelSums.create_empty(), np.zeros((0, 0))
        )
        self._gv = np.zeros((0, self.bits))  # C = ΣGᵀV

    def _learn(self, chunk: Chunk) -> None:
        kernel_chunk = self._get_kernel_chunk(chunk, centred=True)
        labels, self._completion = self._complete_labels(kernel_chunk)
        initial_v = kernel_chunk.views[1].get_principal_components(self.bits)
        b = self._solve_codes(normalize_rows(labels), initial_v)
        self._commit_chunk(kernel_chunk, b)

    @memoize_by_parameters("anchors", "seed", "lambda_", "theta", "iterations")
    def _complete_labels(self, kernel_chunk: KernelChunk) -> tuple[np.ndarray, CompletionStatistics]:
        """Return the labels with the hidden rows imputed, and the statistics including this chunk.

        H is the labels with rows of unit norm. H, U and T are zero in the hidden rows, which excludes
        those rows from every product.
        """
        labels, class_count = kernel_chunk.chunk.labels, kernel_chunk.chunk.classes
        is_hidden, h = labels.sum(axis=1) == 0, normalize_rows(labels)
        hidden = self._completion.hidden.add_chunk(kernel_chunk, is_hidden)
        uu = pad_with_zeros(self._completion.uu, class_count, class_count)
        if not self.rounds_:  # In round 1 the released code initialises W = 0, a fixed point.
            t_total = np.zeros(labels.shape)
        elif not hidden.grams:
            t_total, uu = self.iterations * self._smooth_rows(h, h), uu + self.iterations * h.T @ h
        else:
            predictions, t_total, uu = self._regress_labels(kernel_chunk, hidden, h, uu)
            labels = np.where(is_hidden[:, None], np.maximum(predictions, 0), labels)
        phi_t = self._completion.phi_t.add_chunk(kernel_chunk, t_total)
        return labels, CompletionStatistics(hidden, phi_t, uu)

    def _regress_labels(
        self, kernel_chunk: KernelChunk, hidden: HiddenRowSums, h: np.ndarray, uu: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (Φ₁W₁ + Φ₂W₂) / 2, the sum of T over the iterations, and the updated A.

        As in the release, the chunk is added to A and S_v in every iteration.
        """
        views, is_known = kernel_chunk.views, h.any(axis=1, keepdims=True)
        solvers = [
            TridiagonalSolver(view.space.gram - gram) for view, gram in zip(views, hidden.grams, strict=True)
        ]
        previous_sums = self._completion.phi_t.compute_previous_sums(kernel_chunk, h.shape[1])
        weights = [np.zeros(sums.shape) for sums in previous_sums]
        u, t_total = h, np.zeros(h.shape)
        for _ in range(self.iterations):
            uu = uu + u.T @ u
            t_total += self._smooth_rows(h, u)
            weights = [
                self._solve_w(solver, sums + view.correlate(t_total), uu, w)
                for solver, sums, view, w in zip(solvers, previous_sums, views, weights, strict=True)
            ]
            y_1, y_2 = (view @ w for view, w in zip(views, weights, strict=True))
            u = self._solve_u(h, np.where(is_known, y_1, 0), np.where(is_known, y_2, 0))
        return (y_1 + y_2) / 2, t_total, uu

    def _smooth_rows(self, h: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return (I + θHHᵀ) · rows, which is T if `rows` is U."""
        smoothed: np.ndarray = rows + h @ (self.theta * (h.T @ rows))
        return smoothed

    def _solve_w(
        self, k_solver: TridiagonalSolver, sums: np.ndarray, uu: np.ndarray, w: np.ndarray
    ) -> np.ndarray:
        """Solve KW(I + θA) + λWΔ = S for W, where Δ_jj = 1 / √(‖column j of the previous `w`‖² + 10⁻⁶).

        K is ΣΦᵀΦ over the known rows. A basis J with Jᵀ(I + θA)J = I and a diagonal JᵀλΔJ decouples the
        columns.
        """
        penalty = np.diag(self.lambda_ / np.sqrt((w**2).sum(axis=0) + 1e-6))
        shifts, basis = linalg.eigh(penalty, np.eye(len(uu)) + self.theta * uu)
        new_w: np.ndarray = k_solver.solve(sums @ basis, shifts) @ basis.T
        return new_w

    def _solve_u(self, h: np.ndarray, y_1: np.ndarray, y_2: np.ndarray) -> np.ndarray:
        """U = (I + θHHᵀ)(Y₁ + Y₂)(2I + θY₁ᵀY₁ + θY₂ᵀY₂)⁻¹, where Y_v = Φ_v W_v."""
        gram = self.theta * (y_1.T @ y_1 + y_2.T @ y_2)
        return ridge_solve(gram, 2, self._smooth_rows(h, y_1 + y_2).T).T

    def _solve_codes(self, g: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Solve for B and V in turn. V is initialised to the principal components of the text's Φ."""
        self._gv = pad_with_zeros(self._gv, g.shape[1], self.bits)
        b = self._solve_b(g, v)
        for _ in range(self.iterations - 1):
            b = self._solve_b(g, self._solve_v(g, b))
        return b

    def _solve_b(self, g: np.ndarray, v: np.ndarray) -> np.ndarray:
        """B = sgn(βV + αrGC). In round 1, C ← GᵀV first; later, C ← C + GᵀV in every iteration."""
        self._gv = self._gv + g.T @ v if self.rounds_ else g.T @ v
        return compute_signs(self.beta * v + g @ (self.alpha * self.bits * self._gv))

    def _solve_v(self, g: np.ndarray, b: np.ndarray) -> np.ndarray:
        """V = white(βB + αrGGᵀB)."""
        z = self.beta * b + g @ (self.alpha * self.bits * (g.T @ b))
        return project_to_whitened(z, self._rng, absolute_cutoff=_MIN_SINGULAR_VALUE)

    def _hash_functions(self) -> list[HashFunction]:
        return self._fit_hash_functions(self.sigma)
