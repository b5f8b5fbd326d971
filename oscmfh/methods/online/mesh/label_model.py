"""The posterior of a sample's true labels, given its class scores and its observed labels.

The true label set t of a sample with class scores s has p(t | s) ∝ w(|t|) · exp(t · z), with z = sW + w₀. The
size weights w can express, for example, that every sample has exactly one label. Each true label is then
dropped with probability a (the false negative rate), and each other class is added with probability b (the
false positive rate), where b is such that the expected label count is unchanged. All parameters, including a,
are fitted by maximum likelihood on the observed labels.

If every labelled sample has exactly one label, a is instead the probability that the label was replaced by
another, and b = a / (class count − 1).
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from oscmfh.methods.online.mesh.label_set_marginals import SetMarginals, marginalize_label_sets
from oscmfh.methods.state import Schema, State

# Above this class count no label model is fitted, and observed labels are assumed to be correct.
MAX_NOISE_MODEL_CLASSES = 128
# Noise is accepted only at this rate or above, and only if it increases the log-likelihood by this much.
# A replaced single label is indistinguishable from misleading features, so its threshold is higher.
_MIN_NOISE_RATE, _MIN_SINGLE_LABEL_NOISE_RATE, _MIN_LOG_LIKELIHOOD_RATIO = 0.03, 0.1, 10.0
_INITIAL_NOISE_RATE, _NOISE_FREE_RATE, _MAX_NOISE_RATE = 0.12, 1e-3, 0.5
# Weak class scores bias the fitted rates downwards, so the posterior multiplies them by this factor.
_NOISE_MULTIPLIER = 1.6
# With fewer rows than this, the test rarely detects noise. The first candidate rate that explains the
# unlabelled rows is then accepted, unless it decreases the log-likelihood by more than the margin.
_MIN_ROWS_FOR_DETECTION, _REJECTION_MARGIN = 1500, 4.0
_CANDIDATE_RATES = (0.2, 0.14, 0.1, 0.05)
# The L2 penalty that shrinks W towards a multiple of the identity. Above this class count it grows with the
# cube: W has classes² entries and each class has fewer rows, and an overfitted W absorbs the noise.
_SLOPE_PENALTY, _PENALTY_CLASS_COUNT = 3.0, 24
_SCORE_SCALE = 2.0
_MAX_ITERATIONS = 70
# The fit stops after this many negligible rates in a row. The rate can fall briefly while the slopes grow.
_NOISE_FREE_ITERATIONS = 10
_MAX_LOGIT = 15.0


@dataclass(eq=False)
class LabelModel(State):
    """The parameters W, w₀, w, a and b. Both rates are 0 if the observed labels are assumed to be correct."""

    saved_as = Schema(
        "mesh_label_model",
        {
            "slopes": "slopes",
            "offsets": "offsets",
            "size_weights": "size_weights",
            "noise": "false_negative_rate",
            "added": "false_positive_rate",
            "are_swaps": "is_single_label",
        },
    )

    slopes: np.ndarray
    offsets: np.ndarray
    size_weights: np.ndarray
    false_negative_rate: float
    false_positive_rate: float
    is_single_label: bool = False

    def compute_odds(self, scores: np.ndarray) -> np.ndarray:
        """Return exp(z) for each row of `scores`."""
        odds: np.ndarray = np.exp(np.clip(scores @ self.slopes + self.offsets, -_MAX_LOGIT, _MAX_LOGIT))
        return odds

    def compute_likelihood_ratios(self, observed: np.ndarray, noise_multiplier: float = 1.0) -> np.ndarray:
        """Return P(entry | class true) / P(entry | class false) for each 0/1 entry of `observed`."""
        a, b = noise_multiplier * self.false_negative_rate, noise_multiplier * self.false_positive_rate
        return np.where(observed, (1 - a) / b, 1 if self.is_single_label else a / (1 - b))

    def compute_posterior(self, scores: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return the probability that each class is true. An unlabelled row uses only `scores`."""
        odds = self.compute_odds(scores)
        if self.false_negative_rate:
            is_labelled = observed.any(axis=1)
            noise_multiplier = min(_NOISE_MULTIPLIER, _MAX_NOISE_RATE / self.false_negative_rate)
            odds[is_labelled] *= self.compute_likelihood_ratios(observed[is_labelled], noise_multiplier)
        return marginalize_label_sets(odds, self.size_weights).class_probabilities.clip(0, 1)


