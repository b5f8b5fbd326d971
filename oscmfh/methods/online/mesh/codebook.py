"""Database codes for label sets or class probabilities, learned from the label set distribution alone.

Each label set of the distribution's support acts as a query, with a gain for every other set. The gain matrix
is factorised into binary query codes and binary database codes, so that Hamming similarity approximates gain.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks, to_compact
from oscmfh.methods.online.mesh.label_set_distribution import LabelSetDistribution
from oscmfh.methods.online.mesh.row_hashing import find_unique_sets
from oscmfh.methods.parts.discrete import compute_signs, sweep_bits
from oscmfh.methods.state import Schema, State
from oscmfh.retrieval.codes import pack_bits

# Long codes consist of independently fitted blocks, because the cost of a block is quadratic in its length.
_BLOCK_BITS = 64
_MAX_SWEEPS = 20
# The gain is [J > 0], which mAP measures, plus a weight times J² for NDCG. J is the Jaccard index. The weight
# is interpolated between these code lengths, because a long code resolves the top of the ranking with less.
_JACCARD_WEIGHTS = {16: 4.5, 64: 2.5}
# Annealing: decreasing noise lets the bits escape local minima. Short codes benefit most.
_INITIAL_NOISE = 0.6
_ITERATIONS_TIMES_BITS, _MIN_ITERATIONS = 1600, 12
_BLOCK_ROWS = 256
# A query's weight is divided by the fraction of its gains' variance that the codes explain, down to this
# fraction. Otherwise the frequent classes would occupy all bits of a short code.
_MIN_EXPLAINED_VARIANCE = 0.02
# Expected gains shrink towards their mean but a binary code cannot, so their deviations are amplified. Only a
# small factor keeps uncertain rows comparable to the labelled rows of the same database, and on single-label
# data only the factor 1 does.
MIXED_AMPLIFICATION, ENCODED_AMPLIFICATION = 1.15, 1.6


class FrozenCodes(NamedTuple):
    """The ±1 `codes` that the label sets at `indices` of a distribution must retain."""

    indices: np.ndarray
    codes: np.ndarray

    def split_bits(self, max_bits: int) -> list[FrozenCodes]:
        """Split the codes into blocks of about equal length, each of at most `max_bits` bits."""
        block_count = -(-self.codes.shape[1] // max_bits)
        return [FrozenCodes(self.indices, codes) for codes in np.array_split(self.codes, block_count, axis=1)]


class Block(Protocol):
    """Independently fitted bits of a codebook. `codes` holds the ±1 codes of the support's label sets."""

    codes: np.ndarray

    def optimize_codes(self, gains: Features) -> np.ndarray: ...


