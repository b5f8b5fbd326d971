"""`read_items`, which reads the arrays of some items by reference."""

import h5py
import numpy as np
import pandas as pd
import pytest

from oscmfh import InputError, load_dataset
from oscmfh.io.loading import read_items
from oscmfh.io.provenance import Provenance, write_provenance
from oscmfh.io.writing import write_split_dataset
from tests.io.writers import list_classes_by_row, make_random_arrays, write_arrays

IMAGE, TEXT, IDS = make_random_arrays().values()


def test_features_are_selected_by_role_and_oriented_by_feature_count(tmp_path):
    path = write_arrays(tmp_path, {"XAll": IMAGE.T, "YAll": TEXT, "LAll": IDS, "one": IMAGE[0]})
    items = read_items(image=path, text=path, labels=path)
    np.testing.assert_array_equal(items.features["image"], IMAGE)
    np.testing.assert_array_equal(items.features["text"], TEXT)
    assert items.array_summary.replace(str(path), "F") == (
        "Read F:XAll (transposed) as image, F:YAll as text, F:LAll as labels."
    )
    np.testing.assert_array_equal(read_items(image=path, feature_counts=(5, 4)).features["image"], IMAGE)
    np.testing.assert_array_equal(read_items(image=f"{path}:XAll'").features["image"], IMAGE)
    for feature_counts in (None, (5, 4)):
        np.testing.assert_array_equal(
            read_items(image=f"{path}:one", feature_counts=feature_counts).features["image"], IMAGE[:1]
        )
    with pytest.raises(InputError, match="XAll is 5 × 30; image must have 7 column"):
        read_items(image=path, feature_counts=(7, 4))


def test_file_with_several_arrays_requires_name(tmp_path):
    with pytest.raises(InputError, match=r"specify the array that holds the image, as in .*data\.npz:ARRAY"):
        read_items(image=write_arrays(tmp_path, {"a": IMAGE, "b": TEXT}))


def test_row_count_orients_label_vector(tmp_path):
    path = write_arrays(tmp_path, {"L": np.array([0, 1, 1])}, "v5")
    assert list_classes_by_row(read_items(labels=path).labels) == [{0}, {1}, {1}]
    assert list_classes_by_row(read_items(labels=path, row_count=1).labels) == [{1, 2}]


@pytest.mark.parametrize("ids", [[f"p{n}" for n in range(30)], list(range(30)), list(range(5, 35))])
@pytest.mark.parametrize("header", [True, False])
def test_default_pandas_header_is_skipped(tmp_path, ids, header):
    columns = {"ids": ids, "image": IMAGE, "text": TEXT, "labels": IDS}
    for role, values in columns.items():
        pd.DataFrame(values).to_csv(tmp_path / f"{role}.csv", index=False, header=header)
    items = read_items(**{role: tmp_path / f"{role}.csv" for role in columns})
    assert (items.ids, list_classes_by_row(items.labels)) == (ids, [{label} for label in IDS])
    np.testing.assert_array_equal(items.features["image"], IMAGE)
    np.testing.assert_array_equal(read_items(text=tmp_path / "text.csv").features["text"], TEXT)


def test_file_with_provenance_is_rows_first_and_described(tmp_path):
    square = np.random.default_rng(0).random((6, 6))
    content = {"image": square, "text": square + 1, "labels": np.tri(6), "class_names": list("abcdef")}
    path = write_arrays(tmp_path, content, "hdf5")
    with h5py.File(path, "r+") as file:
        write_provenance(file, Provenance("features of two models", queries=2, chunk_size=3))
    data = load_dataset(path)
    assert data.description == "data.h5 (features of two models) with a seeded split of 2 queries"
    assert data.chunk_size == 3
    np.testing.assert_array_equal(data.queries.image, square[np.random.default_rng(0).permutation(6)[:2]])
    assert read_items(labels=path).labels.names == list("abcdef")


@pytest.mark.parametrize("file_format", ["v5", "v7.3", "hdf5", "npz"])
def test_ids_are_read_from_array_files(tmp_path, file_format):
    names = ["007", "café"]
    content = {"ids": np.array([4.0, 2.0]), "names": np.array(names) if file_format == "npz" else names}
    path = write_arrays(tmp_path, content | {"halves": np.array([0.5, 1]), "matrix": IMAGE}, file_format)
    assert read_items(path).ids == [4, 2]
    assert read_items(f"{path}:names").ids == names
    with pytest.raises(InputError, match=r"halves has 0\.5 in row 1"):
        read_items(f"{path}:halves")
    with pytest.raises(InputError, match="ids must have 1 column"):
        read_items(f"{path}:matrix")


@pytest.mark.parametrize("file_format", ["v5", "hdf5"])
def test_class_names_name_label_columns(tmp_path, file_format):
    content = make_random_arrays() | {"labels": np.eye(3)[IDS], "class_names": ["sky", "sea", "dog"]}
    dataset = load_dataset(write_arrays(tmp_path, content, file_format))
    assert dataset.class_names == ["sky", "sea", "dog"]
    write_split_dataset(tmp_path / "copy.h5", dataset)
    copy = load_dataset(tmp_path / "copy.h5")
    assert (copy.class_names, copy.content_hash) == (dataset.class_names, dataset.content_hash)


def test_query_and_database_masks_are_read(tmp_path):
    arrays = {
        f"{name}_{suffix}": values
        for suffix in ("tr", "te", "db")
        for name, values in make_random_arrays().items()
    }
    mask = np.arange(30) % 4 > 0
    dataset = load_dataset(write_arrays(tmp_path, arrays | {"has_image_te": mask, "has_text_db": ~mask}))
    assert dataset.train.is_complete and dataset.queries.has_text is None
    np.testing.assert_array_equal([dataset.queries.has_image, dataset.database.has_text], [mask, ~mask])
    with pytest.raises(InputError, match="has_image_te has 29 rows"):
        load_dataset(write_arrays(tmp_path, arrays | {"has_image_te": mask[1:]}))
