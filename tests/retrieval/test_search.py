import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from oscmfh import InputError, hamming_top_k
from oscmfh.retrieval.collapse import describe_collapse


def compute_reference_distances(queries, database):
    return np.unpackbits(queries[:, None] ^ database[None], axis=2).sum(axis=2)


@given(
    byte_count=st.sampled_from([1, 2, 3, 4, 8, 9, 16, 24, 32, 40]),
    row_count=st.sampled_from([1, 63, 64, 65, 700, 5000]),
    distinct=st.sampled_from([1, 5, 5000]),
    query_count=st.sampled_from([1, 33, 130]),
    k=st.sampled_from([1, 7, 100, 10**6]),
    seed=st.integers(0, 99),
)
def test_top_k_matches_stable_sort(byte_count, row_count, distinct, query_count, k, seed):
    rng = np.random.default_rng(seed)
    database = rng.integers(256, size=(distinct, byte_count), dtype=np.uint8)[
        rng.integers(distinct, size=row_count)
    ]
    queries = rng.integers(256, size=(query_count, byte_count), dtype=np.uint8)[
        rng.integers(query_count, size=query_count)
    ]
    distances = compute_reference_distances(queries, database)
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    actual = hamming_top_k(queries, database, k)
    assert_array_equal(actual[1], order)
    assert_array_equal(actual[0], np.take_along_axis(distances, order, axis=1))


@pytest.mark.parametrize("query_count", [1, 64])
def test_decreasing_distances_do_not_overflow_candidate_buffer(query_count):
    database = np.packbits(np.arange(512) >= np.repeat(np.arange(513), 3)[:, None], axis=1)
    distances, indices = hamming_top_k(np.zeros((query_count, 64), np.uint8), database, 4)
    assert distances.tolist() == [[0, 0, 0, 1]] * query_count
    assert indices.tolist() == [[1536, 1537, 1538, 1533]] * query_count


@pytest.mark.parametrize("bits", [64, 128, 192, 256, 1024])
def test_bit_sliced_search_handles_distances_from_zero_to_code_length(bits):
    codes = np.packbits(np.arange(bits) < np.linspace(0, bits, 300).round()[:, None], axis=1)
    expected = np.sort(compute_reference_distances(codes[::-3], codes), axis=1)
    for k in (1, 299):
        assert_array_equal(hamming_top_k(codes[::-3], codes, k)[0], expected[:, :k])


def test_distances_match_faiss():
    codes = np.random.default_rng(0).integers(256, size=(3000, 8), dtype=np.uint8)
    index = faiss.IndexBinaryFlat(64)
    index.add(codes)
    assert_array_equal(hamming_top_k(codes[:200], codes, 20)[0], index.search(codes[:200], 20)[0])


def test_top_k_accepts_any_memory_layout_and_empty_inputs():
    codes = np.random.default_rng(0).integers(256, size=(200, 16), dtype=np.uint8)
    for view in (
        codes[::2, :8],
        np.asfortranarray(codes),
        np.frombuffer(codes.tobytes(), np.uint8, 800, 3).reshape(-1, 8),
    ):
        assert_array_equal(hamming_top_k(view, view, 3), hamming_top_k(view.copy(), view.copy(), 3))
    assert hamming_top_k(codes[:0], codes, 3)[1].shape == (0, 3)
    assert hamming_top_k(codes, codes[:0], 3)[1].shape == (200, 0)


def test_top_k_rejects_invalid_arguments():
    codes = np.zeros((3, 2), np.uint8)
    for arguments, message in [
        ((codes.astype(float), codes, 1), "packed uint8"),
        ((codes, codes[:, :1], 1), "same length"),
        ((codes, codes, 0), "at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            hamming_top_k(*arguments)


def test_collapse_is_reported_for_constant_bits_and_few_codes():
    rng = np.random.default_rng(0)
    labels = (rng.random((300, 8)) < 0.3).astype(np.uint8)
    random_codes = rng.integers(256, size=(300, 2), dtype=np.uint8)
    assert describe_collapse(random_codes, 16, labels) == []
    assert describe_collapse(random_codes | np.uint8([255, 0]), 16, labels) == ["8 of 16 bits are constant"]
    two_codes = np.repeat(np.uint8([[0, 0], [255, 255]]), 150, axis=0)
    assert describe_collapse(two_codes, 16, labels)[0].startswith("only 2 distinct codes")
    assert describe_collapse(two_codes, 16, np.repeat(np.eye(2, dtype=np.uint8), 150, axis=0)) == []


@pytest.mark.parametrize("classes", [2, 3, 4, 5])
def test_one_code_per_class_is_not_reported_as_collapse(classes):
    rng, ids = np.random.default_rng(0), np.arange(60) % classes
    labels = np.eye(classes, dtype=np.uint8)[ids]
    for _ in range(20):
        assert describe_collapse(rng.integers(256, size=(classes, 2), dtype=np.uint8)[ids], 16, labels) == []
    assert "16 of 16 bits are constant" in describe_collapse(np.ones((60, 2), np.uint8), 16, labels)
