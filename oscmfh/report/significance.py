"""Significance tests for the difference between two methods."""

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
# A smaller variance is rounding error.
_MIN_VARIANCE = 1e-24


def compute_welch_p_value(means: np.ndarray, stds: np.ndarray, counts: np.ndarray) -> float:
    """Return the two-sided p-value of Welch's t-test on two samples, or NaN if they have no variance."""
    if counts.min() < 2:
        return np.nan
    variances = stds**2 / counts
    return _compute_t_p_value(means[0] - means[1], variances.sum(), (variances**2 / (counts - 1)).sum())


def compute_paired_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value for a mean of zero, given `differences` of shape (seeds, queries).

    Seeds and queries are both samples, so the variance of the mean is (S + Q − R) / (seeds · queries), where
    S, Q and R are the mean squares of seeds, queries and residuals in a two-way layout. The degrees of
    freedom are Satterthwaite's. With one seed this is the paired t-test over queries, and with one
    column over seeds.
    """
    if not differences.any():
        return 1.0
    seed_count, query_count = differences.shape
    if seed_count == 1:
        return _compute_one_sample_p_value(differences[0])
    seed_means, query_means = differences.mean(axis=1), differences.mean(axis=0)
    if query_count == 1:
        return _compute_one_sample_p_value(seed_means)
    mean = differences.mean()
    residuals = differences - seed_means[:, None] - query_means + mean
    dofs = np.array([seed_count - 1, query_count - 1, (seed_count - 1) * (query_count - 1)])
    s, q = query_count * seed_means.var(ddof=1), seed_count * query_means.var(ddof=1)
    r = (residuals**2).sum() / dofs[2]
    # Sampling error can put the estimate below S or Q, or below zero.
    variance = max(s + q - r, s, q) / differences.size
    return _compute_t_p_value(mean, variance, ((np.array([s, q, r]) / differences.size) ** 2 / dofs).sum())


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for multiple testing by Holm's method. NaN values are not counted."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)))
    return adjusted


def _compute_one_sample_p_value(values: np.ndarray) -> float:
    if len(values) < 2:
        return np.nan
    variance = values.var(ddof=1) / len(values)
    return _compute_t_p_value(values.mean(), variance, variance**2 / (len(values) - 1))


def _compute_t_p_value(mean: float, variance: float, dof_denominator: float) -> float:
    """Return the two-sided p-value of mean / √variance, at variance² / dof_denominator degrees of freedom."""
    if variance < _MIN_VARIANCE:
        return np.nan
    from scipy.special import stdtr  # scipy.stats takes half a second to import.

    return float(2 * stdtr(variance**2 / dof_denominator, -abs(mean) / np.sqrt(variance)))