def fit_label_model(
    scores: np.ndarray, observed: np.ndarray, unlabelled_fraction: float
) -> LabelModel | None:
    """Fit the model to labelled samples. Its noise rates are 0 unless there is evidence of noise.

    The evidence is a likelihood ratio test or, for few samples, an `unlabelled_fraction` that dropped labels
    would produce. Return None if there is neither noise nor an unlabelled sample that needs the model.
    """
    likelihood = _Likelihood(scores, observed)
    noisy_parameters, noisy_loss = likelihood.minimize_loss(likelihood.initialize_parameters())
    min_rate = _MIN_SINGLE_LABEL_NOISE_RATE if likelihood.is_single_label else _MIN_NOISE_RATE
    exceeds_min_rate = special.expit(noisy_parameters[-1]) >= min_rate
    if not (exceeds_min_rate or unlabelled_fraction):
        return None
    clean_parameters, clean_loss = likelihood.minimize_loss(noisy_parameters, _NOISE_FREE_RATE)
    if exceeds_min_rate and (clean_loss - noisy_loss) * len(observed) >= _MIN_LOG_LIKELIHOOD_RATIO:
        return likelihood.build_model(noisy_parameters)
    if len(observed) < _MIN_ROWS_FOR_DETECTION and not likelihood.is_single_label:
        for rate in _CANDIDATE_RATES:
            expected_fraction = likelihood.compute_unlabelled_fraction(_NOISE_MULTIPLIER * rate)
            if expected_fraction / 1.5 <= unlabelled_fraction <= 2 * expected_fraction:
                parameters, loss = likelihood.minimize_loss(clean_parameters, rate)
                if (loss - clean_loss) * len(observed) <= _REJECTION_MARGIN:
                    return likelihood.build_model(parameters)
    return replace(likelihood.build_model(clean_parameters), false_negative_rate=0.0, false_positive_rate=0.0)


