"""Runs in lockstep compute common results once, and produce the same outputs as independent runs."""

import copy
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from oscmfh import make_method
from oscmfh.data.chunk import Chunk
from oscmfh.methods.linalg import shared_ridge
from oscmfh.methods.parts.kernel import GaussianFeatures
from oscmfh.methods.sharing import IdentityKey, memoization_scope
from tests.support import make_small_dataset

DATA = make_small_dataset()
TEXT_FEATURE_COUNT = DATA.train.text.shape[1]
# The third chunk has far fewer rows than there are tags.
CHUNKS = [DATA.train.take(rows) for rows in (slice(100), slice(100, 210), slice(210, 240))]


def fit_in_lockstep(methods):
    for pairs in CHUNKS:
        chunk = Chunk(pairs)
        for method in methods:
            method.learn(chunk)
            method.hash_functions()
    return methods


@pytest.mark.parametrize("name", ["ocmh", "ocmfh", "olsh", "oash", "oscmfh", "lemon", "fsh"])
def test_factorization_count_is_independent_of_run_count(name, monkeypatch):
    sizes, factorise = [], linalg.lapack.dpotrf

    def record_size(matrix, **options):
        sizes.append(len(matrix))
        return factorise(matrix, **options)

    monkeypatch.setattr(linalg.lapack, "dpotrf", record_size)
    fit_in_lockstep([make_method(name, bits=8)])
    independent = sizes.count(TEXT_FEATURE_COUNT)
    fit_in_lockstep([make_method(name, bits=bits) for bits in (8, 16, 24)])
    assert sizes.count(TEXT_FEATURE_COUNT) == 2 * independent > 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ocmh", {"beta": 5}),
        ("ocmfh", {"gamma": 5}),
        ("ocmfh", {"iterations": 3}),
        ("olsh", {"gamma": 50}),
        ("oash", {"xi": 50}),
        ("fomh", {"anchors": 20}),
        ("fomh", {"seed": 1}),
        ("oscmfh", {"gamma": 5}),
        ("fsh", {"neighbours": 2, "lambda": 1}),
        ("fsh", {"seed": 1}),
        ("gsfh", {"penalty": 5}),
        ("gsfh", {"seed": 1}),
    ],
)
def test_memoization_keys_include_swept_parameters(name, parameters):
    (independent,) = fit_in_lockstep([make_method(name, **parameters)])
    _, batched = fit_in_lockstep([make_method(name), make_method(name, **parameters)])
    assert_array_equal(batched.database_codes("image"), independent.database_codes("image"))
    assert_array_equal(*(method.hash_functions()[1](DATA.queries.text) for method in (batched, independent)))


def test_kernel_features_are_memoized_for_queries_only(monkeypatch):
    methods = fit_in_lockstep([make_method("fomh", bits=bits) for bits in (8, 16)])
    expected = [method.encode(DATA.queries.image, "image") for method in methods]
    calls, map_rows = [], GaussianFeatures.__call__
    monkeypatch.setattr(GaussianFeatures, "__call__", lambda *args: calls.append(1) or map_rows(*args))
    with memoization_scope(Chunk(CHUNKS[0])):
        for method, codes in zip(methods, expected, strict=True):
            assert_array_equal(method.encode(DATA.queries.image, "image"), codes)
        assert len(calls) == 1
        for method in methods:
            method.encode_items(DATA.train.image, "image")
        assert len(calls) == 3


def test_shared_ridge_is_keyed_by_matrix_contents():
    gram = np.array([[2.0, 1], [1, 2]])
    with memoization_scope(Chunk(CHUNKS[0])):
        solver = shared_ridge(gram, 1)
        assert shared_ridge(gram.copy(), 1) is solver
        assert shared_ridge(gram, 2) is not solver
        gram[0, 1] = gram[1, 0] = 0
        assert_allclose(shared_ridge(gram, 1).solve(np.eye(2)), np.eye(2) / 3)


def test_identity_key_matches_only_its_live_array():
    array = np.eye(2)
    key, reference = IdentityKey(array), weakref.ref(array)
    assert {key: 1}[IdentityKey(array)] == 1
    assert key != IdentityKey(array.copy())
    del array
    assert reference() is None
    assert all(key != IdentityKey(np.eye(2)) for _ in range(100))  # These reuse the freed address.


@pytest.mark.parametrize("first_size", [5, 100], ids=["warm-up", "no warm-up"])
def test_oscmfh_runs_in_lockstep_hold_one_gram_matrix(first_size):
    methods = [make_method("oscmfh", bits=bits) for bits in (8, 16)]
    for rows in np.split(np.arange(240), [first_size, 150]):
        chunk = Chunk(DATA.train.take(rows))
        for method in methods:
            method.learn(chunk)
    assert methods[0]._grams[1] is methods[1]._grams[1]


def test_method_releases_chunk_and_supports_deepcopy():
    method, chunk = make_method("ocmfh"), Chunk(CHUNKS[0])
    method.learn(chunk)
    clone, chunk_reference = copy.deepcopy(method), weakref.ref(chunk)
    del chunk
    gc.collect()
    assert chunk_reference() is None
    assert_array_equal(clone.encode(DATA.queries.text, "text"), method.encode(DATA.queries.text, "text"))
