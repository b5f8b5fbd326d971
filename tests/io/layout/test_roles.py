"""Keys, splits and ambiguous layouts."""

import re
import textwrap
import tracemalloc

import h5py
import numpy as np
import pytest
import yaml
from scipy import sparse

from oscmfh import InputError, load_dataset
from oscmfh.io.formats import lazy_array
from tests.io.writers import assert_pairs_equal, make_random_arrays, write_arrays

IMAGE, TEXT, IDS = make_random_arrays().values()
ONE_HOT = np.eye(3, dtype=np.uint8)[IDS]
ROWS = np.arange(30)


def assert_rows(pairs, rows):
    assert_pairs_equal(pairs, IMAGE[rows], TEXT[rows], ONE_HOT[rows])


def assert_default_split(dataset):
    assert_rows(dataset.queries, np.random.default_rng(0).permutation(30)[:3])


def make_split_arrays(**rows):
    columns = {"I": IMAGE, "T": TEXT, "L": IDS}
    return {f"{letter}_{split}": values[rows[split]] for split in rows for letter, values in columns.items()}


def test_unsplit_file_gets_described_default_split(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_arrays(tmp_path, make_random_arrays(), name="test")
    dataset = load_dataset("~/test.npz")
    assert_default_split(dataset)
    assert (dataset.name, dataset.description) == (
        "test",
        "test.npz with a default seeded split of 3 queries",
    )


@pytest.mark.parametrize("file_format", ["v5", "v7.3"])
def test_keys_resolve_cells_fields_and_other_files(tmp_path, file_format):
    path = write_arrays(
        tmp_path, {"s": {"views": [TEXT, IMAGE, IMAGE * 2], "fold": [ROWS[:4] + 1]}}, file_format
    )
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/about.csv").write_text("year,Topic\n" + "".join(f"1999,c{i}\n" for i in IDS))
    keys = {"image": "s.views{2}", "text": "S.Views{1}", "labels": "meta/about.csv:topic"}
    dataset = load_dataset(path, keys=keys | {"query_rows": "s.fold{1}"})
    assert_rows(dataset.queries, ROWS[:4])
    assert_rows(dataset.train, ROWS[4:])


def test_keys_resolve_hdf5_paths_and_single_array_files(tmp_path):
    path = write_arrays(tmp_path, {"a": {"b": IMAGE}, "text": TEXT * 2, "labels": IDS}, "hdf5")
    np.save(tmp_path / "words.npy", TEXT)
    assert_default_split(load_dataset(path, keys={"image": "/a/b", "text": "words.npy"}))


def test_one_file_per_split_is_loaded(tmp_path):
    for name, rows in (("train", ROWS[5:]), ("test", ROWS[:5])):
        write_arrays(tmp_path, {"image": IMAGE[rows], "text": TEXT[rows], "labels": IDS[rows]}, name=name)
    assert_rows(load_dataset(tmp_path).queries, ROWS[:5])


@pytest.mark.parametrize("file_format", ["v5", "v7.3"])
def test_labels_in_cell_arrays_are_loaded(tmp_path, file_format):
    for labels in ([f"class {i}" for i in IDS], [np.array([i, i + 0.0]) for i in IDS]):
        assert_default_split(
            load_dataset(write_arrays(tmp_path, make_random_arrays() | {"labels": labels}, file_format))
        )


@pytest.mark.parametrize(
    "content",
    [
        {"X": IMAGE, "Y": TEXT, "L": IDS},
        {"X": IMAGE, "T": TEXT, "Y": IDS},
        {"X": IMAGE, "T": TEXT, "Y": IDS, "L": ONE_HOT},
        {
            "X": IMAGE,
            "T": TEXT,
            "L": IDS,
            "images": np.ones((30, 4, 4)),
            "lr": np.array(0.1),
            "bits": np.array([16, 32]),
            "V": TEXT,
        },
        {
            "X": IMAGE,
            "T": TEXT,
            "L": IDS,
            "index": ROWS,
            "train_loss": IMAGE[:9, 0],
            "names": ROWS.astype(str),
        },
        {"X": IMAGE.T, "T": TEXT, "L": ONE_HOT.T},
        {"X": IMAGE, "T": TEXT, "L": IDS, "images": IDS.astype(str), "train": np.array(20)},
    ],
)
def test_unambiguous_layout_needs_no_keys(tmp_path, content):
    assert_default_split(load_dataset(write_arrays(tmp_path, content)))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ({"X": IMAGE, "T": TEXT, "Y": TEXT * 2, "L": IDS}, "text could be T or Y"),
        ({"image": IMAGE, "X": IMAGE * 2, "T": TEXT, "L": IDS}, "image could be X or image"),
        ({"X": IMAGE, "T": TEXT, "L": IDS, "labels": IDS[::-1]}, "labels could be L or labels"),
        ({"X": IMAGE[:, :3], "T": TEXT[:, :3], "L": ONE_HOT}, "fit both rows first and features first"),
    ],
)
def test_ambiguity_error_suggests_valid_keys(tmp_path, content, problem):
    path = write_arrays(tmp_path, content)
    with pytest.raises(InputError, match=problem) as error_info:
        load_dataset(path)
    message = str(error_info.value)
    assert all(f"  {name}: 30 " in message for name in content)
    dataset = load_dataset(path, **yaml.safe_load(textwrap.dedent(message[message.index("  keys:") :])))
    assert (len(dataset.train), len(dataset.queries)) == (27, 3)


