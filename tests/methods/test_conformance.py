"""Every registered method satisfies the contract."""

import pytest
from numpy.testing import assert_array_equal

from oscmfh import make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import MODALITIES
from oscmfh.methods.registry import list_method_names
from oscmfh.testing import check_method
from tests.support import make_small_dataset

pytestmark = pytest.mark.parametrize("name", list_method_names())

DATA = make_small_dataset()


def test_method_passes_conformance_checks(name):
    check_method(name)


def test_method_declares_code_refresh(name):
    assert isinstance(make_method(name).refreshes_codes, bool)


def test_shared_and_isolated_runs_have_equal_codes(name):
    isolated, first, second = (make_method(name, bits=bits) for bits in (16, 8, 16))
    for start in range(0, 240, 60):
        pairs = DATA.train.take(slice(start, start + 60))
        isolated.learn(Chunk(pairs))
        shared_chunk = Chunk(pairs)
        first.learn(shared_chunk)
        second.learn(shared_chunk)
    first.hash_functions()
    for modality in MODALITIES:
        queries = getattr(DATA.queries, modality)
        assert_array_equal(second.encode(queries, modality), isolated.encode(queries, modality))
        assert_array_equal(second.database_codes(modality), isolated.database_codes(modality))
