"""GSFH, assumed to be GSPH: generalised semantic preserving hashing. Rows are samples.

Stage 1 finds codes H_t = sgn(A_t) by minimising ‖r S − A_1 A_2ᵀ‖² over A_t in [−1, 1], where S = L Lᵀ and
the rows of L have unit norm. Stage 2 fits them by kernel logistic regression, and fuses the two predictions.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import eigsh

from oscmfh.data.chunk import Chunk
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.kernel_logistic import KernelLogisticRegression
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs, draw_random_signs
from oscmfh.methods.parts.kernel import draw_anchors
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import group_labels, pack_bits

_MIN_ITERATIONS = 5
# From this matrix order on, Lanczos iteration is faster than a dense eigensolver.
_MIN_LANCZOS_ORDER = 256


class GSFH(BatchMethod):
    """Generalised semantic preserving hashing, which the DSMFH poster's GSFH is assumed to be."""

    about = About(
        "GSFH (as GSPH)",
        "Mandal, Chaudhury and Biswas, Generalized semantic preserving hashing for n-label cross-modal "
        "retrieval, CVPR 2017",
        Basis.CODE,
        departures=(
            "That the DSMFH poster's GSFH is GSPH is our inference: the poster gives only the acronym.",
            "It has the release's matrix updates, kernel logistic regression and random anchors, and none of "
            "its other options.",
            "The similarity matrix is never formed, so it trains on all rows; the release takes 5,000 of "
            "NUS-WIDE's.",
            "Above 5,000 rows, small groups of rows with equal labels start from the same random code, so "
            "that each group is updated once; the release draws a code for every row.",
            "The logistic regression takes a fixed number of accelerated steps; the release uses L-BFGS.",
            "A bit's fraction of +1 is clipped to (0, 1); the release's guard can leave an infinite weight.",
            "The repeated products over all rows are in float32; the solves are in float64.",
        ),
    )
    takes_sparse = True
    gram_copies = 1
    code_copies = 3
    saved_as = Schema("gsfh")

    anchors: int = parameter(
        500, "m: training rows drawn as anchors, or all if fewer; the release uses 50 for Wiki", ge=1
    )
    penalty: float = parameter(0.01, "C: weight of the logistic regression's penalty", gt=0)
    iterations: int = parameter(99, "maximum iterations for the codes", ge=1)
    tolerance: float = parameter(1e-6, "stop when the relative decrease of the error is at most this", ge=0)
    steps: int = parameter(10, "steps of the logistic regression", ge=1)
    groups: int = parameter(
        5000, "up to ⌈rows / groups⌉ rows with equal labels share their initial random code", ge=1
    )

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add the float32 kernel features, the anchors, and the matrices of shape (anchors, anchors)."""
        anchor_count = min(self.anchors, rows)
        kernel_bytes = 8 * anchor_count * (rows + 5 * anchor_count + 2 * sum(widths))
        return super().memory_needed(widths, rows) + kernel_bytes

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        anchor_rows = draw_anchors(rng, chunk.count, self.anchors)
        codes, errors = self._solve_codes(chunk.pairs.labels, rng)
        regressions = shared(
            ("gsfh regressions", anchor_rows.tobytes(), self.penalty),
            lambda: [KernelLogisticRegression(view, anchor_rows, self.penalty) for view in chunk.views],
        )
        functions, fused_scores = [], np.zeros((chunk.count, self.bits))
        for regression, bits in zip(regressions, codes, strict=True):
            function, probabilities = regression.fit(bits, self.steps)
            functions.append(function)
            fused_scores += _compute_fusion_scores(probabilities, bits)
        return Trained(functions, [pack_bits(fused_scores)], errors)

    def _solve_codes(
        self, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], list[float]]:
        """Run stage 1, and return [H_1, H_2] and the similarity error after each iteration."""
        first_rows, group_ids, sizes = _group_rows(labels, math.ceil(len(labels) / self.groups))
        # With each group's row scaled by √size, a product over the groups equals the product over all rows.
        scales = np.sqrt(sizes, dtype=np.float32)[:, None]
        scaled_labels = scales * normalize_rows(labels[first_rows])
        image, text = (
            RelaxedCodes(draw_random_signs(rng, len(sizes), self.bits), scaled_labels, scales)
            for _ in range(2)
        )
        label_gram, errors = scaled_labels.T @ scaled_labels, []
        for iteration in range(1, self.iterations + 1):
            image.update(text)
            text.update(image)
            errors.append(_compute_similarity_error(label_gram, image, text))
            if iteration >= _MIN_ITERATIONS and errors[-2] - errors[-1] <= self.tolerance * errors[-1]:
                break
        return [(codes.a >= 0)[group_ids] for codes in (image, text)], errors


class RelaxedCodes:
    """One modality's A in [−1, 1]. Each row of A and L is multiplied by its element of `scales`.

    A is stored in float32, since only its signs are used in the end.
    """

    def __init__(self, initial_signs: np.ndarray, labels: np.ndarray, scales: np.ndarray) -> None:
        self.a = (initial_signs * scales).astype(np.float32)
        self._labels, self._float32_labels, self._scales = labels, labels.astype(np.float32), scales

    def update(self, other: RelaxedCodes) -> None:
        """Take the projected gradient step A ← clip(A − (A OᵀO − r L LᵀO) / ν), where ν = ‖O‖₂²."""
        o, labels = other.a, self._float32_labels
        gram, r = o.T @ o, o.shape[1]
        nu = compute_largest_eigenvalue(gram.astype(np.float64)) or 1.0
        self.a -= self.a @ (gram / nu)
        self.a += labels @ (labels.T @ o * (r / nu))
        np.maximum(np.minimum(self.a, self._scales, out=self.a), -self._scales, out=self.a)

    def compute_sign_products(self) -> tuple[np.ndarray, np.ndarray]:
        """Return LᵀH and HᵀH as float64, for H = sgn(A)."""
        h = compute_signs(self.a, zero=1, dtype=np.float32)
        h *= self._scales
        return self._labels.T @ h, (h.T @ h).astype(np.float64)


def _group_rows(labels: np.ndarray, max_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group up to `max_size` rows with equal labels. Return the first rows, the group ids and the sizes."""
    _, set_ids = group_labels(labels)
    # In the order of the label sets, this sum increases at each new set and after every `max_size` rows.
    keys = set_ids + np.argsort(np.argsort(set_ids, kind="stable")) // max_size
    _, first_rows, key_ids = np.unique(keys, return_index=True, return_inverse=True)
    return np.unique(first_rows[key_ids], return_inverse=True, return_counts=True)


