"""MESH with frozen database codes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oscmfh import MESH, InputError, evaluate, load_method, make_method, save_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import MODALITIES
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream import DataStream
from tests.support import fit_stream, make_small_dataset

DATA = make_small_dataset()


def iter_chunks(stream):
    for round_ in range(1, stream.round_count + 1):
        yield Chunk(stream.get_training_pairs(stream.get_chunk_indices(round_), round_))


def train_frozen_model(pairs=DATA.train):
    return fit_stream(MESH(bits=16, kernel=False, frozen=True), pairs, 80)


@pytest.mark.parametrize("bits", [12, 72])
@pytest.mark.parametrize(
    "scenario",
    [Scenario(tasks=3), Scenario(label_noise=0.3), Scenario(hidden_labels=0.5, missing_modalities=0.5)],
)
def test_rounds_only_append_codes(bits, scenario):
    model, codes = make_method("mesh-frozen", bits=bits, kernel=False), np.zeros((0, -(-bits // 8)), np.uint8)
    assert model.refreshes_codes is False
    for chunk in iter_chunks(DataStream(DATA, 60, seed=0, scenario=scenario)):
        model.learn(chunk)
        previous, codes = codes, model.database_codes()
        assert len(codes) == len(previous) + chunk.count
        assert_array_equal(codes[: len(previous)], previous)


@pytest.mark.parametrize("scenario", [Scenario(), Scenario(tasks=5)], ids=["clean", "tasks"])
def test_wiki_map_is_close_to_refreshed_map(wiki, scenario):
    stream = DataStream(wiki.for_validation(500), 200, seed=0, scenario=scenario)
    models = [MESH(bits=32, frozen=frozen) for frozen in (False, True)]
    for chunk in iter_chunks(stream):
        for model in models:
            model.learn(chunk)
    labels = stream.queries.labels, stream.get_database_labels(stream.round_count)
    for modality in MODALITIES:
        queries = getattr(stream.queries, modality)
        refreshed_map, frozen_map = (
            evaluate(m.encode(queries, modality), m.database_codes(), *labels, "map")["map"] for m in models
        )
        assert frozen_map > refreshed_map - 0.015


def test_encoded_items_are_compatible_with_stored_codes():
    model = train_frozen_model()
    stored, encoded = (
        np.unpackbits(c) for c in (model.database_codes(), model.codes_of_scores(DATA.train.labels))
    )
    assert np.mean(stored == encoded) > 0.9


def test_training_continues_identically_after_load(tmp_path):
    model, pairs = train_frozen_model(DATA.train.take(slice(160))), DATA.train.take(slice(160, None))
    save_method(model, tmp_path / "frozen.h5")
    loaded, expected = (
        fit_stream(load_method(tmp_path / "frozen.h5"), pairs, 80),
        fit_stream(model, pairs, 80),
    )
    assert_array_equal(loaded.database_codes(), expected.database_codes())
    assert_array_equal(loaded.encode(pairs.text, "text"), expected.encode(pairs.text, "text"))


def test_appended_faiss_index_matches_database_codes():
    faiss = pytest.importorskip("faiss")
    model, index = MESH(bits=16, kernel=False, frozen=True), faiss.IndexBinaryFlat(16)
    for chunk in iter_chunks(DataStream(DATA, 80, seed=0)):
        model.learn(chunk)
        index.add(model.database_codes()[index.ntotal :])
    queries = model.encode(DATA.queries.text, "text")
    distances = np.bitwise_count(queries[:, None] ^ model.database_codes()).sum(axis=2)
    assert_array_equal(index.search(queries, 10)[0], np.sort(distances, axis=1)[:, :10])


def test_unlearn_retains_other_codes():
    model, indices = train_frozen_model(), np.flatnonzero(DATA.train.labels[:, 1])
    expected, pairs = np.delete(model.database_codes(), indices, axis=0), DATA.train.take(indices)
    assert_array_equal(model.unlearn(indices, pairs.image, pairs.text).database_codes(), expected)
    assert_array_equal(fit_stream(model, pairs, 80).database_codes()[: len(expected)], expected)


def test_merge_rejects_frozen_models():
    frozen, refreshing = train_frozen_model(), fit_stream(MESH(bits=16, kernel=False), DATA.train, 80)
    for model, other in ((frozen, refreshing), (refreshing, frozen)):
        with pytest.raises(InputError, match="frozen=False"):
            model.merge(other)
