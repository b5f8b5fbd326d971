"""Each online baseline against a dense reference implementation of its equations, with the same random draws.

A reference takes (image, text, labels) chunks and returns a `ReferenceResult`. It forms every matrix and
inverse explicitly, and stores all previous rows where the method stores sums.
"""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.linalg import inv, norm, pinv
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from oscmfh import make_method
from oscmfh.data.features import MODALITIES, to_dense
from oscmfh.methods import linalg
from oscmfh.methods.parts.discrete import draw_random_signs
from tests.methods.online.reference import get_method_name, normalize_rows, sgn, stack_chunks
from tests.support import make_small_dataset, unpack_signs

# More classes than bits, so that LEMON's Z has full rank and its decomposition is unique.
BITS = 8
DATA = make_small_dataset(rows=300, classes=12, labels_per_row=2.5, tags=3)
DATA.train.image[:] += 3
DATA.train.labels[5::40] = 0


class ReferenceResult(NamedTuple):
    database: list  # the image codes and the text codes
    project: object  # (rows, modality index) → real values
    objective: list


def identity_like(matrix):
    return np.eye(len(matrix))


def solve_ridge(x, y, ridge):
    return inv(x.T @ x + ridge * identity_like(x.T)) @ x.T @ y


def sum_squares(*matrices):
    return sum(np.sum(matrix**2) for matrix in matrices)


def fit_first_chunk_scaler(first):
    means = [x.mean(axis=0) for x in first[:2]]
    return lambda x, m: (x - means[m]) / np.sqrt(sum_squares(first[m] - means[m]) / len(first[m]))


def centre_by_running_mean(chunks):
    return [[c[m] - stack_chunks(chunks, t, m).mean(axis=0) for m in (0, 1)] for t, c in enumerate(chunks)]


def run_ocmh(chunks, rng, side="query", lambda_=1e-6):
    theta, alpha, beta, scale_rows = (0.3, 0.7), 0.01, 0.01, fit_first_chunk_scaler(chunks[0])
    u, w, v, old = [None] * 2, [None] * 2, [np.eye(BITS)] * 2, np.zeros((BITS, 0))
    for t, chunk in enumerate(chunks):
        x, x_all = (
            [scale_rows(chunk[m], m).T for m in (0, 1)],
            [scale_rows(stack_chunks(chunks, t, m), m).T for m in (0, 1)],
        )
        objective = []
        for i in range(3):
            if t == i == 0:
                h = rng.standard_normal((len(chunk[0]), BITS)).T
            else:
                left = sum(theta[m] * (u[m].T @ u[m] + lambda_ * v[m].T @ v[m]) for m in (0, 1))
                right = sum(theta[m] * (u[m].T + lambda_ * v[m].T @ w[m]) @ x[m] for m in (0, 1))
                h = inv(left + alpha * identity_like(left)) @ right
            h_all = np.hstack([old, h])
            objective.append(alpha * sum_squares(h_all))
            for m in (0, 1):
                u[m] = solve_ridge(h_all.T, x_all[m].T, alpha).T
                w[m] = solve_ridge(x_all[m].T, (v[m] @ h_all).T, beta).T
                hash_loss = (
                    sum_squares(w[m] @ x_all[m] - v[m] @ h_all)
                    + alpha * sum_squares(v[m])
                    + beta * sum_squares(w[m])
                )
                fit = sum_squares(x_all[m] - u[m] @ h_all) + alpha * sum_squares(u[m])
                objective[-1] += theta[m] * (fit + lambda_ * hash_loss)
                if t or i:
                    v[m] = solve_ridge(h_all.T, (w[m] @ x_all[m]).T, alpha).T
        old = h_all
    codes = [sgn(v[m] @ old).T for m in ((1, 0) if side == "query" else (0, 1))]
    return ReferenceResult(codes, lambda x, m: scale_rows(x, m) @ w[m].T, objective)


