"""`oscmfh inspect`, and the error message for each invalid file."""

import pickle

import h5py
import numpy as np
import pytest
from scipy import sparse

from tests.io.writers import make_random_arrays, write_arrays
from tests.support import run_cli

IMAGE, TEXT, IDS = make_random_arrays().values()


def normalize_output(result):
    return " ".join(result.output.split())


def get_error_message(path):
    error = run_cli("inspect", path, status=2).stderr
    assert error.startswith(f"Error: {path}") and error.count("\n") == 1
    return error


def test_output_describes_each_array(tmp_path):
    content = {"a": IMAGE.T, "YAll": np.eye(30, 40), "LAll": IDS + 5, "unused": np.ones(3)}
    output = normalize_output(
        run_cli("inspect", write_arrays(tmp_path, content), "--key", "image=a", "--queries", 6)
    )
    assert "a 5 × 30 float64 image, transposed" in output
    assert "unused 3 rows float64 not used" in output
    assert "train 24 5 dense, 100.0% non-zero 40 sparse, 2.5% non-zero 1.00 (1 to 1)" in output
    queries = np.count_nonzero(IDS[np.random.default_rng(0).permutation(30)[:6]] == 2)
    assert f" 7 {10 - queries} {queries} " in output


def test_suspicious_data_gets_warnings(tmp_path):
    assert (
        "Nothing looks suspicious" in run_cli("inspect", write_arrays(tmp_path, make_random_arrays())).output
    )
    labels = np.eye(4)[np.sort(IDS)]
    labels[0] = 0
    split = {"train": np.arange(28), "test": np.arange(26, 30)}
    output = normalize_output(
        run_cli("inspect", write_arrays(tmp_path, {"image": IMAGE, "text": labels, "labels": labels} | split))
    )
    for warning in (
        "train rows with no label: 1",
        "classes that no training row has: 4",
        "sorted by class",
        "text features that are constant over the training rows: 1",
        "train rows whose text features are all zero: 1",
        "the text features equal the labels",
        "queries that are also training rows: 2",
    ):
        assert warning in output


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_extreme_units_get_warning(tmp_path, factor):
    output = normalize_output(
        run_cli("inspect", write_arrays(tmp_path, make_random_arrays() | {"text": TEXT * factor}))
    )
    assert "the text features are in extreme units" in output
    assert "the image features" not in output


@pytest.mark.parametrize("status", [0, 2])
def test_terminal_escapes_are_replaced(tmp_path, status):
    names = np.array(["\x1b[2Ja", "b\x9b", "c\x07"])[np.sort(IDS)]
    content = {"image": IMAGE, "labels": names, "\x1b]0;title\x07": TEXT} | ({} if status else {"text": TEXT})
    output = run_cli(
        "inspect", write_arrays(tmp_path, content), "--queries", 29 if not status else 3, status=status
    ).output
    assert "0;title" in output
    assert not set(output) & set("\x1b\x9b\x07")


def test_unknown_layout_lists_arrays_once_with_keys(tmp_path):
    output = normalize_output(
        run_cli("inspect", write_arrays(tmp_path, {"a": IMAGE, "b": TEXT, "L": IDS}), status=2)
    )
    assert output.count("30 × 5") == 1
    assert "keys: image: ARRAY" in output


def test_missing_registered_dataset_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCMFH_DATA", str(tmp_path))
    assert "data prepare nuswide" in run_cli("inspect", "nuswide", status=2).stderr


def make_invalid_matrix(value):
    values = np.eye(30, 20)
    values[[11, 20], 3] = value
    return values


@pytest.mark.parametrize("file_format", ["v5", "v7.3", "hdf5", "npz"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": make_invalid_matrix(np.nan) + 1}, "image contains NaN in row 12 "),
        ({"text": make_invalid_matrix(-np.inf).T}, "text contains -inf in row 12 "),
        ({"text": sparse.csc_array(make_invalid_matrix(np.inf))}, "text contains inf in row 12 "),
        ({"text": TEXT[1:]}, "row counts differ: image is 30 × 5, text is 29 × 4"),
        ({"labels": IMAGE[:, :3]}, "labels: labels are a matrix with values other than 0/1"),
        ({"labels": IDS + 0.5}, "labels: labels contain 0.5"),
        ({"labels": np.arange(30)}, "labels has a different class in every row"),
        ({"labels": np.zeros((30, 3))}, "labels has no labelled row"),
        ({"text": sparse.eye_array(30, 20_001, format="csr")}, "text has 20,001 features per row"),
    ],
)
def test_invalid_array_is_rejected(tmp_path, file_format, change, message):
    assert message in get_error_message(write_arrays(tmp_path, make_random_arrays() | change, file_format))


@pytest.mark.parametrize("file_format", ["v5", "v7.3", "hdf5", "npz"])
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.98])
def test_truncated_file_is_rejected(tmp_path, file_format, fraction):
    path = write_arrays(tmp_path, make_random_arrays(), file_format)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "truncated or damaged" in get_error_message(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html>", "is a web page"),
        (b"404: Not Found", "is not a MATLAB, HDF5, NumPy"),
        (pickle.dumps({"image": IMAGE}), "is a pickle"),
        (None, "no such file"),
    ],
    ids=["empty", "lfs", "page", "text", "pickle", "absent"],
)
def test_non_data_file_is_rejected(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data.mat").write_bytes(content)
    assert message in get_error_message(tmp_path / "data.mat")


def test_empty_directory_is_rejected(tmp_path):
    assert "has no arrays" in get_error_message(tmp_path)


def test_pickled_array_is_rejected(tmp_path):
    assert "never loaded" in get_error_message(
        write_arrays(tmp_path, make_random_arrays() | {"labels": IDS.astype(object)})
    )


def test_out_of_range_sparse_index_is_rejected(tmp_path):
    path = write_arrays(tmp_path, make_random_arrays() | {"text": sparse.csr_array(TEXT)}, "hdf5")
    with h5py.File(path, "r+") as file:
        file["text/indices"][0] = 10**6
    assert "truncated or damaged" in get_error_message(path)


@pytest.mark.parametrize("row_count", [10**12, 4 * 10**6])
def test_array_larger_than_memory_is_rejected(tmp_path, row_count):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        for name, column_count in (("image", 20_000), ("text", 19_000)):
            file.create_dataset(name, (row_count, column_count), "f8", chunks=True)
        file.create_dataset("labels", (row_count, 2), "u1", chunks=True, fillvalue=1)
    assert "GB is free" in get_error_message(tmp_path / "huge.h5")