def _compute_similarity_error(label_gram: np.ndarray, image: RelaxedCodes, text: RelaxedCodes) -> float:
    """Return ‖S − H_1 H_2ᵀ / r‖."""
    (lh_1, hh_1), (lh_2, hh_2) = image.compute_sign_products(), text.compute_sign_products()
    r = len(hh_1)
    squared_error = np.vdot(label_gram, label_gram) - 2 * np.vdot(lh_1, lh_2) / r + np.vdot(hh_1, hh_2) / r**2
    return float(max(0.0, squared_error) ** 0.5)


def _compute_fusion_scores(probabilities: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return p/π − (1 − p)/(1 − π), one modality's term of the fused code. π is the bit's fraction of +1."""
    min_prior = 1 / max(len(bits), 2)
    prior = bits.mean(axis=0).clip(min_prior, 1 - min_prior)
    scores: np.ndarray = probabilities - prior
    scores /= prior * (1 - prior)
    return scores


def compute_largest_eigenvalue(gram: np.ndarray) -> float:
    """Return the largest eigenvalue of a symmetric matrix."""
    order = len(gram)
    if order < _MIN_LANCZOS_ORDER:
        return float(linalg.eigvalsh(gram, subset_by_index=(order - 1, order - 1), check_finite=False)[0])
    # A fixed initial vector makes it reproducible, and an irregular one is orthogonal to no code.
    return float(eigsh(gram, k=1, which="LA", v0=np.cos(np.arange(order)), return_eigenvectors=False)[0])
