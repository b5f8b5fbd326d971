import numpy as np
import pytest
from scipy.stats import ttest_1samp, ttest_ind

from oscmfh.report.significance import apply_holm_correction, compute_paired_p_value, compute_welch_p_value


def test_welch_p_value_matches_scipy():
    samples = np.random.default_rng(0).normal(size=5), np.random.default_rng(1).normal(1, 3, size=8)
    statistics = [[sample.mean(), sample.std(ddof=1), len(sample)] for sample in samples]
    assert compute_welch_p_value(*np.transpose(statistics)) == pytest.approx(
        ttest_ind(*samples, equal_var=False).pvalue
    )


def test_zero_variance_returns_nan_p_value():
    assert np.isnan(compute_welch_p_value(np.array([0.5, 0.4]), np.zeros(2), np.array([5, 5])))
    assert np.isnan(compute_welch_p_value(np.array([0.5, 0.4]), np.full(2, np.nan), np.array([1, 1])))


def test_holm_correction_matches_worked_example():
    corrected = apply_holm_correction(np.array([0.01, 0.04, np.nan, 0.03, 0.005]))
    assert corrected == pytest.approx([0.03, 0.06, np.nan, 0.06, 0.02], nan_ok=True)


def test_paired_p_value_reduces_to_one_sample_t_tests():
    differences = np.random.default_rng(0).normal(0.1, size=(4, 50))
    over_queries = ttest_1samp(differences[0], 0).pvalue
    assert compute_paired_p_value(differences[:1]) == pytest.approx(over_queries)
    # Repeating a deterministic run adds no evidence.
    assert compute_paired_p_value(np.tile(differences[0], (5, 1))) == pytest.approx(over_queries)
    over_seeds = ttest_1samp(differences.mean(axis=1), 0).pvalue
    assert compute_paired_p_value(differences.mean(axis=1, keepdims=True)) == pytest.approx(over_seeds)


def compute_rejection_rate(difference, seed_std, query_std):
    rng = np.random.default_rng(0)
    samples = rng.normal(difference, 1, (1000, 5, 200))
    samples += rng.normal(0, seed_std, (1000, 5, 1)) + rng.normal(0, query_std, (1000, 1, 200))
    return np.mean([compute_paired_p_value(sample) < 0.05 for sample in samples])


@pytest.mark.parametrize(("seed_std", "query_std"), [(0, 0), (0.5, 0), (0, 1), (0.2, 1)])
def test_paired_false_positive_rate_is_near_significance_level(seed_std, query_std):
    assert compute_rejection_rate(0, seed_std, query_std) < 0.07


def test_paired_test_detects_true_difference():
    assert compute_rejection_rate(0.4, 0.1, 1) > 0.9
