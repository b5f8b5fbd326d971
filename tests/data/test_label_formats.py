"""Conversion of labels and features from Python and pandas objects."""

import numpy as np
import pandas as pd
import pytest

from oscmfh import InputError
from oscmfh.data.features import as_features
from oscmfh.data.labels import as_labels


@pytest.mark.parametrize(
    "values",
    [
        ["1", np.nan, "2"],
        [1, np.nan, 2],
        [["1"], [np.nan], ["2"]],
        pd.Series([1, None, 2]),
        pd.Series([1, None, 2], dtype="Int64"),
        pd.Series(["1", None, "2"], dtype="string"),
        pd.Series(["1", None, "2"], dtype="category"),
    ],
)
def test_nan_and_none_mean_unlabelled(values):
    labels = as_labels(values)
    assert (labels.matrix.tolist(), labels.names) == ([[1, 0], [0, 0], [0, 1]], [1, 2])


def test_single_dummy_column_keeps_class_name():
    assert as_labels(pd.get_dummies(["b"])).names == ["b"]
    assert as_labels(pd.DataFrame({"label": [1, 1]})).names == [1]


def test_matrix_with_empty_cells_is_rejected():
    with pytest.raises(InputError, match="empty cells"):
        as_labels(pd.DataFrame({"a": [1, None], "b": [0, 1]}, dtype="Int64"))


def test_series_of_vectors_converts_to_matrix():
    assert as_features(pd.Series(list(np.eye(2))), "image").tolist() == [[1, 0], [0, 1]]


def test_singleton_middle_axis_is_removed():
    assert as_features(np.eye(2)[:, None], "image").tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_torch_tensor_converts_to_matrix(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[0.5, -3.0]], dtype=getattr(torch, dtype), requires_grad=True)
    assert as_features(tensor, "image").tolist() == [[0.5, -3.0]]
    assert as_labels(tensor.sign()).matrix.tolist() == [[1, 0]]
    for other_form in (list(tensor), tensor.to_sparse()):
        assert as_features(other_form, "image").tolist() == [[0.5, -3.0]]
    assert as_labels([torch.tensor([4]), torch.tensor([4, 7])]).matrix.tolist() == [[1, 0], [1, 1]]