def run_ocmfh(chunks, rng, lambda_=0.5):
    weight, mu, gamma = (lambda_, 1 - lambda_), 100, 1e-3
    x, *later = [[array.T for array in arrays] for arrays in centre_by_running_mean(chunks)]

    def solve_v():
        left = sum(weight[m] * u[m].T @ u[m] for m in (0, 1)) + (2 * mu + gamma) * np.eye(BITS)
        return inv(left) @ sum((weight[m] * u[m].T + mu * p[m]) @ x[m] for m in (0, 1))

    v, *p = (rng.random((size, BITS)).T for size in (x[0].shape[1], len(x[0]), len(x[1])))
    objective = [np.inf]
    for _ in range(100):
        u = [solve_ridge(v.T, x[m].T, gamma).T for m in (0, 1)]
        v = solve_v()
        p = [solve_ridge(x[m].T, v.T, gamma).T for m in (0, 1)]
        fits = sum(weight[m] * norm(x[m] - u[m] @ v) + mu * norm(v - p[m] @ x[m]) for m in (0, 1))
        objective.append(fits + gamma * sum(map(norm, [v, *u, *p])))
        if objective[-2] - objective[-1] < 0.01:
            break
    e, c, f, h = [array @ v.T for array in x], v @ v.T, [v @ array.T for array in x], v
    g = [array @ array.T + gamma * identity_like(array) for array in x]
    for x in later:
        old_u, v = u, solve_v()
        for _ in range(10):
            e, c = [e[m] + x[m] @ v.T for m in (0, 1)], c + v @ v.T
            u = [e[m] @ inv(c + gamma * identity_like(c)) for m in (0, 1)]
            v = solve_v()
            f, g = [f[m] + v @ x[m].T for m in (0, 1)], [g[m] + x[m] @ x[m].T for m in (0, 1)]
            p = [f[m] @ inv(g[m]) for m in (0, 1)]
        left, right = (sum(weight[m] ** 2 * u[m].T @ other[m] for m in (0, 1)) for other in (u, old_u))
        h = np.hstack([inv(left + gamma * identity_like(left)) @ right @ h, v])
    means = [stack_chunks(chunks, len(chunks), m).mean(axis=0) for m in (0, 1)]
    return ReferenceResult(
        [sgn(h.T - h.mean(axis=1))] * 2,
        lambda x, m: (x - means[m]) @ p[m].T - h.mean(axis=1),
        [] if later else objective[1:],
    )


def run_olsh(chunks, rng, alpha=1.0, beta=0.01, mu=1.0, gamma=1.0):
    scale_rows, classes = fit_first_chunk_scaler(chunks[0]), chunks[0][2].shape[1]
    c, p = rng.standard_normal((classes, classes)), rng.standard_normal((classes, BITS)) / BITS**0.5
    w = [np.zeros((BITS, x.shape[1])) for x in chunks[0][:2]]
    v_all, b_all = np.zeros((classes, 0)), np.zeros((BITS, 0))
    for t, chunk in enumerate(chunks):
        x, x_all = (
            [scale_rows(chunk[m], m).T for m in (0, 1)],
            [scale_rows(stack_chunks(chunks, t, m), m).T for m in (0, 1)],
        )
        y, y_all, old_v, old_b, objective = chunk[2].T, stack_chunks(chunks, t, 2).T, v_all, b_all, []
        v = solve_ridge(c, y, mu)
        b = sgn(alpha * p.T @ v + beta * (w[0] @ x[0] + w[1] @ x[1]))
        for _ in range(5):
            r, a = alpha * p.T @ v + beta * (w[0] @ x[0] + w[1] @ x[1]), alpha * p.T @ p * (1 - np.eye(BITS))
            for j in range(BITS):
                b[j] = sgn(r[j] - a[j] @ b)
            v_all, b_all = np.hstack([old_v, v]), np.hstack([old_b, b])
            c, p = solve_ridge(v_all.T, y_all.T, mu).T, solve_ridge(b_all.T, v_all.T, mu / alpha).T
            w = [solve_ridge(x_all[m].T, b_all.T, gamma).T for m in (0, 1)]
            hash_loss = sum(sum_squares(b_all - w[m] @ x_all[m]) + gamma * sum_squares(w[m]) for m in (0, 1))
            fits = sum_squares(y_all - c @ v_all) + alpha * sum_squares(v_all - p @ b_all)
            objective.append(fits + beta * hash_loss + mu * sum_squares(c, v_all, p))
            v = inv(c.T @ c + (alpha + mu) * identity_like(c)) @ (c.T @ y + alpha * p @ b)
    return ReferenceResult([b_all.T] * 2, lambda x, m: scale_rows(x, m) @ w[m].T, objective)


