"""A stand-in for SDMFH. It is not that method. Rows are samples.

W is the labels' basis, and ε_t the ridge that ρ sets. It minimises

    Σ λ_t (‖X_t − B U_t‖² + γ‖U_t‖²) + α (‖L − B W‖² + γ‖W‖²) + μ Σ (‖B − X_t P_t‖² + ε_t‖P_t‖²).
"""

# The labels are factorised like the features, so the code treats L as a third X_t, with W as its U_t.

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.codes import CodesWithGram
from oscmfh.methods.batch.matrices import (
    compute_factorization_error,
    make_linear_hash,
    standardize_view,
    wrap_matrix,
)
from oscmfh.methods.centring import Centred
from oscmfh.methods.linalg import RidgeSolver
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.float32 import Float32Features
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class SDMFH(BatchMethod):
    """A supervised, discrete collective factorisation that stands in for SDMFH."""

    about = About(
        "SDMFH",
        "None: the DSMFH poster (ICPR 2020) gives only the acronym",
        Basis.STAND_IN,
        departures=(
            "The model is ours, derived from the name alone: the simplest collective factorisation that is "
            "supervised and discrete.",
            "Its weights were chosen on held-out training rows, with no regard to the poster's SDMFH row.",
            "Each modality is centred, and scaled so that its mean squared norm is 1.",
            "Codes are initialised from the labels, with one random vector per class.",
            "On Wiki no bit flips after initialisation, so it gives the same codes as linear DSMFH; the two "
            "differ on multi-label data.",
            "The features' product in the update of the codes is in float32; the rest is in float64.",
        ),
    )
    takes_sparse = True
    gram_copies = 4
    copy_bytes_per_value = 4
    saved_as = Schema("sdmfh")

    lambda_: float = parameter(0.5, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    alpha: float = parameter(100.0, "α: weight of the labels", gt=0)
    mu: float = parameter(0.01, "μ: weight of the hash functions' fit", gt=0)
    gamma: float = parameter(1.0, "γ: ridge on U and W", gt=0)
    rho: float = parameter(1.0, "ρ: the ridge on P is ρ × rows / features", gt=0)
    iterations: int = parameter(10, "maximum iterations; it stops when no bit flips", ge=1)
    sweeps: int = parameter(3, "passes over the bits in an iteration", ge=1)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        xs = [standardize_view(view) for view in chunk.views]
        matrices = [*xs, wrap_matrix(chunk.labels)]
        features = shared("sdmfh features", lambda: Float32Features(xs))
        solvers = [RidgeSolver(x.gram(), self.rho * chunk.count / x.view.feature_count) for x in xs]
        codewords = rng.standard_normal((chunk.classes, self.bits))
        codes = CodesWithGram.from_labels(chunk.pairs.labels, codewords, matrices)
        p, objective = self._solve_p(codes, solvers), []
        for _ in range(self.iterations):
            u = self._solve_u(codes)
            has_flipped = self._update_b(codes, features, chunk.labels, u, p)
            p = self._solve_p(codes, solvers)
            objective.append(self._compute_objective(codes, matrices, u, p))
            # U, W and P depend only on B, so every later iteration would repeat this one.
            if not has_flipped:
                break
        return Trained(list(map(make_linear_hash, xs, p, strict=True)), [pack_bits(codes.bits)], objective)

    @property
    def _lambdas(self) -> tuple[float, float, float]:
        return self.lambda_, 1 - self.lambda_, self.alpha

    def _solve_u(self, codes: CodesWithGram) -> list[np.ndarray]:
        """Return U_t = (BᵀB + γI)⁻¹ BᵀX_t for both modalities, and W likewise for the labels."""
        solver = RidgeSolver(codes.gram, self.gamma)
        return [solver.solve(xb.T) for xb in codes.cross_products]

    def _solve_p(self, codes: CodesWithGram, solvers: list[RidgeSolver]) -> list[np.ndarray]:
        """Return P_t = (X_tᵀX_t + ε_t I)⁻¹ X_tᵀB."""
        return [solver.solve(xb) for solver, xb in zip(solvers, codes.cross_products[:2], strict=True)]

    def _update_b(
        self,
        codes: CodesWithGram,
        features: Float32Features,
        labels: np.ndarray,
        u: list[np.ndarray],
        p: list[np.ndarray],
    ) -> bool:
        """Decrease tr(BABᵀ) − 2 tr(BHᵀ) bit by bit, and return whether any bit flipped.

        A = Σ λ_t U_t U_tᵀ + αWWᵀ, and H = Σ X_t (λ_t U_tᵀ + μP_t) + αLWᵀ.
        """
        weighted_u = [lambda_t * u_t.T for lambda_t, u_t in zip(self._lambdas, u, strict=True)]
        products = features.iter_products([weighted_u[t] + self.mu * p[t] for t in (0, 1)])
        h = ((rows, labels[rows] @ weighted_u[2] + product) for rows, product in products)
        return codes.descend(h, np.hstack(u) @ np.vstack(weighted_u), self.sweeps)

    def _compute_objective(
        self, codes: CodesWithGram, matrices: list[Centred], u: list[np.ndarray], p: list[np.ndarray]
    ) -> float:
        """Return the objective directly after the P update, when ‖X P‖² + ε‖P‖² = ⟨X P, B⟩."""
        total = self.mu * (2 * codes.bits.size - sum(map(np.vdot, p, codes.cross_products[:2], strict=True)))
        for lambda_t, x, u_t, xb in zip(self._lambdas, matrices, u, codes.cross_products, strict=True):
            error = compute_factorization_error(x, u_t, xb, codes.gram)
            total += lambda_t * (error + self.gamma * np.vdot(u_t, u_t))
        return float(total)
