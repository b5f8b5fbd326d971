import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import expit

from oscmfh.methods.parts.discrete import draw_random_signs
from oscmfh.methods.parts.logistic import CodedAnchors, sweep_logistic


def make_random_anchors(rng, count, bits):
    codes = draw_random_signs(rng, count, bits)[rng.integers(count, size=count)]  # Some are equal.
    return CodedAnchors(codes, rng.integers(2, size=(count, 4)).astype(float), rng.uniform(0.1, 1, count))


def compute_margin(b, linear_terms, anchors, scale, coupling, k):
    gradient = scale * (anchors.weights * expit(scale * b @ anchors.codes.T)) @ anchors.codes[:, k]
    curvature = scale**2 / 4 * anchors.weights.sum() + coupling[k, k]
    return linear_terms[:, k] - gradient + curvature * b[:, k] - b @ coupling[k]


@given(
    bits=st.sampled_from([4, 8, 13, 32, 64, 130]),
    count=st.integers(1, 200),
    scale=st.sampled_from([0.01, 0.1, 0.5, 30]),
    is_coupled=st.booleans(),
)
def test_sweep_matches_update_formula(bits, count, scale, is_coupled):
    rng = np.random.default_rng(count)
    anchors, b = make_random_anchors(rng, count, bits), draw_random_signs(rng, 30, bits)
    linear_terms, factor = scale * rng.normal(size=b.shape), 0.1 * rng.normal(size=(bits, 3))
    coupling = factor @ factor.T if is_coupled else np.zeros((bits, bits))
    expected = b.copy()
    for k in range(bits):
        expected[:, k] = np.sign(compute_margin(expected, linear_terms, anchors, scale, coupling, k))
    sweep_logistic(b, linear_terms, anchors, scale, factor if is_coupled else None)
    assert_array_equal(b, expected)


def test_margins_below_float32_precision_have_exact_signs():
    rng = np.random.default_rng(0)
    anchors, b = make_random_anchors(rng, 900, 24), draw_random_signs(rng, 400, 24)
    expected, planned, linear_terms = draw_random_signs(rng, 400, 24), b.copy(), np.zeros(b.shape)
    for k in range(24):
        linear_terms[:, k] = 1e-10 * expected[:, k] - compute_margin(
            planned, linear_terms, anchors, 0.2, np.zeros((24, 24)), k
        )
        planned[:, k] = expected[:, k]
    sweep_logistic(b, linear_terms, anchors, 0.2)
    assert_array_equal(b, expected)


@pytest.mark.parametrize("size", [0, 0.1, 2])
def test_loss_is_non_increasing_for_fixed_anchors(size):
    rng, scale = np.random.default_rng(0), 0.35
    anchors, b = make_random_anchors(rng, 40, 16), draw_random_signs(rng, 200, 16)
    labels, factor, losses = rng.integers(2, size=(200, 4)), size * rng.normal(size=(16, 4)), []
    for _ in range(6):
        inner = scale * b @ anchors.codes.T
        logistic = np.logaddexp(0, inner) - (labels @ anchors.labels.T > 0) * inner
        losses.append(logistic @ anchors.weights + ((b @ factor) ** 2).sum(axis=1) / 2)
        sweep_logistic(b, anchors.compute_linear_term(labels, scale), anchors, scale, factor)
    assert np.diff(losses, axis=0).max() < 1e-9
    assert losses[-1].sum() < 0.9 * losses[0].sum()


@pytest.mark.parametrize("scale", np.geomspace(0.01, 50, 40))
def test_sigmoid_approximation_preserves_signs_at_all_distances(scale):
    """With one anchor the errors cannot cancel, and row i differs from it in its last i bits."""
    anchors = CodedAnchors.from_codes(np.ones((1, 64)), np.ones((1, 1)))
    start = 1 - 2.0 * np.tri(65, 64, -1)[:, ::-1]
    for expected in (-1, 1):
        b, linear_terms = start.copy(), np.zeros(start.shape)
        linear_terms[:, 0] = 1e-9 * expected - compute_margin(
            b, linear_terms, anchors, scale, np.zeros((64, 64)), 0
        )
        sweep_logistic(b, linear_terms, anchors, scale)
        assert_array_equal(b[:, 0], expected)
