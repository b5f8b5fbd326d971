"""OCMH: online cross-modal hashing, a reconstruction. Unsupervised. Rows are samples.

X_m holds the standardised features of modality m, H the latent codes, U_m the bases, W_m the projections and
V_m the transfer matrices. Over all chunks, with only the current chunk's rows of H free, a round minimises

    Σ_m θ_m [ ‖X_m − HU_mᵀ‖² + α‖U_m‖² + λ(‖X_m W_m − HV_mᵀ‖² + α‖V_m‖² + β‖W_m‖²) ] + α‖H‖².

A row of H is fixed after its round, but its codes sgn(HV_mᵀ) change with V_m.
"""

from typing import Literal

import numpy as np

from oscmfh.data.chunk import Chunk, View
from oscmfh.methods.base import About, Basis, HashFunction, Method
from oscmfh.methods.centring import FirstChunkScaler
from oscmfh.methods.linalg import FLOAT32_DEPARTURE, RidgeSolver, add_ridge, get_approximate_solver
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.float32 import match_precision
from oscmfh.methods.parts.latent import FeatureOperator, JointFeatures, LatentVectors
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema, State
from oscmfh.retrieval.codes import pack_bits

RESCALE_THRESHOLD = 2.0**-300


class OCMHModalityState(State):
    """One modality's variables. `regression` holds G = ΣXᵀX and E = ΣXᵀH."""

    saved_as = Schema(
        "ocmh_side",
        {
            "weight": "theta",
            "scale": "scaler",
            "regression": "regression",
            "basis": "u",
            "projection": "w",
            "transfer": "v",
        },
    )

    def __init__(self, first_view: View, theta: float, bits: int) -> None:
        self.theta, self.scaler = theta, FirstChunkScaler(first_view)
        self.regression = Regression(first_view.feature_count, bits)
        self.u, self.w = np.zeros((2, first_view.feature_count, bits))
        self.v = np.eye(bits)

    def add_chunk(self, view: View, beta: float) -> FeatureOperator:
        """G += XᵀX, and return the chunk's X."""
        x = self.scaler.transform_view(view)
        self.regression.add_gram(x)
        return match_precision(x, get_approximate_solver(self.regression.gram, beta))

    def solve_u(self, e: np.ndarray, c_solver: RidgeSolver) -> None:
        """U = E (C + αI)⁻¹, where C = ΣHᵀH."""
        self.u = c_solver.divide(e)

    def solve_w(self, e: np.ndarray, beta: float) -> None:
        """W = (G + βI)⁻¹ EVᵀ."""
        self.w = get_approximate_solver(self.regression.gram, beta).solve(e) @ self.v.T

    def solve_v(self) -> None:
        """V = WᵀE (C + αI)⁻¹, which equals WᵀU."""
        self.v = self.w.T @ self.u
        # V and W decay geometrically. At this magnitude only their signs matter, which underflow would lose.
        if np.abs(self.v).max() < RESCALE_THRESHOLD:
            self.v, self.w = self.v * RESCALE_THRESHOLD**-0.5, self.w * RESCALE_THRESHOLD**-0.5

    def compute_objective(self, e: np.ndarray, regularized_c: np.ndarray, lambda_: float) -> float:
        """Return this modality's terms of the objective. U and W must be the solutions for `e`."""
        transfer_term = np.vdot(self.v, self.v @ regularized_c - self.w.T @ e)
        return float(
            self.theta * (self.regression.gram.trace() - np.vdot(self.u, e) + lambda_ * transfer_term)
        )