def run_fomh(chunks, rng, alpha=1e-5, anchors=500, gamma=1.0):
    beta, rho, first = 0.1, 0.1, chunks[0]
    anchor_indices = rng.choice(len(first[0]), min(anchors, len(first[0])), replace=False)

    def psi(x, m):
        return np.exp(
            -(cdist(x, first[m][anchor_indices]) ** 2)
            / (2 * cdist(first[m], first[m][anchor_indices]).mean() ** 2)
        )

    def map_features(x, m):
        return psi(x, m) - psi(first[m], m).mean(axis=0)

    b = z = d = g = np.zeros((BITS, 0))
    mu, f, codes = [0.5, 0.5], [0, 0], []
    for t, chunk in enumerate(chunks):
        n, y = len(chunk[0]), normalize_rows(chunk[2]).T
        if (extra_count := n - b.shape[1]) > 0:
            new = [
                draw_random_signs(rng, extra_count, BITS),
                draw_random_signs(rng, extra_count, BITS),
                rng.standard_normal((extra_count, BITS)),
            ]
            b, z, d, g = (np.c_[a, c.T] for a, c in zip((b, z, d, g), (*new, new[0] - new[1]), strict=True))
        b, z, d, g = (a[:, :n] for a in (b, z, d, g))
        phi, s = [map_features(chunk[m], m).T for m in (0, 1)], 2 * y.T @ y - 1
        k = [(a := map_features(stack_chunks(chunks, t, m), m)).T @ a for m in (0, 1)]
        for _ in range(10):
            new_f = [f[m] + b @ phi[m].T for m in (0, 1)]
            w = [new_f[m] @ inv(k[m] + gamma * mu[m] * identity_like(k[m])) for m in (0, 1)]
            fitted = sum(2 / mu[m] * w[m] @ phi[m] for m in (0, 1))
            b = sgn(fitted + 2 * alpha * BITS * d @ s - alpha * d @ d.T @ z + 2 * beta * d + rho * z - g)
            d = inv(alpha * b @ b.T + beta * identity_like(b)) @ (alpha * BITS * b @ s + beta * b)
            z = sgn(-alpha * d @ d.T @ b + rho * b + g)
            g = g + rho * (b - z)
            errors = np.array([norm(b - w[m] @ phi[m]) for m in (0, 1)])
            mu = errors / errors.sum()
        f = new_f
        codes.append(b.T)
    return ReferenceResult([np.vstack(codes)] * 2, lambda x, m: map_features(x, m) @ w[m].T, [])


def run_oash(chunks, rng, mu=0.01, lambda_=1.0):
    xi, centred, codes = 0.1, centre_by_running_mean(chunks), []
    w = np.zeros((chunks[0][2].shape[1], BITS))
    for t, (x, (_, _, labels)) in enumerate(zip(centred, chunks, strict=True)):
        x_all, l_all, objective = (
            [stack_chunks(centred, t, m) for m in (0, 1)],
            stack_chunks(chunks, t, 2),
            [],
        )
        unseen = ~l_all[: -len(labels)].any(axis=0)
        w[unseen] = rng.standard_normal((unseen.sum(), BITS))
        b = sgn(labels @ w, 1)
        for i in range(6):
            b_all = np.vstack([*codes, b])
            w, p = solve_ridge(l_all, b_all, lambda_), [solve_ridge(array, b_all, xi) for array in x_all]
            if i < 5:
                hash_loss = sum(sum_squares(b_all - x_all[m] @ p[m]) + xi * sum_squares(p[m]) for m in (0, 1))
                objective.append(sum_squares(b_all - l_all @ w) + lambda_ * sum_squares(w) + mu * hash_loss)
                b = sgn(labels @ w + mu * (x[0] @ p[0] + x[1] @ p[1]), 1)
        codes.append(b)
    means = [stack_chunks(chunks, t, m).mean(axis=0) for m in (0, 1)]
    database = np.vstack([sgn(l_all[: -len(b)] @ w), b])
    return ReferenceResult([database] * 2, lambda x, m: (x - means[m]) @ p[m], objective)


def run_doch(chunks, rng, alpha=0.45, theta=0.1, anchors=50):
    codes = []
    for t, (_, _, labels) in enumerate(chunks):
        b, p = draw_random_signs(rng, len(labels), BITS), rng.standard_normal((BITS, labels.shape[1]))
        for sweep in range(1, 22):
            sources = [(old, chunk[2]) for old, chunk in zip(codes, chunks, strict=False)] or [(b, labels)]
            shortest = min(len(old) for old, _ in sources)
            offsets = rng.choice(shortest, min(anchors, shortest), replace=False)
            a, anchor_labels = (np.vstack([source[array][offsets] for source in sources]) for array in (0, 1))
            s, coupling = labels @ anchor_labels.T > 0, p @ p.T * (1 - np.eye(BITS))
            for k in range(BITS):
                g = (
                    alpha * (s - 1 / (1 + np.exp(-alpha * b @ a.T))) @ a[:, k]
                    + len(a) * alpha**2 / 4 * b[:, k]
                )
                b[:, k] = sgn(g + theta * 2 * (labels @ p[k] - b @ coupling[k]), 1)
            if sweep % 3 == 0:
                p = pinv(np.vstack([*codes, b]), rtol=1e-10) @ stack_chunks(chunks, t, 2)
        codes.append(b)
    b = np.vstack(codes)
    return ReferenceResult([b, b], lambda x, m: x @ pinv(stack_chunks(chunks, t, m), rtol=1e-10) @ b, [])


