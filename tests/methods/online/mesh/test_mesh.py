"""MESH end to end: order invariance, merging, unlearning and retrieval quality."""

import copy

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh import MESH, OSCMFH, InputError, evaluate, load_method, save_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import MODALITIES, to_dense
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from oscmfh.methods.online.mesh.predictor import Predictor
from oscmfh.methods.sharing import memoization_scope
from oscmfh.retrieval.codes import unpack_bits
from tests.support import compute_mean_scores, fit_stream, make_small_dataset, unpack_signs

DATA = make_small_dataset()
ROWS = np.arange(len(DATA.train))
BITS = 16
NAMES = np.array(["owl", "cat", "yak", "ant", "dog"])
SEEDS = st.integers(0, 1 << 16)
SPLIT_INDICES = st.lists(st.integers(0, len(ROWS)), max_size=6).map(sorted)

few_examples = settings(max_examples=3)


def get_features(rows):
    return DATA.train.image[rows], DATA.train.text[rows]


def fit_chunks(model, *chunks):
    for rows in chunks:
        if len(rows):
            model.partial_fit(*get_features(rows), [set(NAMES[row > 0]) for row in DATA.train.labels[rows]])
    return model


def train_model(*chunks, **parameters):
    return fit_chunks(MESH(bits=BITS, **parameters), *chunks)


@pytest.fixture(scope="module")
def batch_model():
    return train_model(ROWS)


def get_scores_by_name(model, modality):
    scores = model.class_scores(getattr(DATA.queries, MODALITIES[modality]), modality)
    columns = dict(zip(model.classes_.names, scores.T, strict=True))
    return [columns.get(name, np.zeros(len(scores))) for name in NAMES]


def assert_models_equal(model, expected, order=slice(None)):
    assert_array_equal(model.database_codes(), expected.database_codes()[order])
    for index, modality in enumerate(MODALITIES):
        queries = getattr(DATA.queries, modality)
        assert_allclose(get_scores_by_name(model, index), get_scores_by_name(expected, index), atol=1e-9)
        assert_array_equal(model.encode(queries, modality), expected.encode(queries, modality))


@few_examples
@given(SEEDS, SPLIT_INDICES)
def test_model_is_invariant_to_row_order_and_chunking(batch_model, seed, split_indices):
    order = np.random.default_rng(seed).permutation(ROWS)
    assert_models_equal(train_model(*np.split(order, split_indices)), batch_model, order)


@few_examples
@given(st.permutations(range(5)))
def test_model_is_invariant_to_class_arrival_order(batch_model, classes):
    last = (DATA.train.labels[:, classes] * np.arange(1, 6)).max(axis=1)
    chunks = [np.flatnonzero(last == index) for index in range(1, 6)]
    model = train_model(*chunks)
    assert_models_equal(model, batch_model, np.concatenate(chunks))


def test_label_matrix_can_gain_columns():
    order = np.argsort(DATA.train.labels[:, 3:].any(axis=1), kind="stable")
    pairs, model = DATA.train.take(order), MESH(bits=BITS)
    assert not pairs.labels[:60, 3:].any()
    model.partial_fit(pairs.image[:60], pairs.text[:60], pairs.labels[:60, :3])
    early = copy.deepcopy(model)
    model.partial_fit(pairs.image[60:], pairs.text[60:], pairs.labels[60:])
    shard = early.shard().partial_fit(pairs.image[60:], pairs.text[60:], pairs.labels[60:])
    expected = MESH(bits=BITS).fit(pairs.image, pairs.text, pairs.labels)
    assert_models_equal(model, expected)
    assert_models_equal(copy.deepcopy(early).merge(shard), expected)
    assert_models_equal(shard.merge(early), expected, np.roll(ROWS, -60))


@few_examples
@given(SEEDS, SPLIT_INDICES)
def test_merged_shards_equal_batch_model(batch_model, seed, split_indices):
    order = np.random.default_rng(seed).permutation(ROWS)
    model = MESH(bits=BITS)
    for rows in filter(len, np.split(order, split_indices)):
        model.merge(train_model(rows))
    assert_models_equal(model, batch_model, order)


