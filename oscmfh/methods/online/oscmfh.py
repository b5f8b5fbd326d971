"""OSCMFH: online supervised collective matrix factorisation hashing (Algorithm 1).

Samples are columns here, as in the paper, and X_i is centred. V_u is the shared representation, V_xi is
specific to modality i, and W maps V_x1 to V_x2. Each V is ZL for its own Z. A round minimises (Eq 5)

    Σ_i λ_i (‖X_i − U_ui V_u‖² + ‖X_i − U_xi V_xi‖²) + μ‖V_x2 − WV_x1‖² + γ(Σ‖U‖² + Σ‖V‖² + ‖W‖²).
"""

# The objective is over all chunks, with only the current chunk's Z free. A tilde marks a value from previous
# rounds. Three exact simplifications make a round cheap: it needs only the chunk's moments S = XLᵀ, A = LLᵀ
# and XXᵀ; every Z stays in the span of its initial columns, so it is stored in coordinates of that span; and
# U enters the other updates only as UᵀU and UᵀS.

from functools import cached_property
from typing import NamedTuple

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import Features
from oscmfh.methods.arrays import add_with_padding, pad_with_zeros
from oscmfh.methods.base import About, Basis, HashFunction, LabelCoder, Linear
from oscmfh.methods.centring import RunningMean, get_zero_gram, recentre_gram
from oscmfh.methods.linalg import get_ridge_solver, ridge_solve
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.classes import LabelSets
from oscmfh.methods.parts.label_gram import (
    ClassOperator,
    LabelGram,
    compute_column_gram,
    compute_label_gram,
    invert_label_gram,
    resize_label_gram,
)
from oscmfh.methods.state import Schema, State
from oscmfh.retrieval.codes import pack_bits

# A direction of Z is null if its eigenvalue of C is at most this fraction of the largest.
RANK_TOLERANCE = 1e-10
# Until a model has seen this many labels, each round refits it to all rows so far.
WARMUP_LABEL_COUNT = 50


class Moments(NamedTuple):
    """The sufficient statistics of a chunk for the iterations of a round."""

    class_sums: list[np.ndarray]  # S for each modality
    label_gram: LabelGram  # A
    label_inverse: ClassOperator  # A⁺, because A is singular if the chunk has no row of some class


class Representation(State):
    """One representation V = ZL with its bases: V_u for both modalities, or V_x1 or V_x2 for one.

    `weights` gives λ_i for each modality that it reconstructs. The paper's Z is `span @ z`.
    """

    saved_as = Schema(
        "oscmfh_representation",
        {
            "weights": "weights",
            "span": "span",
            "label_map": "z",
            "old_label_map": "old_z",
            "gram": "c",
            "crosses": "e",
            "bases": "u",
        },
    )

    def __init__(self, size: int, weights: dict[int, float], feature_counts: tuple[int, ...]) -> None:
        self.weights = weights
        self.span = np.zeros((size, 0))
        self.z = np.zeros((0, 0))
        self.old_z = np.zeros((0, 0))  # Z̃, of the rows before the last chunk
        self.c = np.zeros((0, 0))  # C̃
        self.e = {i: np.zeros((feature_counts[i], 0)) for i in weights}  # Ẽ
        self.u = {i: np.zeros((feature_counts[i], 0)) for i in weights}

    def initialize_classes(self, new_classes: np.ndarray, rng: np.random.Generator) -> None:
        """Draw random columns of Z for `new_classes`, and extend the span to contain them."""
        samples = rng.random((len(self.span), len(new_classes)))
        rank = self.span.shape[1]
        self.span = np.hstack([self.span, np.linalg.qr(np.hstack([self.span, samples]))[0][:, rank:]])
        self.extend_matrices(self.z.shape[1])
        self.z[:, new_classes] = self.span.T @ samples

    def reinitialize_null_space(self, classes: np.ndarray, rng: np.random.Generator) -> None:
        """Add random values to the columns of Z for `classes`, in the null space of C.

        The centred class sums of single-label data are rank-deficient by one, so the first chunk leaves one
        direction null. Later rounds amplify its initial value, which would otherwise be rounding error.
        """
        values, vectors = np.linalg.eigh(self.c)
        null_space = vectors[:, values <= RANK_TOLERANCE * values.max(initial=0)]
        if null_space.size:
            # The initial distribution, centred: an offset common to all classes would be amplified too much.
            samples = self.span.T @ (rng.random((len(self.span), len(classes))) - 0.5)
            self.z[:, classes] += null_space @ (null_space.T @ samples)

    def extend_matrices(self, class_count: int) -> None:
        """Pad every matrix with zeros to the span's rank and to `class_count` classes."""
        rank = self.span.shape[1]
        self.z = pad_with_zeros(self.z, rank, class_count)
        self.old_z = pad_with_zeros(self.old_z, rank, class_count)
        self.c = pad_with_zeros(self.c, rank, rank)
        self.e, self.u = (
            {i: pad_with_zeros(m, len(m), rank) for i, m in matrices.items()} for matrices in (self.e, self.u)
        )

    def project(self, targets: dict[int, np.ndarray] | list[np.ndarray]) -> np.ndarray:
        """Return Σ λ_i U_iᵀ targets_i."""
        terms = [weight * self.u[i].T @ targets[i] for i, weight in self.weights.items()]
        total: np.ndarray = np.sum(terms, axis=0)
        return total

    def update_old_z(self, previous_u: dict[int, np.ndarray], gamma: float) -> None:
        """Z̃ ← (Σ λ_i U_iᵀU_i + γI)⁻¹ Σ λ_i U_iᵀŨ_i Z̃ (Eqs 37–39): the old rows in the new bases."""
        self.old_z = ridge_solve(self.project(self.u), gamma, self.project(previous_u) @ self.old_z)


