"""Blocked, float32 and incremental products against the explicit dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from oscmfh.data.chunk import View
from oscmfh.methods.centring import Centred
from oscmfh.methods.parts.bit_flips import correlate_flips, find_flips
from oscmfh.methods.parts.discrete import compute_signs, draw_random_signs
from oscmfh.methods.parts.float32 import Float32Features, Float32Matrix, Float32Operator
from oscmfh.methods.parts.row_groups import RowGroups

ROW_COUNT = 2500  # More than two float32 blocks.
ARRAY_TYPES = [np.asarray, sparse.csr_array]


def make_centred(array_type, magnitude=1.0, block_size=None):
    """Return a `Centred` matrix and its explicit dense value."""
    rng = np.random.default_rng(0)
    rows = magnitude * rng.normal(size=(ROW_COUNT, 12)) * (rng.random((ROW_COUNT, 12)) < 0.3)
    view, centre = View("image", array_type(rows), np.zeros((ROW_COUNT, 0)), {}), magnitude * rng.random(12)
    return Centred(view, centre, 3.0, block_size), (rows - centre) / 3


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
@pytest.mark.parametrize("block_size", [None, 1000])
def test_centred_products_match_dense_products(array_type, block_size):
    (x, expected), rng = make_centred(array_type, block_size=block_size), np.random.default_rng(1)
    weights, targets = rng.normal(size=(12, 4)), rng.normal(size=(ROW_COUNT, 4))
    assert_allclose(x @ weights, expected @ weights, atol=1e-12)
    assert_allclose(x.correlate(targets), expected.T @ targets)
    assert_allclose(x.correlate(lambda block: targets[block]), expected.T @ targets)
    assert_allclose(x.gram(), expected.T @ expected)


@pytest.mark.parametrize("magnitude", [1e-60, 1, 1e60])
def test_float32_features_are_accurate_at_extreme_magnitudes(magnitude):
    xs, expected = zip(*(make_centred(array_type, magnitude) for array_type in ARRAY_TYPES), strict=True)
    weights = list(np.random.default_rng(1).normal(size=(2, 12, 4)) / magnitude)
    assert_allclose(
        Float32Features(xs).multiply(weights), np.hstack(expected) @ np.vstack(weights), atol=1e-5
    )


@pytest.mark.parametrize("magnitude", [1e-60, 1, 1e60])
def test_float32_operator_is_accurate_at_extreme_magnitudes(magnitude):
    (x, expected), rng = make_centred(np.asarray, magnitude), np.random.default_rng(1)
    weights, targets = rng.normal(size=(12, 4)) / magnitude, rng.normal(size=(ROW_COUNT, 4)) / magnitude
    assert_allclose(Float32Operator(x) @ weights, expected @ weights, atol=1e-5)
    assert_allclose(Float32Operator(x).correlate(targets), expected.T @ targets, atol=1e-4)


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
@pytest.mark.parametrize("flip_probability", [0, 0.01, 0.5])
def test_correlate_flips_equals_change_in_cross_product(array_type, flip_probability):
    (x, dense_x), rng = make_centred(array_type), np.random.default_rng(1)
    old_bits = rng.random((ROW_COUNT, 9)) < 0.5
    new_bits = old_bits ^ (rng.random(old_bits.shape) < flip_probability)
    expected = dense_x.T @ (compute_signs(new_bits) - compute_signs(old_bits))
    flips = find_flips(old_bits, new_bits)
    assert sparse.issparse(flips) == (flip_probability < 0.5)
    assert_allclose(correlate_flips(x, flips), expected, atol=1e-9)
    assert_allclose(correlate_flips(Float32Matrix(dense_x), flips), expected, atol=1e-3)


def test_merged_row_groups_preserve_rows_and_cross_products():
    rng = np.random.default_rng(0)
    labels, codes = rng.integers(2, size=(200, 2)).astype(float), draw_random_signs(rng, 200, 3)
    groups = RowGroups.from_rows(labels, codes).merge_duplicates()
    assert len(groups.codes) == len(np.unique(np.hstack([labels, codes]), axis=0))
    assert_array_equal(groups.expand_rows().labels, labels)
    assert_array_equal(groups.expand_rows().codes, codes)
    assert_array_equal(groups.correlate(groups.labels, groups.codes), labels.T @ codes)