def test_shard_round_trips_and_is_unmodified_by_merge(batch_model, tmp_path):
    model = train_model(ROWS[:40])
    save_method(model.shard(), tmp_path / "shard.h5")
    shard = fit_chunks(load_method(tmp_path / "shard.h5"), ROWS[40:])
    assert_models_equal(model.merge(shard), batch_model)
    assert_models_equal(shard, train_model(ROWS[40:]))


def test_invalid_merge_leaves_model_unchanged(batch_model):
    model, (image, text) = train_model(ROWS[:200]), get_features(ROWS)
    for other, message in [
        (train_model(ROWS, seed=1), "same `seed`"),
        (train_model(ROWS, kernel=False), "`kernel`"),
        (MESH().fit(image[:, 1:], text, DATA.train.labels), "the same features"),
        (model.shard().partial_fit(image, text, DATA.train.labels), "same form"),
        (model.shard(), "not trained"),
        (model, "with itself"),
        (OSCMFH(), "got OSCMFH"),
    ]:
        with pytest.raises(InputError, match=message):
            model.merge(other)
    assert_models_equal(fit_chunks(model, ROWS[200:]), batch_model)


@few_examples
@given(st.lists(st.sampled_from(ROWS), unique=True, max_size=100))
def test_unlearn_equals_retraining_without_rows(batch_model, rows):
    rows = np.array(rows, int)
    batch_model.hash_functions()
    assert_models_equal(
        copy.deepcopy(batch_model).unlearn(rows, *get_features(rows)), train_model(np.delete(ROWS, rows))
    )


def train_incomplete(rows, period, placeholder=0):
    """Row i lacks its image if i % period is 0, and its text if it is 1."""
    has_image, has_text = rows % period != 0, rows % period != 1
    image, text = get_features(rows)
    image = np.where(has_image[:, None], image, placeholder)
    text = np.where(has_text[:, None], to_dense(text), placeholder)
    return MESH(bits=BITS).fit(image, text, DATA.train.labels[rows], has_image=has_image, has_text=has_text)


@pytest.mark.parametrize("period", [2, 5])
def test_merge_and_unlearn_are_exact_with_incomplete_rows(period):
    model = train_incomplete(ROWS[:100], period).merge(train_incomplete(ROWS[100:], period, placeholder=7))
    assert_models_equal(model, train_incomplete(ROWS, period))
    assert_models_equal(
        model.unlearn(ROWS[:50], *get_features(ROWS[:50])), train_incomplete(ROWS[50:], period)
    )


def test_image_without_text_trains_image_predictor_like_pair():
    (image, text), labels = get_features(ROWS), DATA.train.labels
    complete = MESH(bits=BITS).fit(image, text, labels)
    incomplete = MESH(bits=BITS).fit(image, text, labels, has_text=np.zeros(len(ROWS), bool))
    assert_array_equal(*(model.encode(DATA.queries.image, "image") for model in (complete, incomplete)))
    prior = np.tile(labels.mean(axis=0), (len(DATA.queries), 1))
    assert_allclose(incomplete.class_scores(DATA.queries.text, 1), prior, atol=1e-6)


def save_and_read_arrays(model, path):
    save_method(model, path)
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, node: arrays.update({name: node[()]} if hasattr(node, "shape") else {}))
    return arrays


def test_saved_file_after_unlearn_equals_retrained_file(tmp_path):
    image, text = get_features([0])
    model = train_model(ROWS[1:100], trust_labels=True).partial_fit(image, text, [{"cat", "secret"}])
    model.hash_functions()
    model.unlearn([99], image, to_dense(text).astype(np.float32))
    actual = save_and_read_arrays(model, tmp_path / "unlearned.h5")
    expected = save_and_read_arrays(
        train_model(ROWS[1:50], ROWS[50:100], trust_labels=True), tmp_path / "never.h5"
    )
    assert b"secret" not in (tmp_path / "unlearned.h5").read_bytes()
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(actual[name], array, name)


def test_unlearn_unlabelled_row(batch_model):
    model = train_model(ROWS).partial_fit(*get_features([3]), [None])
    assert_models_equal(model.unlearn([len(ROWS)], *get_features([3])), batch_model)


