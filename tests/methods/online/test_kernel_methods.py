"""OHPKL, ROHLSE and OCEAN against reference implementations of their equations, with the same random draws.

A reference implementation stores all rows and targets, and recomputes each sum under the round's kernel map.
"""

import dataclasses

import numpy as np
import pytest
from numpy.linalg import inv, norm, pinv
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from oscmfh import make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import MODALITIES, to_dense
from oscmfh.methods.parts.discrete import draw_random_signs
from tests.methods.online.reference import (
    BITS,
    DATA,
    SEED,
    assert_matches_reference,
    get_method_name,
    normalize_rows,
    sgn,
    soft_threshold,
    split_into_chunks,
    whiten_rows,
)
from tests.support import make_small_dataset

ANCHOR_COUNT = 100


def iter_kernel_maps(chunks, centred):
    """Yield the image map and the text map of each round."""
    maps = None
    for t in range(len(chunks)):
        if maps is None or sum(len(chunk[0]) for chunk in chunks[:t]) < ANCHOR_COUNT:
            rng = np.random.default_rng([SEED, 2])
            maps = [fit_kernel_map(np.vstack([c[v] for c in chunks[: t + 1]]), centred, rng) for v in (0, 1)]
        yield maps


def fit_kernel_map(pool, centred, rng):
    anchors = pool[rng.choice(len(pool), ANCHOR_COUNT, replace=False)] if len(pool) > ANCHOR_COUNT else pool
    squared_bandwidth = cdist(pool, anchors, "sqeuclidean").mean()

    def apply_gaussian(x):
        return np.exp(-cdist(x, anchors, "sqeuclidean") / (2 * squared_bandwidth))

    return lambda x: apply_gaussian(x) - (apply_gaussian(pool).mean(axis=0) if centred else 0)


def iter_rounds(chunks, centred):
    """Yield each round's index, labels, maps, chunk's kernel features, and those of all rows so far."""
    for t, maps in enumerate(iter_kernel_maps(chunks, centred)):
        all_phi = [maps[v](np.vstack([chunk[v] for chunk in chunks[: t + 1]])) for v in (0, 1)]
        yield t, chunks[t][2], maps, [phi[-len(chunks[t][2]) :] for phi in all_phi], all_phi


def compute_eigenvectors(rows):
    vectors = np.linalg.eigh(np.cov(rows.T))[1][:, ::-1]
    return vectors * np.sign([column[np.abs(column).argmax()] for column in vectors.T])


def compute_pca(phi):
    return phi @ compute_eigenvectors(phi)[:, :BITS]


def solve_ridge(phi, targets, ridge):
    return inv(phi.T @ phi + ridge * np.eye(phi.shape[1])) @ phi.T @ np.vstack(targets)


def build_result(codes, maps, all_phi, ridge):
    return np.vstack(codes), lambda x, v: maps[v](x) @ solve_ridge(all_phi[v], codes, ridge)


def run_ohpkl(chunks, rng, lambda_=0.1, theta=1e-3, alpha=1.0, beta=0.01, sigma=0.1):
    c = chunks[0][2].shape[1]
    codes, old_t, a, gv = [], [], np.zeros((c, c)), 0
    for t, labels, maps, phi, all_phi in iter_rounds(chunks, centred=True):
        known, all_known = labels.any(axis=1), np.vstack([x[2] for x in chunks[: t + 1]]).any(axis=1)
        completed, u = labels.copy(), normalize_rows(labels[known])
        h, w = u, [np.zeros((p.shape[1], c)) for p in phi]
        old_t.append(np.zeros(labels.shape))
        for _ in range(5 if t else 0):
            a = a + u.T @ u
            old_t[-1][known] += u + theta * h @ h.T @ u
            if all_known.all():  # A documented deviation: U equals H until a row is hidden.
                continue
            for v in (0, 1):
                k = all_phi[v][all_known].T @ all_phi[v][all_known]
                delta = np.diag(1 / np.sqrt(norm(w[v], axis=0) ** 2 + 1e-6))
                system = np.kron(k, np.eye(c) + theta * a) + lambda_ * np.kron(np.eye(len(k)), delta)
                w[v] = np.linalg.solve(system, (all_phi[v].T @ np.vstack(old_t)).ravel()).reshape(-1, c)
            y1, y2 = phi[0][known] @ w[0], phi[1][known] @ w[1]
            divisor = 2 * np.eye(c) + theta * y1.T @ y1 + theta * y2.T @ y2
            u = (y1 + y2 + theta * h @ h.T @ (y1 + y2)) @ inv(divisor)
        completed[~known] = np.maximum(0, (phi[0] @ w[0] + phi[1] @ w[1]) / 2)[~known]
        g, latent = normalize_rows(completed), compute_pca(phi[1])
        for _ in range(5):
            gv = gv + g.T @ latent if t else g.T @ latent
            b = sgn(alpha * BITS * g @ gv + beta * latent)
            latent = whiten_rows(beta * b + alpha * BITS * g @ g.T @ b)
        codes.append(b)
        result = build_result(codes, maps, all_phi, sigma)
    return result


