"""The components of MESH against direct reference computations."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

from oscmfh.data.features import to_dense
from oscmfh.methods.online.mesh import label_set_distribution
from oscmfh.methods.online.mesh.codebook import Codebook
from oscmfh.methods.online.mesh.features import MAX_LINEAR_FEATURES, RandomFeatures
from oscmfh.methods.online.mesh.label_model import LabelModel, fit_label_model
from oscmfh.methods.online.mesh.label_set_distribution import (
    LabelSetDistribution,
    compute_label_moments,
    subsample_counts,
)
from oscmfh.methods.online.mesh.label_set_marginals import marginalize_label_sets
from oscmfh.methods.online.mesh.predictor import RELATIVE_PENALTIES, RidgeFit, fit_discriminant, fit_ridge
from oscmfh.methods.online.mesh.query import BlockOptimizer
from oscmfh.methods.online.mesh.sample_records import SCORE_RESOLUTION
from oscmfh.methods.online.mesh.sample_scorer import score_samples
from oscmfh.methods.online.mesh.statistics import SufficientStatistics
from tests.support import make_small_dataset, unpack_signs

PAIRS = make_small_dataset().train
LABELS = sparse.csr_array(PAIRS.labels)
ALL_SETS = np.array(list(itertools.product([0, 1], repeat=5)))


def compute_statistics(rows, labels=LABELS):
    return SufficientStatistics.create_empty(RandomFeatures(rows.shape[1], seed=0)).add_samples(rows, labels)


def test_linear_block_is_shifted_clipped_and_normalized():
    rows = np.array([[0.0, 3, 4], [10, 13, 14], [0, 1, 1000], [0, 0, 0]])
    expected = [[0, 0.6, 0.8, 0], [0, 0.6, 0.8, 10 / 15], [0, 0.1**0.5, 0.9**0.5, 0], [0, 0, 0, 0]]
    assert_allclose(RandomFeatures(3, seed=0)(rows).linear, expected, atol=1e-6)


def test_fourier_features_approximate_gaussian_kernel():
    rows = np.random.default_rng(0).random((20, 200)) ** 2
    rows[:, :30] = 0
    roots = np.sqrt(rows / rows.sum(axis=1, keepdims=True))
    expected = np.exp(-((roots[:, None] - roots) ** 2).sum(axis=2) / (2 * 0.6**2))
    fourier = RandomFeatures(200, seed=0)(rows).fourier
    assert_allclose(fourier @ fourier.T / (fourier[0] @ fourier[0]), expected, atol=0.04)


def test_excess_columns_are_folded():
    tags = np.zeros((1, MAX_LINEAR_FEATURES + 10))
    tags[0, [1, 2, 3, MAX_LINEAR_FEATURES + 3]] = 1
    expected = np.zeros((1, MAX_LINEAR_FEATURES))
    expected[0, 1:4] = 0.5, 0.5, 1
    assert_allclose(to_dense(RandomFeatures(tags.shape[1], seed=0)(tags).linear), expected)


def test_sparse_and_dense_batches_give_equal_features():
    rng, feature_map = np.random.default_rng(0), RandomFeatures(1200, seed=0)
    rows = rng.normal(size=(40, 1200)) * (rng.random((40, 1200)) < 0.01)
    assert sparse.issparse(feature_map(rows).linear)
    from_sparse = to_dense(feature_map(rows).linear)
    rows[0] = rng.normal(size=1200)
    from_dense = to_dense(feature_map(sparse.csr_array(rows)).linear)
    assert_array_equal(from_dense[1:], from_sparse[1:])
    assert_array_equal(from_dense[:1], feature_map(rows[:1]).linear)


@pytest.mark.parametrize("feature_count", [60, 1200], ids=["fourier", "tags"])
def test_ridge_fit_matches_explicit_cross_validation(feature_count):
    rows, count = sparse.hstack([PAIRS.text, sparse.csr_array((240, feature_count - 60))], format="csr"), 240
    statistics = compute_statistics(rows)
    fit = fit_ridge(statistics, np.arange(5), compute_label_moments(LABELS))

    mapped = np.hstack([to_dense(block) for block in statistics.feature_map(rows)])
    x = (mapped - mapped.mean(axis=0)) * statistics.feature_map.compute_scales(mapped.var(axis=0))
    kernel, candidates = x @ x.T, []
    for ridge in RELATIVE_PENALTIES:
        hat = 1 / count + np.linalg.solve(
            kernel + ridge * kernel.trace() / x.shape[1] * np.eye(count), kernel
        )
        residuals = (PAIRS.labels - hat @ PAIRS.labels) / (1 - hat.trace() / count)
        candidates.append((residuals.T @ residuals / count, hat @ PAIRS.labels))
    expected_errors, expected_scores = min(candidates, key=lambda candidate: candidate[0].trace())
    assert_allclose((mapped - fit.mean) @ fit.weights + PAIRS.labels.mean(axis=0), expected_scores, atol=1e-7)
    assert_allclose(fit.error_covariance, expected_errors, atol=1e-7)


def test_discriminant_matches_gaussian_bayes_posterior():
    rng, distribution, moments = (
        np.random.default_rng(0),
        LabelSetDistribution.from_labels(LABELS),
        compute_label_moments(LABELS),
    )
    effects, covariance = rng.normal(size=(5, 8)), moments.covariance
    x = rng.normal(size=(20, 8))
    centres = (distribution.sets.toarray() - moments.mean) @ effects
    likelihoods = np.array([stats.multivariate_normal(centre).logpdf(x) for centre in centres]).T

    slopes = np.linalg.solve(effects.T @ covariance @ effects + np.eye(8), effects.T @ covariance)
    fit = RidgeFit(slopes, np.zeros(8), covariance - covariance @ effects @ slopes)
    weights, offsets = fit_discriminant(fit, moments, moments, 1.0, distribution, confidence=0.7)
    expected = special.softmax(0.7 * likelihoods + np.log(distribution.weights), axis=1)
    assert_allclose(special.softmax(x @ weights @ distribution.sets.T + offsets, axis=1), expected, atol=1e-3)


@pytest.mark.parametrize("period", [1, 3], ids=["complete", "incomplete"])
def test_sample_scores_match_leave_one_out_refit(period):
    features, positions = [PAIRS.image, PAIRS.text], np.arange(240) % period
    masks = np.column_stack([positions != 1, positions != 2])

    def compute_scores(train_indices, indices, labels):
        subsets = [train_indices[mask[train_indices]] for mask in masks.T]
        statistics = [
            compute_statistics(rows[s], LABELS[s]) for rows, s in zip(features, subsets, strict=True)
        ]
        counts = np.array([PAIRS.labels[subset].sum(axis=0, dtype=int) for subset in subsets])
        scores = score_samples(
            None, statistics, counts, [rows[indices] for rows in features], masks[indices], labels
        )[1]
        return scores.toarray() * SCORE_RESOLUTION

    all_indices, unlabelled = np.arange(240), sparse.csr_array((1, 5), dtype=np.uint8)
    scores = compute_scores(all_indices, all_indices, LABELS)
    for row in (0, 17, 100):
        assert_allclose(
            scores[[row]], compute_scores(np.delete(all_indices, row), [row], unlabelled), atol=0.025
        )


def test_set_marginals_match_enumeration():
    rng = np.random.default_rng(0)
    odds, size_weights = np.exp(rng.normal(size=(70, 5))), np.array([0, 3, 1, 0.2])
    sizes = ALL_SETS.sum(axis=1)
    joint = np.exp(np.log(odds) @ ALL_SETS.T) * np.r_[size_weights, 0, 0][sizes]
    probabilities = joint / joint.sum(axis=1, keepdims=True)
    actual = marginalize_label_sets(odds, size_weights)
    assert_allclose(actual.class_probabilities, probabilities @ ALL_SETS)
    assert_allclose(actual.log_partition, np.log(joint.sum(axis=1)).sum())
    assert_allclose(actual.size_counts, np.bincount(sizes, probabilities.sum(axis=0))[:4])


def test_label_posterior_matches_enumeration():
    model = LabelModel(
        np.eye(5),
        np.full(5, -1.0),
        np.array([0, 2, 1, 1, 1, 1.0]),
        false_negative_rate=0.2,
        false_positive_rate=0.05,
    )
    scores, labels = np.array([[0.5, 1, -1, 2, 0]] * 2), np.array([[1, 0, 1, 0, 0], [0, 0, 0, 0, 0]])
    prior = np.exp(ALL_SETS @ (scores[0] - 1)) * model.size_weights[ALL_SETS.sum(axis=1)]
    p_observed = np.where(ALL_SETS, 1 - 1.6 * 0.2, 1.6 * 0.05)  # docs/mesh.md gives the factor.
    posterior = prior * np.where(labels[0], p_observed, 1 - p_observed).prod(axis=1)
    expected = [posterior @ ALL_SETS / posterior.sum(), prior @ ALL_SETS / prior.sum()]
    assert_allclose(model.compute_posterior(scores, labels), expected)


@pytest.mark.parametrize("noise", [0, 0.1, 0.3])
def test_noise_rate_is_recovered_from_simulated_labels(noise):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.6, (3000, 5))
    probabilities = (
        np.exp((5 * scores - 1) @ ALL_SETS.T) * np.array([0, 1, 0.3, 0, 0, 0])[ALL_SETS.sum(axis=1)]
    )
    true = ALL_SETS[(np.log(probabilities + 1e-300) + rng.gumbel(size=probabilities.shape)).argmax(axis=1)]
    labels = rng.random(true.shape) < np.where(true, 1 - noise, noise * true.mean() / (1 - true.mean()))
    rows = labels.any(axis=1)
    model = fit_label_model(scores[rows], labels[rows], unlabelled_fraction=0.5)
    assert model.false_negative_rate == pytest.approx(noise, rel=0.25)


def test_uninformative_scores_give_zero_noise_rate():
    scores = np.random.default_rng(0).normal(0.3, 0.1, PAIRS.labels.shape)
    assert fit_label_model(scores, PAIRS.labels, unlabelled_fraction=0.5).false_negative_rate == 0


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 30))
def test_subsample_counts_preserves_total_and_large_counts(counts, max_nonzero):
    counts = np.array(counts)
    weights = subsample_counts(counts, max_nonzero)
    assert np.count_nonzero(weights) == min(max_nonzero, len(counts))
    assert_allclose(weights.sum(), counts.sum())
    assert weights[counts >= counts.sum() / max_nonzero].all()


def test_distribution_support_covers_every_class(monkeypatch):
    monkeypatch.setattr(label_set_distribution, "MAX_LABEL_SETS", 3)
    distribution = LabelSetDistribution.from_labels(
        sparse.csr_array(np.hstack([PAIRS.labels, np.eye(240, 2, dtype=np.uint8)]))
    )
    assert distribution.sets.shape[0] <= 3 + 7
    assert distribution.sets.sum(axis=0).all()


def test_single_class_codes_are_well_separated():
    labels = np.eye(10, dtype=np.uint8)
    codes = unpack_signs(
        Codebook(LabelSetDistribution.from_labels(sparse.csr_array(labels)), 16, seed=0).encode(labels), 16
    )
    distances = (16 - codes @ codes.T) / 2
    assert distances[~np.eye(10, dtype=bool)].min() >= 4


def test_near_binary_probabilities_give_near_label_codes():
    codebook = Codebook(LabelSetDistribution.from_labels(LABELS), 32, seed=0)
    label_codes, probability_codes = (
        unpack_signs(codebook.encode(rows, amplification=1), 32)
        for rows in (LABELS, PAIRS.labels.clip(1e-4, 1 - 1e-4))
    )
    assert np.mean(label_codes == probability_codes) > 0.97


@given(st.integers(0, 1000), st.sampled_from([4, 16, 40]))
def test_query_code_is_local_optimum(seed, bits):
    rng = np.random.default_rng(seed)
    codes, weights = rng.choice([-1.0, 1.0], (70, bits)), rng.dirichlet(np.ones(70))
    targets = rng.normal(size=(1, 70))

    def compute_objective(query):
        (variance, covariance), _ = np.cov(codes @ query, targets[0], aweights=weights, bias=True)
        return covariance / (variance + 1e-4 * bits) ** 0.5

    query = BlockOptimizer(codes, weights, max_sweeps=20).optimize_codes(targets)[0]
    assert_array_equal(np.abs(query), 1)
    assert max(map(compute_objective, query * (1 - 2 * np.eye(bits)))) < compute_objective(query) + 1e-5


def test_overlaps_match_enumeration():
    distribution, probabilities = (
        LabelSetDistribution.from_labels(LABELS),
        np.random.default_rng(0).random((9, 5)),
    )
    sets = distribution.sets.toarray()
    joint = np.where(ALL_SETS[:, None], probabilities, 1 - probabilities).prod(axis=2)
    assert_allclose(
        distribution.estimate_overlaps(probabilities)[0], (sets @ ALL_SETS.T > 0) @ joint, atol=1e-6
    )
    expected_jaccard = sets @ ALL_SETS.T / (sets[:, None] | ALL_SETS).sum(axis=2)
    assert_allclose(np.multiply(*distribution.estimate_overlaps(ALL_SETS)), expected_jaccard, atol=1e-5)