def test_unlearn_removes_empty_class():
    rows = np.flatnonzero(DATA.train.labels[:, 1])
    model = train_model(ROWS).unlearn(rows, *get_features(rows))
    assert "cat" not in model.classes_.names
    assert_models_equal(model, train_model(np.delete(ROWS, rows)))


def test_forget_classes_retains_rows(batch_model):
    model = train_model(ROWS).partial_fit(*get_features([0, 1]), [{"secret"}, {"secret", "cat"}])
    model.forget_classes(["secret", "unknown"])
    assert sorted(model.classes_.names) == sorted(NAMES)
    assert len(model.database_codes()) == len(ROWS) + 2
    assert_models_equal(model.unlearn([240, 241], *get_features([0, 1])), batch_model)


def test_unlearn_all_rows(tmp_path):
    model = train_model(ROWS).unlearn(ROWS, *get_features(ROWS))
    assert model.database_codes().shape == (0, 2)
    assert model.classes_.names == []
    save_method(model, tmp_path / "empty.h5")
    assert_models_equal(fit_chunks(load_method(tmp_path / "empty.h5"), ROWS[:100]), train_model(ROWS[:100]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 240], "index 240 is out of range"),
        ([-1, 3], "index -1 is out of range"),
        ([3, 3], "duplicate index 3"),
        ([0.0, 1.0], "sequence of integers"),
        ([True, False], "sequence of integers"),
        ([[0], [1, 2]], "sequence of integers"),
        ([0, 1, 2], "3 indices"),
    ],
)
def test_unlearn_rejects_invalid_indices(batch_model, rows, message):
    model = copy.copy(batch_model)
    with pytest.raises(InputError, match=message):
        model.unlearn(rows, *get_features(ROWS[:2]))
    assert_models_equal(model, batch_model)


def test_unlearn_rejects_mismatched_features(batch_model):
    model, (image, text) = train_model(ROWS), get_features(ROWS[:2])
    perturbed = image.copy()
    perturbed[1, 4] *= 1.0001
    for invalid, message in [
        ((image, to_dense(text) * np.nan), "NaN"),
        ((image, text[:, 1:]), "59 features"),
        ((image[::-1], text), "row 0 differ"),
        ((image, text * 2), "row 0 differ"),
        ((perturbed, text), "row 1 differ"),
    ]:
        with pytest.raises(InputError, match=message):
            model.unlearn([0, 1], *invalid)
    assert model.are_own_features([0, 1], perturbed, text).tolist() == [True, False]
    assert_models_equal(model, batch_model)


def test_file_size_grows_under_16_bytes_per_row(tmp_path):
    sizes = []
    for passes in (1, 41):
        save_method(train_model(np.tile(ROWS, passes), trust_labels=True), tmp_path / "model.h5")
        sizes.append((tmp_path / "model.h5").stat().st_size)
    assert sizes[1] - sizes[0] < 16 * 40 * len(ROWS)


@pytest.fixture(scope="module")
def many_label_sets():
    """Generated: signed embeddings on both sides, and far more label sets than MAX_LABEL_SETS."""
    data = generate_dataset(DatasetShape(6000, 300, 96, 96, 80, 2000, labels_per_row=2.9, tags_per_row=None))
    assert len(np.unique(data.train.labels, axis=0)) > 4000
    return data, fit_stream(MESH(bits=32), data.train, 2000)


def test_outperforms_oscmfh_on_signed_embeddings_with_80_classes(many_label_sets):
    data, model = many_label_sets
    mesh_scores, oscmfh_scores = (
        evaluate(
            m.encode(data.queries.text, "text"), m.database_codes(), data.queries.labels, data.train.labels
        )
        for m in (model, fit_stream(OSCMFH(bits=32), data.train, 2000))
    )
    assert all(mesh_scores[metric] > oscmfh_scores[metric] for metric in mesh_scores)


def test_codes_of_scores_handles_mixed_labels_and_probabilities(many_label_sets):
    data, model = many_label_sets
    probabilities = model.class_scores(data.queries.text, 1)
    assert probabilities.min() >= 0 and probabilities.max() <= 1 + 1e-9
    codes = model.codes_of_scores(np.vstack([probabilities, data.train.labels[::-7]]))
    assert_array_equal(codes[: len(probabilities)], model.codes_of_scores(probabilities))
    assert_array_equal(codes[len(probabilities) :], model.database_codes()[::-7])


