import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from oscmfh import InputError, make_method
from oscmfh.data.labels import align_labels, as_labels, is_sorted_by_class, merge_class_names


@pytest.mark.parametrize("missing", [None, "", " ", np.nan, pd.NA, []])
def test_missing_value_is_not_class(missing):
    labels = as_labels(pd.Series(["b", missing, "a"], dtype=object))
    assert (labels.names, labels.matrix.tolist()) == (["a", "b"], [[0, 1], [0, 0], [1, 0]])


def test_nested_arrays_are_rejected():
    with pytest.raises(InputError, match="not a class id or name"):
        as_labels([[np.ones(2)], []])


@pytest.mark.parametrize("queries", [[1, 2, 3, 4, 5], [1, 3, 5]])
def test_off_by_one_ids_are_rejected(queries):
    for splits in ((queries, range(5)), (range(5), queries)):
        with pytest.raises(InputError, match="off by one"):
            align_labels(*(as_labels(list(split)) for split in splits))


@pytest.mark.parametrize("queries", [[1, 2, 3, 4], [5], [0, 1, 2, 3, 4, 5], [2, 7, 9]])
def test_splits_may_have_different_classes(queries):
    assert align_labels(as_labels(queries), as_labels(list(range(5))))[0].sum() == len(queries)


def test_excess_classes_are_rejected():
    with pytest.raises(InputError, match="5,001 classes"):
        as_labels(np.arange(5_001))


def test_ids_and_sparse_matrices_stay_sparse(monkeypatch):
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    ids = np.arange(20_000) % 5_000
    for values in (ids, [{id_} for id_ in ids.tolist()], as_labels(ids).sparse.tocoo().astype(float)):
        labels = as_labels(values)
        assert labels.shape == (20_000, 5_000)
        assert labels.sparse.indices.tolist() == ids.tolist()


def test_dense_and_sparse_matrices_are_equal():
    rows = [["b", "a", "b"], [], ["c"]]
    matrix = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 1]])
    for values in (rows, matrix, sparse.csr_matrix(matrix), sparse.csr_array(2 * matrix - 1)):
        labels = as_labels(values)
        assert labels.matrix.tolist() == labels.sparse.toarray().tolist() == matrix.tolist()
        assert labels.matrix.dtype == labels.sparse.dtype == np.uint8


@pytest.mark.parametrize(
    ("train", "queries", "expected_names"),
    [
        ([-1, 0, 1, 2], [0, 2], [0, 1, 2]),
        ([-1, 0, 1], [0, 1], [0, 1]),
        ([-1, 1], [1, 2], [1, 2]),
        (["-1", "cat", "dog"], ["cat"], ["cat", "dog"]),
        ([-1, 1], [-1], [-1, 1]),
        ([-1, -2, 0, 1], [0], [-2, -1, 0, 1]),
    ],
)
def test_minus_one_is_unlabelled_unless_it_is_class(train, queries, expected_names):
    splits = as_labels(train), as_labels(queries)
    assert merge_class_names(*splits) == expected_names
    assert align_labels(*splits)[0].tolist() == [[row == name for name in expected_names] for row in train]


@pytest.mark.parametrize("ids", [[-1, -1], [-1, 0, 1]])
def test_ambiguous_minus_one_is_rejected(ids):
    with pytest.raises(InputError, match="could be a class or mean unlabelled"):
        align_labels(as_labels(ids), as_labels(ids))
    with pytest.raises(InputError, match="could be a class or mean unlabelled"):
        as_labels(ids).match_known_classes([])


def test_minus_one_keeps_its_meaning_across_chunks():
    assert as_labels([-1, 1]).match_known_classes([0, 1, 2]).matrix.tolist() == [[0], [1]]
    assert as_labels([-1, -1]).match_known_classes([0, 1, 2]).shape == (2, 0)
    assert as_labels([-1, -1]).match_known_classes([-1, 1]).names == [-1]
    with pytest.raises(InputError, match=r"two classes -1 and \+1, but these include 2"):
        as_labels([-1, 2]).match_known_classes([-1, 1])


def test_method_trains_on_minus_one_as_on_zero_rows():
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(200) < 0.7, -1, np.arange(200) % 5)
    image, text = rng.normal(size=(2, 200, 8))
    sentinel, zero_rows = (
        make_method("oscmfh", bits=16).fit(image, text, labels).encode(image, "image")
        for labels in (ids, ids[:, None] == np.arange(5))
    )
    assert np.array_equal(sentinel, zero_rows)


@pytest.mark.parametrize("class_count", [2, 10, 200])
def test_is_sorted_by_class_distinguishes_sorted_from_shuffled_rows(class_count):
    rng = np.random.default_rng(0)
    single = np.eye(class_count, dtype=np.uint8)[np.arange(1000) * class_count // 1000]
    multiple = single | (rng.random(single.shape) < 1 / class_count)
    for labels in (single, multiple, single[::-1], np.vstack([single, single])):
        assert is_sorted_by_class(labels)
        assert not any(is_sorted_by_class(rng.permutation(labels)) for _ in range(20))
    assert not is_sorted_by_class(np.zeros_like(single))
