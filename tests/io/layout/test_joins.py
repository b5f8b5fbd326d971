"""Tables in separate files, joined by id and by heading; and columns that have two roles."""

import numpy as np
import pandas as pd
import pytest

from oscmfh import InputError, load_dataset
from oscmfh.io.code_files import read_codes
from oscmfh.io.layout.names import Role
from oscmfh.io.loading import read_items
from tests.io.writers import list_classes_by_row

RNG = np.random.default_rng(0)
IDS = pd.Index([f"item{index}" for index in range(40)], name="id")
CLASSES = RNG.integers(3, size=40)
IMAGE, TEXT = (pd.DataFrame(RNG.normal(size=(40, n)).round(3), IDS).add_prefix("f") for n in (14, 12))
LABELS = pd.DataFrame({"label": CLASSES}, IDS)
TABLES = {
    f"{letter}_{split}": table[rows]
    for letter, table in zip("ITL", (IMAGE, TEXT, LABELS), strict=True)
    for split, rows in (("tr", slice(30)), ("te", slice(30, 40)))
}


def write_tables(directory, tables, suffix=".csv", **options):
    directory.mkdir(exist_ok=True)
    for stem, table in tables.items():
        (table.to_parquet if suffix == ".parquet" else table.to_csv)(directory / f"{stem}{suffix}", **options)
    return directory


def shuffle(table, axis=0):
    return table.sample(frac=1, random_state=1, axis=axis)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
@pytest.mark.parametrize("index_name", ["id", None])
@pytest.mark.parametrize(("stem", "axis"), [("L_tr", 0), ("T_te", 0), ("I_te", 1), ("T_te", 1)])
def test_reordered_table_gives_same_dataset(tmp_path, suffix, index_name, stem, axis):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    tables = {name: table.rename_axis(index_name) for name, table in TABLES.items()}
    dataset = load_dataset(write_tables(tmp_path, tables | {stem: shuffle(tables[stem], axis)}, suffix))
    np.testing.assert_array_equal(dataset.train.labels.argmax(axis=1), CLASSES[:30])
    np.testing.assert_array_equal(dataset.queries.image, IMAGE[30:])
    np.testing.assert_array_equal(dataset.queries.text, TEXT[30:])
    assert ("joined by id", "joined by heading")[axis] in dataset.arrays


@pytest.mark.parametrize(
    ("stem", "table", "message"),
    [
        ("L_tr", LABELS[1:31], r"L_tr\.csv.* has 1 id.* such as 'item30'"),
        ("I_te", IMAGE[30:].rename(columns={"f3": "g"}), r"I_te\.csv has 1 column heading.* such as 'g'"),
    ],
)
def test_mismatched_table_is_rejected_unless_join_is_disabled(tmp_path, stem, table, message):
    write_tables(tmp_path, TABLES | {stem: table})
    with pytest.raises(InputError, match=f"{message}.*:join=no"):
        load_dataset(tmp_path)
    dataset = load_dataset(tmp_path, keys={stem: f"{stem}.csv:join=no"})
    np.testing.assert_array_equal(dataset.queries.image, IMAGE[30:])


def test_positional_input_beside_two_orders_is_rejected(tmp_path):
    write_tables(tmp_path, {"image": IMAGE, "text": TEXT, "labels": shuffle(LABELS)})
    with pytest.raises(InputError, match="query_rows has no ids"):
        load_dataset(tmp_path, keys={"query_rows": "last 5"})
    np.save(tmp_path / "text.npy", TEXT)
    with pytest.raises(InputError, match=r"text\.npy \(text\) has no ids"):
        load_dataset(tmp_path, keys={"image": "image.csv"})


def test_seen_labels_are_joined_by_id(tmp_path):
    write_tables(tmp_path, TABLES | {"noisy": shuffle(LABELS[:30])})
    dataset = load_dataset(tmp_path, keys={"seen_labels": "noisy.csv"})
    np.testing.assert_array_equal(dataset.seen_labels, dataset.train.labels)


@pytest.mark.parametrize("ids", ["ids.txt", "labels.csv", "labels.csv:id"])
def test_items_are_joined_to_their_ids(tmp_path, ids):
    write_tables(tmp_path, {"image": IMAGE, "labels": shuffle(LABELS)})
    (tmp_path / "ids.txt").write_text("\n".join(IDS[::-1]))
    items = read_items(tmp_path / ids, image=tmp_path / "image.csv", labels=tmp_path / "labels.csv")
    np.testing.assert_array_equal(items.features["image"], IMAGE.loc[items.ids])
    assert list(items.features["image"].columns) == list(IMAGE.columns)
    assert list_classes_by_row(items.labels) == [{label} for label in LABELS["label"][items.ids]]


