"""Database codes for multi-label data with many classes, which also preserve each label set's neighbours.

A least-squares fit spends a short code on the leading eigenvectors of the gain matrix, so label sets that
differ in rare classes collide. This codebook maximises the mean, over the query sets s with codes b_s, of

    log corr(r_st, b_s · c_t) + λ Σ_t p_st log q_st,   p_st ∝ w_t J_st⁴,   q_st ∝ w_t exp(β b_s · c_t).

The database sets t have weights w_t and codes c_t, J is the Jaccard index, and the relevance r is
[J > 0] + J² / 2. The first term orders the whole ranking. The second, as in stochastic neighbour embedding,
orders its top.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, to_dense
from oscmfh.methods.online.mesh.codebook import Block, Codebook, FrozenCodes, compute_weighted_moments
from oscmfh.methods.online.mesh.label_set_distribution import LabelSetDistribution
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.state import Schema, State

# With fewer classes, least squares is as good. With more, the support grows with the class count, and the
# dense sets × sets matrices become too expensive.
_CLASS_COUNTS = range(33, 1025)
# If more pairs of rows share a label, few sets have distinct neighbours, and least squares is better.
_MAX_RELEVANT_FRACTION = 0.7
_BLOCK_BITS = 128
# λ, and β times the number of bits.
_NEIGHBOR_WEIGHT, _SHARPNESS = 0.5, 6.0
_MIN_CORRELATION = 0.14
# Without J², a set that shares a class with all others would have constant relevance, which collapses codes.
_JACCARD_WEIGHT = 0.5
_FIT_STEPS, _MIN_FIT_STEPS, _ENCODING_STEPS = 60, 15, 5
# The RMS change of a relaxed code in one step, and the final growth per step, which drives it towards ±1.
_STEP_SIZE, _MAX_GROWTH = 0.25, 0.1
# The scales of initial relaxed codes: random ones, and those copied from the nearest label set.
_RANDOM_SCALE, _COPY_SCALE = 0.05, 0.7


class _Terms(NamedTuple):
    """The gradient of the correlation term for an item with code c and standardised relevance r.

    It is r · weights − (c − mean code) · coupling. `query_gradient` is that of the query codes.
    """

    weights: np.ndarray
    coupling: np.ndarray
    query_gradient: np.ndarray


class NeighborBlock(State):
    """Up to `_BLOCK_BITS` bits. `codes` and `query_codes` hold the ±1 codes of the support's label sets.

    For an item with gains g and code c, the gradient of the objective is
    g · query_weights + offset − c · coupling − exp(β c · query_codesᵀ) · repulsion.
    """

    saved_as = Schema(
        "mesh_neighbor_block",
        {name: name for name in ("codes", "query_codes", "query_weights", "offset", "coupling", "repulsion")},
    )

    def __init__(
        self,
        gains: np.ndarray,
        distribution: LabelSetDistribution,
        frozen: FrozenCodes,
        step_count: int,
        rng: np.random.Generator,
    ) -> None:
        """Optimise query and database codes jointly. `gains` is r beside J⁴, for sets × sets."""
        weights, bits = distribution.weights.astype(np.float32), frozen.codes.shape[1]
        relevance, neighbors = np.hsplit(gains, 2)
        means, totals = relevance @ weights, (neighbors @ weights)[:, None]
        stds = np.sqrt(np.maximum(relevance**2 @ weights - means**2, 0))[:, None] + 1e-3
        relevance, neighbors = (relevance - means[:, None]) / stds, neighbors / totals

        def compute_gradients(query_codes: np.ndarray, codes: np.ndarray) -> list[np.ndarray]:
            codes[frozen.indices] = frozen.codes
            return compute_objective_gradients(relevance, neighbors, weights, query_codes, codes)

        projection = distribution.sets @ rng.standard_normal((distribution.sets.shape[1], bits), np.float32)
        codes = _RANDOM_SCALE * (projection - weights @ projection)
        codes[frozen.indices] = frozen.codes
        self.query_codes, self.codes = _ascend_relaxed([codes.copy(), codes], compute_gradients, step_count)
        self.codes[frozen.indices] = frozen.codes

        terms = _compute_correlation_terms(relevance, self.query_codes, self.codes, weights)
        beta = _SHARPNESS / bits
        attraction = _NEIGHBOR_WEIGHT * beta * weights[:, None] * self.query_codes
        self.query_weights = np.vstack([terms.weights / stds, attraction / totals])
        self.coupling = terms.coupling
        self.offset = weights @ self.codes @ terms.coupling - means @ (terms.weights / stds)
        self.repulsion = attraction / (np.exp(beta * self.query_codes @ self.codes.T) @ weights)[:, None]

    def optimize_codes(self, gains: Features) -> np.ndarray:
        """Return ±1 codes for the rows of `gains`, initialised with the codes of the nearest label sets."""
        set_count, bits = self.codes.shape
        linear_terms = gains.astype(np.float32, copy=False) @ self.query_weights + self.offset
        scaled_queries = _SHARPNESS / bits * self.query_codes.T

        def compute_gradients(codes: np.ndarray) -> list[np.ndarray]:
            return [linear_terms - codes @ self.coupling - np.exp(codes @ scaled_queries) @ self.repulsion]

        initial_codes = _COPY_SCALE * self.codes[gains[:, set_count:].argmax(axis=1)]
        return _ascend_relaxed([initial_codes], compute_gradients, _ENCODING_STEPS)[0]


def compute_objective_gradients(
    relevance: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    query_codes: np.ndarray,
    codes: np.ndarray,
) -> list[np.ndarray]:
    """Return the gradients in `query_codes` and in `codes`, each row divided by its label set's weight.

    `relevance` is r_st with standardised rows, and `neighbors` is p_st / w_t.
    """
    terms, beta = (
        _compute_correlation_terms(relevance, query_codes, codes, weights),
        _SHARPNESS / codes.shape[1],
    )
    residuals = np.exp(beta * query_codes @ codes.T)
    residuals /= -(residuals @ weights)[:, None]
    residuals += neighbors
    scales = _NEIGHBOR_WEIGHT * beta * weights[:, None]
    correlation_gradient = relevance.T @ terms.weights - (codes - weights @ codes) @ terms.coupling
    return [
        terms.query_gradient + residuals @ (scales * codes),
        correlation_gradient + residuals.T @ (scales * query_codes),
    ]


def _compute_correlation_terms(
    relevance: np.ndarray, query_codes: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> _Terms:
    """Differentiate the log correlation of each row of the standardised `relevance` with its similarities."""
    weighted, covariance = compute_weighted_moments(codes, weights)
    cross_covariance, products = relevance @ weighted, query_codes @ covariance
    stds = np.sqrt(np.maximum(np.vecdot(products, query_codes)[:, None], 1e-9))
    correlations = (np.vecdot(cross_covariance, query_codes)[:, None] / stds).clip(min=_MIN_CORRELATION)
    scales = 1 / (correlations * stds)
    return _Terms(
        weights[:, None] * scales * query_codes,
        (weights[:, None] / stds**2 * query_codes).T @ query_codes,
        scales * cross_covariance - products / stds**2,
    )


def _ascend_relaxed(
    matrices: Sequence[np.ndarray], compute_gradients: Callable[..., list[np.ndarray]], step_count: int
) -> list[np.ndarray]:
    """Run normalised gradient ascent in place on codes in [−1, 1], and return their signs."""
    for step in range(1, step_count + 1):
        for codes, gradient in zip(matrices, compute_gradients(*matrices), strict=True):
            rms = np.sqrt(np.vecdot(gradient, gradient)[:, None] / codes.shape[1])
            codes += _STEP_SIZE / (rms + 1e-12) * gradient
            codes *= 1 + _MAX_GROWTH * step / step_count
            codes.clip(-1, 1, out=codes)
    return [compute_signs(codes, dtype=np.float32) for codes in matrices]


class NeighborCodebook(Codebook):
    """A `Codebook` of `NeighborBlock`s. A row of gains is r beside J⁴, for each set of the support."""

    saved_as = Schema("mesh_neighbor_codebook")

    def _fit_blocks(self, frozen: FrozenCodes, free_weight: float, rng: np.random.Generator) -> list[Block]:
        gains = self._compute_gains(self.distribution.sets)
        step_count = max(int(free_weight * _FIT_STEPS), _MIN_FIT_STEPS)
        return [
            NeighborBlock(gains, self.distribution, block, step_count, rng)
            for block in frozen.split_bits(_BLOCK_BITS)
        ]

    def _compute_gains(self, sets: sparse.csr_array) -> np.ndarray:
        jaccard = to_dense(self.distribution.compute_jaccard(sets))
        return self._combine_overlaps((jaccard > 0).astype(np.float32), jaccard)

    def _combine_overlaps(self, relevance: np.ndarray, jaccard: np.ndarray) -> np.ndarray:
        squares = np.square(jaccard)
        return np.hstack([relevance * (1 + _JACCARD_WEIGHT * squares), relevance * squares * squares])


def select_codebook_class(distribution: LabelSetDistribution) -> type[Codebook]:
    """Return `NeighborCodebook` for sparse multi-label data with many classes, and otherwise `Codebook`."""
    if not (distribution.is_multi_label and distribution.sets.shape[1] in _CLASS_COUNTS):
        return Codebook
    is_relevant = distribution.compute_jaccard(distribution.sets) > 0
    relevant_fraction = distribution.weights @ is_relevant @ distribution.weights
    return NeighborCodebook if relevant_fraction < _MAX_RELEVANT_FRACTION else Codebook
