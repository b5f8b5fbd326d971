"""The codebook for multi-label data with many classes, on generated labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

from oscmfh import MESH, evaluate, load_method, save_method
from oscmfh.data.dataset import Pairs
from oscmfh.methods.online.mesh.codebook import Codebook, FrozenCodes
from oscmfh.methods.online.mesh.label_set_distribution import LabelSetDistribution
from oscmfh.methods.online.mesh.neighbor_codebook import (
    NeighborCodebook,
    compute_objective_gradients,
    select_codebook_class,
)
from oscmfh.methods.online.mesh.query import QueryOptimizer
from oscmfh.retrieval.codes import pack_bits
from tests.support import fit_stream, unpack_signs


def draw_labels(row_count, class_count, seed=0):
    """Draw about three labels per row, with Zipf frequencies."""
    rng, frequencies = np.random.default_rng(seed), 1 / np.arange(1, class_count + 1)
    labels = rng.random((row_count, class_count)) < 2 * frequencies / frequencies.sum()
    labels[np.arange(row_count), rng.integers(class_count, size=row_count)] = True
    return labels.astype(np.uint8)


def compute_jaccard(labels):
    intersections = labels.astype(float) @ labels.T
    return intersections / (labels.sum(axis=1) + labels.sum(axis=1)[:, None] - intersections)


@given(st.integers(0, 1000))
def test_gradients_match_finite_differences_of_objective(seed):
    rng, bits = np.random.default_rng(seed), 4
    jaccard = compute_jaccard(np.eye(8, dtype=np.uint8) | np.eye(8, k=1, dtype=np.uint8))
    weights = rng.dirichlet(np.full(8, 5))
    centred = (jaccard > 0) - ((jaccard > 0) @ weights)[:, None]
    relevance = centred / np.sqrt(centred**2 @ weights)[:, None]
    p = weights * jaccard**4 / (jaccard**4 @ weights)[:, None]
    # Codes near the leading singular vectors keep every correlation above its lower bound.
    left, singular_values, right = np.linalg.svd(relevance)
    codes = np.array([left[:, :bits] * singular_values[:bits], right[:bits].T])
    codes += rng.normal(0, 0.02, codes.shape)

    def compute_objective(parameters):
        query_codes, database_codes = parameters.reshape(codes.shape)
        total = 0
        for s, similarities in enumerate(query_codes @ database_codes.T):
            covariance = np.cov(jaccard[s] > 0, similarities, aweights=weights)
            q = weights * np.exp(6 / bits * similarities)
            correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
            total += weights[s] * (np.log(correlation) + 0.5 * p[s] @ np.log(q / q.sum()))
        return total

    gradients = compute_objective_gradients(relevance, p / weights, weights, *codes)
    expected = optimize.approx_fprime(codes.ravel(), compute_objective)
    assert_allclose((gradients * weights[:, None]).ravel(), expected, atol=1e-5)


def score_codebooks(labels, bits):
    """Return the scores of least squares and of the selected codebook, with 200 rows as exact queries."""
    queries, database = labels[:200], labels[200:]
    distribution = LabelSetDistribution.from_labels(sparse.csr_array(database))
    codebooks = (cls(distribution, bits, 0) for cls in (Codebook, select_codebook_class(distribution)))
    return [
        evaluate(
            pack_bits(QueryOptimizer(codebook, 8).optimize_codes(queries.astype(float))),
            codebook.encode(database),
            queries,
            database,
            ["map", "ndcg@100"],
        )
        for codebook in codebooks
    ]


@pytest.mark.parametrize("class_count", [40, 80])
def test_short_codes_have_higher_ndcg_than_least_squares(class_count):
    least_squares, selected = score_codebooks(draw_labels(4200, class_count), 16)
    assert selected["ndcg@100"] > least_squares["ndcg@100"] + 0.01
    assert selected["map"] > least_squares["map"] - 0.03


@pytest.mark.parametrize("case", ["shared class", "nearly shared class", "dense"])
def test_ndcg_is_retained_if_almost_all_rows_are_relevant(case):
    labels = draw_labels(700, 40)
    if case == "dense":
        labels |= np.random.default_rng(0).random(labels.shape) < 0.5
    else:
        labels = np.column_stack([labels, np.arange(700) < (700 if case == "shared class" else 697)])
    least_squares, selected = score_codebooks(labels, 32)
    assert selected["ndcg@100"] > least_squares["ndcg@100"] - 0.02


def test_support_sets_are_encoded_as_fitted_and_frozen_codes_are_retained():
    distribution = LabelSetDistribution.from_labels(sparse.csr_array(draw_labels(200, 40)))
    fitted = NeighborCodebook(distribution, 136, 0)
    codes = np.hstack([block.codes for block in fitted.blocks])
    assert np.mean(unpack_signs(fitted.encode(distribution.sets), 136) == codes) > 0.9
    indices = np.arange(0, len(codes), 2)
    refitted = NeighborCodebook(distribution, 136, 1, FrozenCodes(indices, codes[indices]))
    assert_array_equal(np.hstack([block.codes for block in refitted.blocks])[indices], codes[indices])


@pytest.mark.parametrize("frozen", [False, True])
def test_loaded_model_gives_equal_codes(tmp_path, frozen):
    labels, rng = draw_labels(300, 40), np.random.default_rng(0)
    image, text = (labels + rng.normal(0, 0.3, labels.shape) for _ in range(2))
    model = fit_stream(MESH(bits=20, kernel=False, frozen=frozen), Pairs(image, text, labels), 150)
    assert isinstance(model.hash_functions()[0].optimizer.codebook, NeighborCodebook)
    save_method(model, tmp_path / "model.h5")
    loaded = load_method(tmp_path / "model.h5")
    assert_array_equal(loaded.database_codes(), model.database_codes())
    assert_array_equal(loaded.encode(text, "text"), model.encode(text, "text"))
    assert_array_equal(loaded.encode_items(image, "image"), model.encode_items(image, "image"))