def run_rohlse(
    chunks, rng, alpha=1.0, beta=0.1, gamma=1.0, lambda_=0.01, mu=0.1, epsilon=1e-3, iterations=10
):
    codes, old_y, gv = [], [], 0
    for t, labels, maps, phi, all_phi in iter_rounds(chunks, centred=True):

        def predict(z, phi=phi, all_phi=all_phi):
            return sum(phi[v] @ solve_ridge(all_phi[v], [*old_y, z], lambda_ / mu) for v in (0, 1))

        latent, m = (compute_pca(phi[0]) + compute_pca(phi[1])) / 2, labels @ compute_eigenvectors(labels)
        n, e, multiplier_1, multiplier_2, rho, y_bar = m, 0, 0, 0, 1, 0
        g, p = normalize_rows(labels), predict(labels)
        for _ in range(iterations):
            gv = gv + g.T @ latent if t else g.T @ latent
            b = sgn(epsilon * latent + BITS * g @ gv)
            kappa, j = (
                rho + 2 * mu + gamma,
                mu * p + (rho * (labels - e + n) + multiplier_1 - multiplier_2) / 2,
            )
            mixing = pinv(kappa * m.T @ m) @ m.T @ (j + gamma * m)
            m = j @ mixing.T @ pinv(kappa * mixing @ mixing.T + gamma * (np.eye(len(mixing)) - mixing))
            y = m @ mixing
            left, values, right = np.linalg.svd(y + multiplier_2 / rho, full_matrices=False)
            n = left @ np.diag(soft_threshold(values, alpha / rho)) @ right
            y_bar = y_bar + y if t else y
            p = predict(y_bar)
            e = soft_threshold(labels - y + multiplier_1 / rho, alpha * beta / rho)
            g = (labels - e) / (norm(labels - e, axis=1, keepdims=True) + 1e-8)
            latent = whiten_rows(epsilon * b + BITS * g @ g.T @ b)
            multiplier_1, multiplier_2, rho = (
                multiplier_1 + rho * (labels - y - e),
                multiplier_2 + rho * (y - n),
                1.21 * rho,
            )
        if not t:
            gv = g.T @ latent
        old_y.append(y_bar)
        codes.append(b)
        result = build_result(codes, maps, all_phi, lambda_)
    return result


