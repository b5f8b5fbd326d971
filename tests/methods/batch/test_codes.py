"""The incremental and float32 code updates of the batch methods, against dense float64 products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from oscmfh.methods.batch.codes import CodesWithGram, IncrementalSigns
from oscmfh.methods.batch.matrices import make_view, standardize_view, wrap_matrix
from oscmfh.methods.parts.float32 import Float32Features

TRANSFORMS = {
    "float32": lambda rows: rows.astype(np.float32),
    "large scale": lambda rows: rows * 1e60,
    "large mean": lambda rows: rows + 1e5,
    "sparse, small scale": lambda rows: sparse.csr_array(rows * (rows > 1) * 1e-60),
}


@pytest.fixture(params=TRANSFORMS)
def x(request):
    return standardize_view(
        make_view(TRANSFORMS[request.param](np.random.default_rng(0).normal(size=(2500, 7))))
    )


def test_float32_product_is_accurate_at_any_scale_and_mean(x):
    weights = np.random.default_rng(1).normal(size=(7, 5))
    assert_allclose(Float32Features([x]).multiply([weights]), x.toarray() @ weights, atol=1e-5)


@pytest.mark.parametrize("flip_fraction", [0, 0.01, 1])
def test_set_bits_updates_cross_product_and_gram(x, flip_fraction):
    rng = np.random.default_rng(1)
    bits, is_flipped = rng.random((2500, 5)) < 0.5, rng.random((2500, 5)) < flip_fraction
    codes, signs = CodesWithGram(bits, [x]), np.where(bits ^ is_flipped, 1, -1)
    assert_array_equal(codes.set_bits(bits ^ is_flipped), np.flatnonzero(is_flipped.any(axis=1)))
    assert_allclose(codes.cross_products[0], x.toarray().T @ signs, atol=1e-7)
    assert_array_equal(codes.gram, signs.T @ signs)


def test_incremental_signs_skip_only_unchanged_columns(monkeypatch):
    rng = np.random.default_rng(0)
    rows, weights = rng.choice([-2.0, 2.0], (200, 9)), rng.normal(size=(9, 40))
    features, column_counts = Float32Features([wrap_matrix(rows)]), []
    iter_products = features.iter_products
    monkeypatch.setattr(
        features, "iter_products", lambda w: column_counts.append(w[0].shape[1]) or iter_products(w)
    )
    signs = IncrementalSigns(features, [9], 40)
    for _ in range(30):  # Each column has a constant step, so that small changes accumulate.
        weights = weights + np.geomspace(1e-5, 0.1, 40)
        assert_array_equal(signs.compute_bits([weights]), rows @ weights >= 0)
    assert sum(column_counts) < 0.8 * 30 * 40
