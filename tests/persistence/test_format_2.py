"""Format-2 files written by commit f05a25e load completely and can continue training."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oscmfh import load_method, save_method
from tests.persistence.test_format_1 import assert_codes_are_restored, compute_text_to_image_map
from tests.persistence.write_format_2 import CASES, CHUNKS, Centroids, compute_codes, fit_chunks

ARCHIVE_NAME = "format-2.zip"


def load_case(directory, case):
    return load_method(directory / f"{case}.h5", Centroids if case == "centroids" else None)


@pytest.mark.parametrize("case", [case for case in CASES if "untrained" not in case])
def test_load_restores_parameters_and_codes(fixture_directory, expected, case):
    method = load_case(fixture_directory, case)
    assert (method.bits, method.seed, method.rounds_, method.widths_) == (16, 1, 3, (6, 24))
    assert method.classes_.names == [0, 1, 2, 3]
    assert method.get_params().items() >= CASES[case][1].items()
    codes, released_codes = compute_codes(method, expected), expected[f"{case} saved"]
    assert_codes_are_restored(codes, released_codes, expected["labels"], CASES[case])


def test_load_restores_label_noise_estimate(fixture_directory):
    assert load_case(fixture_directory, "mesh-noisy").label_noise > 0.1


@pytest.mark.parametrize("case", CASES)
def test_training_continues_after_load_and_resave(fixture_directory, expected, case, tmp_path):
    method = load_case(fixture_directory, case)
    save_method(method, tmp_path / "resaved.h5")
    reloaded = load_method(tmp_path / "resaved.h5", type(method))
    chunks = CHUNKS[method.rounds_ :]
    codes = compute_codes(fit_chunks(method, expected, case, chunks), expected)
    assert_array_equal(compute_codes(fit_chunks(reloaded, expected, case, chunks), expected), codes)

    released_codes, labels = expected[f"{case} later"], expected["labels"]
    assert codes.shape == released_codes.shape
    assert compute_text_to_image_map(codes, labels) > compute_text_to_image_map(released_codes, labels) - 0.02
    if case.startswith(("mesh", "gsfh")):  # Their solvers have changed, so retrain for comparison.
        retrained = fit_chunks(type(method)(**method.get_params()), expected, case, CHUNKS)
        released_codes = compute_codes(retrained, expected)
    assert np.mean(np.unpackbits(codes) == np.unpackbits(released_codes)) > 0.99