@pytest.mark.parametrize(
    "names",
    [
        "train_img train_txt train_img_lab test_img test_txt test_img_lab",
        "train_imgs_deep train_texts_doc train_imgs_labels test_imgs_deep test_texts_doc test_imgs_labels",
        "VDatabase YDatabase databaseL VTest YTest testL",
        "X1_train X2_train Y_train X1_test X2_test Y_test",
        "view0_trn view1_trn gnd_trn view0_tst view1_tst gnd_tst",
    ],
)
def test_common_array_names_are_recognised(tmp_path, names):
    content = dict(zip(names.split(), make_split_arrays(tr=ROWS[6:], te=ROWS[:6]).values(), strict=True))
    dataset = load_dataset(write_arrays(tmp_path, content, "v5"))
    assert_rows(dataset.queries, ROWS[:6])
    assert f"{names.split()[3]} as query image, {names.split()[4]} as query text" in dataset.arrays


@pytest.mark.parametrize(
    "make_labels",
    [
        lambda a, b: {"img_labels": a, "txt_labels": b},
        lambda a, b: {"Y": [a, b]},
        lambda a, b: {"L1": a, "L2": b},
    ],
)
def test_per_view_labels_must_be_equal(tmp_path, make_labels):
    views = {"X1": IMAGE.T, "X2": TEXT.T}
    assert_default_split(load_dataset(write_arrays(tmp_path, views | make_labels(IDS, IDS), "v5")))
    with pytest.raises(InputError, match="labels could be"):
        load_dataset(write_arrays(tmp_path, views | make_labels(IDS, np.sort(IDS)), "v5"))


@pytest.mark.parametrize("labels", [IDS, ONE_HOT])
def test_labels_are_rejected_as_text(tmp_path, labels):
    path = write_arrays(tmp_path, {"X": [IMAGE, TEXT, TEXT], "y": labels}, "v5")
    with pytest.raises(InputError, match="text: ARRAY"):
        load_dataset(path)
    with pytest.raises(InputError, match="y cannot be both text and labels"):
        load_dataset(path, keys={"image": "X{1}", "text": "y", "labels": "y"})
    assert_default_split(load_dataset(path, keys={"image": "X{1}", "text": "X{2}"}))


def test_suggested_text_file_key_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    write_arrays(tmp_path, {"image": IMAGE, "text": TEXT})
    (tmp_path / "list.txt").write_text("".join(f"pics/{row // 5}.jpg {IDS[row]}\n" for row in ROWS))
    with pytest.raises(InputError, match=r" list\.txt:2- "):
        load_dataset(f"{tmp_path.name}/data.npz", keys={"labels": "list.txt"})
    assert_default_split(load_dataset(f"{tmp_path.name}/data.npz", keys={"labels": "list.txt:2-"}))


@pytest.mark.parametrize(
    "vectors",
    [
        {"fold_a": ROWS[:4]},
        {"held": ROWS[5:20]},
        {"seen": ROWS < 5},
        {"split": ROWS.astype(str)},
        {"R": (7 * ROWS % 30 + 1).astype(np.uint8)},
    ],
)
def test_unrecognised_split_vector_is_rejected(tmp_path, vectors):
    path = write_arrays(tmp_path, make_random_arrays() | vectors)
    with pytest.raises(InputError, match=f"{next(iter(vectors))} may define a split"):
        load_dataset(path)
    assert_default_split(load_dataset(path, queries=3))


