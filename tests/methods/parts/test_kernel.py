import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

from oscmfh.data.features import to_dense
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import Linear
from oscmfh.methods.parts.kernel import Anchors, GaussianFeatures, Mapped, fit_gaussian_features

ARRAY_TYPES = [np.asarray, sparse.csr_array]


def make_sparse_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(row_count, 30)) * (rng.random((row_count, 30)) < 0.1)


@pytest.mark.parametrize("row_type", ARRAY_TYPES)
@pytest.mark.parametrize("anchor_type", ARRAY_TYPES)
@pytest.mark.parametrize("shifted_columns", [0, 1, 30])
def test_distances_are_accurate_with_large_common_mean(row_type, anchor_type, shifted_columns):
    rows, points = make_sparse_rows(20, 0), make_sparse_rows(7, 1)
    rows[0] = points[0]
    rows[:, :shifted_columns] += 1e9
    points[:, :shifted_columns] += 1e9
    anchors = Anchors(anchor_type(points))
    squared = anchors.compute_squared_distances(row_type(rows))
    assert_allclose(squared, cdist(rows, points, "sqeuclidean"), atol=1e-10)
    assert squared.min() >= 0
    assert anchors.mean_distance(row_type(rows)) == pytest.approx(cdist(rows, points).mean())


def test_mean_distance_of_identical_rows_is_one():
    rows = np.full((3, 4), 0.1)
    assert Anchors(rows).mean_distance(rows) == 1


@pytest.mark.parametrize("use_rms", [False, True])
def test_fit_gaussian_features_matches_pairwise_distances(use_rms):
    rows, points = make_sparse_rows(5000, 0), make_sparse_rows(7, 1)  # More rows than one block.
    distances = cdist(rows, points)
    sigma = np.mean(distances**2) ** 0.5 if use_rms else distances.mean()
    feature_map, features = fit_gaussian_features(Anchors(points), rows, use_rms=use_rms)
    assert feature_map.sigma == pytest.approx(sigma)
    assert_allclose(features, np.exp(-(distances**2) / (2 * sigma**2)))


def test_mapped_is_linear_in_kernel_features():
    rows, points, weights = make_sparse_rows(20, 0), make_sparse_rows(7, 1), make_sparse_rows(7, 2)
    function = Mapped(GaussianFeatures(Anchors(points), 3.0), Linear(weights, np.full(7, 0.5)))
    expected = (np.exp(-cdist(rows, points, "sqeuclidean") / 18) - 0.5) @ weights
    assert_allclose(function(rows), expected, atol=1e-12)


@pytest.mark.parametrize("array_type", [*ARRAY_TYPES, np.uint8, np.float32])
def test_normalize_rows_preserves_zero_rows_and_sparsity(array_type):
    scaled = normalize_rows(array_type(np.array([[30.0, 0, 40], [0, 0, 0], [0, 2, 0]])))
    assert sparse.issparse(scaled) == (array_type is sparse.csr_array)
    assert_allclose(to_dense(scaled), [[0.6, 0, 0.8], [0, 0, 0], [0, 1, 0]], rtol=1e-15)