def compute_weighted_moments(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(W, covariance of rows)` under the probabilities `weights`. x · W is cov(x, rows)."""
    centred = rows - weights @ rows
    weighted = centred * weights[:, None]
    return weighted, weighted.T @ centred


class CodebookBlock(State):
    """Up to `_BLOCK_BITS` bits of the code. `codes` holds the ±1 database codes of the support's label sets.

    An item with gains g for the query sets gets the bits c that minimise
    cᵀ · coupling · c − 2cᵀ(g · query_weights + offset). This is the squared difference between its Hamming
    similarities and its gains, where each query's gains are standardised over the database.
    """

    saved_as = Schema(
        "mesh_block",
        {"codes": "codes", "queries": "query_weights", "offset": "offset", "coupling": "coupling"},
    )

    def __init__(
        self,
        gains: Features,
        distribution: LabelSetDistribution,
        frozen: FrozenCodes,
        iteration_count: int,
        rng: np.random.Generator,
    ) -> None:
        """Alternately optimise query and database codes for `gains`, a float32 matrix of sets × sets."""
        # On single-label data, annealing and reweighting degrade the order of the classes after the first.
        initial_noise, min_explained_variance = (
            (_INITIAL_NOISE, _MIN_EXPLAINED_VARIANCE) if distribution.is_multi_label else (0, 1)
        )
        weights = distribution.weights
        bits, means = frozen.codes.shape[1], gains @ weights
        stds = np.sqrt(np.maximum((gains * gains) @ weights - means**2, 0))[:, None] + 1e-3
        projection = np.sqrt(weights)[:, None] * rng.standard_normal((len(weights), bits)) / stds
        self.codes = compute_signs(gains @ projection - means @ projection)
        self.codes[frozen.indices] = frozen.codes
        query_codes = compute_signs(gains @ compute_weighted_moments(self.codes, weights)[0])
        for noise in np.linspace(initial_noise, 0, iteration_count):
            weighted, covariance = compute_weighted_moments(self.codes, weights)
            cross_covariance = gains @ weighted.astype(np.float32) / stds
            linear_terms = cross_covariance / _fit_query_scales(query_codes, cross_covariance, covariance)
            flip_count = _sweep_with_noise(query_codes, linear_terms, covariance, noise, rng)

            scaled_queries = query_codes * _fit_query_scales(query_codes, cross_covariance, covariance)
            explained_variances = np.einsum("ij,ij->i", scaled_queries, cross_covariance)
            importances = (weights / explained_variances.clip(min=min_explained_variance))[:, None]
            self.coupling = (scaled_queries * importances).T @ scaled_queries
            self.query_weights = scaled_queries * (importances / stds)
            self.offset = self.coupling @ (weights @ self.codes) - means @ self.query_weights
            linear_terms = gains @ self.query_weights.astype(np.float32) + self.offset
            flip_count += _sweep_with_noise(self.codes, linear_terms, self.coupling, noise, rng)
            self.codes[frozen.indices] = frozen.codes
            if not (flip_count or noise):
                break

    def optimize_codes(self, gains: Features) -> np.ndarray:
        """Return ±1 codes for the rows of `gains`, initialised with the codes of the nearest label sets."""
        codes: np.ndarray = self.codes[gains.argmax(axis=1)]
        sweep_bits(codes, gains @ self.query_weights + self.offset, self.coupling, _MAX_SWEEPS)
        return codes


def _fit_query_scales(codes: np.ndarray, cross_covariance: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return each query's least-squares factor from Hamming similarities to gains, as a column vector."""
    variances = np.einsum("ij,ij->i", codes @ covariance, codes)
    scales: np.ndarray = np.einsum("ij,ij->i", codes, cross_covariance) / (variances + 1e-9)
    return scales.clip(min=1e-6).reshape(-1, 1)


def _sweep_with_noise(
    codes: np.ndarray, linear_terms: np.ndarray, coupling: np.ndarray, noise: float, rng: np.random.Generator
) -> int:
    """Run two coordinate descent sweeps on `codes` with perturbed linear terms. Return the flip count."""
    if noise:
        linear_terms = linear_terms + rng.uniform(-noise, noise, codes.shape) * coupling.diagonal()
    return sweep_bits(codes, linear_terms, coupling, 2)


class Codebook(State):
    """Encodes labels or class probabilities, over the classes of `distribution`, as database codes."""

    saved_as = Schema(
        "mesh_codebook",
        {"census": "distribution", "bits": "bits", "blocks": "blocks", "jaccard_weight": "jaccard_weight"},
        version=2,
    )

    def __init__(
        self, distribution: LabelSetDistribution, bits: int, seed: int, frozen: FrozenCodes | None = None
    ) -> None:
        self.distribution, self.bits = distribution, bits
        self.jaccard_weight = float(np.interp(bits, list(_JACCARD_WEIGHTS), list(_JACCARD_WEIGHTS.values())))
        frozen = frozen or FrozenCodes(np.zeros(0, int), np.zeros((0, bits)))
        free_weight = 1 - distribution.weights[frozen.indices].sum()
        self.blocks = self._fit_blocks(frozen, free_weight, np.random.default_rng([seed, 2]))

    def encode(self, scores: Features, amplification: float | None = None) -> np.ndarray:
        """Return packed codes for rows of 0/1 labels or of class probabilities."""
        if amplification is None:
            amplification = MIXED_AMPLIFICATION if self.distribution.is_multi_label else 1.0
        is_binary = (scores != 0).sum(axis=1) == (scores == 1).sum(axis=1)
        codes = np.empty((scores.shape[0], (self.bits + 7) // 8), np.uint8)
        sets, set_indices = find_unique_sets(sparse.csr_array(scores[is_binary] != 0))
        codes[is_binary] = self.encode_sets(sets).take(set_indices, axis=0)
        codes[~is_binary] = self._encode_in_batches(
            partial(self._compute_expected_gains, amplification=amplification), scores[~is_binary]
        )
        return codes

    def encode_sets(self, sets: sparse.csr_array) -> np.ndarray:
        """Return packed codes for rows of 0/1 labels, without deduplicating them."""
        return self._encode_in_batches(self._compute_gains, sets)

    def _fit_blocks(self, frozen: FrozenCodes, free_weight: float, rng: np.random.Generator) -> list[Block]:
        """Fit the codes. `free_weight` is the total weight of the label sets that are not frozen."""
        gains = self._compute_gains(self.distribution.sets)
        iteration_count = max(
            int(free_weight * _ITERATIONS_TIMES_BITS) // max(self.bits, 16), _MIN_ITERATIONS
        )
        return [
            CodebookBlock(gains, self.distribution, block, iteration_count, rng)
            for block in frozen.split_bits(_BLOCK_BITS)
        ]

    def _encode_in_batches(self, compute_gains: Callable[[Features], Features], rows: Features) -> np.ndarray:
        codes = np.empty((rows.shape[0], (self.bits + 7) // 8), np.uint8)
        for batch in iter_row_blocks(len(codes), _BLOCK_ROWS):
            gains = compute_gains(rows[batch])
            codes[batch] = pack_bits(np.hstack([block.optimize_codes(gains) for block in self.blocks]))
        return codes

    def _compute_gains(self, sets: sparse.csr_array) -> Features:
        gains = self.distribution.compute_jaccard(sets)
        gains.data = 1 + self.jaccard_weight * gains.data**2
        return to_compact(gains)

    def _combine_overlaps(self, relevance: np.ndarray, jaccard: np.ndarray) -> np.ndarray:
        return np.asarray(relevance * (1 + self.jaccard_weight * jaccard**2))

    def _compute_expected_gains(self, probabilities: Features, amplification: float) -> np.ndarray:
        relevance, jaccard = self.distribution.estimate_overlaps(probabilities)
        gains = self._combine_overlaps(relevance.T, jaccard.T)
        return np.asarray(self._mean_gains + amplification * (gains - self._mean_gains))

    @cached_property
    def _mean_gains(self) -> np.ndarray:
        return np.asarray(self.distribution.weights @ self._compute_gains(self.distribution.sets))
