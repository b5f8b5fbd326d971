import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh.methods.parts.shrinkage import shrink_singular_values
from oscmfh.methods.parts.spectral import compute_principal_components


# Lanczos' iteration and the dense decomposition, each for tall and for wide rows.
@pytest.mark.parametrize(("shape", "count"), [((300, 90), 6), ((90, 300), 6), ((60, 20), 12), ((20, 60), 12)])
def test_principal_components_match_svd(shape, count):
    rows = np.random.default_rng(0).normal(size=shape) + 3
    directions = np.linalg.svd(rows - rows.mean(axis=0))[2][:count]
    directions *= np.sign([[vector[np.abs(vector).argmax()]] for vector in directions])
    assert_allclose(compute_principal_components(rows, rows.T @ rows, count), rows @ directions.T, atol=1e-6)


@pytest.mark.parametrize(("count", "distinct"), [(200, 4), (4, 4), (200, 1), (1, 1)])
def test_components_beyond_rank_are_zero(count, distinct):
    rows = np.random.default_rng(0).random((distinct, 100))[np.arange(count) % distinct]
    components = compute_principal_components(rows, rows.T @ rows, 8)
    assert components.any(axis=0).tolist() == [True] * (distinct - 1) + [False] * (9 - distinct)


def test_components_are_deterministic_for_repeated_eigenvalues():
    rows = np.tile(np.eye(100), (2, 1))
    assert_array_equal(*(compute_principal_components(rows, rows.T @ rows, 8) for _ in range(2)))


@pytest.mark.parametrize("threshold", [0, 2.5, 100])
@pytest.mark.parametrize("shape", [(30, 5), (3, 5)])
def test_shrink_singular_values_matches_svd(shape, threshold):
    matrix = np.random.default_rng(0).normal(size=shape)
    matrix[:, 2] = 0
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    expected = left @ np.diag(np.maximum(values - threshold, 0)) @ right
    assert_allclose(shrink_singular_values(matrix, threshold), expected, atol=1e-10)