@pytest.mark.parametrize(
    ("text", "rows"), [("last 4", ROWS[26:]), ("First 4", ROWS[:4]), ("3-6", ROWS[2:6]), ("28-", ROWS[27:])]
)
def test_query_rows_accepts_range(tmp_path, text, rows):
    dataset = load_dataset(
        write_arrays(tmp_path, make_random_arrays() | {"train_idx": ROWS}), keys={"query_rows": text}
    )
    assert_rows(dataset.queries, rows)
    assert_rows(dataset.train, np.setdiff1d(ROWS, rows))
    assert dataset.description == f"data.npz with query rows {text}"


def test_seen_labels_follow_training_rows(tmp_path):
    noisy = np.sort(IDS)
    keys = {"seen_labels": "noisy"}
    dataset = load_dataset(
        write_arrays(tmp_path, make_random_arrays() | {"noisy": noisy, "test": ROWS[:5]}), keys=keys
    )
    assert_rows(dataset.train, ROWS[5:])
    np.testing.assert_array_equal(dataset.seen_labels, np.eye(3)[noisy[5:]])
    splits = make_split_arrays(tr=ROWS[5:], te=ROWS[:5])
    dataset = load_dataset(write_arrays(tmp_path, splits | {"noisy": noisy[5:]}), keys=keys)
    np.testing.assert_array_equal(dataset.seen_labels, np.eye(3)[noisy[5:]])
    with pytest.raises(InputError, match="expected 25 rows each"):
        load_dataset(write_arrays(tmp_path, splits | {"noisy": noisy}), keys=keys)


def test_apostrophe_transposes_array(tmp_path):
    path = write_arrays(tmp_path, {"X": IMAGE[:, :3].T, "T": TEXT[:, :3].T, "L": ONE_HOT.T})
    assert load_dataset(path, keys={"image": "X'"}).train.image.shape == (27, 3)


def test_square_array_follows_other_arrays(tmp_path):
    content = {name: values.T for name, values in make_split_arrays(tr=ROWS[5:], te=ROWS[:5]).items()}
    assert_rows(load_dataset(write_arrays(tmp_path, content)).queries, ROWS[:5])


@pytest.mark.parametrize("content", [{"X": IMAGE, "Y": TEXT}, {"X": [IMAGE, TEXT, TEXT], "y": IDS}])
def test_wrong_view_count_is_rejected(tmp_path, content):
    with pytest.raises(InputError, match="keys:"):
        load_dataset(write_arrays(tmp_path, content, "v5"))


@pytest.mark.parametrize(
    ("file_format", "vectors"),
    [
        ("v5", {"test_idx": ROWS[3:8] + 1}),
        ("v5", {"test_idx": ROWS[3:8], "train_idx": np.r_[0:3, 8:30]}),
        ("v5", {"tst_idx": ROWS[3:8] + 1, "trn_idx": np.r_[0:3, 8:30] + 1}),
        ("npz", {"test_idx": ROWS[3:8]}),
        ("npz", {"train": np.r_[0:3, 8:30] + 1}),
        ("npz", {"query_mask": (ROWS >= 3) & (ROWS < 8)}),
        ("npz", {"test": ROWS[3:8], "train": np.r_[0:3, 8:30], "db": np.r_[8:30, 0:3]}),
    ],
)
def test_index_vectors_define_split(tmp_path, file_format, vectors):
    dataset = load_dataset(write_arrays(tmp_path, make_random_arrays() | vectors, file_format))
    assert_rows(dataset.queries, ROWS[3:8])
    assert_rows(dataset.train, np.r_[0:3, 8:30])
    assert dataset.database is None


@pytest.mark.parametrize("base", [0, 1])
def test_index_base_can_be_specified_and_is_required_for_ambiguous_text_file(tmp_path, base):
    path = write_arrays(tmp_path, make_random_arrays() | {"test_idx": ROWS[3:8] + base}, "v5")
    assert_rows(load_dataset(path, keys={"query_rows": f"test_idx:base={base}"}).queries, ROWS[3:8])
    np.savetxt(tmp_path / "rows.txt", ROWS[3:8] + base, "%d")
    with pytest.raises(InputError, match="append :base=0 or :base=1"):
        load_dataset(path, keys={"query_rows": "rows.txt"})
    assert_rows(load_dataset(path, keys={"query_rows": f"rows.txt:base={base}"}).queries, ROWS[3:8])
    assert_rows(load_dataset(path, keys={"query_rows": f"rows.txt:base={base}:header=no"}).queries, ROWS[3:8])
    with pytest.raises(InputError, match="base must be 0 or 1"):
        load_dataset(path, keys={"query_rows": "rows.txt:base=2"})
    with pytest.raises(InputError, match="use one base"):
        load_dataset(path, keys={"query_rows": "test_idx:base=0", "train_rows": "rows.txt:base=1"})


