"""DSMFH: discrete semantic matrix factorisation hashing, reconstructed from its poster. Rows are samples.

W maps labels, and Q codes, to the latent space. ε_t is the ridge that ρ sets. It minimises

    Σ λ_t (‖X_t − L W U_t‖² + δ‖U_t‖²) + α‖B Q − L W‖² + γ‖Q‖² + β Σ (‖B − X_t P_t‖² + ε_t‖P_t‖²).
"""

# Each update is the exact minimiser for its variable (for B, one bit at a time), so the sum never increases.

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk, View
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.codes import CodesWithGram
from oscmfh.methods.batch.matrices import (
    compute_factorization_error,
    make_linear_hash,
    standardize_view,
    wrap_matrix,
)
from oscmfh.methods.linalg import MinimumNormSolver, RidgeSolver, compute_pseudo_inverse, ridge_solve
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.float32 import Float32Features
from oscmfh.methods.parts.kernel import Anchors, GaussianFeatures, Mapped, draw_anchors, fit_gaussian_features
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


def _make_solver(gram: np.ndarray, ridge: float) -> RidgeSolver | MinimumNormSolver:
    """Use the pseudo-inverse if `ridge` is 0: the poster has no ridge, and its systems are singular."""
    return RidgeSolver(gram, ridge) if ridge else MinimumNormSolver(gram)


class DSMFHInputs:
    """The matrices X_t, which are independent of the code length. With anchors, they are kernel features."""

    def __init__(self, chunk: Chunk, anchor_rows: np.ndarray) -> None:
        views = list(chunk.views)
        self.kernels: list[GaussianFeatures] = []
        if len(anchor_rows):
            for t, view in enumerate(views):
                kernel, kernel_features = fit_gaussian_features(Anchors(view.rows[anchor_rows]), view.rows)
                self.kernels.append(kernel)
                views[t] = View(view.modality, kernel_features, view.labels, {})
        self.xs = [standardize_view(view) for view in views]
        self.float32_xs = Float32Features(self.xs)


class DSMFHVariables:
    """The variables and their updates. Only the B update reads the rows; the others read statistics."""

    def __init__(self, method: DSMFH, inputs: DSMFHInputs, chunk: Chunk, w: np.ndarray) -> None:
        xs, self._float32_xs = inputs.xs, inputs.float32_xs
        self.method, self.xs, self.chunk, self.w = method, xs, chunk, w
        self.lambdas = method.lambda_, 1 - method.lambda_
        self.gamma = 0.1 * chunk.count if method.gamma is None else method.gamma
        rho = (1e-3 if method.kernel else 1.0) if method.rho is None else method.rho
        self.solvers = [_make_solver(x.gram(), rho * chunk.count / x.view.feature_count) for x in xs]
        self.label_gram_inverse = compute_pseudo_inverse(chunk.label_gram)
        self.codes = CodesWithGram.from_labels(chunk.pairs.labels, w, [*xs, wrap_matrix(chunk.labels)])
        self.u: list[np.ndarray] = []
        self.q = np.zeros((0, 0))
        self.p: list[np.ndarray] = []
        self._is_p_current = False
        self._p_quadratic_term = 0.0  # Σ ‖X_t P_t‖² + ε_t‖P_t‖²
        self._predictions: list[tuple[slice, np.ndarray]] = []  # β Σ X_t P_t, in blocks of rows

    @property
    def _label_product(self) -> np.ndarray:
        """LᵀB."""
        return self.codes.cross_products[2]

    @property
    def _latent_gram(self) -> np.ndarray:
        """(LW)ᵀ(LW)."""
        gram: np.ndarray = self.w.T @ self.chunk.label_gram @ self.w
        return gram

    @property
    def _p_linear_term(self) -> float:
        """Σ ⟨X_t P_t, B⟩."""
        return float(sum(map(np.vdot, self.p, self.codes.cross_products[:2], strict=True)))

    def solve_u(self) -> None:
        """Set U_t = (WᵀLᵀLW + δI)⁻¹ WᵀLᵀX_t."""
        coefficients = _make_solver(self._latent_gram, self.method.delta).solve(self.w.T)
        self.u = [coefficients @ x.class_sums.T for x in self.xs]

    def solve_q(self) -> None:
        """Set Q = (BᵀB + γ/α I)⁻¹ BᵀLW."""
        solver = _make_solver(self.codes.gram, self.gamma / self.method.alpha)
        self.q = solver.solve(self._label_product.T) @ self.w

    def solve_w(self) -> None:
        """Set W = (LᵀL)⁺ Lᵀ(αBQ + Σ λ_t X_t U_tᵀ) (αI + Σ λ_t U_t U_tᵀ)⁻¹."""
        left, right = np.zeros_like(self.q), self.method.alpha * self.q.T @ self._label_product.T
        for lambda_t, u, x in zip(self.lambdas, self.u, self.xs, strict=True):
            left += lambda_t * (u @ u.T)
            right += lambda_t * (u @ x.class_sums)
        self.w = self.label_gram_inverse @ ridge_solve(left, self.method.alpha, right).T

    def solve_p(self) -> None:
        """Set P_t = (X_tᵀX_t + ε_t I)⁻¹ X_tᵀB. It depends only on B, so it is reused until a bit flips."""
        if not self._is_p_current:
            self.p = [solver.solve(self.codes.cross_products[t]) for t, solver in enumerate(self.solvers)]
            self._is_p_current, self._p_quadratic_term, self._predictions = True, self._p_linear_term, []

    def solve_b(self) -> None:
        """Decrease tr(BABᵀ) − 2 tr(BHᵀ) bit by bit, for A = αQQᵀ and H = αLWQᵀ + β Σ X_t P_t."""
        alpha = self.method.alpha
        if not self._predictions:
            self._predictions = list(self._float32_xs.iter_products([self.method.beta * p for p in self.p]))
        labels, label_weights = self.chunk.labels, alpha * self.w @ self.q.T
        h = ((rows, labels[rows] @ label_weights + prediction) for rows, prediction in self._predictions)
        if self.codes.descend(h, alpha * (self.q @ self.q.T), self.method.sweeps):
            self._is_p_current = False

    def compute_objective(self) -> float:
        """Return the objective in the module docstring."""
        method, w, q = self.method, self.w, self.q
        total = self.gamma * np.vdot(q, q)
        for lambda_t, u, x in zip(self.lambdas, self.u, self.xs, strict=True):
            error = compute_factorization_error(x, w @ u, x.class_sums, self.chunk.label_gram)
            total += lambda_t * (error + method.delta * np.vdot(u, u))
        label_error = (
            np.vdot(q, self.codes.gram @ q - 2 * self._label_product.T @ w) + self._latent_gram.trace()
        )
        hash_error = 2 * self.codes.bits.size - 2 * self._p_linear_term + self._p_quadratic_term
        return float(total + method.alpha * label_error + method.beta * hash_error)