def test_query_is_close_to_item_encoded_from_top_12_scores(many_label_sets):
    data, model = many_label_sets
    scores = model.class_scores(data.queries.text, 1)
    scores[scores < np.sort(scores, axis=1)[:, [-12]]] = 0
    similarity = (
        unpack_signs(model.encode(data.queries.text, "text"), 32)
        @ unpack_signs(model.codes_of_scores(scores), 32).T
    )
    assert np.mean(similarity >= similarity.diagonal()[:, None]) < 0.15


def test_map_does_not_degrade_at_4096_bits():
    model = MESH(bits=4096).fit(*get_features(ROWS), DATA.train.labels)
    short = MESH(bits=16).fit(*get_features(ROWS), DATA.train.labels)
    long_map, short_map = (
        evaluate(
            m.encode(DATA.queries.text, "text"), m.database_codes(), DATA.queries.labels, DATA.train.labels
        )
        for m in (model, short)
    )
    assert long_map["map"] > short_map["map"] - 0.01
    assert unpack_bits(model.database_codes(), 4096)[:, -64:].std(axis=0).any()


def test_separable_classes_are_learned_from_sorted_stream():
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(6), 100)
    image = rng.normal(size=(6, 20))[classes] + rng.normal(0, 0.02, (600, 20))
    model = MESH().fit(image, image, classes)
    assert_array_equal(model.class_scores(image, 0).argmax(axis=1), classes)


def test_wiki_map_at_16_bits_exceeds_oscmfh_at_128_bits(wiki):
    data = wiki.for_validation(500)
    shuffled, by_class = (
        compute_mean_scores("mesh", data, 200, 1, "map", o, bits=16) for o in ("shuffled", "by-class")
    )
    assert (shuffled > compute_mean_scores("oscmfh", data, 200, 1, "map", bits=128)).all()
    assert (by_class > shuffled - 0.03).all()


def test_mirflickr_scores_exceed_oscmfh_on_default_metrics(edges):
    data = edges.for_validation(500)
    models = [fit_stream(cls(bits=32), data.train, 2000) for cls in (MESH, OSCMFH)]
    for modality in MODALITIES:
        queries, labels = getattr(data.queries, modality), (data.queries.labels, data.train.labels)
        mesh_scores, oscmfh_scores = (
            evaluate(m.encode(queries, modality), m.database_codes(), *labels) for m in models
        )
        assert all(mesh_scores[metric] > oscmfh_scores[metric] + 0.02 for metric in mesh_scores)


def test_query_posterior_is_shared_across_code_lengths(monkeypatch):
    chunk, models = Chunk(DATA.train), [MESH(bits=16), MESH(bits=32), MESH(bits=32, confidence=0.3)]
    for model in models:
        model.learn(chunk)
    queries = [DATA.queries.image, DATA.queries.image[::-1]]
    independent = [model.encode(rows, "image") for model in models for rows in queries]
    calls, predict = [], Predictor.predict_classes
    monkeypatch.setattr(
        Predictor, "predict_classes", lambda *arguments: calls.append(1) or predict(*arguments)
    )
    with memoization_scope(chunk):
        memoized = [model.encode(rows, "image") for model in models for rows in queries]
    assert len(calls) == 4  # Two sets of queries, and two confidences.
    for actual, expected in zip(memoized, independent, strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("labels", [["a", "b", "a", None], np.eye(4)])
def test_encode_raises_after_all_labels_are_unlearned(labels):
    pairs = DATA.train.take(slice(4))
    model = MESH(bits=BITS).fit(pairs.image, pairs.text, labels)
    removed = pairs.take(slice(3 if isinstance(labels, list) else 4))
    model.unlearn(np.arange(len(removed)), removed.image, removed.text)
    for encode in (model.encode, model.encode_items):
        with pytest.raises(InputError, match="has unlearned all"):
            encode(pairs.image, "image")
    assert model.partial_fit(pairs.image, pairs.text, labels).encode(pairs.image, "image").shape == (4, 2)
