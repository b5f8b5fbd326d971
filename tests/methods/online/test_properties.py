"""Properties of the online baselines that the conformance checks do not cover."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oscmfh import make_method
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from oscmfh.methods.online import ocmh
from tests.support import compute_mean_scores, fit_stream, iter_chunks, make_small_dataset

METHOD_NAMES = ["ocmh", "ocmfh", "olsh", "fomh", "oash", "doch", "lemon"]


@pytest.mark.parametrize("bits", [8, 70])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ocmh", {}),
        ("ocmh", {"lambda_": 1}),
        ("olsh", {}),
        ("olsh", {"beta": 1}),
        ("oash", {"mu": 1}),
        ("oash", {"mu": 2}),
    ],
)
def test_objective_is_non_increasing_within_round(name, parameters, bits):
    method = make_method(name, bits=bits, iterations=12, **parameters)
    for chunk in iter_chunks(make_small_dataset().train, 60, seed=0):
        method.learn(chunk)
        assert np.diff(method.objective_).max() <= 1e-12 * method.objective_[0]
        assert method.objective_[-1] < method.objective_[0]


def test_ocmh_rescaling_prevents_underflow_and_preserves_codes(monkeypatch):
    def compute_codes(round_count):
        pairs = make_small_dataset().train.take(slice(2 * round_count))
        return fit_stream(make_method("ocmh", bits=8, beta=1e4), pairs, 2).database_codes("text")

    assert len(np.unique(compute_codes(120), axis=0)) > 1
    rescaled = compute_codes(15)
    monkeypatch.setattr(ocmh, "RESCALE_THRESHOLD", 5e-324)
    assert_array_equal(compute_codes(15), rescaled)


@pytest.mark.parametrize("name", ["olsh", "oash", "doch"])
def test_late_classes_are_retrievable(name):
    data = generate_dataset(DatasetShape(600, 100, 12, 16, 4, 200, labels_per_row=1, tags_per_row=None))
    assert compute_mean_scores(name, data, 100, 2, order="by-class")[1] > 0.6  # Chance is 0.3.


@pytest.mark.parametrize("name", METHOD_NAMES)
@pytest.mark.parametrize("scale", [0, 1e-160, 1e28])
def test_extreme_feature_scales_give_finite_outputs(name, scale):
    pairs, method = make_small_dataset().train, make_method(name, bits=16)
    image = pairs.image.astype(float) * scale
    for rows in (slice(5), slice(5, 6), slice(6, 100)):
        method.partial_fit(image[rows], pairs.text[rows], pairs.labels[rows])
    assert np.isfinite(method.hash_functions()[0](image)).all()


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_state_size_excludes_previous_features(name):
    data = generate_dataset(DatasetShape(2000, 1, 100, 100, 5, 100, tags_per_row=None))
    short_size, long_size = (
        len(pickle.dumps(fit_stream(make_method(name, bits=8), data.train.take(slice(rows)), 100)))
        for rows in (200, 2000)
    )
    assert (long_size - short_size) / 1800 < 120  # A row's features take 800 bytes.