def test_database_that_contains_queries_is_not_trained_on_by_default(tmp_path):
    path = write_arrays(tmp_path, make_split_arrays(te=ROWS[:5], db=ROWS))
    with pytest.raises(InputError, match=r"(?s)contains 5 of the queries.*train_image: I_db"):
        load_dataset(path)
    keys = {"train_image": "I_db", "train_text": "T_db", "train_labels": "L_db"}
    assert_rows(load_dataset(path, keys=keys).train, ROWS)
    assert_rows(
        load_dataset(write_arrays(tmp_path, make_split_arrays(te=ROWS[:5], db=ROWS[4:]))).train, ROWS[4:]
    )

    path = write_arrays(tmp_path, make_random_arrays() | {"test_idx": ROWS[:5], "db_idx": ROWS})
    with pytest.raises(InputError, match=r"contains 5 of the queries.*train_rows"):
        load_dataset(path)
    assert_rows(load_dataset(path, keys={"train_rows": "last 25", "query_rows": "test_idx"}).train, ROWS[5:])
    assert (
        "5 queries are also training"
        in load_dataset(path, keys={"train_rows": "db_idx", "query_rows": "test_idx"}).description
    )


def test_database_equal_to_training_set_is_dropped(tmp_path):
    content = make_split_arrays(tr=ROWS[5:], te=ROWS[:5], db=ROWS[5:])
    assert load_dataset(write_arrays(tmp_path, content)).database is None
    content["I_db"][-1, -1] += 1
    assert load_dataset(write_arrays(tmp_path, content)).database.image[-1, -1] == IMAGE[-1, -1] + 1


def test_class_missing_from_one_split_keeps_column(tmp_path):
    assert_rows(
        load_dataset(write_arrays(tmp_path, make_split_arrays(tr=ROWS[5:], te=[2, 5, 8]))).queries, [2, 5, 8]
    )


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({}, {"keys": {"imgae": "image"}}, "keys: unknown role 'imgae'; did you mean 'image'?"),
        ({}, {"keys": {"image": "imag"}}, "keys: image: unknown array 'imag'; did you mean 'image'?"),
        ({}, {"keys": {"labels": "gone.csv:2"}}, "gone.csv: there is no such file"),
        ({}, {"keys": {"text": "text", "txt": "text"}}, "text is given twice"),
        ({}, {"keys": {"image": "image", "train_text": "text"}}, "use only one layout"),
        ({}, {"keys": {"query_rows": "last 31"}}, "count from 1 to 30"),
        ({}, {"keys": {"query_rows": "1:5"}}, "write a range of rows as `last 2000`"),
        (make_split_arrays(tr=ROWS[5:], te=ROWS[:5]) | {"L_te": IDS[:5] + 1}, {}, "off by one"),
        ({}, {"queries": 30}, "queries: queries must be between 1 and 29"),
        ({"test": ROWS[:3]}, {"queries": 3}, "has its own split; remove `queries`"),
        (make_split_arrays(tr=ROWS[5:], te=ROWS[:5]), {"queries": 3}, "has its own split; remove `queries`"),
        (
            make_split_arrays(tr=ROWS[7:], te=ROWS[:7]) | {"T_te": IMAGE[:7]},
            {},
            "column counts differ: T_tr 4, T_te 5",
        ),
        ({"test": np.array([0, 30])}, {}, "test must select some of the rows 0 to 29"),
        ({"test": np.array([0.5, 3])}, {}, "test must be integer row indices"),
        ({"test": ROWS}, {}, "test leaves no train rows"),
    ],
)
def test_invalid_layout_is_rejected(tmp_path, extra, options, message):
    with pytest.raises(InputError, match=re.escape(message)) as error_info:
        load_dataset(write_arrays(tmp_path, make_random_arrays() | extra), **options)
    assert "data.npz" in str(error_info.value)


@pytest.mark.parametrize("split", ["seeded", "repeated database"])
def test_loading_makes_no_second_copy(tmp_path, monkeypatch, split):
    monkeypatch.setattr(lazy_array, "BLOCK_BYTES", 1 << 17)
    rng = np.random.default_rng(0)
    values = {
        "I": rng.random((20_000, 250), np.float32),
        "T": (rng.random((20_000, 500), np.float32) < 0.004).astype(np.uint8),
        "L": np.arange(20_000) % 5,
    }
    splits = {"all": None} if split == "seeded" else {"tr": None, "db": None, "te": 100}
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file.update(
            {letter + split: values[letter][:rows] for letter in values for split, rows in splits.items()}
        )
    tracemalloc.start()
    try:
        dataset = load_dataset(tmp_path / "large.h5")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sparse.issparse(dataset.train.text)
    assert peak < 1.3 * sum(split.nbytes for split in dataset.parts)