def run_lemon(chunks, rng, alpha=1e4, beta=1e4):
    old_b = old_v = np.zeros((0, BITS))
    for t, (_, _, labels) in enumerate(chunks):
        n, l_all = len(labels), stack_chunks(chunks, t, 2)
        s = 2 * normalize_rows(labels) @ normalize_rows(l_all).T - 1
        b, v = draw_random_signs(rng, n, BITS), rng.standard_normal((n, BITS))
        r = np.linalg.svd(rng.standard_normal((BITS, BITS)))[0]
        for _ in range(5):
            p, b_all = solve_ridge(np.vstack([old_v, v]), l_all, 0.1), np.vstack([old_b, b])
            z = b @ r.T + beta * labels @ p.T + alpha * BITS * s @ b_all
            left, _, right = np.linalg.svd(z - z.mean(axis=0), full_matrices=False)
            v = n**0.5 * left @ right
            left, _, right = np.linalg.svd(b_all.T @ (v_all := np.vstack([old_v, v])))
            r = right.T @ left.T
            b = sgn(v @ r + alpha * BITS * s @ v_all)
        old_b, old_v = np.vstack([old_b, b]), v_all
    return ReferenceResult(
        [old_b] * 2, lambda x, m: x @ solve_ridge(stack_chunks(chunks, t, m), old_b, 1), []
    )


REFERENCES = run_ocmh, run_ocmfh, run_olsh, run_fomh, run_oash, run_doch, run_lemon
# The defaults, then settings under which their small terms decide bits too.
CASES = [
    *((reference, {}) for reference in REFERENCES),
    (run_ocmh, {"side": "target", "lambda_": 1.0}),
    (run_ocmfh, {"lambda_": 0.2}),
    (run_olsh, {"alpha": 2.0, "beta": 0.5, "mu": 0.3, "gamma": 3.0}),
    (run_fomh, {"alpha": 2e-3, "anchors": 20, "gamma": 0.3}),
    (run_oash, {"mu": 0.8, "lambda_": 4.0}),
    (run_doch, {"alpha": 0.2, "theta": 1.0, "anchors": 10}),
    (run_lemon, {"alpha": 1e-3, "beta": 2.0}),
]


def assert_matches_reference(reference, parameters, sizes, name=None):
    method, chunks = make_method(name or get_method_name(reference), bits=BITS, seed=2, **parameters), []
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        pairs = DATA.train.take(slice(end - size, end))
        method.partial_fit(pairs.image, pairs.text, pairs.labels)
        chunks.append([to_dense(array).astype(float) for array in (pairs.image, pairs.text, pairs.labels)])
    expected = reference(chunks, np.random.default_rng([2, 1]), **parameters)

    for m, modality in enumerate(MODALITIES):
        assert_array_equal(unpack_signs(method.database_codes(modality), BITS), expected.database[m])
        queries = getattr(DATA.queries, modality)
        values = expected.project(to_dense(queries).astype(float), m)
        assert_allclose(method.hash_functions()[m](queries), values, atol=1e-6 * np.abs(values).max())
    # OASH stops at a fixed point, where the reference continues.
    padding = method.objective_[-1:] * (len(expected.objective) - len(method.objective_))
    assert_allclose(method.objective_ + padding, expected.objective, rtol=1e-7)


@pytest.mark.parametrize("sizes", [(90,), (70, 40, 110, 80)], ids=["one chunk", "uneven chunks"])
@pytest.mark.parametrize(("reference", "parameters"), CASES)
def test_method_matches_reference(reference, parameters, sizes):
    assert_matches_reference(reference, parameters, sizes)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
@pytest.mark.parametrize("name", ["ocmh", "ocmfh", "olsh", "oash"])
def test_float32_solves_match_float64_solves(name, scale, monkeypatch):
    data, queries = DATA.train, DATA.queries.image.astype(float) * scale

    def train_and_project():
        method = make_method(name, bits=BITS, seed=2)
        for rows in (slice(150), slice(150, 280), slice(280, 286)):  # The last chunk is wide.
            pairs = data.take(rows)
            method.partial_fit(pairs.image.astype(float) * scale, pairs.text, pairs.labels)
        return method.database_codes("image"), method.hash_functions()[0](queries)

    expected_codes, expected_values = train_and_project()
    monkeypatch.setattr(linalg, "_FLOAT32_MIN_SIZE", 0)
    codes, values = train_and_project()
    assert_array_equal(codes, expected_codes)
    assert 0 < np.abs(values - expected_values).max() < 1e-3 * np.abs(expected_values).max()


@pytest.mark.parametrize("reference", REFERENCES)
def test_reference_rejects_other_methods(reference):
    for other in REFERENCES:
        if other is not reference:
            with pytest.raises(AssertionError, match="Mismatched elements"):
                assert_matches_reference(reference, {}, (90,), get_method_name(other))


def test_ocmfh_matches_reference_when_pending_transforms_are_flushed():
    assert_matches_reference(run_ocmfh, {}, (70, *[2] * 30))