def test_codes_labels_and_relevance_are_joined(tmp_path):
    codes = (IMAGE > 0).astype(int)
    relevance = pd.DataFrame(CLASSES[30:, None] == CLASSES[:30], IDS[30:], IDS[:30]).astype(int)
    tables = {"q_img": codes[30:], "r_txt": shuffle(codes[:30], 1), "q_l": shuffle(LABELS[30:])}
    write_tables(tmp_path, tables | {"r_l": shuffle(LABELS[:30]), "S": shuffle(shuffle(relevance), 1)})
    result = read_codes(tmp_path)
    bits = np.unpackbits(result.codes[Role("database", "text")], axis=1).sum(axis=1)
    np.testing.assert_array_equal(bits, codes[:30].sum(axis=1))
    aligned = read_codes(
        write_tables(tmp_path / "aligned", tables | {"r_txt": codes[:30], "r_l": LABELS[:30]})
    )
    np.testing.assert_array_equal(result.codes["database", "text"], aligned.codes["database", "text"])
    np.testing.assert_array_equal(result.labels["query"] @ result.labels["database"].T, relevance)
    np.testing.assert_array_equal(read_codes(tmp_path, {"relevance": "S.csv"}).relevance, relevance)


@pytest.fixture
def concatenated_tables(tmp_path):
    """Write two views whose last column is the label, under pandas' header `0,1,…,0`."""
    tables = {
        name: pd.concat([pd.DataFrame(table.to_numpy()[:, :count]), pd.DataFrame(CLASSES)], axis=1)
        for name, table, count in (("first", IMAGE, 6), ("second", TEXT, 4))
    }
    return write_tables(tmp_path, tables, index=False)


@pytest.mark.parametrize(
    ("image", "text"), [("first.csv", "second.csv"), ("first.csv:1-6", "second.csv:1-4")]
)
def test_label_column_is_not_a_feature(concatenated_tables, image, text):
    keys = {"image": image, "text": text, "labels": "first.csv:7", "query_rows": "last 5"}
    dataset = load_dataset(concatenated_tables, keys=keys)
    np.testing.assert_array_equal(dataset.train.image, IMAGE.to_numpy()[:35, :6])
    np.testing.assert_array_equal(dataset.train.text, TEXT.to_numpy()[:35, :4])
    np.testing.assert_array_equal(dataset.train.labels.argmax(axis=1), CLASSES[:35])


def test_item_label_column_is_not_a_feature(concatenated_tables):
    path = concatenated_tables / "first.csv"
    items = read_items(image=path, labels=f"{path}:7", feature_counts=(6, None))
    np.testing.assert_array_equal(items.features["image"], IMAGE.to_numpy()[:, :6])


