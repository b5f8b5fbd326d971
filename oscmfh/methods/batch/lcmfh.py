"""LCMFH: label consistent matrix factorisation hashing. Rows are samples.

Z maps the labels L, with rows of unit norm, to the latent space. It minimises

    Σ λ_t ‖X_t − L Z U_t‖² + μ Σ ‖L Z − X_t P_t‖² + γ (Σ ‖U_t‖² + Σ ‖P_t‖² + ‖L Z‖²).
"""

# An iteration needs only C_t = X_tᵀL and G = LᵀL.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.codes import project_label_sets
from oscmfh.methods.batch.matrices import centre_view, compute_factorization_error, make_linear_hash
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import compute_pseudo_inverse, ridge_solve
from oscmfh.methods.parameters import parameter
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class LCMFH(BatchMethod):
    """Label consistent matrix factorisation hashing."""

    about = About(
        "LCMFH",
        "Wang, Gao, Wang and He, Label consistent matrix factorization hashing for large-scale cross-modal "
        "similarity search, IEEE TPAMI 41(10), 2019",
        Basis.CODE,
        departures=(
            "Queries are centred on the training mean; the release uses the mean of the queries.",
            "(LᵀL)⁻¹ is a pseudo-inverse, since a class may have no training row.",
            "It runs a fixed number of iterations; the release also stops at a threshold that depends on "
            "the size of the data.",
        ),
    )
    takes_sparse = True
    gram_copies = 4
    saved_as = Schema("lcmfh")

    lambda_: float = parameter(0.5, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    mu: float = parameter(10.0, "μ: weight of the hash functions' fit", gt=0)
    gamma: float = parameter(1e-3, "γ: ridge", gt=0)
    iterations: int = parameter(20, "iterations", ge=1)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        xs, labels = [centre_view(view) for view in chunk.views], normalize_rows(chunk.labels)
        g = labels.T @ labels
        g_inverse = compute_pseudo_inverse(g)
        c = [x.correlate(labels) for x in xs]
        f = [ridge_solve(x.gram(), self.gamma / self.mu, c_t) for x, c_t in zip(xs, c, strict=True)]

        z = rng.random((chunk.classes, self.bits))
        p = [rng.random((feature_count, self.bits)) for feature_count in self.widths_]
        objective = []
        for _ in range(self.iterations):
            u = self._solve_u(z, c, g)
            z = self._solve_z(u, p, c, g_inverse)
            p = [f_t @ z for f_t in f]  # P_t = (X_tᵀX_t + γ/μ I)⁻¹ C_t Z
            objective.append(self._compute_objective(xs, u, p, [c_t @ z for c_t in c], z.T @ g @ z))

        scores, set_indices = project_label_sets(labels, z)
        functions = list(map(make_linear_hash, xs, p, strict=True))
        return Trained(functions, [pack_bits(scores)[set_indices]], objective)

    @property
    def _lambdas(self) -> tuple[float, float]:
        return self.lambda_, 1 - self.lambda_

    def _solve_u(self, z: np.ndarray, c: list[np.ndarray], g: np.ndarray) -> list[np.ndarray]:
        """Return U_t = (ZᵀGZ + γ/λ_t I)⁻¹ ZᵀC_tᵀ."""
        zgz = z.T @ g @ z
        return [
            ridge_solve(zgz, self.gamma / lambda_t, z.T) @ c_t.T
            for lambda_t, c_t in zip(self._lambdas, c, strict=True)
        ]

    def _solve_z(
        self, u: list[np.ndarray], p: list[np.ndarray], c: list[np.ndarray], g_inverse: np.ndarray
    ) -> np.ndarray:
        """Return Z = G⁺ Σ C_tᵀ(λ_t U_tᵀ + μP_t) · (Σ λ_t U_t U_tᵀ + (2μ + γ)I)⁻¹."""
        left, right = np.zeros((self.bits, self.bits)), np.zeros((self.bits, len(g_inverse)))
        for t, lambda_t in enumerate(self._lambdas):
            left += lambda_t * (u[t] @ u[t].T)
            right += (lambda_t * u[t] + self.mu * p[t].T) @ c[t]
        z: np.ndarray = g_inverse @ ridge_solve(left, 2 * self.mu + self.gamma, right).T
        return z

    def _compute_objective(
        self,
        xs: list[Centred],
        u: list[np.ndarray],
        p: list[np.ndarray],
        xv: list[np.ndarray],
        vv: np.ndarray,
    ) -> float:
        """Return the objective for V = L Z directly after the P update, when ‖X P‖² + γ/μ ‖P‖² = ⟨X P, V⟩."""
        total = (2 * self.mu + self.gamma) * vv.trace()
        for t, lambda_t in enumerate(self._lambdas):
            total += lambda_t * compute_factorization_error(xs[t], u[t], xv[t], vv)
            total += self.gamma * np.vdot(u[t], u[t]) - self.mu * np.vdot(p[t], xv[t])
        return float(total)