class DSMFH(BatchMethod):
    """Discrete semantic matrix factorisation hashing: a reconstruction."""

    about = About(
        "DSMFH",
        "Discrete semantic matrix factorization hashing for cross-modal retrieval, poster, ICPR 2020",
        Basis.RECONSTRUCTION,
        departures=(
            "The poster gives the objective's terms, alternating updates, bit-by-bit descent and the hash "
            "functions; the rest is ours.",
            "The weights α, β and γ and the ridges δ and ρ are ours, chosen on held-out training rows.",
            "The poster's unit weights are alpha=1, beta=1, gamma=1, delta=0 and rho=0; they score far "
            "lower, since the label term can then shrink at no cost.",
            "Each modality is centred, and scaled so that its mean squared norm is 1.",
            "Codes are initialised from the labels, with one random vector per class.",
            "The order of the updates and the fixed number of iterations are ours.",
            "Q is not constrained to be a rotation, since the poster penalises its norm.",
            "(LᵀL)⁻¹ is a pseudo-inverse, as is any inverse whose ridge is set to 0.",
            "The iterations add little: on Wiki no bit flips after initialisation, so the result is one "
            "random codeword per class and a ridge regression.",
            "The kernel form is ours: the poster mentions no kernel, and it was tried after the linear form "
            "fell short of the poster's Wiki figures.",
            "The features' product in the update of the codes is in float32; the rest is in float64.",
        ),
    )
    takes_sparse = True
    gram_copies = 4
    copy_bytes_per_value = 4
    saved_as = Schema("dsmfh")

    lambda_: float = parameter(0.5, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    alpha: float = parameter(1.0, "α: weight of the codes' fit to the label representation", gt=0)
    beta: float = parameter(1e-3, "β: weight of the hash functions' fit", gt=0)
    gamma: float | None = parameter(None, "γ: ridge on Q; unset, it is a tenth of the number of rows", ge=0)
    delta: float = parameter(1e-3, "δ: ridge on U", ge=0)
    rho: float | None = parameter(
        None, "ρ: the ridge on P is ρ × rows / features; unset, ρ is 1, or 0.001 with the kernel", ge=0
    )
    iterations: int = parameter(10, "iterations", ge=1)
    sweeps: int = parameter(3, "passes over the bits in an iteration", ge=1)
    kernel: bool = parameter(False, "use Gaussian kernel features; true is DSMFH (kernel)")
    anchors: int = parameter(500, "kernel features: training rows drawn as anchors, or all if fewer", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """With the kernel, the Gram matrices and converted copies are those of the kernel features."""
        estimate = super().memory_needed(widths, rows)
        if not self.kernel:
            return estimate
        anchor_count = min(self.anchors, rows)
        gram_bytes = 8 * self.gram_copies * (2 * anchor_count**2 - sum(width**2 for width in widths))
        return estimate + int(gram_bytes) + 2 * anchor_count * (12 * rows + 8 * sum(widths))

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        anchor_rows = draw_anchors(rng, chunk.count, self.anchors) if self.kernel else np.arange(0)
        inputs = shared(("dsmfh inputs", anchor_rows.tobytes()), lambda: DSMFHInputs(chunk, anchor_rows))

        variables = DSMFHVariables(self, inputs, chunk, rng.standard_normal((chunk.classes, self.bits)))
        objective = []
        for _ in range(self.iterations):
            variables.solve_u()
            variables.solve_q()
            variables.solve_w()
            variables.solve_p()
            variables.solve_b()
            objective.append(variables.compute_objective())
        variables.solve_p()

        linear = list(map(make_linear_hash, inputs.xs, variables.p, strict=True))
        functions = list(map(Mapped, inputs.kernels, linear, strict=True)) if self.kernel else linear
        return Trained(functions, [pack_bits(variables.codes.bits)], objective)
