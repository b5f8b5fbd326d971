"""Joins of data frames by id and by heading."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from oscmfh import Dataset, InputError, Pairs
from oscmfh.data.alignment import align_columns, align_rows, get_headings
from oscmfh.data.features import as_features, to_dense

IDS = list("abcdef")
IMAGE = pd.DataFrame(np.arange(18.0).reshape(6, 3), IDS, ["x", "y", "z"])
LABELS = pd.Series(range(10, 16), IDS)


@given(order=st.permutations(range(6)), id_location=st.sampled_from(["index", "column", "integer index"]))
def test_rows_follow_first_table(order, id_location):
    image, labels = IMAGE, LABELS.iloc[order]
    if id_location == "column":
        image, labels = (table.rename_axis("ID").reset_index() for table in (image, labels))
    elif id_location == "integer index":
        image, labels = (table.rename(index=ord) for table in (image, labels))
    image, text, labels = align_rows(image=image, text=None, labels=labels)
    assert (text, np.ravel(labels).tolist()) == (None, LABELS.tolist())
    np.testing.assert_array_equal(image, IMAGE)


@given(order=st.permutations(range(6)))
def test_rows_follow_item_ids(order):
    ids, image, text = align_rows(ids=IDS, image=IMAGE.iloc[order], text=IMAGE.to_numpy())
    assert ids == IDS
    np.testing.assert_array_equal(image, IMAGE)
    np.testing.assert_array_equal(text, IMAGE)


def test_columns_of_one_shuffled_frame_keep_their_order():
    frame = pd.DataFrame({"sku": [1, 2, 3, 0], "x": [0.1, 0.2, 0.3, 0.4]}).iloc[[3, 1, 0, 2]]
    for ids in (frame["sku"], (frame["sku"] + 100).tolist()):
        assert align_rows(ids=ids, image=frame[["x"]])[1]["x"].tolist() == [0.4, 0.2, 0.1, 0.3]


def test_shuffled_row_numbers_are_not_taken_for_item_ids():
    labels = pd.Series(["x", "y", "z"], [2, 0, 1])
    with pytest.raises(InputError, match="labels has unnamed row numbers"):
        align_rows(ids=range(3), image=np.eye(3), labels=labels)
    assert align_rows(ids=range(3), labels=labels.rename_axis("id"))[1].tolist() == ["y", "z", "x"]
    assert align_rows(ids=[2, 0, 1], labels=labels)[1] is labels


def test_row_of_frame_is_aligned_by_heading():
    row = pd.Series({"b": 2.0, "id": 7, "a": 1.0})
    assert align_columns(row, ("a", "b"), "image").to_numpy().tolist() == [[1, 2]]


def test_default_index_is_matched_by_position():
    labels = LABELS.reset_index(drop=True)
    assert align_rows(image=IMAGE[::-1], labels=labels)[1] is labels


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"image": IMAGE, "labels": LABELS.rename({"c": "q"})}, "labels has 1 id.* such as 'q'"),
        ({"image": IMAGE, "labels": LABELS[:5]}, "image has 1 id.* such as 'f'"),
        ({"ids": list("abcdeq"), "image": IMAGE}, "image has 1 id.* such as 'f'"),
        ({"image": IMAGE.iloc[[0, 0, 1]], "labels": LABELS.iloc[[1, 0, 0]]}, "'a' occurs 2 times"),
        ({"image": IMAGE, "text": IMAGE.to_numpy(), "labels": LABELS[::-1]}, "text has no ids"),
        ({"image": pd.DataFrame(np.eye(3)), "labels": pd.Series([5, 6, 7])[::-1]}, "same row numbers"),
    ],
)
def test_mismatched_rows_are_rejected(tables, message):
    with pytest.raises(InputError, match=message):
        align_rows(**tables)


def test_columns_follow_expected_headings():
    frame = IMAGE[["z", "x", "y"]].rename_axis("id").reset_index()
    np.testing.assert_array_equal(align_columns(frame, get_headings(IMAGE), "image"), IMAGE)
    unnamed = pd.DataFrame(IMAGE.to_numpy())
    assert align_columns(unnamed, get_headings(IMAGE), "image") is unnamed
    np.testing.assert_array_equal(align_columns(unnamed[[2, 0, 1]], get_headings(unnamed), "image"), IMAGE)
    with pytest.raises(InputError, match=r"image has 1 column heading.* such as 'w'"):
        align_columns(IMAGE.rename(columns={"x": "w"}), get_headings(IMAGE), "image")


@pytest.mark.parametrize("heading", ["id", "image_id", "filename", "Key"])
@pytest.mark.parametrize("ids", [IDS, [7, 3, 9, 4, 1, 2]])
def test_id_column_is_joined_and_removed(heading, ids):
    image, labels = (table.set_axis(pd.Index(ids, name=heading)).reset_index() for table in (IMAGE, LABELS))
    image, labels = align_rows(image=image, labels=labels[::-1])
    np.testing.assert_array_equal(image, IMAGE)
    np.testing.assert_array_equal(labels, LABELS.to_frame())


def test_repeated_ids_are_not_features():
    image = IMAGE.reset_index(drop=True).assign(id=[5, 5, 8, 8, 9, 9], path=IDS)
    np.testing.assert_array_equal(align_rows(image=image)[0], IMAGE)
    with pytest.raises(InputError, match="'9' occurs 2 times"):
        align_rows(image=image, text=image[::-1])


def test_word_counts_with_id_headings_are_features():
    counts = pd.DataFrame({"file": [0, 0, 1, 0], "id": [0, 2, 0, 0], "key": [0, 1, 2, 3]})
    np.testing.assert_array_equal(align_rows(text=counts)[0], counts)
    for row in (counts[1:2], counts.iloc[1]):
        assert align_columns(row, get_headings(counts), "text").to_numpy().tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("rows", [np.array([2, 0]), np.arange(6) % 2 == 0, slice(1, 3)])
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        sparse.coo_matrix,
        pd.DataFrame,
        lambda values: pd.Series(list(values), range(5, -1, -1)),
    ],
)
def test_pairs_take_selects_by_position(convert, rows):
    values = np.eye(6)
    pairs = Pairs(convert(values), convert(values), convert(values)).take(rows)
    assert len(pairs) == len(values[rows])
    for taken in (pairs.image, pairs.text, pairs.labels):
        np.testing.assert_array_equal(to_dense(as_features(taken, "taken")), values[rows])


def test_masks_and_seen_labels_are_joined():
    pairs = Pairs(IMAGE, IMAGE[::-1], LABELS, has_text=(LABELS > 11)[::-1])
    assert pairs.has_text.tolist() == [False, False, True, True, True, True]
    with pytest.raises(InputError, match="has_text has no ids"):
        Pairs(IMAGE, IMAGE[::-1], LABELS, has_text=pairs.has_text)
    dataset = Dataset("name", "", pairs, pairs, seen_labels=LABELS[::-1]).with_training_sample(3)
    assert dataset.seen_labels.tolist() == dataset.train.labels.tolist()
    with pytest.raises(InputError, match="labels has no ids"):
        Dataset("name", "", Pairs(IMAGE, IMAGE, LABELS.to_numpy()), pairs, seen_labels=LABELS[::-1])
