"""ROHLSE: robust online hashing with label semantic enhancement. Rows are samples.

L is decomposed into a sparse error E and a low-rank part Y, with the factors M and T and an auxiliary copy N.
For kernel features Φ_v, the augmented Lagrangian method minimises

    α(‖N‖_* + β‖E‖₁) + μ Σ_v ‖Y − Φ_v P_v‖² + γ‖M − MT‖²,   where L = Y + E and Y = MT = N.

After each iteration, B and its whitened relaxation V take one step towards VBᵀ = rGGᵀ, where G is L − E with
rows of unit norm. The hash functions regress from kernel features to B.
"""

# ρ is the Lagrangian's penalty, and r the code length. white(Z) is the V nearest to Z with VᵀV = nI and 1ᵀV =
# 0.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows, pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction
from oscmfh.methods.linalg import EPSILON, compute_pseudo_inverse
from oscmfh.methods.online.kernel_method import CAUSAL_KERNEL_DEPARTURE, QUERY_DEPARTURE, KernelMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.causal_kernel import KernelChunk, KernelSums
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.parts.shrinkage import shrink_singular_values, soft_threshold
from oscmfh.methods.parts.spectral import normalize_signs
from oscmfh.methods.parts.whitening import WHITENING_DEPARTURE, project_to_whitened
from oscmfh.methods.sharing import memoize_by_parameters
from oscmfh.methods.state import Schema

_PENALTY_GROWTH, _MAX_PENALTY = 1.21, 1e6


class LabelDecomposition:
    """The variables of one chunk's decomposition L = MT + E, with the Lagrange multipliers Λ₁ and Λ₂."""

    def __init__(self, labels: np.ndarray) -> None:
        """Initialise M = N = LO, where O holds the eigenvectors of the label covariance, largest first."""
        centred = labels - labels.mean(axis=0)
        self.labels = labels
        self.m = self.n = labels @ normalize_signs(np.linalg.eigh(centred.T @ centred)[1][:, ::-1])
        self.y, self.e, self.multiplier_1, self.multiplier_2 = np.zeros((4, *labels.shape))
        self.rho = 1.0

    def solve_t_and_m(self, predictions: np.ndarray, mu: float, gamma: float) -> None:
        """T ← (κMᵀM)⁺Mᵀ(J + γM), then M ← JTᵀ(κTTᵀ + γ(I − T))⁺ and Y ← MT.

        Here κ = ρ + 2μ + γ, and J = μ · predictions + (ρ(L − E + N) + Λ₁ − Λ₂) / 2.
        """
        kappa, class_count = self.rho + 2 * mu + gamma, self.labels.shape[1]
        j = (self.rho * (self.labels - self.e + self.n) + self.multiplier_1 - self.multiplier_2) / 2
        j += mu * predictions
        t = compute_pseudo_inverse(kappa * self.m.T @ self.m) @ (self.m.T @ (j + gamma * self.m))
        divisor = kappa * t @ t.T + gamma * (np.eye(class_count) - t)
        self.m = j @ (t.T @ np.linalg.pinv(divisor, class_count * EPSILON))
        self.y = self.m @ t

    def solve_n_and_e(self, alpha: float, beta: float) -> None:
        """N ← shrink(Y + Λ₂/ρ, α/ρ) and E ← soft(L − Y + Λ₁/ρ, αβ/ρ)."""
        self.n = shrink_singular_values(self.y + self.multiplier_2 / self.rho, alpha / self.rho)
        self.e = soft_threshold(self.labels - self.y + self.multiplier_1 / self.rho, alpha * beta / self.rho)

    def update_multipliers(self) -> None:
        """Λ₁ ← Λ₁ + ρ(L − Y − E) and Λ₂ ← Λ₂ + ρ(Y − N); then increase ρ."""
        self.multiplier_1 += self.rho * (self.labels - self.y - self.e)
        self.multiplier_2 += self.rho * (self.y - self.n)
        self.rho = min(_MAX_PENALTY, _PENALTY_GROWTH * self.rho)

    def compute_g(self) -> np.ndarray:
        """G = L − E, with each row divided by its norm + 10⁻⁸."""
        g: np.ndarray = self.labels - self.e
        g /= np.linalg.norm(g, axis=1, keepdims=True) + 1e-8
        return g


