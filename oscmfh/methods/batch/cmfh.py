"""CMFH: collective matrix factorisation hashing. Rows are samples.

With latent vectors V, it minimises

    Σ λ_t (‖X_t − V U_t‖² + γ‖U_t‖²) + μ Σ (‖V − X_t P_t‖² + γ‖P_t‖²) + γ‖V‖².
"""

# After its update, V = X T for the concatenated features X = [X_1 X_2], so an iteration needs only XᵀX.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.matrices import (
    centre_view,
    compute_cross_gram,
    compute_factorization_error,
    make_linear_hash,
)
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import RidgeSolver, ridge_solve
from oscmfh.methods.parameters import parameter
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class CMFH(BatchMethod):
    """Collective matrix factorisation hashing."""

    about = About(
        "CMFH",
        "Ding, Guo and Zhou, Collective matrix factorization hashing for multimodal data, CVPR 2014",
        Basis.CODE,
        supervised=False,
        departures=(
            "It follows version 1.0 of the release; version 2.0 makes P too small by a factor μ².",
            "The ridges on U and P are weighted by λ and μ, as in the release; the usual statement of the "
            "objective has an unweighted γ.",
            "It runs a fixed number of iterations; the release stops at a threshold that depends on the "
            "size of the data.",
            "The database has the learned codes; a widely copied demo encodes it from one modality.",
        ),
    )
    takes_sparse = True
    gram_copies = 6
    code_copies = 4
    saved_as = Schema("cmfh")

    lambda_: float = parameter(0.5, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    mu: float = parameter(100.0, "μ: weight of the hash functions' fit", gt=0)
    gamma: float = parameter(0.01, "γ: ridge", gt=0)
    iterations: int = parameter(30, "iterations", ge=1)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        image, text = xs = [centre_view(view) for view in chunk.views]
        cross_gram, grams = compute_cross_gram(image, text), [x.gram() for x in xs]
        gram = np.block([[grams[0], cross_gram], [cross_gram.T, grams[1]]])
        solvers = [RidgeSolver(modality_gram, self.gamma) for modality_gram in grams]

        xv, vv = self._initialize_v(xs, rng)
        p, objective = rng.random(xv.shape), []
        for _ in range(self.iterations):
            u = self._solve_u(xv, vv)
            t = self._solve_v(u, p)
            xv = gram @ t
            vv = t.T @ xv
            p = self._solve_p(solvers, xv)
            objective.append(self._compute_objective(xs, u, p, xv, vv))

        # X is centred, so the columns of V already have mean zero.
        image_t, text_t = self._split_modalities(t)
        functions = list(map(make_linear_hash, xs, self._split_modalities(p), strict=True))
        return Trained(functions, [pack_bits(image @ image_t + text @ text_t)], objective)

    @property
    def _lambdas(self) -> tuple[float, float]:
        return self.lambda_, 1 - self.lambda_

    def _split_modalities(self, matrix: np.ndarray) -> list[np.ndarray]:
        """Split a matrix with one row per feature of X into its image rows and its text rows."""
        return np.split(matrix, self.widths_[:1])

    def _initialize_v(self, xs: list[Centred], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return XᵀV and VᵀV for a uniform random V."""
        v = rng.random((xs[0].view.count, self.bits))
        return np.vstack([x.correlate(v) for x in xs]), v.T @ v

    def _solve_u(self, xv: np.ndarray, vv: np.ndarray) -> np.ndarray:
        """Return [U_1 U_2] = (VᵀV + γI)⁻¹ VᵀX."""
        return ridge_solve(vv, self.gamma, xv.T)

    def _solve_v(self, u: np.ndarray, p: np.ndarray) -> np.ndarray:
        """Return the T of V = X T: T_t = (λ_t U_tᵀ + μP_t) (Σ λ_t U_t U_tᵀ + (2μ + γ)I)⁻¹."""
        weighted_u = u * np.repeat(self._lambdas, self.widths_)
        return ridge_solve(weighted_u @ u.T, 2 * self.mu + self.gamma, weighted_u + self.mu * p.T).T

    def _solve_p(self, solvers: list[RidgeSolver], xv: np.ndarray) -> np.ndarray:
        """Return P_t = (X_tᵀX_t + γI)⁻¹ X_tᵀV, with P_1 stacked above P_2."""
        return np.vstack(list(map(RidgeSolver.solve, solvers, self._split_modalities(xv), strict=True)))

    def _compute_objective(
        self, xs: list[Centred], u: np.ndarray, p: np.ndarray, xv: np.ndarray, vv: np.ndarray
    ) -> float:
        """Return the objective directly after the P update, when ‖X P‖² + γ‖P‖² = ⟨X P, V⟩."""
        total = (2 * self.mu + self.gamma) * vv.trace() - self.mu * np.vdot(p, xv)
        bases, products = self._split_modalities(u.T), self._split_modalities(xv)
        for lambda_t, x, basis, xv_t in zip(self._lambdas, xs, bases, products, strict=True):
            error = compute_factorization_error(x, basis.T, xv_t, vv)
            total += lambda_t * (error + self.gamma * np.square(basis).sum())
        return float(total)