class OCMH(Method):
    """Online cross-modal hashing (a reconstruction)."""

    about = About(
        "OCMH",
        "Xie, Shen and Zhu, Online cross-modal hashing for web image retrieval, AAAI, 2016",
        Basis.RECONSTRUCTION,
        supervised=False,
        departures=(
            "Neither code nor equations were available: the objective, θ and λ are recalled and unverified.",
            "The initialisation, the order of the updates and storing the latent codes as real numbers are "
            "ours.",
            "α, β and the iteration count were chosen on held-out Wiki training rows.",
            "Features are centred and scaled by the first chunk's mean and RMS radius.",
            "The descriptions do not say which modality's codes a query searches. By default it is its own; "
            "side=target comes closer to the OSCMFH paper's figures, which are near chance.",
            "The transfer matrices decay geometrically, so a long stream rescales them before they "
            "underflow.",
            FLOAT32_DEPARTURE,
        ),
    )
    refreshes_codes = True
    takes_sparse = True
    gram_copies = 4
    copy_bytes_per_value = 12
    saved_as = Schema("ocmh", {"sides": "_states", "latent_gram": "_c", "latent_rows": "_h"})
    shares_codes = False

    theta: float = parameter(0.3, "θ: weight of the image; the text has 1 − θ", gt=0, lt=1)
    lambda_: float = parameter(1e-6, "λ: weight of the hash functions' fit to the transferred codes", ge=0)
    alpha: float = parameter(0.01, "α: ridge on the latent codes, bases and transfer matrices", gt=0)
    beta: float = parameter(0.01, "β: ridge on the hash functions", gt=0)
    iterations: int = parameter(3, "iterations per round; more make the bits more correlated", ge=1)
    side: Literal["query", "target"] = parameter(
        "query", "the modality whose transfer matrix gives the database codes: query or target"
    )

    def _start(self, chunk: Chunk) -> None:
        thetas = self.theta, 1 - self.theta
        self._states = [
            OCMHModalityState(view, theta, self.bits) for view, theta in zip(chunk.views, thetas, strict=True)
        ]
        self._c = np.zeros((self.bits, self.bits))
        self._h = RowBuffer()

    def _learn(self, chunk: Chunk) -> None:
        xs = [state.add_chunk(view, self.beta) for state, view in zip(self._states, chunk.views, strict=True)]
        x, self.objective_ = JointFeatures(xs, self.iterations * self.bits), []
        for iteration in range(self.iterations):
            is_first = not (self.rounds_ or iteration)
            if is_first:
                h = x.compute_products(self._rng.standard_normal((chunk.count, self.bits)))
            else:
                h = self._solve_h(x)
            c = self._c + h.gram
            es = [s.regression.cross_product + h.cross_products[m] for m, s in enumerate(self._states)]
            c_solver, objective = RidgeSolver(c, self.alpha), self.alpha * float(c.trace())
            for state, e in zip(self._states, es, strict=True):
                state.solve_u(e, c_solver)
                state.solve_w(e, self.beta)
                objective += state.compute_objective(e, add_ridge(c, self.alpha), self.lambda_)
                if not is_first:
                    state.solve_v()
            self.objective_.append(objective)

        self._c = c
        for state, e in zip(self._states, es, strict=True):
            state.regression.cross_product = e
        self._h.append(h.rows)

    def _solve_h(self, x: JointFeatures) -> LatentVectors:
        """H = Σ_m θ_m X_m (U_m + λW_m V_m) (Σ_m θ_m (U_mᵀU_m + λV_mᵀV_m) + αI)⁻¹."""
        grams = [s.theta * (s.u.T @ s.u + self.lambda_ * (s.v.T @ s.v)) for s in self._states]
        solver = RidgeSolver(np.add(*grams), self.alpha)
        return x.project([solver.divide(s.theta * (s.u + self.lambda_ * (s.w @ s.v))) for s in self._states])

    def _hash_functions(self) -> list[HashFunction]:
        return [state.scaler.make_hash_function(state.w) for state in self._states]

    def _database_codes(self, modality: int) -> np.ndarray:
        """Return sgn(HVᵀ), with the V of the target modality or of the query's, according to `side`."""
        state = self._states[modality if self.side == "target" else 1 - modality]
        return pack_bits(self._h.array @ state.v.T)
