"""Upserting, relabelling, renaming, reloading and deferred refitting."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh import Index, InputError
from tests.index.support import (
    CLASS_IDS,
    IMAGE,
    LABELS,
    TEXT,
    add_rows,
    make_correlated_pairs,
    parametrize_methods,
)

ROWS = np.arange(600)


def create_index(path, method="mesh", **options):
    """Without the kernel, MESH is fast to fit."""
    return Index.create(path, method, 32, **options, **({"kernel": False} if method == "mesh" else {}))


@pytest.mark.parametrize(
    ("operation", "options"),
    [("upsert", {}), ("upsert", {"sketches": False}), ("set_labels", {"store_vectors": True})],
)
def test_relabelling_with_features_equals_fresh_index(tmp_path, operation, options):
    index, reference = (create_index(tmp_path / name, **options) for name in ("index.h5", "reference.h5"))
    add_rows(index, range(300))
    for shift in (1, 2, 3):
        labels = LABELS[shift : 50 + shift]
        features = (IMAGE[:50], TEXT[:50]) if operation == "upsert" else ()
        getattr(index, operation)(range(50), *features, labels)
    add_rows(reference, range(50, 300))
    reference.add(range(50), IMAGE[:50], TEXT[:50], labels)
    assert (index.ids, len(index.method.database_codes())) == (reference.ids, 300)
    assert_array_equal(index.codes()[0], reference.codes()[0])
    assert_allclose(*(each.method.class_scores(TEXT[300:], 1) for each in (index, reference)), atol=1e-4)


@parametrize_methods
@pytest.mark.parametrize("sketches", [True, False])
def test_set_labels_updates_filters_and_codes_and_adds_no_rows(tmp_path, method, sketches):
    with create_index(tmp_path / "index.h5", method, sketches=sketches) as index:
        add_rows(index, range(300))
        for label in ("kind 2", "new", "kind 1"):
            index.set_labels([0, "6"], [label, None])
    index = Index.open(index.path)
    assert index.get_labels([0, 6, 2]) == [{"kind 1"}, set(), {"kind 2"}] and "new" not in index.classes
    assert (index.ids, len(index.method.database_codes())) == (list(range(300)), 300)
    assert sorted(index.search(TEXT[0], "text", 99, labels="kind 0")[1][0]) == list(range(12, 300, 6))
    distances = np.bitwise_count(index.codes()[0][[0, 6], None] ^ index.codes()[0][[12, 1]]).sum(axis=2)
    assert distances.argmin(axis=1).tolist() == [1, 0]  # Item 6 is predicted to have its old class.


def test_outdated_training_labels_do_not_mislead_ranking(tmp_path):
    image, text, class_ids = make_correlated_pairs()
    index = create_index(tmp_path / "index.h5")
    index.add(ROWS, image, text, class_ids)
    index.set_labels(ROWS, (class_ids + 1) % 6)
    assert_array_equal(index.search(text[:20], "text", 50)[1], index.search(text[:20], "text", 50, 1)[1])
    # With the features, the model is retrained and the classes have weight again.
    index.upsert(ROWS, image, text, (class_ids + 1) % 6)
    assert len(index.method.database_codes()) == 600
    assert (class_ids[index.search(text[:20], "text", 80, 0)[1]] == class_ids[:20, None]).mean() > 0.99


@parametrize_methods
def test_upsert_adds_replaces_and_ignores_unchanged_items(tmp_path, method):
    index = create_index(tmp_path / "index.h5", method)
    add_rows(index, range(60))
    index.upsert(range(60), IMAGE[:60], TEXT[:60], LABELS[:60])
    index.upsert(0, IMAGE[0], TEXT[0], "kind 1")
    assert len(index.method.database_codes()) == 60
    with pytest.raises(InputError, match="1 label rows"):
        index.upsert([5, "new"], IMAGE[100:102], labels=["kind 1"])
    index.upsert([5, "new"], IMAGE[100:102], photos=["5.jpg", "new.jpg"])
    assert index.search(IMAGE[100:102], "image", 1)[1].ravel().tolist() == [5, "new"]
    assert (len(index), index.get_labels([0, 5]), index.photo(5).name) == (61, [{"kind 1"}, set()], "5.jpg")


@parametrize_methods
@pytest.mark.parametrize("options", [{}, {"sketches": False}, {"store_vectors": True}])
@settings(max_examples=6)
@given(seed=st.integers(0, 999))
def test_random_operations_match_dictionary_model(tmp_path_factory, method, options, seed):
    rng, index = (
        np.random.default_rng(seed),
        create_index(tmp_path_factory.mktemp("index") / "i.h5", method, **options),
    )
    image, text, _ = make_correlated_pairs(120)
    index.add(range(100, 120), image[100:], text[100:], LABELS[100:120])
    expected = {row: (row, {LABELS[row]}) for row in range(100, 120)}  # Each id's feature row and labels.
    for operation in rng.choice(["upsert", "upsert", "relabel", "remove", "rename", "reopen"], 14):
        labels = [set(rng.choice([*LABELS[:2], "rare"], rng.integers(3)).tolist()) for _ in range(4)]
        existing = rng.permutation([id_ for id_ in expected if id_ < 100])[:4].tolist()
        if operation == "upsert":
            ids = rng.choice(8, 4, replace=False).tolist()
            rows = [id_ + 8 * rng.integers(2) for id_ in ids]
            index.upsert(ids, image[rows], text[rows] if rng.random() < 0.8 else None, labels)
            expected |= dict(zip(ids, zip(rows, labels, strict=True), strict=True))
        elif operation == "relabel" and existing:
            index.set_labels(existing, labels[: len(existing)])
            expected |= {id_: (expected[id_][0], new) for id_, new in zip(existing, labels, strict=False)}
        elif operation == "remove" and existing:
            index.remove(existing[0])
            del expected[existing[0]]
        elif operation == "rename":
            index.rename(existing, existing[::-1])
            expected |= dict(zip(existing[::-1], [expected[id_] for id_ in existing], strict=True))
        elif operation == "reopen":
            index.save()
            index = Index.open(index.path)
    assert dict(zip(index.ids, index.get_labels(index.ids), strict=True)) == {
        id_: labels for id_, (_, labels) in expected.items()
    }
    assert set(index.classes) == set().union(*(labels for _, labels in expected.values()))
    assert sorted(index.search(text[0], "text", 99)[1][0]) == sorted(index.codes()[1]) == sorted(expected)
    if options.get("sketches", True):
        for id_, (row, _) in expected.items():
            assert index.search(image[row], "image", likeness=1, ids=id_)[0] < 1e-3
    if options.get("store_vectors") and method == "mesh":
        assert len(index.method.database_codes()) == index.info()["labelled pairs"]
    index.save()


def test_rename_rejects_occupied_and_unknown_ids(tmp_path):
    index = create_index(tmp_path / "index.h5")
    index.add(["a", "b"], IMAGE[:2], photos=["a.jpg", "b.jpg"])
    for ids, new_ids, message in (
        ("a", "b", "already"),
        ("c", "d", "no item"),
        ("a", ["c", "d"], "2 new ids"),
    ):
        with pytest.raises(InputError, match=message):
            index.rename(ids, new_ids)
    index.rename(["a", "b"], [1, 2])
    assert index.photo(2).name == "b.jpg" and index.search(IMAGE[1], "image", 1)[1].dtype == np.int64


def test_reload_loads_only_changed_file(tmp_path):
    with create_index(tmp_path / "index.h5") as writer:
        add_rows(writer, range(30))
    reader = Index.open(writer.path)
    method = reader.method
    assert reader.search(IMAGE[40], "image", 1)[1] != 40
    add_rows(writer, [40])
    assert not writer.reload() and 40 in writer
    assert not reader.reload() and reader.method is method
    writer.save()
    assert reader.reload() and reader.search(IMAGE[40], "image", 1)[1] == 40


@pytest.mark.parametrize(("ending", "warns"), [("", True), ("del index", True), ("index.save()", False)])
def test_unsaved_changes_are_reported(tmp_path, ending, warns):
    script = (
        f"import sys, oscmfh\nindex = oscmfh.Index.create(sys.argv[1])\nindex.add(1, [1.0, 2.0])\n{ending}"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "i.h5"], capture_output=True, check=True
    )
    assert (b"unsaved changes were discarded" in process.stderr) == warns
    assert len(Index.open(tmp_path / "i.h5")) == (0 if warns else 1)


def test_small_additions_to_large_index_defer_refit(tmp_path):
    rows = np.arange(12_000) % 600
    with create_index(tmp_path / "index.h5") as index:
        index.add(range(12_000), IMAGE[rows], TEXT[rows], LABELS[rows])
        index.add("unlabelled", IMAGE[1])
    reference = index.method.shard().merge(index.method)
    initial_scores = index.method.class_scores(-TEXT[:50], 1)
    for step in range(21):  # Each class has 2,000 rows, so that the 21st exceeds 1%.
        with Index.open(index.path) as index:
            assert_array_equal(index.method.class_scores(-TEXT[:50], 1), initial_scores)
            index.add(f"new {step}", -IMAGE[step], -TEXT[step], "kind 1")
        reference.partial_fit(-IMAGE[[step]], -TEXT[[step]], ["kind 1"])
        codes = index.codes()[0]
        assert (codes[-1] == codes[1]).all() and np.bitwise_count(codes[12_000] ^ codes[1]).sum() < 4
    assert_allclose(
        index.method.class_scores(-TEXT[:50], 1), reference.class_scores(-TEXT[:50], 1), atol=1e-6
    )
    assert np.abs(index.method.class_scores(-TEXT[:50], 1) - initial_scores).max() > 1e-4


def test_data_frames_are_joined_by_id_and_heading(tmp_path):
    ids, headings = [f"item {row}" for row in range(60)], list("abcdefghijkl")
    image = pd.DataFrame(IMAGE[:60], ids, headings)
    with create_index(tmp_path / "index.h5") as index:
        index.add(ids[:30], image[:30][::-1], labels=pd.Series(LABELS[:30], ids[:30]).sort_values())
    with Index.open(index.path) as index:
        index.add(ids[30:], image[30:][headings[::-1]])
    assert index.get_labels(ids[:30]) == [{label} for label in LABELS[:30]]
    for queries in (IMAGE[:60], image[headings[::-1]]):
        assert index.search(queries, "image", 1)[0].max() < 1e-4
        assert (
            CLASS_IDS[:60] == [int(id_[5:]) % 6 for id_ in index.search(queries, "image", 1)[1][:, 0]]
        ).all()
    with pytest.raises(InputError, match="does not have"):
        index.upsert(ids[:2], image[2:4])
    with pytest.raises(InputError, match="column heading"):
        index.search(image.rename(columns={"a": "z"}), "image")
