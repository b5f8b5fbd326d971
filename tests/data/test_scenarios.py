from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oscmfh import Dataset, InputError, Pairs, make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import to_dense
from oscmfh.data.scenarios import TRANSFORMS, Scenario, count_fraction
from oscmfh.data.stream import DataStream
from oscmfh.data.stream_layout import get_row_tasks
from tests.support import add_label_noise, make_small_dataset

SEEDS = st.integers(0, 1000)
DATASET = replace(make_small_dataset(), class_names=["sky", "sea", "dog", "cat", 7])
ALL_ROWS = np.arange(len(DATASET.train))


def make_stream(dataset=DATASET, chunk_size=50, seed=0, **settings):
    return DataStream(dataset, chunk_size, seed, scenario=Scenario(**settings))


def make_dataset_with_labels(labels):
    features = np.arange(len(labels), dtype=float)[:, None]
    pairs = Pairs(features, features, np.asarray(labels, np.uint8))
    return Dataset("generated", "generated data", pairs, pairs)


def serialize_rows(*splits):
    rows = [np.hstack([split.image, to_dense(split.text), split.labels]) for split in splits]
    return sorted(row.tobytes() for row in np.vstack(rows))


def test_every_key_has_one_transform():
    assert sorted(cls.key for cls in TRANSFORMS) == sorted(field.name for field in fields(Scenario))


@given(SEEDS, st.floats(0, 1))
def test_label_noise_flips_equally_many_zeros_and_ones(seed, fraction):
    labels = (np.random.default_rng(seed).random((30, 9)) < 0.25).astype(np.uint8)
    original, noisy = labels.copy(), add_label_noise(labels, fraction, seed)
    assert (labels > noisy).sum() == (labels < noisy).sum() == round(fraction * int(labels.sum()))
    assert np.array_equal(labels, original)


def test_label_noise_is_uniform_over_entries():
    labels = np.array([[0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1]], np.uint8)
    rates = np.mean([add_label_noise(labels, 0.5, seed) != labels for seed in range(1000)], axis=0)
    assert rates == pytest.approx(np.where(labels, 2 / 4, 2 / 8), abs=0.05)


def test_count_fraction_uses_decimal_arithmetic():
    assert [count_fraction(100, 0.29), count_fraction(173, 0.2), count_fraction(4, 0.2)] == [29, 34, 0]


def test_hidden_labels_are_last_rows_of_each_chunk():
    stream = make_stream(hidden_labels=0.2)
    for round_, hidden_count in ((1, 10), (5, 8)):
        is_labelled = stream.get_training_pairs(stream.get_chunk_indices(round_)).labels.any(axis=1)
        assert is_labelled[:-hidden_count].all() and not is_labelled[-hidden_count:].any()


@given(SEEDS, st.floats(0, 1))
def test_label_flip_replaces_labels_of_exact_row_count(seed, fraction):
    true_labels = DATASET.train.labels
    labels = make_stream(seed=seed, label_flip=fraction).get_training_pairs(ALL_ROWS).labels
    is_changed, label_counts = (labels != true_labels).any(axis=1), true_labels.sum(axis=1, dtype=int)
    assert is_changed.sum() == count_fraction(len(labels), fraction)
    assert np.array_equal(labels.sum(axis=1), label_counts)
    retained_counts = (labels & true_labels).sum(axis=1)
    assert np.array_equal(retained_counts[is_changed], np.maximum(0, 2 * label_counts - 5)[is_changed])


def test_label_flip_is_uniform_over_absent_classes():
    stream = make_stream(make_dataset_with_labels([[0, 1, 0, 0]] * 3000), label_flip=1)
    rates = stream.get_training_pairs(np.arange(3000)).labels.mean(axis=0)
    assert rates == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_row_task_is_maximum_over_its_classes():
    labels = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 1], [0, 0, 0]])
    assert get_row_tasks(labels, np.array([1, 2, 0])).tolist() == [1, 2, 0, 2, 0]


def test_random_tasks_are_balanced_and_depend_on_seed():
    first, second = (make_stream(make_dataset_with_labels(np.eye(10)), 5, seed, tasks=4) for seed in (0, 1))
    assert np.bincount(first.query_tasks).tolist() == [3, 3, 2, 2]
    assert first.query_tasks.tolist() != second.query_tasks.tolist()


@given(SEEDS, st.integers(1, 70), st.integers(1, 8))
def test_tasks_arrive_in_order_in_separate_chunks(seed, chunk_size, task_count):
    rng = np.random.default_rng(seed)
    row_tasks = rng.choice(task_count, 60, p=rng.dirichlet(np.full(task_count, 0.3)))
    scenario = Scenario(task_classes=tuple((task,) for task in range(task_count)))
    dataset = make_dataset_with_labels(np.eye(task_count)[row_tasks])
    stream = DataStream(dataset, chunk_size, seed, scenario=scenario)
    chunks = [stream.get_chunk_indices(index + 1) for index in range(stream.round_count)]
    assert len(chunks) == scenario.count_chunks(60, chunk_size) == stream.task_ends[-1]
    assert all(1 <= len(indices) <= chunk_size and len(set(row_tasks[indices])) == 1 for indices in chunks)
    for task, end in enumerate(stream.task_ends):
        arrived = sorted(index for indices in chunks[:end] for index in indices)
        assert arrived == np.flatnonzero(row_tasks <= task).tolist()


