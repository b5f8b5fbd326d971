"""OCH-MM and DOCMH against reference implementations of their equations, with the same random draws."""

import numpy as np
import pytest
from numpy.linalg import inv, norm
from scipy.linalg import solve_sylvester
from scipy.special import expit

from oscmfh import make_method
from oscmfh.methods.parts.discrete import draw_random_signs
from tests.methods.online.reference import (
    BITS,
    DATA,
    SEED,
    assert_matches_reference,
    get_method_name,
    sgn,
    soft_threshold,
    split_into_chunks,
    stack_chunks,
    whiten_rows,
)

LAMBDA = 2 * np.log2(BITS) - 3


def solve_ridge(x, targets, ridge):
    return inv(x.T @ x + ridge * np.eye(x.shape[1])) @ x.T @ np.vstack(targets)


def sweep_codes(z, labels, codes, anchor_labels, weights, a, linear_term):
    similar = labels @ anchor_labels.T > 0
    for k in range(BITS):
        gradient = a * (weights * (similar - expit(a * z @ codes.T))) @ codes[:, k]
        z[:, k] = sgn(gradient + a**2 / 4 * weights.sum() * z[:, k] + linear_term[:, k], 1)


def run_ochmm(chunks, rng, lambda_=LAMBDA, alpha=0.01, theta=50, mu=1.5, anchors=50):
    database, targets, a = np.zeros((0, BITS)), [[], []], lambda_ / BITS
    for t, (*x, labels) in enumerate(chunks):
        n, w, e = len(labels), [], []
        b, v = draw_random_signs(rng, n, BITS), draw_random_signs(rng, n, BITS)
        for rows in x:
            w.append(rng.standard_normal((rows.shape[1], BITS)))
            e.append(rng.standard_normal((n, BITS)))
        for _ in range(15):
            old = rng.choice(len(database), min(anchors * t, len(database)), replace=False)
            new = rng.choice(n, min(anchors, n), replace=False)
            codes, anchor_labels = (
                np.vstack([database[old], v[new]]),
                np.vstack([stack_chunks(chunks, t, 2)[old], labels[new]]),
            )
            weights = np.r_[np.ones(len(old)), np.full(len(new), 0.1 if t else 1)]
            linear_term = 2 * alpha * (x[0] @ w[0] - e[0] + x[1] @ w[1] - e[1])
            sweep_codes(b, labels, codes, anchor_labels, weights, a, linear_term)
            sweep_codes(v, labels, b[new], labels[new], np.ones(len(new)), a, 0 * linear_term)
            for m in (0, 1):
                w[m] = solve_ridge(stack_chunks(chunks, t, m), [*targets[m], b + e[m]], theta)
                e[m] = soft_threshold(x[m] @ w[m] - b, mu)
        for m in (0, 1):
            targets[m].append(b + e[m])
        database = np.vstack([database, v])
    return database, lambda rows, m: rows @ w[m]


def run_docmh(chunks, rng, beta=10, eta=0.1, gamma=10, xi=0.5, smoothing=0.7):
    """Include the regression from enriched labels to codes, which `DOCMH` omits, at its released weight."""
    codes, old_y, old_u, old_v, targets, alpha = [], [], [], [], [[], []], 1e-4
    for t, (*x, labels) in enumerate(chunks):
        x_all, l_all = (
            np.hstack([stack_chunks(chunks, t, 0), stack_chunks(chunks, t, 1)]),
            stack_chunks(chunks, t, 2),
        )
        right = eta * (l_all.T @ l_all + gamma * np.eye(labels.shape[1]))
        y = labels @ solve_sylvester(x_all.T @ x_all, right, (1 + eta) * x_all.T @ l_all).T
        u = y / np.maximum(norm(y, axis=0), 1e-7)
        r = np.linalg.svd(rng.standard_normal((BITS, BITS)))[0]
        b, h = draw_random_signs(rng, len(labels), BITS), np.zeros((2, BITS))
        for _ in range(5):
            p = solve_ridge(np.vstack([*old_y, y]), [*codes, b], gamma / alpha)
            v = whiten_rows(b @ r + beta * BITS * (2 * u @ u.T - 1) @ b)
            w = [solve_ridge(stack_chunks(chunks, t, m), [*targets[m], b - h[m]], gamma / xi) for m in (0, 1)]
            h = xi * np.array([(x[m] @ w[m] - b).mean(axis=0) for m in (0, 1)])
            similarity = beta * BITS * (2 * u @ np.vstack([*old_u, u]).T - 1) @ np.vstack([*old_v, v])
            b = sgn(v @ r.T + alpha * y @ p + similarity + xi * (x[0] @ w[0] - h[0] + x[1] @ w[1] - h[1]))
            left, _, right = np.linalg.svd(v.T @ b)
            r = right.T @ left.T
        for history, new in (
            (codes, b),
            (old_y, y),
            (old_u, u),
            (old_v, v),
            (targets[0], b - h[0]),
            (targets[1], b - h[1]),
        ):
            history.append(new)
        if t == 0:
            offsets = h
        offsets = smoothing * h + (1 - smoothing) * offsets
    return np.vstack(codes), lambda rows, m: rows @ w[m] - offsets[m]


# The defaults, then settings under which their small terms decide bits too.
@pytest.mark.parametrize("sizes", [(100, 100, 100), (30, 120, 20, 70)])
@pytest.mark.parametrize(
    ("reference", "parameters"),
    [
        (run_ochmm, {}),
        (run_ochmm, {"lambda_": 1.3, "alpha": 0.4, "theta": 2.0, "mu": 0.5, "anchors": 12}),
        (run_docmh, {}),
        (run_docmh, {"beta": 0.003, "eta": 0.6, "gamma": 2.0, "xi": 0.9, "smoothing": 0.4}),
    ],
)
def test_codes_and_hash_functions_match_reference(reference, parameters, sizes):
    method = make_method(get_method_name(reference), bits=BITS, seed=SEED, **parameters)
    assert_matches_reference(method, reference, parameters, split_into_chunks(DATA.train, sizes))


@pytest.mark.parametrize(
    ("bits", "lambda_", "alpha"), [(16, 5, 0.01), (32, 7, 0.1), (64, 9, 0.1), (4, 1, 0.01)]
)
def test_ochmm_defaults_match_released_code_by_bits(bits, lambda_, alpha):
    pairs = DATA.train
    values = [
        make_method("ochmm", bits=bits, **parameters)
        .fit(pairs.image, pairs.text, pairs.labels)
        .hash_functions()[0](pairs.image)
        for parameters in ({}, {"lambda_": lambda_, "alpha": alpha})
    ]
    assert np.array_equal(*values)
