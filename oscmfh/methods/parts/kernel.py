"""Distances to anchors, Gaussian kernel features, and hash functions composed with a feature map."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.methods.arrays import compute_squared_norms
from oscmfh.methods.hash_functions import HashFunction, Linear
from oscmfh.methods.sharing import memoize_for_rows
from oscmfh.methods.state import Schema, State

_BLOCK_SIZE = 4096
_MIN_BANDWIDTH = 1e-150  # Below this, 1 / σ² overflows.


def draw_anchors(rng: np.random.Generator, row_count: int, anchor_count: int) -> np.ndarray:
    """Draw min(`anchor_count`, `row_count`) distinct row indices."""
    return rng.choice(row_count, min(anchor_count, row_count), replace=False)


class Anchors(State):
    """A copy of dense or sparse `rows`, prepared for computing Euclidean distances to them.

    ‖x‖² − 2x·a + ‖a‖² cancels catastrophically under a large common mean, so the anchors' mean is first
    subtracted from both sides. Columns that are mostly zero are not shifted, so sparse rows stay sparse.
    """

    saved_as = Schema(
        "anchors",
        {"centre": "centre", "squared_lengths": "squared_norms", "cross_weights": "_cross_weights"},
    )

    def __init__(self, rows: Features) -> None:
        points = to_dense(rows).astype(np.float64)
        is_dense_column = 2 * np.count_nonzero(points, axis=0) > len(points)
        self.centre = np.where(is_dense_column, points.mean(axis=0), 0.0)
        points -= self.centre
        self.squared_norms = compute_squared_norms(points)
        self._cross_weights = np.ascontiguousarray(-2 * points.T)

    def __len__(self) -> int:
        return len(self.squared_norms)

    def compute_squared_distances(self, rows: Features) -> np.ndarray:
        """Return the non-negative float64 squared distances, as rows × anchors."""
        shifted_rows = self._shift_rows(rows)
        squared_distances: np.ndarray = shifted_rows @ self._cross_weights
        squared_distances += self.squared_norms
        squared_distances += compute_squared_norms(shifted_rows)[:, None]
        np.maximum(squared_distances, 0, out=squared_distances)
        return squared_distances

    def mean_distance(self, rows: Features) -> float:
        """Return the mean Euclidean distance over all pairs of a row and an anchor, or 1 if it is 0."""
        blocks = iter_row_blocks(rows.shape[0], _BLOCK_SIZE)
        return _compute_bandwidth(self.compute_squared_distances(rows[block]) for block in blocks)

    def _shift_rows(self, rows: Features) -> Features:
        if isinstance(rows, np.ndarray):
            return rows - self.centre
        if not self.centre.any():
            return rows
        return rows - sparse.csr_array(np.ones((rows.shape[0], 1))) @ sparse.csr_array(self.centre[None])


def _compute_bandwidth(squared_distance_blocks: Iterable[np.ndarray], use_rms: bool = False) -> float:
    """Return the mean distance, or the root mean squared distance if `use_rms`, or 1 if that is 0."""
    total, count = 0.0, 0
    for squared_distances in squared_distance_blocks:
        total += float((squared_distances if use_rms else np.sqrt(squared_distances)).sum())
        count += squared_distances.size
    bandwidth: float = (total / count) ** 0.5 if use_rms else total / count
    return bandwidth if bandwidth > _MIN_BANDWIDTH else 1.0


class FeatureMap(State, ABC):
    """A fixed non-linear transform of features."""

    @abstractmethod
    def __call__(self, rows: Features) -> Features:
        """Return the transformed `rows`. Each output row depends only on its input row."""


class GaussianFeatures(FeatureMap):
    """The features exp(−‖x − a‖² / 2σ²), one for each anchor a, where σ is `sigma`.

    >>> GaussianFeatures(Anchors(np.eye(2)), sigma=1.0)(np.array([[1.0, 0.0]])).round(3)
    array([[1.   , 0.368]])
    """

    saved_as = Schema("gaussian_features", {"anchors": "anchors", "sigma": "sigma"})

    def __init__(self, anchors: Anchors, sigma: float) -> None:
        self.anchors, self.sigma = anchors, sigma

    def __call__(self, rows: Features) -> np.ndarray:
        return self.apply_kernel(self.anchors.compute_squared_distances(rows))

    def apply_kernel(self, squared_distances: np.ndarray) -> np.ndarray:
        """Overwrite `squared_distances` with the features, and return it."""
        squared_distances *= -0.5 / self.sigma**2
        np.exp(squared_distances, out=squared_distances)
        return squared_distances


def fit_gaussian_features(
    anchors: Anchors, rows: Features, *, use_rms: bool = False
) -> tuple[GaussianFeatures, np.ndarray]:
    """Return the map whose σ is the mean distance from `rows` to `anchors`, and the transformed `rows`.

    With `use_rms`, σ is the root mean squared distance. The distances are computed once.
    """
    squared_distances = np.empty((rows.shape[0], len(anchors)))
    blocks = list(iter_row_blocks(rows.shape[0], _BLOCK_SIZE))
    for block in blocks:
        squared_distances[block] = anchors.compute_squared_distances(rows[block])
    sigma = _compute_bandwidth((squared_distances[block] for block in blocks), use_rms)
    feature_map = GaussianFeatures(anchors, sigma)
    return feature_map, feature_map.apply_kernel(squared_distances)


class Mapped(HashFunction):
    """The hash function that applies `feature_map` and then `linear`."""

    saved_as = Schema("mapped", {"feature_map": "feature_map", "linear": "linear"})

    def __init__(self, feature_map: FeatureMap, linear: Linear) -> None:
        self.feature_map, self.linear = feature_map, linear

    def __call__(self, features: Features) -> np.ndarray:
        feature_map = self.feature_map
        if type(feature_map) is not GaussianFeatures:
            return self.linear(feature_map(features))
        # Kernel features cost more than the product, and a method's code lengths have the same anchors.
        key = ("kernel features", feature_map.anchors, feature_map.sigma)
        return self.linear(memoize_for_rows(features, key, lambda: feature_map(features)))