class _Likelihood:
    """The likelihood of the observed labels, conditional on each sample having at least one.

    The parameter vector is [W − mI, w₀, log w, m, logit a], where mI is the multiple of the identity in W.
    """

    def __init__(self, scores: np.ndarray, observed: np.ndarray) -> None:
        self.observed, self.class_count = observed > 0, observed.shape[1]
        self.scores, self.score_mean = scores, scores.mean(axis=0)
        self.centred_scores = _SCORE_SCALE * (scores - self.score_mean)
        self.set_sizes = np.arange(self.observed.sum(axis=1).max() + 1)
        self.positive_count = int(self.observed.sum())
        self.negative_count = observed.size - self.positive_count
        self.is_single_label = self.positive_count == len(observed)
        self.rate_ratio = min(self.positive_count / max(self.negative_count, 1), 1.0)  # b / a
        self.slope_penalty = _SLOPE_PENALTY * max(self.class_count / _PENALTY_CLASS_COUNT, 1) ** 3

    def initialize_parameters(self) -> np.ndarray:
        offsets = special.logit(self.observed.mean(axis=0).clip(1e-4, 1 - 1e-4))
        slopes, log_weights = np.zeros(self.class_count**2), np.zeros(len(self.set_sizes))
        return np.concatenate([slopes, offsets, log_weights, [2, special.logit(_INITIAL_NOISE_RATE)]])

    def build_model(self, parameters: np.ndarray) -> LabelModel:
        count = self.class_count
        slopes, offsets, log_weights = np.split(parameters[:-2], [count**2, count**2 + count])
        slopes = _SCORE_SCALE * (slopes.reshape(count, -1) + parameters[-2] * np.eye(count))
        size_weights = np.exp(log_weights.clip(-_MAX_LOGIT, _MAX_LOGIT))
        size_weights[0] = 0
        a = float(special.expit(parameters[-1]))
        offsets = offsets - self.score_mean @ slopes
        return LabelModel(slopes, offsets, size_weights, a, a * self.rate_ratio, self.is_single_label)

    def compute_unlabelled_fraction(self, a: float) -> float:
        """Return the expected fraction of samples that noise at the rate `a` leaves without a label."""
        return float(self._compute_unlabelled_probabilities(a)[self.observed.sum(axis=1)].mean())

    def minimize_loss(
        self, initial_parameters: np.ndarray, fixed_rate: float | None = None
    ) -> tuple[np.ndarray, float]:
        """Return the optimal parameters and their loss. Without `fixed_rate`, stop once a is negligible."""
        from scipy import optimize

        recent_rates = deque([1.0], maxlen=_NOISE_FREE_ITERATIONS)

        def stop_if_noise_free(parameters: np.ndarray) -> None:
            recent_rates.append(special.expit(parameters[-1]))
            if fixed_rate is None and max(recent_rates) < _MIN_NOISE_RATE:
                raise StopIteration

        bounds = np.tile([-np.inf, np.inf], (len(initial_parameters), 1))
        bounds[-1] = special.logit(fixed_rate or [_MIN_NOISE_RATE / 2, _MAX_NOISE_RATE])
        result = optimize.minimize(
            self.compute_loss,
            initial_parameters.clip(*bounds.T),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(*bounds.T),
            options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-7},
            callback=stop_if_noise_free,
        )
        return result.x, float(result.fun)

    def compute_loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalised negative log-likelihood per sample, and its gradient."""
        model = self.build_model(parameters)
        odds = model.compute_odds(self.scores)
        posterior = marginalize_label_sets(
            odds * model.compute_likelihood_ratios(self.observed), model.size_weights
        )
        compute_noise_terms = (
            self._compute_single_label_terms if self.is_single_label else self._compute_multi_label_terms
        )
        prior, log_likelihood, rate_gradient = compute_noise_terms(model, odds, posterior)
        log_likelihood += posterior.log_partition - prior.log_partition
        logit_gradient = posterior.class_probabilities - prior.class_probabilities
        slope_gradient = self.centred_scores.T @ logit_gradient
        penalized_slopes, a = parameters[: self.class_count**2], model.false_negative_rate
        gradient = np.r_[
            slope_gradient.ravel() - self.slope_penalty * penalized_slopes,
            logit_gradient.sum(axis=0),
            posterior.size_counts - prior.size_counts,
            slope_gradient.trace(),
            rate_gradient * a * (1 - a),
        ]
        penalty = self.slope_penalty / 2 * penalized_slopes @ penalized_slopes
        return (penalty - log_likelihood) / len(odds), -gradient / len(odds)

    def _compute_unlabelled_probabilities(self, a: float) -> np.ndarray:
        """Return, for each set size, the probability that noise at the rate `a` leaves no label."""
        return np.asarray(
            a**self.set_sizes * (1 - a * self.rate_ratio) ** (self.class_count - self.set_sizes)
        )

    def _compute_multi_label_terms(
        self, model: LabelModel, odds: np.ndarray, posterior: SetMarginals
    ) -> tuple[SetMarginals, float, float]:
        """Return the prior marginals, the noise term of the log-likelihood, and the derivative in a."""
        a, b, sizes = model.false_negative_rate, model.false_positive_rate, self.set_sizes
        positives, negatives = self.positive_count, self.negative_count
        p_unlabelled = self._compute_unlabelled_probabilities(a)
        prior = marginalize_label_sets(odds, model.size_weights * (1 - p_unlabelled))
        true_positives = np.vdot(posterior.class_probabilities, self.observed)
        false_negatives = posterior.class_probabilities.sum() - true_positives
        b_slope = self.rate_ratio / (1 - b)  # −d log(1 − b) / da
        derivative = (
            (false_negatives + positives - true_positives) / a
            - true_positives / (1 - a)
            - (negatives - false_negatives) * b_slope
        )
        derivative += prior.size_counts @ (
            p_unlabelled / (1 - p_unlabelled) * (sizes / a - (self.class_count - sizes) * b_slope)
        )
        return prior, positives * np.log(b) + negatives * np.log(1 - b), derivative

    def _compute_single_label_terms(
        self, model: LabelModel, odds: np.ndarray, posterior: SetMarginals
    ) -> tuple[SetMarginals, float, float]:
        """Return the terms of `_compute_multi_label_terms` for samples that have exactly one label."""
        a, b = model.false_negative_rate, model.false_positive_rate
        true_positives = np.vdot(posterior.class_probabilities, self.observed)
        derivative = (self.positive_count - true_positives) / a - true_positives / (1 - a)
        return marginalize_label_sets(odds, model.size_weights), self.positive_count * np.log(b), derivative
