"""Exact inference over label sets t with p(t) ∝ w(|t|) · Π_{c ∈ t} odds_c (a cardinality potential)."""

from typing import NamedTuple

import numpy as np

from oscmfh.utils.jit import compiled

_LANE_COUNT = 64


class SetMarginals(NamedTuple):
    """The result of `marginalize_label_sets`.

    Attributes:
        class_probabilities: P(c ∈ t), as rows × classes.
        log_partition: The sum over rows of the logarithm of the normalising constant.
        size_counts: The sum over rows of P(|t| = k), for each size k.
    """

    class_probabilities: np.ndarray
    log_partition: float
    size_counts: np.ndarray


def marginalize_label_sets(odds: np.ndarray, size_weights: np.ndarray) -> SetMarginals:
    """Sum over all label sets for each row of `odds`, in O(classes × sizes) time. `size_weights` is w."""
    row_count, class_count = odds.shape
    # Within a group, rows are the contiguous axis, so that the kernel's inner loops vectorise.
    group_count = -(-row_count // _LANE_COUNT)
    probabilities = np.full((group_count * _LANE_COUNT, class_count), 0.5)
    probabilities[:row_count] = odds / (1 + odds)
    grouped = np.ascontiguousarray(probabilities.reshape(group_count, _LANE_COUNT, -1).transpose(0, 2, 1))
    class_masses, size_masses = (
        np.empty_like(grouped),
        np.empty((group_count, len(size_weights), _LANE_COUNT)),
    )
    _run_forward_backward(grouped, size_weights, class_masses, size_masses)
    by_class, by_size = (
        masses.transpose(0, 2, 1).reshape(-1, masses.shape[1])[:row_count]
        for masses in (class_masses, size_masses)
    )
    totals = np.maximum(by_size.sum(axis=1, keepdims=True), 1e-300)
    log_partition = float(np.log(totals).sum() + np.log(1 + odds).sum())
    return SetMarginals(by_class / totals, log_partition, (by_size / totals).sum(axis=0))


@compiled(fastmath=True)
def _run_forward_backward(
    probabilities: np.ndarray, size_weights: np.ndarray, class_masses: np.ndarray, size_masses: np.ndarray
) -> None:
    """Write the unnormalised class and size marginals for `probabilities` (groups × classes × lanes).

    `forward[c, k]` is the probability of k labels among the classes before c, if classes were independent.
    `backward[k]` is the expected size weight, given k labels up to the current class.
    """
    group_count, class_count, lane_count = probabilities.shape
    size_count = len(size_weights)
    forward = np.zeros((class_count + 1, size_count + 1, lane_count))
    backward = np.zeros((size_count + 1, lane_count))
    forward[0, 0] = 1
    for group in range(group_count):
        for c in range(class_count):
            p = probabilities[group, c]
            forward[c + 1, 0] = 0
            for k in range(size_count):
                previous, excluded, included = forward[c, k], forward[c + 1, k], forward[c + 1, k + 1]
                for lane in range(lane_count):
                    excluded[lane] += previous[lane] * (1 - p[lane])
                    included[lane] = previous[lane] * p[lane]
        for k in range(size_count):
            for lane in range(lane_count):
                backward[k, lane] = size_weights[k]
                size_masses[group, k, lane] = forward[class_count, k, lane] * size_weights[k]
        for c in range(class_count - 1, -1, -1):
            p, class_mass = probabilities[group, c], class_masses[group, c]
            class_mass[:] = 0
            for k in range(size_count):
                previous, excluded, included = forward[c, k], backward[k], backward[k + 1]
                for lane in range(lane_count):
                    included_mass = included[lane] * p[lane]
                    class_mass[lane] += previous[lane] * included_mass
                    excluded[lane] = excluded[lane] * (1 - p[lane]) + included_mass
