"""MESH with noisy or missing labels, badly scaled features, and many classes."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from oscmfh import MESH, evaluate, load_method, save_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Pairs
from oscmfh.data.features import MODALITIES
from tests.support import add_label_noise, fit_stream, make_small_dataset


def compute_full_map(model, data):
    codes = [model.encode(getattr(data.queries, modality), modality) for modality in MODALITIES]
    labels = data.queries.labels, data.train.labels
    return np.array([evaluate(queries, model.database_codes(), *labels, "map")["map"] for queries in codes])


def fit_with_labels(data, labels, **parameters):
    return fit_stream(MESH(bits=32, **parameters), replace(data.train, labels=labels), 400)


@pytest.fixture(scope="module")
def data(wiki):
    return wiki.for_validation(500)


@pytest.fixture(scope="module")
def clean_model(data):
    return fit_with_labels(data, data.train.labels)


def test_clean_labels_have_zero_estimated_noise(data, clean_model):
    assert clean_model.label_noise == 0
    assert len(np.unique(clean_model.database_codes(), axis=0)) == 10


def test_noise_model_estimates_rate_and_improves_map(data, tmp_path):
    labels = add_label_noise(data.train.labels, 0.2, seed=0)
    model = fit_with_labels(data, labels)
    assert 0.12 < model.label_noise < 0.25
    assert (
        compute_full_map(model, data)
        > compute_full_map(fit_with_labels(data, labels, trust_labels=True), data) + 0.03
    ).all()
    save_method(model, tmp_path / "noisy.h5")
    assert_array_equal(
        compute_full_map(load_method(tmp_path / "noisy.h5"), data), compute_full_map(model, data)
    )


def test_noise_model_detects_single_label_flips(data):
    rng, labels = np.random.default_rng(0), data.train.labels.copy()
    is_flipped = rng.random(len(labels)) < 0.3
    labels[is_flipped] = np.eye(10)[
        (labels[is_flipped].argmax(axis=1) + rng.integers(1, 10, is_flipped.sum())) % 10
    ]
    model = fit_with_labels(data, labels)
    assert 0.2 < model.label_noise < 0.4
    assert (
        compute_full_map(model, data)
        > compute_full_map(fit_with_labels(data, labels, trust_labels=True), data) + 0.03
    ).all()


def generate_multi_label_pairs(row_count, class_count, feature_noise):
    rng = np.random.default_rng(0)
    labels = (rng.random((row_count, class_count)) < 1.5 / class_count).astype(np.uint8)
    labels[np.arange(row_count), rng.integers(class_count, size=row_count)] = 1
    return Pairs(*(labels + rng.normal(0, feature_noise, labels.shape) for _ in range(2)), labels)


@pytest.mark.parametrize(("class_count", "feature_noise"), [(80, 0.5), (80, 0.2), (20, 0.1), (8, 0.3)])
def test_noise_rate_is_estimated_from_informative_features(class_count, feature_noise):
    pairs = generate_multi_label_pairs(2000, class_count, feature_noise)
    labels = add_label_noise(pairs.labels, 0.2, seed=0)
    assert 0.12 < MESH(kernel=False).fit(pairs.image, pairs.text, labels).label_noise < 0.28


def test_unlabelled_rows_reveal_noise_in_small_data():
    pairs = generate_multi_label_pairs(470, 6, feature_noise=1.5)
    noisy = add_label_noise(pairs.labels, 0.3, seed=0)
    is_labelled = noisy.any(axis=1)
    hidden = pairs.labels * (np.arange(470) % 3 > 0)[:, None]

    def estimate_noise(labels, rows=slice(None)):
        return MESH(kernel=False).fit(pairs.image[rows], pairs.text[rows], labels[rows]).label_noise

    assert estimate_noise(noisy) >= 0.1
    assert estimate_noise(noisy, is_labelled) == estimate_noise(hidden) == estimate_noise(pairs.labels) == 0


@pytest.mark.parametrize("trust_labels", [False, True])
def test_unlabelled_rows_are_encoded_from_features(data, trust_labels):
    labels = data.train.labels.copy()
    labels[::2] = 0
    model = fit_with_labels(data, labels, trust_labels=trust_labels)
    queries, unlabelled_codes = model.encode(data.queries.text, "text"), model.database_codes()[::2]
    assert model.label_noise == 0
    assert (
        evaluate(queries, unlabelled_codes, data.queries.labels, data.train.labels[::2], "map")["map"] > 0.5
    )


def append_year_column(rows):
    return np.column_stack([rows, np.random.default_rng(len(rows)).integers(1990, 2025, len(rows))])


@pytest.mark.parametrize(
    "transform",
    [lambda x: x * 1e-6, lambda x: x * 1e6, lambda x: x + 1000, lambda x: x - 5, append_year_column],
    ids=["tiny", "huge", "offset", "negative offset", "year"],
)
def test_map_is_robust_to_scale_offset_and_dominant_feature(data, clean_model, transform):
    train, queries = (
        Pairs(transform(split.image.astype(float)), transform(split.text.astype(float)), split.labels)
        for split in data.parts
    )
    transformed = replace(data, train=train, queries=queries)
    assert (
        compute_full_map(fit_with_labels(transformed, train.labels), transformed)
        > compute_full_map(clean_model, data) - 0.02
    ).all()


def test_model_with_1000_classes_has_high_map_and_bounded_file_size(tmp_path):
    rng = np.random.default_rng(0)
    classes, centres = np.arange(4000) % 1000, rng.normal(size=(1000, 24))
    image, text = (centres[classes] + rng.normal(0, 0.2, (4000, 24)) for _ in range(2))
    model = MESH(bits=64).fit(image, text, classes).partial_fit(image[:50], text[:50], [None] * 50)
    queries = model.encode(centres[:50], "text")
    assert evaluate(queries, model.database_codes()[:4000], classes[:50], classes, "map")["map"] > 0.9
    assert evaluate(queries, model.database_codes()[4000:], classes[:50], classes[:50], "map")["map"] > 0.8
    codes = model.codes_of_scores(sparse.eye_array(1000, format="csr"))
    assert_array_equal(codes, model.database_codes()[:1000])
    save_method(model, tmp_path / "many.h5")
    # Each modality has half a Gram matrix, and its sums and weights for each class.
    assert (tmp_path / "many.h5").stat().st_size < 1.1 * 2 * 8 * 1049 * (1049 / 2 + 2 * 1000)


def test_short_codes_rank_most_probable_of_1000_classes_first():
    rng = np.random.default_rng(0)
    classes, centres = np.arange(5000) % 1000, rng.normal(size=(1000, 24))
    rows = centres[classes] + rng.normal(0, 0.7, (5000, 24))
    model = MESH(bits=16, kernel=False).fit(rows[:4000], rows[:4000], classes[:4000])
    codes = model.encode(rows[4000:], "image"), model.database_codes()
    assert evaluate(*codes, classes[4000:], classes[:4000], "map")["map"] > 0.8


def test_shared_chunks_give_same_codes_as_independent_chunks():
    pairs = make_small_dataset().train
    first, second = Chunk(pairs.take(slice(100))), Chunk(pairs.take(slice(100, 240)))
    histories = [(16, [first, second]), (24, [first, second]), (16, [second])]
    for bits, chunks in histories:
        memoized, independent = MESH(bits=bits), MESH(bits=bits)
        for chunk in chunks:
            memoized.learn(chunk)
            independent.learn(Chunk(chunk.pairs))
        assert_array_equal(memoized.encode(pairs.text, "text"), independent.encode(pairs.text, "text"))
