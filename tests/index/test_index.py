import errno
import subprocess
import sys
import time

import faiss
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from oscmfh import Index, InputError, load_method, make_method, save_method
from tests.index.support import CLASS_IDS, IMAGE, LABELS, TEXT, add_rows, parametrize_methods
from tests.support import wait_for_process


def snapshot_index(index):
    codes, ids = index.codes()
    return codes.tolist(), ids.tolist(), index.method.encode(TEXT[:20], "text").tolist()


@pytest.fixture
def path(tmp_path):
    with Index.create(tmp_path / "items.h5", "oscmfh", bits=32) as index:
        add_rows(index, range(100))
    return index.path


@parametrize_methods
def test_codes_equal_method_trained_on_same_chunks(tmp_path, method):
    Index.create(tmp_path / "items.h5", method, bits=24)
    reference = make_method(method, **Index.open(tmp_path / "items.h5").info()["parameters"])
    for rows in np.split(np.arange(300), 3):
        with Index.open(tmp_path / "items.h5") as index:
            add_rows(index, rows)
        reference.partial_fit(IMAGE[rows], TEXT[rows], LABELS[rows])
    index = Index.open(tmp_path / "items.h5")
    assert len(index) == 300
    assert_array_equal(index.codes()[0], reference.database_codes())

    flat = faiss.IndexBinaryFlat(24)
    flat.add(index.codes()[0])
    for queries in (IMAGE[300], IMAGE[300:]):  # A large batch uses the pruning layout.
        distances, ids = index.search(queries, "image", k=70, likeness=0)
        assert_array_equal(distances, flat.search(reference.encode(queries, "image"), 70)[0])
        assert np.mean(CLASS_IDS[ids[:, 0]] == CLASS_IDS[300 : 300 + len(ids)]) > 0.95


@parametrize_methods
@pytest.mark.parametrize("omitted", [("labels",), ("labels", "text"), ("labels", "image"), ("text",)])
def test_untrained_items_are_retrieved_after_new_classes(tmp_path, method, omitted):
    early = np.flatnonzero(CLASS_IDS < 3)
    with Index.create(tmp_path / "items.h5", method) as index:
        add_rows(index, early[:90])
        add_rows(index, early[90:120], *omitted)
        before = index.codes()[0][90:]
        add_rows(index, np.flatnonzero(CLASS_IDS >= 3)[:150])
        add_rows(index, early[120:150])
    index = Index.open(index.path)
    assert (index.codes()[0][90:120] != before).any()
    hits = index.search(TEXT[early[90:120]], "text", k=50)[1]
    assert np.mean([row in ids for row, ids in zip(early[90:120], hits, strict=True)]) > 0.9


@parametrize_methods
def test_label_takes_effect_after_class_is_trained(tmp_path, method):
    index = Index.create(tmp_path / "items.h5", method)
    add_rows(index, [5], "image")  # Before there is any model.
    add_rows(index, np.flatnonzero(CLASS_IDS < 5)[:100])
    add_rows(index, np.flatnonzero(CLASS_IDS == 5)[1:21])
    assert 5 in index.search(IMAGE[599], "image", k=21)[1]


def test_unlabelled_pair_is_indexed_without_training(path):
    index = Index.open(path)
    index.add(["a", "b"], IMAGE[100:102], TEXT[100:102], [None, LABELS[101]])
    assert (index.info()["labelled pairs"], index.info()["other items"]) == (101, 1)
    assert "a" in index.search(TEXT[100], "text", k=18)[1]


@parametrize_methods
@settings(max_examples=8)
@given(
    steps=st.lists(st.sampled_from(["pairs", "singles", "remove", "unlearn", "reopen"]), max_size=7),
    seed=st.integers(0, 99),
)
def test_random_operation_sequence_preserves_items(tmp_path_factory, method, steps, seed):
    index = Index.create(tmp_path_factory.mktemp("index") / "items.h5", method, bits=32)
    add_rows(index, range(60))
    rng, expected_ids = np.random.default_rng(seed), list(range(60))
    for step in steps:
        if step in ("pairs", "singles"):
            rows = rng.choice(sorted(set(range(120)) - set(expected_ids)), 8, replace=False).tolist()
            add_rows(index, rows, *(["text"] if step == "singles" else []))
            expected_ids += rows
        elif step == "reopen":
            before = snapshot_index(index)
            index.save()
            index = Index.open(index.path)
            assert snapshot_index(index) == before
        else:
            removed = rng.choice(expected_ids, 4, replace=False)
            is_unlearning = step == "unlearn" and method == "mesh"
            index.remove(removed, *((IMAGE[removed], TEXT[removed]) if is_unlearning else ()))
            expected_ids = [row for row in expected_ids if row not in removed]
    assert index.codes()[1].tolist() == expected_ids
    ids = index.search(TEXT[:6], "text", k=1000)[1]
    assert sorted(ids[0]) == sorted(expected_ids)
    assert np.mean(CLASS_IDS[ids[:, :3]] == CLASS_IDS[:6, None]) > 0.75


