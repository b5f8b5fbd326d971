import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from oscmfh.data.chunk import View
from oscmfh.methods import linalg
from oscmfh.methods.centring import Centred, FirstChunkScaler
from oscmfh.methods.parts.discrete import draw_random_signs
from oscmfh.methods.parts.latent import JointFeatures
from oscmfh.methods.parts.regression import IncrementalCodeRegression, Regression
from oscmfh.methods.parts.repeated_update import create_repeated_update
from oscmfh.methods.parts.row_buffer import RowBuffer


def make_centred(rows):
    return Centred(View("image", rows, np.zeros((rows.shape[0], 0)), {}))


def solve_ridge_from_rows(x, targets, ridge):
    """Solve by least squares on the augmented rows, without a Gram matrix."""
    x, targets = np.vstack(x), np.vstack(targets)
    width = x.shape[1]
    stacked = np.vstack([x, ridge**0.5 * np.eye(width)]), np.vstack([targets, np.zeros((width, 6))])
    return np.linalg.lstsq(*stacked)[0]


def make_fitted_regression(rng, scale=1.0):
    x, codes, regression = scale * rng.normal(size=(20, 30)), draw_random_signs(rng, 20, 6), Regression(30, 6)
    regression.add_chunk(make_centred(x), codes)
    return [x], [codes], regression


def test_incremental_regression_tracks_in_place_flips():
    rng = np.random.default_rng(0)
    rows, targets, regression = make_fitted_regression(rng)
    x, codes = rng.normal(size=(25, 30)), draw_random_signs(rng, 25, 6)
    fit = IncrementalCodeRegression(regression, make_centred(x), 0.1)
    for bits in ([], [1, 4], [], range(6)):
        codes[3, list(bits)] *= -1
        fit.fit_codes(codes)
        expected = solve_ridge_from_rows([*rows, x], [*targets, codes], 0.1)
        assert_allclose(fit.weights, expected, atol=1e-10)
        assert_allclose(fit.predictions, x @ expected, atol=1e-5)
    codes[0, 0] *= -1
    fit.commit_codes(codes)
    assert_allclose(
        regression.solve_ridge(0.1), solve_ridge_from_rows([*rows, x], [*targets, codes], 0.1), atol=1e-10
    )


@pytest.mark.parametrize("count", [1, 15, 40])
@pytest.mark.parametrize("scale", [1, 100])
def test_repeated_update_equals_regression_on_repeated_rows(count, scale):
    rng = np.random.default_rng(0)
    rows, targets, regression = make_fitted_regression(rng, scale)
    x = scale * rng.normal(size=(count, 30))
    e, p = rng.normal(size=(30, 6)), regression.solve_ridge(1e-3)
    update = create_repeated_update(make_centred(x), e, p, regression, 1e-3, modality=0)
    for _ in range(4):
        rows.append(x)
        targets.append(rng.normal(size=(count, 6)))
        v = JointFeatures([update.x, make_centred(x)]).compute_products(targets[-1])
        expected = solve_ridge_from_rows(rows, targets, 1e-3)
        update.solve_projection(v)
        assert_allclose(update.x @ update.p, x @ expected, atol=1e-4)
        e = e + x.T @ targets[-1]
        u = update.solve_basis(v, linalg.RidgeSolver(np.eye(6), 1))
        assert_allclose(update.x @ u.coordinates, x @ e / 2)
        assert_allclose(u.gram, e.T @ e / 4)
    final_e, final_p = update.commit_statistics()
    assert_allclose(final_e, e)
    assert_allclose(final_p, expected, atol=1e-5 / scale)
    assert_allclose(regression.solve_ridge(1e-3), expected, atol=1e-5 / scale)


@pytest.mark.parametrize("density", [0.01, 0.09])
def test_first_chunk_scaler_on_sparse_rows(density):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 50, 200)) * (rng.random((2, 50, 200)) < density)
    scale = FirstChunkScaler(make_centred(sparse.csr_array(first)).view)
    x = scale.transform_view(make_centred(sparse.csr_array(second)).view)
    expected = (second - first.mean(axis=0)) / first.var(axis=0).sum() ** 0.5
    assert_allclose(x.toarray(), expected, atol=1e-12)
    assert_allclose(x.gram(), expected.T @ expected, atol=1e-12)
    assert x.squared_norm == pytest.approx(np.sum(expected**2))


def test_row_buffer_copies_rows_in_order():
    buffer, expected = RowBuffer(), np.arange(120, dtype=np.uint8).reshape(40, 3)
    for block in np.split(expected.copy(), [1, 2, 3, 30, 31]):
        buffer.append(block)
        block[:] = 0
    assert_array_equal(buffer.array, expected, strict=True)
