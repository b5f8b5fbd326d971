"""Format-1 files written by version 0.1.0 load completely and can continue training."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oscmfh import evaluate, load_method, save_method
from tests.persistence.write_format_1 import CASES, CHUNKS, QUERIES, Centroids, compute_codes, fit_chunks

ARCHIVE_NAME = "format-1.zip"


def load_case(fixture_directory, case):
    return load_method(fixture_directory / f"{case}.h5", Centroids if case == "centroids" else None)


def compute_text_to_image_map(all_codes, labels):
    query_count = len(labels[QUERIES])
    database = np.split(all_codes[2 * query_count :], 2)[0]
    scores = evaluate(
        all_codes[query_count : 2 * query_count], database, labels[QUERIES], labels[: len(database)], "map"
    )
    return scores["map"]


def assert_codes_are_restored(codes, released_codes, labels, case):
    """MESH now optimises queries differently, and fits a different codebook if the file has none."""
    name, _, _, is_solved = case
    if not name.startswith("mesh"):
        assert_array_equal(codes, released_codes)
        return
    if is_solved:
        database_rows = slice(2 * len(labels[QUERIES]), None)
        assert_array_equal(codes[database_rows], released_codes[database_rows])
    assert compute_text_to_image_map(codes, labels) > compute_text_to_image_map(released_codes, labels) - 0.02


@pytest.mark.parametrize("case", [case for case in CASES if "untrained" not in case])
def test_load_restores_parameters_and_codes(fixture_directory, expected, case):
    method = load_case(fixture_directory, case)
    assert (method.bits, method.seed, method.rounds_, method.widths_) == (16, 1, 3, (6, 24))
    assert method.classes_.names == [0, 1, 2, 3]
    codes, released_codes = compute_codes(method, expected), expected[f"{case} saved"]
    assert_codes_are_restored(codes, released_codes, expected["labels"], CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_training_continues_after_load_and_resave(fixture_directory, expected, case, tmp_path):
    method = load_case(fixture_directory, case)
    save_method(method, tmp_path / "resaved.h5")
    reloaded = load_method(tmp_path / "resaved.h5", type(method))
    chunks = CHUNKS[method.rounds_ :]
    codes, released_codes = (
        compute_codes(fit_chunks(method, expected, chunks), expected),
        expected[f"{case} later"],
    )
    assert_array_equal(compute_codes(fit_chunks(reloaded, expected, chunks), expected), codes)
    assert codes.shape == released_codes.shape
    assert (
        compute_text_to_image_map(codes, expected["labels"])
        > compute_text_to_image_map(released_codes, expected["labels"]) - 0.02
    )
    if case == "gsfh":  # Its solver has changed, so retrain for comparison.
        retrained = fit_chunks(type(method)(**method.get_params()), expected, CHUNKS)
        released_codes = compute_codes(retrained, expected)
    if not case.startswith("mesh"):
        assert np.mean(np.unpackbits(codes) == np.unpackbits(released_codes)) > 0.99


def test_user_parameter_can_shadow_saved_key(fixture_directory):
    method = load_case(fixture_directory, "centroids")
    assert (method.rounds, method.rounds_) == (2, 3)
