"""The contents of an index file, and their erasure."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.fft import idct
from scipy.spatial.distance import cosine

from oscmfh import Index, InputError
from oscmfh.data.labels import Labels
from tests.index.support import (
    CLASS_IDS,
    IMAGE,
    LABELS,
    TEXT,
    add_rows,
    make_correlated_pairs,
    parametrize_methods,
)


def read_datasets(path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: arrays.update({name: item[()]} if hasattr(item, "shape") else {}))
    return arrays


def test_file_contains_no_feature_row(tmp_path):
    image, text, class_ids = make_correlated_pairs(400)
    with Index.create(tmp_path / "items.h5") as index:
        index.add(0, image[0], text[0], class_ids[0])
        index.add(range(1, 400), image[1:], text[1:], class_ids[1:])
    stored = index.path.read_bytes()
    for row in (0, 1, 399):
        for values in (image[row], image[row] / np.linalg.norm(image[row]), text[row]):
            assert not any(values[:2].astype(dtype).tobytes() in stored for dtype in ("f4", "f8"))
    # The first item was the centre initially, and its sketch was recomputed.
    lengths = [array for name, array in read_datasets(index.path).items() if "lengths" in name]
    assert len(lengths) == 2 and np.min(lengths) > 0.1


@pytest.mark.parametrize(("count", "max_cosine"), [(2, 0.85), (10, 0.5), (400, 0.25)])
def test_centre_does_not_disclose_unlearned_row(tmp_path, count, max_cosine):
    """With an exact centre, subtracting the mean of the remaining pairs would give the row."""
    image, text = np.random.default_rng(1).normal(size=(2, count, 256))
    with Index.create(tmp_path / "items.h5") as index:
        index.add(range(count), image, text)
        index.remove(1, image[1], text[1])
    stored = {name.partition("likeness.")[2]: array for name, array in read_datasets(index.path).items()}
    vector = count * stored["sketches.0.centres"].astype(float) - (count - 1) * stored["pairing.means.0"]
    for signs in stored["sketches.0.rotation_signs"].reshape(2, -1)[::-1]:
        vector = idct(vector, norm="ortho") * signs
    assert 1 - cosine(vector[:256], image[1]) < max_cosine


@parametrize_methods
@pytest.mark.parametrize("sketches", [True, False])
def test_remove_erases_id_label_and_photo_path(tmp_path, method, sketches):
    with Index.create(tmp_path / "items.h5", method, sketches=sketches) as index:
        index.add("secret-id", IMAGE[0], TEXT[0], {"a secret label", "kind 0"}, photos="secret.jpg")
        add_rows(index, range(1, 60))
        add_rows(index, range(60, 72), "labels")
    assert b"secret" in index.path.read_bytes()
    with Index.open(index.path) as index:
        index.remove("secret-id")
    assert b"secret" not in index.path.read_bytes()
    with Index.open(index.path) as index:
        assert sorted(index.info()["classes"]) == sorted(set(LABELS))
        add_rows(index, range(72, 90))
        index.add(0, IMAGE[0], labels="a secret label")
    hits = index.search(TEXT[101:106], "text", 15, likeness=0)[1]
    assert (CLASS_IDS[hits] == CLASS_IDS[101:106, None]).mean() > 0.95


@parametrize_methods
def test_unused_class_is_not_stored(tmp_path, method):
    labels = Labels(np.eye(7, dtype=np.uint8)[CLASS_IDS[:60] + 1], ["a secret", *LABELS[:6].tolist()])
    with Index.create(tmp_path / "items.h5", method) as index:
        index.add(range(60), IMAGE[:60], TEXT[:60], labels)
    assert b"secret" not in index.path.read_bytes()
    assert (CLASS_IDS[index.search(TEXT[100:106], "text")[1]] == CLASS_IDS[100:106, None]).all()


def test_remove_erases_sketch(tmp_path):
    image = make_correlated_pairs(feature_count=256)[0]
    with Index.create(tmp_path / "items.h5") as index:
        index.add(range(50), image[:50])
    [before] = [array for name, array in read_datasets(index.path).items() if name.endswith(".signs.rows")]
    with index:
        index.remove([3, 49])
    stored = index.path.read_bytes()
    assert sum(word.tobytes() not in stored for word in before[before != 0]) == 2 * 512 // 64


def test_unlearning_equals_never_adding(tmp_path):
    image, text, class_ids = make_correlated_pairs(300)
    labels = [None if row % 5 == 0 else label for row, label in enumerate(class_ids)]
    reference, unlearned = (Index.create(tmp_path / name) for name in ("reference.h5", "unlearned.h5"))
    for index in (reference, unlearned):
        index.add(range(200), image[:200], text[:200], labels[:200])
    unlearned.add(range(200, 300), image[200:], text[200:], [*labels[200:299], "rare"])
    with pytest.raises(
        InputError, match="id 200 differ from those"
    ):  # It is unlabelled, so only its sketch detects the mismatch.
        unlearned.remove([200], image[205], text[200])
    unlearned.remove(range(200, 300), image[200:], text[200:])
    assert unlearned.classes == reference.classes
    assert_array_equal(unlearned.codes()[0], reference.codes()[0])
    for likeness in (0.5, 1):
        results = [
            index.search(text[250:], "text", 200, likeness=likeness)[0] for index in (reference, unlearned)
        ]
        assert_allclose(*results, atol=0.01)


@parametrize_methods
def test_emptied_index_accepts_new_items(tmp_path, method):
    with Index.create(tmp_path / "items.h5", method) as index:
        add_rows(index, range(30))
        add_rows(index, range(30, 40), "labels")
        index.remove(range(40))
    with Index.open(index.path) as index:
        assert index.classes == [] and index.search(TEXT[0], "text")[1].shape == (1, 0)
        add_rows(index, [41], "labels")
        assert index.search(IMAGE[0], "image")[1].tolist() == [[41]]
        add_rows(index, range(100, 220))
    assert (CLASS_IDS[index.search(TEXT[:6], "text")[1]] == CLASS_IDS[:6, None]).mean() > 0.9


@parametrize_methods
@pytest.mark.parametrize("sketches", [True, False])
def test_search_raises_after_all_classes_are_deleted(tmp_path, method, sketches):
    index = Index.create(tmp_path / "items.h5", method, sketches=sketches)
    add_rows(index, range(30))
    add_rows(index, range(30, 60), "labels", "text")
    index.remove(range(30))
    for likeness in (None, 0):
        with pytest.raises(InputError, match=r"no trained class|cannot compare"):
            index.search(TEXT[0], "text", likeness=likeness)
    if sketches:
        assert index.search(IMAGE[40], "image", 1)[1] == 40
    else:
        with pytest.raises(InputError, match="add some labelled pairs first"):
            add_rows(index, [60], "labels")


def test_unnamed_label_columns_keep_their_indices(tmp_path):
    with Index.create(tmp_path / "items.h5") as index:
        index.add(range(60), IMAGE[:60], TEXT[:60], np.eye(6)[CLASS_IDS[:60]])
        index.remove(range(0, 60, 6))
    assert index.classes == list(range(6))
    index.add(range(60, 120), IMAGE[60:120], TEXT[60:120], np.eye(7)[CLASS_IDS[60:120]])
    assert (CLASS_IDS[index.search(TEXT[200:206], "text")[1]] == CLASS_IDS[200:206, None]).all()


def test_label_storage_is_independent_of_class_count(tmp_path):
    def measure_file_size(items):
        with Index.create(tmp_path / f"{items}.h5") as index:
            index.add(range(items), np.resize(IMAGE, (items, 12)), labels=np.arange(items) % 5000)
        return index.path.stat().st_size

    assert measure_file_size(20_000) - measure_file_size(10_000) < 10_000 * 25


def test_concurrent_updates_of_one_index_object_are_serialised(tmp_path):
    index = Index.create(tmp_path / "items.h5", "oscmfh")
    image, text, class_ids = make_correlated_pairs(
        480
    )  # Enough features for distinct sketches in any thread order.

    def update_items(first):
        for rows in np.split(np.arange(first, first + 120), 4):
            index.add(rows, image[rows], text[rows], class_ids[rows])
            index.remove(rows[0])
            assert index.search(image[rows[1]], "image", 1)[1] == rows[1]
            index.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_items, range(0, 480, 120)))
    index = Index.open(index.path)
    ids = index.codes()[1]
    assert sorted(ids) == [row for row in range(480) if row % 30]
    assert_array_equal(index.search(image[ids], "image", 1)[1][:, 0], ids)


def test_rollback_by_other_thread_is_reported(tmp_path):
    index = Index.create(tmp_path / "items.h5", "oscmfh")
    add_rows(index, range(30))

    def raise_in_block():
        with pytest.raises(ZeroDivisionError), index:
            raise ZeroDivisionError

    thread = threading.Thread(target=raise_in_block)
    thread.start()
    thread.join()
    with pytest.raises(InputError, match="was rolled back to its last save"):
        index.save()


def test_lock_file_and_saved_file_keep_permissions(tmp_path):
    path = Index.create(tmp_path / "items.h5", "oscmfh").path
    path.chmod(0o600)
    owner = (12345, 54321) if os.geteuid() == 0 else (path.stat().st_uid, path.stat().st_gid)
    os.chown(path, *owner)
    with Index.open(path) as index:
        add_rows(index, range(30))
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
        assert {(file.stat().st_uid, file.stat().st_gid) for file in tmp_path.iterdir()} == {owner}
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid) == (0o600, *owner)


def test_open_succeeds_while_h5py_has_file_open(tmp_path):
    path = Index.create(tmp_path / "items.h5", "oscmfh").path
    with h5py.File(path), Index.open(path) as index:
        add_rows(index, range(30))
    assert len(Index.open(path)) == 30
