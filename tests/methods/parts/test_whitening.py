import numpy as np
import pytest
from numpy.testing import assert_allclose

from oscmfh.methods.parts.whitening import project_to_whitened


@pytest.mark.parametrize(
    ("row_count", "distinct_count"), [(50, 50), (50, 20), (50, 3), (50, 1), (9, 9), (5, 2), (1, 1)]
)
@pytest.mark.parametrize("scale", [1, 1e15])
@pytest.mark.parametrize("use_groups", [False, True])
def test_constraints_hold_for_any_rank(row_count, distinct_count, scale, use_groups):
    rng = np.random.default_rng(0)
    z, group_ids = scale * (rng.normal(size=(distinct_count, 8)) + 5), np.arange(row_count) % distinct_count
    v = project_to_whitened(z, rng, group_ids) if use_groups else project_to_whitened(z[group_ids], rng)
    if len(v) < row_count:
        v = v[group_ids]
    rank = min(8, row_count - 1)
    assert_allclose(v.sum(axis=0), 0, atol=1e-10)
    assert_allclose(np.linalg.eigvalsh(v.T @ v), [0] * (8 - rank) + [row_count] * rank, atol=1e-10)
    # No V under these constraints has a larger inner product with Z.
    max_inner_product = row_count**0.5 * np.linalg.norm(z[group_ids] - z[group_ids].mean(axis=0), "nuc")
    assert np.vdot(v, z[group_ids]) == pytest.approx(max_inner_product, abs=1e-9 * scale)


@pytest.mark.parametrize(
    ("cutoffs", "is_retained"),
    [({}, True), ({"absolute_cutoff": 0.1}, False), ({"relative_cutoff": 0.01}, False)],
)
def test_column_below_either_cutoff_is_random(cutoffs, is_retained):
    z = np.random.default_rng(0).normal(size=(400, 3)) * [1, 1, 1e-3]
    v = project_to_whitened(z, np.random.default_rng(1), **cutoffs)
    correlations = np.abs(np.corrcoef(z.T, v.T).diagonal(3))
    assert (correlations > 0.9).tolist() == [True, True, is_retained]