class Factorization:
    """A representation's updates within one round. Each U_i is [Ẽ_i S_i] times a small matrix."""

    def __init__(self, v: Representation, moments: Moments, gamma: float) -> None:
        self.v, self.moments, self.gamma = v, moments, gamma
        self.columns = {i: np.hstack([v.e[i], moments.class_sums[i]]) for i in v.weights}
        self.utu = v.project(v.u)  # Σ λ_i U_iᵀU_i
        self.uts = v.project(moments.class_sums)  # Σ λ_i U_iᵀS_i
        self.coefficients: dict[int, np.ndarray] = {}
        self.fixed_terms = 0.0  # the terms of the objective that depend on U but not on this chunk's Z

    @cached_property
    def grams(self) -> dict[int, ClassOperator]:
        """[Ẽ_i S_i]ᵀ[Ẽ_i S_i] for each modality."""
        return {i: compute_column_gram(columns, self.v.z.shape[1]) for i, columns in self.columns.items()}

    def compute_c(self) -> np.ndarray:
        """C = C̃ + ZAZᵀ (Eqs 9, 12, 16, 19 and 23)."""
        z = self.v.z
        c: np.ndarray = self.v.c + z @ self.moments.label_gram @ z.T
        return c

    def solve_u(self) -> None:
        """U_i = E_i (C + γ/λ_i I)⁻¹, with E_i = Ẽ_i + S_i Zᵀ (Eqs 7, 8, 10, 11, 14, 15, 17 and 18)."""
        rank = len(self.v.z)
        c, e_coefficients = self.compute_c(), np.hstack([np.eye(rank), self.v.z])
        self.utu, self.uts, self.fixed_terms = np.zeros_like(self.utu), np.zeros_like(self.uts), 0.0
        for i, weight in self.v.weights.items():
            self.coefficients[i] = ridge_solve(c, self.gamma / weight, e_coefficients)
            u_columns = self.coefficients[i] @ self.grams[i]
            utu = u_columns @ self.coefficients[i].T
            self.utu += weight * utu
            self.uts += weight * u_columns[:, rank:]
            self.fixed_terms += self.gamma * utu.trace() - 2 * weight * u_columns[:, :rank].trace()

    def solve_z(self, coupling: np.ndarray | float = 0.0, linear_term: np.ndarray | None = None) -> None:
        """Z = (Σ λ_i U_iᵀU_i + coupling + γI)⁻¹ (Σ λ_i U_iᵀS_i + linear_term · A) A⁺.

        This is Eqs 25, 27 and 28. `coupling` and `linear_term` come from the μ term, which V_u lacks.
        """
        right = self.uts if linear_term is None else self.uts + linear_term @ self.moments.label_gram
        self.v.z = ridge_solve(self.utu + coupling, self.gamma, right @ self.moments.label_inverse)

    def compute_objective(self) -> float:
        """Return this representation's terms of Eq 5, minus the constant Σ λ_i ‖X_i‖²."""
        c = self.compute_c()
        fit = np.vdot(self.utu, c) - 2 * np.vdot(self.uts, self.v.z)
        return float(self.fixed_terms + fit + self.gamma * c.trace())

    def commit_statistics(self) -> None:
        """Compute U explicitly, and add the chunk to C̃ and Ẽ with the final Z."""
        v = self.v
        v.c = self.compute_c()
        v.u = {i: columns @ self.coefficients[i].T for i, columns in self.columns.items()}
        v.e = {i: e + self.moments.class_sums[i] @ v.z.T for i, e in v.e.items()}