def test_unlearning_requires_original_features(tmp_path, path):
    index = Index.create(tmp_path / "mesh.h5")
    add_rows(index, range(200))
    before = snapshot_index(index)
    with pytest.raises(InputError, match="id 7 differ from those"):
        index.remove([7, 8], IMAGE[[8, 7]], TEXT[[8, 7]])
    with pytest.raises(InputError, match="both"):
        index.remove([7], IMAGE[7])
    assert snapshot_index(index) == before
    index.remove([7, 8], IMAGE[7:9].astype(np.float32), TEXT[7:9].tolist())
    assert len(index.method.database_codes()) == 198
    with pytest.raises(InputError, match="OSCMFH cannot unlearn"):
        Index.open(path).remove([7], IMAGE[7], TEXT[7])


def test_ids_round_trip_and_removed_ids_are_erased(path):
    ids = ["007", "naïve 猫", 2**62, -4, "secret-name"]
    with Index.open(path) as index:
        index.add(pd.Series(ids), text=pd.DataFrame(TEXT[:5]))
    with Index.open(path) as index:
        assert index.codes()[1][100:].tolist() == ids
        index.remove("secret-name")
        index.remove(["-4"])
    assert b"secret-name" not in path.read_bytes()
    assert len(Index.open(path)) == 103


def test_invalid_input_changes_nothing(path):
    index, stored = Index.open(path), path.read_bytes()
    before, valid = (
        snapshot_index(index),
        {"ids": ["a", "b"], "image": IMAGE[:2], "text": TEXT[:2], "labels": ["new", "x"]},
    )
    for change, message in [
        ({"ids": ["a", 5]}, "5 is already"),
        ({"ids": ["a", "5"]}, "'5' is already"),
        ({"ids": ["a", "a"]}, "twice"),
        ({"ids": ["a", 1.5]}, "cannot be an id"),
        ({"ids": ["a"]}, "1 ids and 2 image rows"),
        ({"text": IMAGE[:2]}, "12 features, but the index has 9"),
        ({"image": IMAGE[:2] * np.nan}, "NaN in row 1"),
        ({"labels": ["x"]}, "1 label rows"),
        ({"labels": np.eye(2)}, "same form"),
        ({"image": None, "text": None}, "both missing"),
    ]:
        with pytest.raises(InputError, match=message):
            index.add(**valid | change)
    with pytest.raises(InputError, match="no item with the id 'nobody'"):
        index.remove([1, "nobody"])
    index.save()
    assert (snapshot_index(index), index.info(), path.read_bytes()) == (
        before,
        Index.open(path).info(),
        stored,
    )


def test_exception_in_with_block_rolls_back(path):
    with pytest.raises(ZeroDivisionError), Index.open(path) as index:
        add_rows(index, range(100, 120))
        raise ZeroDivisionError
    assert len(index) == len(Index.open(path)) == 100


def test_rollback_of_changes_before_failed_block_is_reported(path):
    index = Index.open(path)
    with pytest.raises(InputError, match="was rolled back to its last save"), index:
        add_rows(index, [100])
        with pytest.raises(InputError, match="already in the index"), index:
            add_rows(index, [0])
    with pytest.raises(InputError, match="already in the index"), index:
        add_rows(index, [100])
        add_rows(index, [0])
    with index:  # That exception discarded only its own block's changes.
        add_rows(index, [101])
    assert Index.open(path).ids[99:] == [99, 101]


def test_existing_files_are_not_overwritten(path, tmp_path):
    stored = path.read_bytes()
    with pytest.raises(InputError, match="exists"):
        Index.create(path)
    with pytest.raises(InputError, match="not an oscmfh method file"):
        save_method(make_method("oscmfh"), path)
    with pytest.raises(InputError, match="use mesh or oscmfh"):
        Index.create(tmp_path / "other.h5", "doch")
    assert path.read_bytes() == stored