@pytest.mark.parametrize(
    ("image", "text", "message"),
    [
        ("first.csv:1-7", "second.csv:1-4", "column 7 of first.csv cannot be both image and labels"),
        ("first.csv:1-4", "first.csv:4-6", "column 4 of first.csv cannot be both image and text"),
    ],
)
def test_overlapping_column_ranges_are_rejected(concatenated_tables, image, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(concatenated_tables, keys={"image": image, "text": text, "labels": "first.csv:7"})


def test_text_files_named_in_keys_need_no_array_file(tmp_path):
    topics = pd.DataFrame({"topic": np.array(["sea", "city", "field"])[CLASSES]})
    table = pd.concat(
        [IMAGE.reset_index(drop=True), TEXT.reset_index(drop=True).add_prefix("t"), topics], axis=1
    )
    write_tables(tmp_path, {"colour": IMAGE, "words": TEXT, "topics": topics, "table": table}, index=False)
    dataset = load_dataset(
        tmp_path, keys={"image": "colour.csv", "text": "words.csv", "labels": "topics.csv"}
    )
    assert (len(dataset.train), dataset.widths, dataset.class_names) == (
        36,
        (14, 12),
        ["city", "field", "sea"],
    )
    keys = {"image": "table.csv:1-14", "text": "table.csv:15-26", "labels": "table.csv:topic"}
    assert load_dataset(tmp_path / "table.csv", keys=keys).content_hash == dataset.content_hash


def check_alignment(dataset):
    """Assert that each training row has the text and the class of its image."""
    rows = [IMAGE["f0"].tolist().index(value) for value in dataset.train.image[:, 0]]
    np.testing.assert_array_equal(dataset.train.image, IMAGE.iloc[rows])
    np.testing.assert_array_equal(dataset.train.text, TEXT.iloc[rows])
    np.testing.assert_array_equal(dataset.train.labels.argmax(axis=1), CLASSES[rows])


@pytest.mark.parametrize("ids", [IDS.to_numpy(str), IDS.to_numpy("S"), np.arange(40) * 3])
def test_ids_of_array_file_are_joined(tmp_path, ids):
    np.savez(tmp_path / "features.npz", image=IMAGE, text=TEXT, ids=ids)
    write_tables(tmp_path, {"labels": shuffle(LABELS.set_axis(pd.Index(ids.astype(str), name="id")))})
    check_alignment(load_dataset(tmp_path))


def test_row_numbers_of_array_file_are_not_ids(tmp_path):
    np.savez(tmp_path / "features.npz", image=IMAGE, text=TEXT, ids=np.arange(40))
    check_alignment(load_dataset(write_tables(tmp_path, {"labels": LABELS})))


@pytest.mark.parametrize("ids", [IDS[np.arange(40) // 2], pd.Index(np.arange(40) // 2, name="id")])
def test_repeated_ids_are_matched_only_in_same_order(tmp_path, ids):
    tables = {"image": IMAGE.set_axis(ids), "text": TEXT.set_axis(ids), "labels": LABELS.set_axis(ids)}
    check_alignment(load_dataset(write_tables(tmp_path, tables)))
    with pytest.raises(InputError, match="occurs 2 times"):
        load_dataset(write_tables(tmp_path, {"text": shuffle(tables["text"])}))


def test_unrecognised_key_in_two_orders_is_rejected(tmp_path):
    keys = np.arange(40) + 500
    np.savez(tmp_path / "features.npz", image=IMAGE, text=TEXT, uid=keys)
    np.savez(tmp_path / "about.npz", labels=CLASSES, uid=keys)
    check_alignment(load_dataset(tmp_path))
    np.savez(tmp_path / "about.npz", labels=CLASSES, uid=keys[::-1])
    with pytest.raises(InputError, match=r"about\.npz:uid have the same values in different orders"):
        load_dataset(tmp_path)
    check_alignment(load_dataset(tmp_path, keys={"labels": "about.npz:labels:join=no"}))


@pytest.mark.parametrize("dtype", [float, int])
def test_unrecognised_parquet_key_is_not_a_feature(tmp_path, dtype):
    pytest.importorskip("pyarrow")
    image = IMAGE.astype(dtype).set_axis(pd.RangeIndex(500, 540, name="uid")).reset_index()
    with pytest.raises(InputError, match="no array is recognised as image"):
        load_dataset(write_tables(tmp_path, {"image": image, "text": TEXT, "labels": LABELS}, ".parquet"))


def test_directory_may_mix_formats(tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    write_tables(tmp_path, {"text": TEXT})
    (tmp_path / "images.json").write_text("{}")  # Unused, so never parsed.
    (tmp_path / "classes.json").write_text(str(CLASSES.tolist()))
    with pytest.raises(InputError, match=r"(?s)as labels.*only if they are assigned a role: classes\.json"):
        load_dataset(tmp_path)
    (tmp_path / "classes.json").rename(tmp_path / "labels.json")
    check_alignment(load_dataset(tmp_path))
    (tmp_path / "labels.json").rename(tmp_path / "labels.pt")
    with pytest.raises(InputError, match="is a pickle"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(100, 140),
        pd.Index(np.arange(40.0), name="id"),
        pd.MultiIndex.from_product([range(8), list("abcde")]),
    ],
)
def test_parquet_index_is_joined(tmp_path, index):
    pytest.importorskip("pyarrow")
    image, text, labels = (table.set_axis(index) for table in (IMAGE, TEXT, LABELS))
    tables = {"image": image, "text": text, "labels": shuffle(labels)}
    check_alignment(load_dataset(write_tables(tmp_path, tables, ".parquet")))


def test_shuffled_parquet_row_numbers_beside_default_ones_are_rejected(tmp_path):
    pytest.importorskip("pyarrow")
    image, text, labels = (table.reset_index(drop=True) for table in (IMAGE, TEXT, LABELS))
    write_tables(tmp_path, {"image": image, "text": text, "labels": shuffle(labels)}, ".parquet")
    with pytest.raises(InputError, match="same row numbers in different orders"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("dtype", [bool, int, float])
def test_parquet_indicator_columns_are_joined_by_heading(tmp_path, dtype):
    pytest.importorskip("pyarrow")
    labels = pd.get_dummies(LABELS["label"], prefix="topic", dtype=dtype)
    tables = TABLES | {"L_tr": labels[:30], "L_te": labels[30:].iloc[:, ::-1]}
    dataset = load_dataset(write_tables(tmp_path, tables, ".parquet"))
    np.testing.assert_array_equal(dataset.queries.labels.argmax(axis=1), CLASSES[30:])
    assert dataset.class_names == list(labels.columns)


def test_parquet_matrix_keeps_feature_with_label_heading(tmp_path):
    pytest.importorskip("pyarrow")
    about = pd.DataFrame({"year": 2000 + np.arange(40) % 7, "topic": CLASSES}, IDS)
    tables = {"image": IMAGE.rename(columns={"f1": "y"}), "text": TEXT, "about": shuffle(about)}
    write_tables(tmp_path, tables, ".parquet")
    check_alignment(load_dataset(tmp_path, keys={"labels": "about.parquet:topic"}))


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
def test_equally_long_lists_of_class_ids_are_label_sets(tmp_path, suffix):
    def read_lists(lists):
        path = tmp_path / f"labels{suffix}"
        if suffix == ".json":
            path.write_text(str(lists))
        else:
            pytest.importorskip("pyarrow")
            pd.DataFrame({"labels": lists}).to_parquet(path)
        return read_items(labels=path, row_count=3).labels

    assert list_classes_by_row(read_lists([[0, 4], [1, 5], [0, 1]])) == [{0, 4}, {1, 5}, {0, 1}]
    assert read_lists([[0, 1], [1, 0], [0, 1]]).names is None
    with pytest.raises(InputError, match="values other than 0/1"):
        read_lists([[0, 2], [0, 0], [1, 3]])