@pytest.mark.parametrize("noise", [{}, {"label_noise": 0.4}, {"label_flip": 0.4}])
def test_label_columns_appear_with_their_task(noise):
    stream = make_stream(task_classes=(("cat", "sea"), ("7",), ("sky", "dog")), **noise)
    method = make_method("oscmfh", bits=16)
    for round_ in range(1, stream.round_count + 1):
        columns = [[1, 3], [1, 3, 4], [1, 3, 4, 0, 2]][sum(end < round_ for end in stream.task_ends)]
        indices = stream.get_chunk_indices(round_)
        pairs, all_labels = (
            stream.get_training_pairs(indices, round_),
            stream.get_training_pairs(indices).labels,
        )
        assert np.array_equal(pairs.labels, all_labels[:, columns]) and pairs.labels.sum() == all_labels.sum()
        if "label_noise" not in noise:
            assert pairs.labels.sum() == DATASET.train.labels[indices].sum()
        method.learn(Chunk(pairs))
    assert len(method.database_codes("image")) == len(ALL_ROWS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_classes": (("sky", "sae"),)}, "task_classes: unknown class 'sae'; did you mean 'sea'"),
        ({"task_classes": (("sky", "sea"), ("sky",))}, "'sky' is listed 2 times"),
        ({"task_classes": (("sky", "sea"), ("dog",))}, "in none: cat, 7"),
        ({"task_classes": (("sky",), ())}, "task 2 is empty"),
        ({"task_classes": (("sky",),), "tasks": 2}, "both define the tasks"),
    ],
)
def test_invalid_task_classes_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Scenario(**settings).check(DATASET)


@given(SEEDS, st.floats(0, 1))
def test_missing_modalities_masks_and_zeroes_each_chunk(seed, fraction):
    stream = make_stream(seed=seed, missing_modalities=fraction)
    for round_ in (1, stream.round_count):
        indices = stream.get_chunk_indices(round_)
        pairs, original = stream.get_training_pairs(indices), DATASET.train.take(indices)
        has_image, has_text = Chunk(pairs).masks
        assert (has_image ^ has_text).sum() == count_fraction(len(pairs), fraction)
        assert (has_image | has_text).all() and abs(has_image.sum() - has_text.sum()) <= 1
        assert np.array_equal(pairs.image, original.image * has_image[:, None])
        assert np.array_equal(to_dense(pairs.text), to_dense(original.text) * has_text[:, None])
        assert np.array_equal(pairs.labels, original.labels)
        assert np.array_equal(np.array(stream.get_database_masks(round_))[:, -len(pairs) :], pairs.masks)
        assert np.array_equal(stream.database.take(indices).masks, pairs.masks)


def test_placeholder_features_have_no_effect():
    has_image = ALL_ROWS % 3 > 0
    outputs = []
    for placeholder in (0, 1e9):
        image = np.where(has_image[:, None], DATASET.train.image, placeholder)
        dataset = replace(DATASET, train=replace(DATASET.train, image=image, has_image=has_image))
        scenario = Scenario(split="random", missing_modalities=0.9)
        pairs = DataStream(dataset, 50, 0, scenario=scenario, features="standard").database
        assert np.logical_or(*pairs.masks).all()
        outputs.append(pairs.image)
    assert np.array_equal(*outputs)


def test_transforms_draw_independently():
    combined = make_stream(label_flip=0.3, missing_modalities=0.4)
    flipped, masked = make_stream(label_flip=0.3), make_stream(missing_modalities=0.4)
    pairs = combined.get_training_pairs(ALL_ROWS)
    assert np.array_equal(pairs.labels, flipped.get_training_pairs(ALL_ROWS).labels)
    assert np.array_equal(pairs.masks, masked.get_training_pairs(ALL_ROWS).masks)
    assert len({stream.stream_check for stream in (combined, flipped, masked, make_stream())}) == 4


def test_random_split_partitions_same_pairs():
    first, second = (make_stream(seed=seed, split="random") for seed in (0, 1))
    assert len(first.queries) == len(DATASET.queries)
    assert serialize_rows(first.database, first.queries) == serialize_rows(*DATASET.parts)
    assert serialize_rows(second.queries) != serialize_rows(first.queries) != serialize_rows(DATASET.queries)


def test_random_split_chunks_match_database_rows():
    stream = make_stream(split="random")
    indices = stream.get_indices_until(3)
    expected = stream.database.take(indices)
    for actual_buffer, expected_buffer in zip(
        stream.get_training_pairs(indices).buffers, expected.buffers, strict=True
    ):
        assert np.array_equal(actual_buffer, expected_buffer)
    assert np.array_equal(stream.get_database_labels(3), expected.labels)
