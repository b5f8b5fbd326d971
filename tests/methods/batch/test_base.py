"""The guarantees of `BatchMethod` in addition to the method contract."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from oscmfh import make_method
from oscmfh.data.features import MODALITIES, to_dense
from oscmfh.methods.batch.cmfh import CMFH
from tests.support import fit_stream, make_small_dataset

DATA = make_small_dataset()
parametrize_methods = pytest.mark.parametrize(
    "name", ["cmfh", "scm", "fsh", "sdmfh", "gsfh", "lcmfh", "dsmfh", "dsmfh-kernel"]
)


@pytest.fixture
def training_chunks(monkeypatch):
    """Record the chunk of every call to `CMFH._train`."""
    chunks, train = [], CMFH._train

    def record_chunk(method, chunk, rng):
        chunks.append(chunk)
        return train(method, chunk, rng)

    monkeypatch.setattr(CMFH, "_train", record_chunk)
    return chunks


@parametrize_methods
def test_codes_are_independent_of_chunk_size(name):
    single_chunk, many_chunks = (
        fit_stream(make_method(name, bits=16), DATA.train, size) for size in (240, 7)
    )
    assert not single_chunk.is_online
    for modality in MODALITIES:
        queries = getattr(DATA.queries, modality)
        assert_array_equal(single_chunk.encode(queries, modality), many_chunks.encode(queries, modality))
        assert_array_equal(single_chunk.database_codes(modality), many_chunks.database_codes(modality))


@parametrize_methods
def test_memory_is_subquadratic_in_row_count(name):
    row_count = 8000
    method = make_method(name, bits=8, **({"anchors": 20} if hasattr(make_method(name), "anchors") else {}))
    fit_stream(method, DATA.train, 240).hash_functions()  # Exclude JIT compilation from the peak.
    fit_stream(method, make_small_dataset(row_count).train, row_count)
    tracemalloc.start()
    try:
        method.hash_functions()
        assert tracemalloc.get_traced_memory()[1] < row_count**2 / 2
    finally:
        tracemalloc.stop()


@parametrize_methods
def test_constant_features_give_finite_results(name):
    method = make_method(name, bits=4).fit(np.full((9, 3), 0.1), np.zeros((9, 2)), ["cat"] * 9)
    assert np.isfinite(method.hash_functions()[0](np.ones((1, 3)))).all()
    assert np.isfinite(method.objective_).all()


@pytest.mark.parametrize("name", ["cmfh", "fsh"])
def test_unsupervised_methods_need_no_labels(name):
    unlabelled = make_method(name).fit(DATA.train.image, DATA.train.text)
    labelled = fit_stream(make_method(name), DATA.train, 240)
    assert_array_equal(unlabelled.database_codes(), labelled.database_codes())


def test_training_is_lazy_and_runs_once(training_chunks):
    method = fit_stream(CMFH(), DATA.train, 60)
    assert not training_chunks
    method.database_codes()
    method.encode(DATA.queries.text, "text")
    assert [chunk.count for chunk in training_chunks] == [240]


def test_small_dense_chunk_preserves_sparse_storage(training_chunks):
    last = DATA.queries.take(slice(2))
    last = dataclasses.replace(last, text=to_dense(last.text) + 1)
    fit_stream(fit_stream(CMFH(), DATA.train, 60), last, 2).hash_functions()
    assert sparse.issparse(training_chunks[0].pairs.text)
    assert_array_equal(
        to_dense(training_chunks[0].pairs.text), np.vstack([to_dense(DATA.train.text), last.text])
    )


def test_database_codes_returns_copy():
    method = fit_stream(CMFH(), DATA.train, 240)
    expected = method.database_codes().copy()
    method.database_codes()[:] = 0
    assert_array_equal(method.database_codes(), expected)
