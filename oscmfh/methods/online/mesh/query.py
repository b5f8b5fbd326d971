"""The hash function: it optimises a query's code for the expected ranking under its class probabilities."""

from functools import cached_property

import numpy as np

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.base import HashFunction
from oscmfh.methods.linalg import add_ridge, ridge_solve
from oscmfh.methods.online.mesh.codebook import Codebook, compute_weighted_moments
from oscmfh.methods.online.mesh.label_set_distribution import CACHED_BLOCK_ROWS
from oscmfh.methods.online.mesh.predictor import Predictor
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.sharing import memoize_for_rows
from oscmfh.methods.state import Schema, State
from oscmfh.utils.jit import compiled

# The weight of the top of the ranking in a query's target, relative to that of the whole ranking, is
# √(classes / bits). For multi-label data the class count is clipped to this range, and for single-label data
# the weight is at least 1.
_CLASS_COUNT_RANGE = (36, 100)
_MIN_PROBABILITY = 1e-5
_MIN_IMPROVEMENT = 1e-6


class BlockOptimizer:
    """Optimises a query's bits for one codebook block, whose label sets have `codes` and `weights`.

    The objective is the correlation, over the database, of Hamming similarity with the query's target.
    """

    def __init__(self, codes: np.ndarray, weights: np.ndarray, max_sweeps: int) -> None:
        self.max_sweeps = max_sweeps
        self.weighted_codes, covariance = compute_weighted_moments(codes, weights)
        bits = len(covariance)
        self.covariance = add_ridge(covariance, 1e-4)
        self.inverse_covariance = ridge_solve(covariance, bits / 64, np.eye(bits))

    def optimize_codes(self, targets: np.ndarray) -> np.ndarray:
        """Return ±1 codes for `targets` (queries × label sets), initialised by ridge regression."""
        cross_covariance = targets @ self.weighted_codes
        codes = compute_signs(cross_covariance @ self.inverse_covariance)
        products = codes @ self.covariance
        _run_coordinate_ascent(codes, cross_covariance, products, self.covariance, self.max_sweeps)
        return codes


class QueryOptimizer(State):
    """Converts class probabilities to query codes. Both modalities share one instance."""

    saved_as = Schema("mesh_ranker", {"codebook": "codebook", "sweeps": "max_sweeps"})

    def __init__(self, codebook: Codebook, max_sweeps: int) -> None:
        self.codebook, self.max_sweeps = codebook, max_sweeps

    def optimize_codes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return ±1 codes for rows of class probabilities."""
        codes = np.empty((len(probabilities), self.codebook.bits), np.float32)
        for rows in iter_row_blocks(len(codes), CACHED_BLOCK_ROWS):
            targets = self._compute_targets(probabilities[rows])
            codes[rows] = np.hstack([block.optimize_codes(targets) for block in self._block_optimizers])
        return codes

    def _compute_targets(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the desired similarity of each query to each label set of the database.

        It is the sum of two standardised terms. The probability of a shared label orders the whole ranking,
        for mAP, and the cube of the expected Jaccard index orders its top, for NDCG.
        """
        distribution = self.codebook.distribution
        relevance, jaccard = distribution.estimate_overlaps(probabilities)
        jaccard *= relevance
        class_count, bits = probabilities.shape[1], self.codebook.blocks[0].codes.shape[1]
        if distribution.is_multi_label:
            top_weight = (np.clip(class_count, *_CLASS_COUNT_RANGE) / bits) ** 0.5
        else:  # The logarithm separates the classes after the most probable one.
            relevance = np.log(relevance + _MIN_PROBABILITY)
            top_weight = max(class_count / bits, 1) ** 0.5
        targets = np.zeros(relevance.shape)
        _add_standardized(relevance, distribution.weights, 1.0, targets)
        # The constant avoids denormal numbers, which are slow.
        jaccard += _MIN_PROBABILITY
        _add_standardized(jaccard * jaccard * jaccard, distribution.weights, top_weight, targets)
        return targets.T

    @cached_property
    def _block_optimizers(self) -> list[BlockOptimizer]:
        weights = self.codebook.distribution.weights
        return [BlockOptimizer(block.codes, weights, self.max_sweeps) for block in self.codebook.blocks]


class QueryEncoder(HashFunction):
    """One modality's hash function: features → class probabilities → optimised code."""

    saved_as = Schema("mesh_query_coder", {"predictor": "predictor", "ranker": "optimizer"})

    def __init__(self, predictor: Predictor, optimizer: QueryOptimizer) -> None:
        self.predictor, self.optimizer = predictor, optimizer

    def __call__(self, features: Features) -> np.ndarray:
        probabilities = memoize_for_rows(
            features, ("mesh probabilities", self.predictor), lambda: self.predictor.predict_classes(features)
        )
        return self.optimizer.optimize_codes(probabilities)


@compiled
def _add_standardized(values: np.ndarray, weights: np.ndarray, factor: float, totals: np.ndarray) -> None:
    """Standardise each column of `values` under `weights`, and add it, times `factor`, to `totals`."""
    set_count, query_count = values.shape
    means, variances = np.zeros(query_count), np.zeros(query_count)
    for s in range(set_count):
        for q in range(query_count):
            means[q] += weights[s] * values[s, q]
    for s in range(set_count):
        for q in range(query_count):
            variances[q] += weights[s] * (values[s, q] - means[q]) ** 2
    scales = factor / (np.sqrt(variances) + 1e-6 * np.abs(means) + 1e-30)
    for s in range(set_count):
        for q in range(query_count):
            totals[s, q] += (values[s, q] - means[q]) * scales[q]


@compiled
def _run_coordinate_ascent(
    codes: np.ndarray,
    cross_covariance: np.ndarray,
    covariance_products: np.ndarray,
    covariance: np.ndarray,
    max_sweeps: int,
) -> None:
    """Flip the bits of each code b cyclically, in place, until no flip increases the objective.

    The objective is b · cross_covariance / √(bᵀ · covariance · b), and `covariance_products` is
    codes · covariance.
    """
    query_count, bits = codes.shape
    for q in range(query_count):
        numerator = variance = 0.0
        for bit in range(bits):
            numerator += codes[q, bit] * cross_covariance[q, bit]
            variance += codes[q, bit] * covariance_products[q, bit]
        best_objective = numerator / np.sqrt(variance)
        for _ in range(max_sweeps):
            previous_objective = best_objective
            for bit in range(bits):
                sign = codes[q, bit]
                new_numerator = numerator - 2 * sign * cross_covariance[q, bit]
                new_variance = variance - 4 * sign * covariance_products[q, bit] + 4 * covariance[bit, bit]
                objective = new_numerator / np.sqrt(new_variance)
                if objective > best_objective + _MIN_IMPROVEMENT:
                    best_objective, numerator, variance = objective, new_numerator, new_variance
                    codes[q, bit] = -sign
                    for other_bit in range(bits):
                        covariance_products[q, other_bit] -= 2 * sign * covariance[bit, other_bit]
            if best_objective == previous_objective:
                break