class OSCMFH(LabelCoder):
    """Online supervised collective matrix factorisation hashing.

    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(3, size=90)
    >>> image, text = (np.eye(3, size)[labels] + rng.normal(0, 0.1, (90, size)) for size in (8, 5))
    >>> model = OSCMFH(bits=32, seed=0).partial_fit(image, text, labels)
    >>> model.encode(text[:2], "text").shape, model.database_codes().shape
    ((2, 4), (90, 4))
    """

    about = About(
        "OSCMFH",
        "Shu, Li, Yu, Zhang, Yu and Wu, Online supervised collective matrix factorization hashing for "
        "cross-modal retrieval, Applied Intelligence, 2022",
        Basis.EQUATIONS,
        departures=(
            "Queries are centred; the release does not centre them.",
            "The running totals are updated once per round; the release adds to them in every iteration.",
            "Eqs 37–39 weigh by λ, as printed; the release squares the weights.",
            "Codes are the sign of V, as printed; the release thresholds at the mean of V.",
            "(LLᵀ)⁻¹ is a pseudo-inverse, since a chunk often has no row of some class.",
            "Eqs 37–39 assume one Z for all old rows, so the last two are first pooled by least squares.",
            "A class that first appears after round 1 is initialised with a random column of Z, like the "
            "others. Otherwise it could never leave the subspace of the first chunk's classes.",
            "A direction of Z that earlier rounds left null is reinitialised at random. Otherwise it is "
            "amplified from rounding error, and the scores on single-label data depend on the machine.",
            "Until 50 labels have been seen, each round refits to all the rows so far (but not in "
            "OSCMFH-U). A factorisation of very few rows would degrade every later one.",
        ),
    )
    takes_sparse = True
    gram_copies = 3
    code_copies = 1
    saved_as = Schema(
        "oscmfh",
        {
            "representations": "_representations",
            "coupling": "_w",
            "coupling_cross": "_f",
            "means": "_means",
            "grams": "_grams",
            "class_sums": "_class_sums",
            "targets": "_targets",
            "energy": "_squared_norm",
            "old_label_gram": "_old_label_gram",
            "last_label_gram": "_last_label_gram",
            "label_sets": "_label_sets",
            "runs": "_segments",
        },
        cache={"predictors": "_predictors"},
    )

    lambda_: float = parameter(0.1, "λ: weight of the image; the text has 1 − λ", gt=0, lt=1)
    mu: float = parameter(0.01, "μ: couples the two modality-specific representations", gt=0)
    gamma: float = parameter(0.01, "γ: ridge", gt=0)
    iterations: int = parameter(40, "maximum iterations per round", ge=1)
    tolerance: float = parameter(1e-4, "stop when the objective changes by less than this fraction", ge=0)
    specific: bool = parameter(True, "keep the modality-specific terms; false is OSCMFH-S")
    update_old: bool = parameter(True, "refresh old rows' codes each round; false is OSCMFH-U")

    @property
    def refreshes_codes(self) -> bool:
        return self.update_old

    def _start(self, chunk: Chunk) -> None:
        self._means = [RunningMean(feature_count) for feature_count in self.widths_]
        self._grams = [get_zero_gram(feature_count) for feature_count in self.widths_]  # D_i
        self._class_sums = [np.zeros((feature_count, 0)) for feature_count in self.widths_]
        self._squared_norm = 0.0  # Σ λ_i ‖X_i‖² over all rows
        self._label_sets = LabelSets()
        self._predictors: list[Linear] = []
        self._reset_factorization()

    def _reset_factorization(self) -> None:
        """Create the representations: V_u and then, with the specific terms, V_x1 and V_x2."""
        weights = {0: self.lambda_, 1: 1 - self.lambda_}
        shared_bits = 3 * self.bits // 4 if self.specific else self.bits
        self._representations = [Representation(shared_bits, weights, self.widths_)]
        if self.specific:
            self._representations += [
                Representation(self.bits - shared_bits, {i: weights[i]}, self.widths_) for i in weights
            ]
        self._w = np.zeros((0, 0))
        self._f = np.zeros((0, 0))  # F̃ of Eq 22
        # F_i of Eqs 42 and 45, for each of the representations that form the code.
        self._targets = [
            [np.zeros((feature_count, 0)) for _ in self._code_representations]
            for feature_count in self.widths_
        ]
        self._old_label_gram: LabelGram = np.zeros((0, 0))
        self._last_label_gram: LabelGram = np.zeros((0, 0))
        # Consecutive rows with a common Z, as (end row, Z in the coordinates of the span at that time).
        self._segments: list[tuple[int, list[np.ndarray]]] = []

    @property
    def _code_representations(self) -> list[Representation]:
        """The representations that form the code: V_u and V_x2 (Eq 2)."""
        if not self.specific:
            return self._representations
        shared, _, text = self._representations
        return [shared, text]

    @property
    def _label_gram(self) -> LabelGram:
        """LLᵀ of all the rounds so far."""
        return self._old_label_gram + self._last_label_gram

    def _learn(self, chunk: Chunk) -> None:
        if self.rounds_ and self.update_old and self._label_gram.trace() < WARMUP_LABEL_COUNT:
            class_sums, label_gram = self._add_chunk_and_recentre(chunk)
            self._reset_factorization()
        else:
            class_sums, label_gram = self._add_chunk(chunk)
        moments = Moments(class_sums, label_gram, invert_label_gram(label_gram))
        self._pool_old_z(moments.label_gram)
        self._initialize_z(moments)
        previous_u = [v.u for v in self._representations]
        self._minimize_objective(moments)

        old_row_count = self._segments[-1][0] if self._segments else 0
        if self.update_old and old_row_count:
            for v, u in zip(self._representations, previous_u, strict=True):
                v.update_old_z(u, self.gamma)
            self._segments = [(old_row_count, [v.old_z for v in self._code_representations])]
        self._segments.append((self._means[0].count, [v.z.copy() for v in self._code_representations]))
        self._label_sets.append(chunk.pairs.labels)
        for targets, sums in zip(self._targets, moments.class_sums, strict=True):
            for index, v in enumerate(self._code_representations):
                targets[index] = add_with_padding(targets[index], sums @ v.z.T)

    def _add_chunk(self, chunk: Chunk) -> tuple[list[np.ndarray], LabelGram]:
        """Add `chunk` to the feature statistics, and return its S_i and A."""
        xs = [mean.update_and_centre(view) for mean, view in zip(self._means, chunk.views, strict=True)]
        for i, x in enumerate(xs):
            self._grams[i] = x.accumulate_gram(self._grams[i])  # Eqs 43 and 46
            self._squared_norm += self._representations[0].weights[i] * x.squared_norm
            self._class_sums[i] = add_with_padding(self._class_sums[i], x.class_sums)
        return [x.class_sums for x in xs], compute_label_gram(chunk)

    def _add_chunk_and_recentre(self, chunk: Chunk) -> tuple[list[np.ndarray], LabelGram]:
        """Add `chunk`, recentre the previous rows by the new mean, and return the S_i and A of all rows."""
        old_row_count, old_means = self._means[0].count, [mean.value for mean in self._means]
        old_label_gram = resize_label_gram(self._label_gram, chunk.classes)
        _, label_gram = self._add_chunk(chunk)
        for i, (old_mean, mean) in enumerate(zip(old_means, self._means, strict=True)):
            shift = old_mean - mean.value
            self._class_sums[i] = self._class_sums[i] + np.outer(shift, old_label_gram.diagonal())
            self._grams[i] = recentre_gram(self._grams[i], old_row_count, shift)
            self._squared_norm += self._representations[0].weights[i] * old_row_count * float(shift @ shift)
        return list(self._class_sums), old_label_gram + label_gram

    def _pool_old_z(self, label_gram: LabelGram) -> None:
        """Z̃ ← (Z̃Ã + ZA)(Ã + A)⁺: the least-squares Z̃ of the old rows together with the previous chunk."""
        class_count = label_gram.shape[0]
        old, last = (resize_label_gram(a, class_count) for a in (self._old_label_gram, self._last_label_gram))
        inverse = invert_label_gram(old + last)
        for v in self._representations:
            v.extend_matrices(class_count)
            v.old_z = (v.old_z @ old + v.z @ last) @ inverse
        self._old_label_gram, self._last_label_gram = old + last, label_gram

    def _initialize_z(self, moments: Moments) -> None:
        """Initialise Z from the previous round's bases for known classes, and at random for new ones."""
        if len(self._representations[0].z):
            self._solve_z([Factorization(v, moments, self.gamma) for v in self._representations])
        is_present, is_known = moments.label_gram.diagonal() > 0, self._old_label_gram.diagonal() > 0
        new, known = np.flatnonzero(is_present & ~is_known), np.flatnonzero(is_present & is_known)
        for v in self._representations:
            v.reinitialize_null_space(known, self._rng)
            if len(new):
                v.initialize_classes(new, self._rng)
        if self.specific:
            _, image, text = self._representations
            self._f = pad_with_zeros(self._f, len(text.z), len(image.z))

    def _minimize_objective(self, moments: Moments) -> None:
        """Solve for every U, then W, then every Z, in turn, until Eq 5 converges."""
        factorizations = [Factorization(v, moments, self.gamma) for v in self._representations]
        self.objective_ = []
        for _ in range(self.iterations):
            for factorization in factorizations:
                factorization.solve_u()
            if self.specific:
                self._solve_w(factorizations[1].compute_c(), moments)
            self._solve_z(factorizations)
            self.objective_.append(self._compute_objective(factorizations, moments))
            if len(self.objective_) > 1:
                previous, current = self.objective_[-2:]
                if abs(previous - current) < self.tolerance * abs(previous):
                    break
        if self.specific:
            self._f = self._compute_f(moments)
        for factorization in factorizations:
            factorization.commit_statistics()

    def _solve_w(self, image_c: np.ndarray, moments: Moments) -> None:
        """W = F (C_x1 + γ/μ I)⁻¹ (Eq 21)."""
        self._w = ridge_solve(image_c, self.gamma / self.mu, self._compute_f(moments).T).T

    def _compute_f(self, moments: Moments) -> np.ndarray:
        """F = F̃ + Z_x2 A Z_x1ᵀ (Eq 22)."""
        _, image, text = self._representations
        f: np.ndarray = self._f + text.z @ moments.label_gram @ image.z.T
        return f

    def _solve_z(self, factorizations: list[Factorization]) -> None:
        """Solve for Z_u, Z_x1 and Z_x2 in turn."""
        factorizations[0].solve_z()  # Eq 25
        if self.specific:
            image, text, w = factorizations[1], factorizations[2], self._w
            image.solve_z(self.mu * w.T @ w, self.mu * w.T @ text.v.z)  # Eq 27
            text.solve_z(self.mu * np.eye(len(w)), self.mu * w @ image.v.z)  # Eq 28

    def _compute_objective(self, factorizations: list[Factorization], moments: Moments) -> float:
        """Return the value of Eq 5 over all chunks."""
        total = self._squared_norm + sum(map(Factorization.compute_objective, factorizations))
        if self.specific:
            w = self._w
            coupling_error = (
                factorizations[2].compute_c().trace()
                - 2 * np.vdot(w, self._compute_f(moments))
                + np.vdot(w @ factorizations[1].compute_c(), w)
            )
            total += self._squared_norm + self.mu * coupling_error + self.gamma * np.vdot(w, w)
        return float(total)

    def _convert_to_bits(self, blocks: list[np.ndarray]) -> np.ndarray:
        """Convert one matrix per code representation from span coordinates to one column per bit."""
        pairs = zip(blocks, self._code_representations, strict=True)
        return np.hstack([block @ v.span.T[: block.shape[1]] for block, v in pairs])

    def _hash_functions(self) -> list[HashFunction]:
        """P_i = F_i (D_i + γI)⁻¹ (Eqs 41 and 44). The same inverse gives a regression onto the labels."""
        functions: list[HashFunction] = []
        self._predictors = []
        frequencies = self._label_gram.diagonal() / self._means[0].count
        for gram, targets, sums, mean in zip(
            self._grams, self._targets, self._class_sums, self._means, strict=True
        ):
            solver = get_ridge_solver(gram, self.gamma)
            functions.append(Linear(self._convert_to_bits([solver.solve(f) for f in targets]), mean.value))
            self._predictors.append(Linear(solver.solve(sums), mean.value, -frequencies))
        return functions

    def _database_codes(self, modality: int) -> np.ndarray:
        codes, start = [], 0
        for end, z_blocks in self._segments:
            class_codes = self._convert_to_bits([z.T for z in z_blocks])
            codes.append(self._label_sets.compute_codes(class_codes, slice(start, end)))
            start = end
        return np.vstack(codes)

    def class_scores(self, features: Features, modality: int) -> np.ndarray:
        self.hash_functions()
        return self._predictors[modality](features)

    def codes_of_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return sgn(Z · scores), with the pooled Z̃ that the next round would give all rows so far."""
        old, last = self._old_label_gram, self._last_label_gram
        inverse = invert_label_gram(old + last)
        pooled = [inverse @ (old @ v.old_z.T + last @ v.z.T) for v in self._code_representations]
        return pack_bits(scores @ self._convert_to_bits(pooled))
