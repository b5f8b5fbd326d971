"""OCMFH: online collective matrix factorisation hashing. Unsupervised. Rows are samples.

With centred features X_m and latent vectors V, the updates derive from

    Σ_m λ_m ‖X_m − VU_mᵀ‖² + μ Σ_m ‖V − X_m P_m‖² + γ(‖V‖² + Σ_m ‖U_m‖² + Σ_m ‖P_m‖²),

but use the unscaled ridge γ for U and P, as the released code does. The codes are the signs of the centred V.
"""

# The sums over all chunks are C = ΣVᵀV, E_m = ΣX_mᵀV, and G_m = ΣX_mᵀX_m and F_m = ΣX_mᵀV for P_m. H holds
# the latent vectors of all rows, and the codes are sgn(H − its mean row).

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import About, Basis, HashFunction, Linear, Method
from oscmfh.methods.centring import Centred, RunningMean
from oscmfh.methods.linalg import FLOAT32_DEPARTURE, RidgeSolver, ridge_solve
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.latent import JointFeatures, LatentVectors, RotatedFeatures, get_rotated_features
from oscmfh.methods.parts.latent_history import LatentHistory
from oscmfh.methods.parts.regression import Regression
from oscmfh.methods.parts.repeated_update import BasisMatrix, create_repeated_update
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class OCMFH(Method):
    """Online collective matrix factorisation hashing."""

    about = About(
        "OCMFH",
        "Wang, Wang, An, Gao and Tian, Online collective matrix factorization hashing for large-scale "
        "cross-media retrieval, SIGIR, 2020",
        Basis.CODE,
        supervised=False,
        departures=(
            "The bases keep round 1's ridge in later rounds; the release drops it, and becomes singular on "
            "Wiki from 32 bits.",
            "Queries are centred; the release centres only the training rows.",
            "As in the release, a later chunk is added to the sums in every iteration, so it has ten times "
            "the weight of the first.",
            FLOAT32_DEPARTURE,
        ),
    )
    refreshes_codes = True
    takes_sparse = True
    gram_copies = 4
    copy_bytes_per_value = 12
    saved_as = Schema(
        "ocmfh",
        {
            "weights": "_lambdas",
            "means": "_means",
            "regressions": "_regressions",
            "bases": "_u",
            "basis_grams": "_utu",
            "projections": "_p",
            "latent_gram": "_c",
            "latent_crosses": "_e",
            "history": "_h",
        },
    )

    lambda_: float = parameter(0.5, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    mu: float = parameter(100.0, "μ: weight of the hash functions' fit to the latent vectors", gt=0)
    gamma: float = parameter(1e-3, "γ: ridge", gt=0)
    first_iterations: int = parameter(100, "maximum iterations in round 1", ge=1)
    tolerance: float = parameter(
        0.01, "round 1 stops when its sum of norms decreases by less than this", ge=0
    )
    iterations: int = parameter(10, "iterations in each later round", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add the factorisation of every iteration, which is memoised until the end of the round."""
        float_count = self.iterations * sum(min(feature_count, rows) ** 2 for feature_count in widths)
        return super().memory_needed(widths, rows) + 8 * float_count

    def _start(self, chunk: Chunk) -> None:
        self._lambdas = self.lambda_, 1 - self.lambda_
        self._means = [RunningMean(feature_count) for feature_count in self.widths_]
        self._regressions = [Regression(feature_count, self.bits) for feature_count in self.widths_]
        self._h = LatentHistory(self.bits)

    def _learn(self, chunk: Chunk) -> None:
        xs = [mean.update_and_centre(view) for mean, view in zip(self._means, chunk.views, strict=True)]
        self.objective_ = []
        self._h.append(self._fit_later_chunk(xs) if self.rounds_ else self._fit_first_chunk(xs))

    def _fit_first_chunk(self, xs: list[Centred]) -> np.ndarray:
        """Solve for U, V and P in turn from a random V and P until convergence, and return V.

        The updates are invariant to a rotation of each X_m, so they run on its principal axes.
        """
        x = get_rotated_features(xs)
        v = x.compute_products(self._rng.random((xs[0].view.count, self.bits)))
        p = x.rotate([self._rng.random((feature_count, self.bits)) for feature_count in self.widths_])
        for _ in range(self.first_iterations):
            u = self._solve_u(v.gram, v.cross_products)
            v = self._solve_v(x, u, p)
            p = x.solve_ridge(v, self.gamma)  # P_m = (X_mᵀX_m + γI)⁻¹ X_mᵀV
            self.objective_.append(self._compute_stopping_criterion(xs, u, v, p))
            if len(self.objective_) > 1 and self.objective_[-2] - self.objective_[-1] < self.tolerance:
                break

        self._u, self._utu = x.unrotate([basis.coordinates for basis in u]), [basis.gram for basis in u]
        self._p = x.unrotate(p)
        self._c, self._e = v.rows.T @ v.rows, [x_m.correlate(v.rows) for x_m in xs]
        for regression, x_m, e in zip(self._regressions, xs, self._e, strict=True):
            regression.add_gram(x_m)
            regression.cross_product += e
        return v.rows

    def _fit_later_chunk(self, xs: list[Centred]) -> np.ndarray:
        """Solve for U, V and P in turn, adding the chunk to the sums in every iteration, and return V."""
        updates = [
            create_repeated_update(xs[m], self._e[m], self._p[m], self._regressions[m], self.gamma, m)
            for m in range(2)
        ]
        x = JointFeatures([update.x for update in updates], self.iterations * self.bits)
        u = [BasisMatrix(updates[m].to_coordinates(self._u[m]), self._utu[m]) for m in range(2)]
        v = self._solve_v(x, u, [update.p for update in updates])
        for _ in range(self.iterations):
            self._c = self._c + v.gram
            solver = RidgeSolver(self._c, self.gamma)
            u = [update.solve_basis(v, solver) for update in updates]  # U_m = E_m (C + γI)⁻¹
            v = self._solve_v(x, u, [update.p for update in updates])
            for update in updates:
                update.solve_projection(v)  # P_m = (G_m + γI)⁻¹ F_m

        for m, update in enumerate(updates):
            self._e[m], self._p[m] = update.commit_statistics()
        u = self._solve_u(self._c, self._e)
        self._h.apply_transform(self._solve_transfer(self._u, u))
        self._u, self._utu = [basis.coordinates for basis in u], [basis.gram for basis in u]
        return v.rows

    def _solve_u(self, c: np.ndarray, e: list[np.ndarray]) -> list[BasisMatrix]:
        """U_m = E_m (C + γI)⁻¹."""
        return [BasisMatrix(u, u.T @ u) for u in map(RidgeSolver(c, self.gamma).divide, e)]

    def _solve_v(
        self, x: JointFeatures | RotatedFeatures, u: list[BasisMatrix], p: list[np.ndarray]
    ) -> LatentVectors:
        """V = Σ_m X_m (λ_m U_m + μP_m) (Σ_m λ_m U_mᵀU_m + (2μ + γ)I)⁻¹."""
        lambdas = self._lambdas
        solver = RidgeSolver(lambdas[0] * u[0].gram + lambdas[1] * u[1].gram, 2 * self.mu + self.gamma)
        return x.project([solver.divide(lambdas[m] * u[m].coordinates + self.mu * p[m]) for m in range(2)])

    def _solve_transfer(self, previous_u: list[np.ndarray], u: list[BasisMatrix]) -> np.ndarray:
        """T = Σ_m λ_m² Ũ_mᵀU_m (Σ_m λ_m² U_mᵀU_m + γI)⁻¹, where Ũ is `previous_u`.

        HT expresses the old latent vectors in the new bases. The released code also squares the weights.
        """
        weights = np.square(self._lambdas)
        gram = np.add(*(weights[m] * u[m].gram for m in range(2)))
        right = np.add(*(weights[m] * (u[m].coordinates.T @ previous_u[m]) for m in range(2)))
        return ridge_solve(gram, self.gamma, right).T

    def _compute_stopping_criterion(
        self, xs: list[Centred], u: list[BasisMatrix], v: LatentVectors, p: list[np.ndarray]
    ) -> float:
        """Return the objective with unsquared norms. `p` must be the solution for `v`."""
        vv = v.gram.trace()
        terms = [(self.gamma, vv)]
        for m, xv in enumerate(v.cross_products):
            error = xs[m].squared_norm - 2 * np.vdot(u[m].coordinates, xv) + np.vdot(u[m].gram, v.gram)
            pp = np.vdot(p[m], p[m])
            terms += [
                (self._lambdas[m], error),
                (self.mu, vv - np.vdot(p[m], xv) - self.gamma * pp),
                (self.gamma, u[m].gram.trace()),
                (self.gamma, pp),
            ]
        return float(sum(weight * max(squared_norm, 0) ** 0.5 for weight, squared_norm in terms))

    def _hash_functions(self) -> list[HashFunction]:
        return [Linear(p, mean.value, self._h.mean) for p, mean in zip(self._p, self._means, strict=True)]

    def _database_codes(self, modality: int) -> np.ndarray:
        h = self._h.compute_rows()
        h -= self._h.mean
        return pack_bits(h)
