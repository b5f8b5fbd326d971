import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import StandardScaler, normalize

from oscmfh.data.features import to_dense
from oscmfh.data.preprocessing import FeatureScaler, compute_rms_radius
from tests.support import make_small_dataset


def test_auto_leaves_typical_features_unchanged(wiki, edges):
    rng = np.random.default_rng(0)
    counts, activations = rng.negative_binomial(0.5, 0.2, (200, 500)), rng.exponential(2, (200, 4096))
    typical = [
        (data.train.image[:200], data.train.text[:200]) for data in (wiki, edges, make_small_dataset())
    ]
    for image, text in [
        *typical,
        (counts.astype(float), activations),
        (activations + 1e7, normalize(counts)),
    ]:
        assert FeatureScaler.fit("auto", image, text).apply(image, 0) is image


@given(exponents=st.tuples(st.floats(-20, -2) | st.floats(3, 20), st.floats(-20, 20)))
def test_auto_output_is_independent_of_units(exponents):
    image, text = np.random.default_rng(0).normal(size=(2, 50, 8))
    inputs = image * 10.0 ** exponents[0], sparse.csr_array(text * 10.0 ** exponents[1])
    scaler = FeatureScaler.fit("auto", *inputs)
    for modality, (rows, radius) in enumerate(((image, 0.15), (text, 0.35))):
        expected = rows * radius / np.sqrt(rows.var(axis=0, ddof=1).sum())
        assert_allclose(to_dense(scaler.apply(inputs[modality], modality)), expected)


def test_auto_restores_approximate_units_of_wiki(wiki):
    scaler = FeatureScaler.fit("auto", wiki.train.image[:200] * 3e-4, wiki.train.text[:200] * 3e-4)
    assert_allclose(scaler.factors, 1 / 3e-4, rtol=0.1)
    assert scaler.describe().startswith(f"image × {scaler.factors[0]:.3g} and text")


def test_input_scale_applies_only_under_auto_and_out_of_range(wiki, edges):
    features = wiki.train.image, wiki.train.text
    scaled = FeatureScaler.fit("auto", *features, input_scale=2).apply_to_pairs(wiki.train)
    assert_allclose([compute_rms_radius(scaled.image), compute_rms_radius(scaled.text)], 2, rtol=1e-6)
    assert FeatureScaler.fit("as-is", *features, input_scale=2).is_identity
    assert FeatureScaler.fit("auto", edges.train.image[:2000], edges.train.text[:2000], 2).is_identity


@given(seed=st.integers(0, 99), density=st.sampled_from([0.03, 1.0]), as_sparse=st.booleans())
def test_unit_and_standard_match_scikit_learn(seed, density, as_sparse):
    rng = np.random.default_rng(seed)
    rows = np.where(rng.random((60, 20)) < density, rng.normal(3, 50, (60, 20)), 0)
    rows[:, 0] = 0
    features = sparse.csr_array(rows) if as_sparse else rows
    assert compute_rms_radius(features) == pytest.approx(np.sqrt(rows.var(axis=0, ddof=1).sum()))
    assert_allclose(
        to_dense(FeatureScaler.fit("unit", features, features).apply(features, 1)), normalize(rows)
    )
    expected = StandardScaler(with_mean=density == 1).fit_transform(rows) * np.sqrt(59 / 60)
    assert_allclose(
        to_dense(FeatureScaler.fit("standard", features, features).apply(features, 0)), expected, atol=1e-12
    )


def test_single_sparse_row_is_scaled_by_its_norm():
    assert FeatureScaler.fit("auto", np.array([[3e4, 4e4, 0, 0, 0]]), np.zeros((1, 3))).factors == (
        0.15 / 5e4,
        1,
    )


def test_offset_of_single_row_does_not_trigger_scaling():
    row = np.random.default_rng(0).normal(size=(1, 64)) + 1000
    assert FeatureScaler.fit("auto", row, row).is_identity