def run_ocean(chunks, rng, mu=1e5, omega=1.0, beta=1.0, alpha=1e4, theta=0.5, delta=0.1, xi=1.0):
    codes, old_v, old_vp, old_lr = [], [], [], []
    for t, labels, maps, phi, all_phi in iter_rounds(chunks, centred=False):
        c, l_all = labels.shape[1], np.vstack([chunk[2] for chunk in chunks[: t + 1]])
        similarity = BITS * normalize_rows(labels) @ normalize_rows(l_all).T

        def solve_p(v, mixing, labels=labels):
            v_all = np.vstack([*old_v, v])
            lr_all = np.vstack([*old_lr, labels @ mixing])
            return inv(beta * v_all.T @ v_all + delta * np.eye(BITS)) @ v_all.T @ lr_all

        b = draw_random_signs(rng, len(labels), BITS)
        v, mixing = rng.standard_normal(b.shape), rng.standard_normal((c, c))
        p = solve_p(v, mixing)
        for _ in range(5):
            fitted = sum(phi[k] @ solve_ridge(all_phi[k], [*codes, b], delta / theta) for k in (0, 1))
            right = l_all.T @ (beta * np.vstack([*old_vp, v @ p]) + alpha * l_all)
            mixing = inv((alpha + beta) * l_all.T @ l_all + delta * np.eye(c)) @ right
            p = solve_p(v, mixing)
            v = whiten_rows(
                omega * b + beta * labels @ mixing @ p.T + mu * similarity @ np.vstack([*codes, b])
            )
            b = sgn(theta * fitted + omega * v + mu * similarity @ np.vstack([*old_v, v]))
        for history, new in ((codes, b), (old_v, v), (old_vp, v @ p), (old_lr, labels @ mixing)):
            history.append(new)
        result = build_result(codes, maps, all_phi, xi)
    return result


# The map is fitted in rounds 1, 2 and 3; or once, from exactly as many rows as anchors; or once, from more.
@pytest.mark.parametrize("sizes", [(45, 40, 60, 70), (100, 60), (130, 110)])
@pytest.mark.parametrize(
    ("reference", "parameters"),
    [
        (run_ohpkl, {}),
        (run_ohpkl, {"lambda_": 2.0, "theta": 0.05, "alpha": 1e-3, "beta": 0.5, "sigma": 2.0}),
        (run_rohlse, {}),
        (run_rohlse, {"alpha": 0.5, "beta": 0.6, "gamma": 0.2, "lambda_": 0.3, "mu": 0.2, "epsilon": 30.0}),
        (run_ocean, {}),
        (
            run_ocean,
            {"mu": 1e-3, "omega": 0.7, "beta": 2.0, "alpha": 3.0, "theta": 0.8, "delta": 4.0, "xi": 0.2},
        ),
    ],
)
def test_codes_and_hash_functions_match_reference(reference, parameters, sizes):
    method = make_method(get_method_name(reference), bits=BITS, seed=SEED, anchors=ANCHOR_COUNT, **parameters)
    assert_matches_reference(method, reference, parameters, split_into_chunks(DATA.train, sizes))


@pytest.mark.parametrize(
    ("variant", "released"),
    [
        ("rohlse-nuswide", {"alpha": 0.01, "beta": 100, "gamma": 1, "lambda_": 0.001, "iterations": 15}),
        ("rohlse-iapr", {"alpha": 0.01, "beta": 100, "gamma": 0.001, "lambda_": 0.1, "iterations": 10}),
    ],
)
def test_rohlse_variants_match_released_parameters(variant, released):
    method = make_method(variant, bits=BITS, seed=SEED, anchors=ANCHOR_COUNT)
    assert_matches_reference(method, run_rohlse, released, split_into_chunks(DATA.train, (70, 70, 70)))


@pytest.mark.parametrize("reference", [run_ohpkl, run_ocean])
def test_first_unlabelled_row_in_last_round_matches_reference(reference):
    labelled = DATA.train.take(np.flatnonzero(DATA.train.labels.any(axis=1)))
    chunks = split_into_chunks(labelled, (60, 60, 60, 60))
    chunks[3][2][-12:] = 0
    method = make_method(get_method_name(reference), bits=BITS, seed=SEED, anchors=ANCHOR_COUNT)
    assert_matches_reference(method, reference, {}, chunks)


@pytest.mark.parametrize("name", ["ohpkl", "rohlse", "ocean"])
def test_sparse_and_dense_inputs_give_equal_hash_functions(name):
    data = make_small_dataset()
    values = []
    for pairs in (data.train, dataclasses.replace(data.train, text=to_dense(data.train.text))):
        method = make_method(name, bits=4, anchors=ANCHOR_COUNT)
        for start in range(0, 240, 60):
            method.learn(Chunk(pairs.take(slice(start, start + 60))))
        values.append(
            [f(getattr(data.queries, m)) for f, m in zip(method.hash_functions(), MODALITIES, strict=True)]
        )
    assert_allclose(*values, atol=1e-8)