@pytest.mark.parametrize(("known", "missing"), [("tr", "database"), ("db", "train")])
@pytest.mark.parametrize("orient", [np.asarray, np.transpose])
def test_unrecognised_split_arrays_are_rejected(tmp_path, known, missing, orient):
    content = make_split_arrays(**{known: ROWS[6:20]}, te=ROWS[:6], pool=ROWS[6:])
    path = write_arrays(tmp_path, {name: orient(values) for name, values in content.items()})
    with pytest.raises(InputError, match=f"I_pool and T_pool may be the {missing} rows") as error:
        load_dataset(path)
    keys = yaml.safe_load(str(error.value).split("keys:")[1])
    dataset = load_dataset(path, keys=keys | {f"{missing}_labels": "L_pool"})
    assert_rows(getattr(dataset, missing), ROWS[6:])
    dataset = load_dataset(path, keys={key: name for key, name in keys.items() if missing not in key})
    assert dataset.database is None
    assert_rows(dataset.train, ROWS[6:20])


def test_unrecognised_third_index_vector_is_rejected(tmp_path):
    split = {"train_idx": ROWS[6:20], "test_idx": ROWS[:6]}
    path = write_arrays(tmp_path, make_random_arrays() | split | {"pool_idx": ROWS[6:]})
    with pytest.raises(InputError, match="database_rows: pool_idx"):
        load_dataset(path)
    assert_rows(load_dataset(path, keys={"database_rows": "pool_idx"}).database, ROWS[6:])
    assert load_dataset(path, keys={"train_rows": "train_idx", "query_rows": "test_idx"}).database is None
    assert (
        load_dataset(write_arrays(tmp_path, make_random_arrays() | split | {"val_idx": ROWS[20:]})).database
        is None
    )


@pytest.mark.parametrize(
    "others",
    [
        make_split_arrays(val=ROWS[20:]),
        {"XAll": IMAGE[:20], "YAll": TEXT[:20]},
        {"Wx": IMAGE[:2].T, "Wy": TEXT[:2].T},
    ],
)
def test_arrays_that_cannot_be_database_are_ignored(tmp_path, others):
    dataset = load_dataset(write_arrays(tmp_path, make_split_arrays(tr=ROWS[6:20], te=ROWS[:6]) | others))
    assert_rows(dataset.train, ROWS[6:20])


@pytest.mark.parametrize("file_format", ["v5", "hdf5"])
def test_masks_mark_incomplete_training_rows(tmp_path, file_format):
    has_image, has_text = ROWS % 3 != 0, ROWS % 3 != 1
    content = make_random_arrays() | {"image": np.where(has_image[:, None], IMAGE, np.nan)}
    path = write_arrays(tmp_path, content | {"has_image": has_image, "captioned": has_text}, file_format)
    dataset = load_dataset(path, keys={"has_text": "captioned"}, queries=4)
    query_rows = ROWS[2::3][np.random.default_rng(0).permutation(10)[:4]]
    train_rows = np.setdiff1d(ROWS, query_rows)
    assert_rows(dataset.queries, query_rows)
    np.testing.assert_array_equal(dataset.train.masks, [has_image[train_rows], has_text[train_rows]])
    np.testing.assert_array_equal(dataset.train.image, (IMAGE * has_image[:, None])[train_rows])
    with pytest.raises(InputError, match="false in a query row"):
        load_dataset(path, keys={"query_rows": "last 3"})


def test_masks_apply_to_training_split(tmp_path):
    content = make_split_arrays(tr=ROWS[5:], te=ROWS[:5]) | {"has_text": ROWS[5:] % 2}
    dataset = load_dataset(write_arrays(tmp_path, content))
    np.testing.assert_array_equal(dataset.train.has_text, ROWS[5:] % 2)
    assert dataset.queries.is_complete
    with pytest.raises(InputError, match="training row 2 has neither"):
        load_dataset(write_arrays(tmp_path, content | {"has_image": ROWS[5:] % 2}))
    with pytest.raises(InputError, match="must be a mask"):
        load_dataset(write_arrays(tmp_path, content | {"has_text": ROWS[5:]}))
