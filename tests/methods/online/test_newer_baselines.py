"""The five baselines newer than 2022 on real data and on edge-case streams.

The expected scores are those of independent numpy prototypes, as [image→text, text→image].
"""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh import evaluate, make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from tests.support import compute_mean_scores, fit_stream, iter_chunks, make_small_dataset

METHOD_NAMES = ["ohpkl", "rohlse", "ocean", "ochmm", "docmh"]


def make_small_method(name, **parameters):
    """Use few enough anchors that a short stream ends with a fixed kernel map."""
    if name in ("ohpkl", "rohlse", "ocean"):
        parameters["anchors"] = 90
    return make_method(name, **parameters)


def hide_last_fifth_of_labels(chunk):
    labels = chunk.pairs.labels.copy()
    labels[len(labels) - len(labels) // 5 :] = 0
    return Chunk(dataclasses.replace(chunk.pairs, labels=labels))


def compute_wiki_scores(name, wiki, transform_chunk=lambda chunk: chunk):
    """Return mAP@100 and full mAP at 64 bits, averaged over three seeds."""
    scores = []
    for seed in range(3):
        method, chunks = make_method(name, bits=64, seed=seed), list(iter_chunks(wiki.train, 200, seed))
        for chunk in chunks:
            method.learn(transform_chunk(chunk))
        labels = wiki.queries.labels, np.vstack([chunk.pairs.labels for chunk in chunks])
        queries = [method.encode(wiki.queries.image, "image"), method.encode(wiki.queries.text, "text")]
        scores.append(
            [
                [evaluate(codes, method.database_codes(), *labels, metric)[metric] for codes in queries]
                for metric in ("map@100", "map")
            ]
        )
    return np.mean(scores, axis=0)


@pytest.mark.parametrize(
    ("name", "map_at_100", "full_map", "tolerance"),
    [
        ("ohpkl", (0.280, 0.688), (0.384, 0.744), 0.015),
        ("rohlse-nuswide", (0.304, 0.731), (0.383, 0.755), 0.02),
        ("ocean", (0.272, 0.683), (0.375, 0.742), 0.02),
        ("ochmm", (0.181, 0.650), (0.240, 0.688), 0.03),
        ("docmh", (0.151, 0.578), (0.232, 0.604), (0.025, 0.05)),
    ],
)
def test_wiki_scores_match_prototype(wiki, name, map_at_100, full_map, tolerance):
    assert (np.abs(compute_wiki_scores(name, wiki) - [map_at_100, full_map]) <= tolerance).all()


def test_ohpkl_completes_hidden_labels_on_wiki(wiki):
    # Without completion, the prototype scores 0.264 / 0.686 and 0.322 / 0.648.
    scores = compute_wiki_scores("ohpkl", wiki, hide_last_fifth_of_labels)
    assert_allclose(scores, [(0.319, 0.718), (0.331, 0.685)], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("ohpkl", (0.720, 0.811), 0.015),
        ("rohlse", (0.725, 0.805), 0.02),
        ("ocean", (0.735, 0.816), 0.02),
        ("ochmm", (0.753, 0.848), 0.01),
        ("docmh", (0.695, 0.809), 0.02),
    ],
)
def test_edges_full_map_matches_prototype(edges, name, expected, tolerance):
    assert_allclose(
        compute_mean_scores(name, edges, 2000, 1, "map", bits=16), expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("name", METHOD_NAMES)
@pytest.mark.parametrize("scale", [0, 1e-160, 1e28])
def test_extreme_feature_scales_give_finite_outputs(name, scale):
    pairs, method = make_small_dataset().train, make_small_method(name, bits=16)
    image, labels = pairs.image.astype(float) * scale, pairs.labels.copy()
    labels[::7] = 0
    for rows in (slice(5), slice(5, 6), slice(6, 100), slice(100, 200)):
        method.partial_fit(image[rows], pairs.text[rows], labels[rows])
    assert np.isfinite(method.hash_functions()[0](image)).all()


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_new_classes_with_provisional_kernel_map(name):
    pairs, method = make_small_dataset().train, make_small_method(name, bits=16)
    for start, classes in ((0, 2), (30, 3), (60, 4), (90, 5)):
        rows = slice(start, start + 30)
        method.partial_fit(pairs.image[rows], pairs.text[rows], pairs.labels[rows, :classes])
    assert np.isfinite(method.hash_functions()[1](pairs.text)).all()
    assert len(np.unique(method.database_codes()[90:], axis=0)) >= 5


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_state_size_excludes_previous_features(name):
    data = generate_dataset(DatasetShape(1000, 1, 100, 100, 5, 100, tags_per_row=None))
    short_size, long_size = (
        len(pickle.dumps(fit_stream(make_small_method(name, bits=8), data.train.take(slice(rows)), 100)))
        for rows in (200, 1000)
    )
    assert (long_size - short_size) / 800 < 120  # A row's features take 800 bytes.


@pytest.mark.parametrize(
    ("name", "sweep"),
    [
        ("ohpkl", {"lambda_": 30, "theta": 0.5, "iterations": 2, "sigma": 9, "anchors": 70}),
        ("rohlse", {"alpha": 0.01, "beta": 9, "gamma": 0.01, "lambda_": 9, "mu": 0.9, "iterations": 2}),
        ("ocean", {"theta": 90, "delta": 90, "xi": 9, "anchors": 70}),
        ("ochmm", {"theta": 0.1}),
        ("docmh", {"eta": 50, "gamma": 900, "xi": 9}),
    ],
)
def test_batched_and_independent_runs_have_equal_outputs(name, sweep):
    data, base = make_small_dataset(), make_small_method(name, bits=8).get_params()
    data.train.labels[5::9] = 0
    settings = [base, *(base | {key: value} for key, value in (sweep | {"bits": 24, "seed": 1}).items())]
    batched, independent = ([make_method(name, **setting) for setting in settings] for _ in range(2))
    for start in range(0, 240, 60):
        pairs = data.train.take(slice(start, start + 60))
        shared_chunk = Chunk(pairs)
        for batched_run, independent_run in zip(batched, independent, strict=True):
            batched_run.learn(shared_chunk)
            independent_run.learn(Chunk(pairs))
    for batched_run, independent_run in zip(batched, independent, strict=True):
        assert_array_equal(batched_run.database_codes(), independent_run.database_codes())
        assert_array_equal(
            *(run.hash_functions()[0](data.queries.image) for run in (batched_run, independent_run))
        )