def test_corruption_raises_or_has_no_effect(path):
    stored, before = path.read_bytes(), snapshot_index(Index.open(path))
    flips = (stored[:at] + bytes([stored[at] ^ 0x10]) + stored[at + 1 :] for at in range(0, len(stored), 997))
    errors = 0
    for damaged in [b"", b"<html>", stored[: len(stored) // 2], *flips]:
        path.write_bytes(damaged)
        try:
            assert snapshot_index(Index.open(path)) == before
        except InputError as error:
            assert "items.h5" in str(error)
            errors += 1
    assert errors > 30


def test_newer_format_is_rejected(path):
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(InputError, match="upgrade oscmfh"):
        Index.open(path)
    with pytest.raises(InputError, match="not an oscmfh method file"):
        load_method(path)


def test_save_can_be_retried_after_full_disk(path):
    script = """
import resource, signal, sys, numpy as np, oscmfh
index = oscmfh.Index.open(sys.argv[1])
index.add(["new"], text=np.ones(9))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))
try:
    index.save()
except OSError as error:
    print(error.errno, len(oscmfh.Index.open(sys.argv[1])))
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
index.save()
"""
    assert wait_for_process(start_python(script, path)) == (f"{errno.EFBIG} 100\n", "")
    assert "new" in Index.open(path)
    assert not list(path.parent.glob("*.part"))


WRITER = """
import sys, numpy as np, oscmfh
index, rng = oscmfh.Index.open(sys.argv[1]), np.random.default_rng(0)
for step in range(int(sys.argv[3])):
    with index:
        ids = [f"{sys.argv[2]}-{step}-{n}" for n in range(10)]
        index.add(ids, rng.random((10, 12)), rng.random((10, 9)), ["kind 1"] * 10)
    print(step, flush=True)
"""


def start_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_killed_writer_leaves_consistent_file(path):
    for number, delay in enumerate([0, 0.003, 0.007, 0.012]):
        before, writer = len(Index.open(path)), start_python(WRITER, path, number, 10**6)
        writer.stdout.readline()
        time.sleep(delay)
        writer.kill()
        saved = 1 + len(writer.communicate()[0].split())
        assert len(Index.open(path).codes()[0]) - before >= 10 * saved
        assert len(Index.open(path)) % 10 == 0
    with Index.open(path) as index:
        add_rows(index, [500])
    assert not list(path.parent.glob("*.part"))


def test_concurrent_writers_and_readers_are_isolated(path):
    writers = [start_python(WRITER, path, name, 15) for name in "ab"]
    while any(writer.poll() is None for writer in writers):
        assert len(Index.open(path).codes()[0]) % 10 == 0
    for writer in writers:
        wait_for_process(writer)
    assert len(Index.open(path)) == 400


def test_second_writer_starts_from_saved_state(path):
    first, second = Index.open(path), Index.open(path)
    add_rows(first, [100])
    with pytest.raises(InputError, match="unsaved changes"):
        add_rows(second, [101])
    first.save()
    with second:
        add_rows(second, [101])
    assert Index.open(path).codes()[1][-2:].tolist() == [100, 101]


def test_scalar_arguments_are_accepted_and_id_sets_rejected(path):
    index = Index.open(path)
    index.add("a", IMAGE[0], TEXT[0], "cat")
    index.add(pd.DataFrame({"id": [200]}), IMAGE[0], TEXT[0], {"cat", "dog"})
    assert (index.codes()[1][-2:].tolist(), index.classes[-2:]) == (["a", 200], ["cat", "dog"])
    with pytest.raises(InputError, match="no order"):
        index.add({"b", "c"}, IMAGE[:2])


def test_rollback_after_interrupt_is_reported(path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    class InterruptingIterable:
        __iter__ = raise_interrupt

    index = Index.open(path)
    add_rows(index, [100])
    with pytest.raises(KeyboardInterrupt):  # Before anything has changed.
        index.add(InterruptingIterable(), IMAGE[101])
    assert len(index) == 101
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(index.method), "partial_fit", raise_interrupt)  # During the modification.
        add_rows(index, [101])
    with pytest.raises(InputError, match="was rolled back to its last save"):
        index.save()
    assert len(index) == len(index.method.database_codes()) == 100