class ROHLSE(KernelMethod):
    """Robust online hashing with label semantic enhancement.

    The release has settings for three data sets. The defaults are those for MIRFlickr, and the variants
    `rohlse-nuswide` and `rohlse-iapr` have the others, which score much higher on Wiki.
    """

    about = About(
        "ROHLSE",
        "Li, Shu, Yu and Wu, Robust online hashing with label semantic enhancement for cross-modal "
        "retrieval, Pattern Recognition 145, 2024",
        Basis.CODE,
        departures=(
            CAUSAL_KERNEL_DEPARTURE,
            QUERY_DEPARTURE,
            "Each eigenvector has its entry of largest magnitude positive; the release leaves the signs to "
            "its eigensolver, and they affect the scores.",
            WHITENING_DEPARTURE,
            "A tie gives the bit −1; the release gives +1.",
            "The products that predict the labels are computed in float32.",
        ),
    )
    saved_as = Schema("rohlse", {"feature_by_label": "_label_sums", "unit_label_by_latent": "_gv"})

    alpha: float = parameter(1.0, "α: weight of the nuclear norm of the low-rank labels", ge=0)
    beta: float = parameter(0.1, "β: weight of the label errors, as a multiple of α", ge=0)
    gamma: float = parameter(1.0, "γ: weight of the coupling between M and MT", ge=0)
    lambda_: float = parameter(0.01, "λ: ridge on the hash functions and the label predictions", gt=0)
    mu: float = parameter(0.1, "μ: weight of the label predictions", gt=0)
    epsilon: float = parameter(1e-3, "ε: weight of the coupling between B and V", ge=0)
    iterations: int = parameter(10, "iterations per round", ge=1)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._label_sums = KernelSums.create_empty()  # S = ΣΦᵀȲ
        self._gv = np.zeros((0, self.bits))  # C = ΣGᵀV

    def _learn(self, chunk: Chunk) -> None:
        kernel_chunk = self._get_kernel_chunk(chunk, centred=True)
        g_by_iteration, self._label_sums = self._denoise_labels(kernel_chunk)
        b = self._solve_codes(kernel_chunk, g_by_iteration)
        self._commit_chunk(kernel_chunk, b)

    @memoize_by_parameters("anchors", "seed", "alpha", "beta", "gamma", "lambda_", "mu", "iterations")
    def _denoise_labels(self, kernel_chunk: KernelChunk) -> tuple[list[np.ndarray], KernelSums]:
        """Return G before the first iteration and after each one, and S = ΣΦᵀȲ including this chunk."""
        labels = kernel_chunk.chunk.labels
        previous_sums = self._label_sums.compute_previous_sums(kernel_chunk, labels.shape[1])
        decomposition, g_by_iteration = LabelDecomposition(labels), [normalize_rows(labels)]
        targets, y_bar = labels, np.zeros(labels.shape)
        for _ in range(self.iterations):
            predictions = kernel_chunk.predict_targets(previous_sums, targets, self.lambda_ / self.mu)
            decomposition.solve_t_and_m(predictions, self.mu, self.gamma)
            decomposition.solve_n_and_e(self.alpha, self.beta)
            decomposition.update_multipliers()
            g_by_iteration.append(decomposition.compute_g())
            # After round 1, the release adds the chunk to S once in every iteration.
            targets = y_bar = y_bar + decomposition.y if self.rounds_ else decomposition.y
        return g_by_iteration, self._label_sums.add_chunk(kernel_chunk, y_bar)

    def _solve_codes(self, kernel_chunk: KernelChunk, g_by_iteration: list[np.ndarray]) -> np.ndarray:
        """B ← sgn(εV + rGC) and V ← white(εB + rGGᵀB) in turn, from the features' principal components."""
        self._gv = pad_with_zeros(self._gv, kernel_chunk.chunk.classes, self.bits)
        image_v, text_v = (view.get_principal_components(self.bits) for view in kernel_chunk.views)
        b = self._solve_b(g_by_iteration[0], (image_v + text_v) / 2)
        for g in g_by_iteration[1:-1]:
            b = self._solve_b(g, self._solve_v(g, b))
        if not self.rounds_:
            self._gv = g_by_iteration[-1].T @ self._solve_v(g_by_iteration[-1], b)
        return b

    def _solve_b(self, g: np.ndarray, v: np.ndarray) -> np.ndarray:
        """B = sgn(εV + rGC). In round 1, C ← GᵀV first; later, C ← C + GᵀV in every iteration."""
        self._gv = self._gv + g.T @ v if self.rounds_ else g.T @ v
        return compute_signs(self.epsilon * v + g @ (self.bits * self._gv))

    def _solve_v(self, g: np.ndarray, b: np.ndarray) -> np.ndarray:
        """V = white(εB + rGGᵀB)."""
        return project_to_whitened(self.epsilon * b + g @ (self.bits * (g.T @ b)), self._rng)

    def _hash_functions(self) -> list[HashFunction]:
        return self._fit_hash_functions(self.lambda_)
