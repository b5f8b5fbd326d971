"""Each batch method against a dense reference transcription of its equations, from the same random draws.

In the transcriptions, samples are columns. They form every n × n matrix and share no code with the methods.
"""

from itertools import pairwise

import numpy as np
import pytest
from numpy import eye
from numpy.linalg import inv, norm, pinv
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import expit

from oscmfh import make_method
from oscmfh.data.features import to_dense
from oscmfh.methods.batch import codes, dsmfh, fsh, gsfh, kernel_logistic, matrices
from oscmfh.methods.parts import float32
from tests.support import fit_stream, make_small_dataset, unpack_signs

BITS, SEED = 16, 4
DATASETS = {
    "single-label": make_small_dataset(labels_per_row=1, tags=None),
    "multi-label": make_small_dataset(labels_per_row=2.2),
}
POSTER_WEIGHTS = {"alpha": 1, "beta": 1, "gamma": 1, "delta": 0, "rho": 0}


@pytest.fixture(params=DATASETS)
def data(request):
    return DATASETS[request.param]


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    """Reduce the block sizes, so that the test data has several blocks and a partial last one."""
    for module in (codes, fsh, matrices):
        monkeypatch.setattr(module, "BLOCK_SIZE", 26)
    monkeypatch.setattr(kernel_logistic, "_BLOCK_SIZE", 70)
    monkeypatch.setattr(float32, "_BLOCK_SIZE", 13)


def sgn(values):
    return np.where(values >= 0, 1.0, -1.0)


def normalize_columns(columns):
    lengths = norm(columns, axis=0)
    return columns / np.where(lengths > 0, lengths, 1)


def sum_squares(matrix):
    return (matrix**2).sum()


def subtract_mean(matrix):
    return matrix - matrix.mean(axis=1, keepdims=True)


class ReferenceData:
    """The training matrices X_t, the queries under the same transforms, L, and the method's generator."""

    def __init__(self, data):
        self.x, self.queries = (
            [to_dense(features).T.astype(float) for features in (pairs.image, pairs.text)]
            for pairs in (data.train, data.queries)
        )
        self.labels, self.n = data.train.labels.T.astype(float), len(data.train)
        self.rng = np.random.default_rng([SEED, 1])

    def apply(self, function):
        """Replace each matrix by function(matrix, training matrix of its modality)."""
        self.queries = list(map(function, self.queries, self.x, strict=True))
        self.x = list(map(function, self.x, self.x, strict=True))
        return self

    def centre(self):
        return self.apply(lambda matrix, x: matrix - x.mean(axis=1, keepdims=True))

    def standardise(self):
        return self.centre().apply(lambda matrix, x: matrix * self.n**0.5 / norm(x))

    def project(self, p):
        return list(map(np.matmul, p, self.queries, strict=True))


def train_method(name, data, **parameters):
    return fit_stream(make_method(name, **{"bits": BITS, "seed": SEED, **parameters}), data.train, 100)


def compute_query_values(method, data):
    image, text = method.hash_functions()
    return image(data.queries.image).T, text(data.queries.text).T


def assert_matches_reference(method, data, b, values, tolerance=1e-7):
    assert_array_equal(unpack_signs(method.database_codes("image"), method.bits).T, b)
    for actual, expected in zip(compute_query_values(method, data), values, strict=True):
        assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def sweep_reference_bits(b, h, a):
    for _ in range(3):
        for j in range(len(b)):
            b[j] = sgn(h[j] - np.delete(a[j], j) @ np.delete(b, j, axis=0))


def solve_regression(b, x, ridge):
    return b @ x.T @ pinv(x @ x.T + ridge * eye(len(x)), rtol=1e-13)


def assert_non_increasing(values):
    assert all(after <= before * (1 + 1e-12) for before, after in pairwise(values))
    assert values[-1] < values[0]


def test_methods_produce_distinct_codes():
    """This shows that each exact comparison below would fail for any other method."""
    names = ["cmfh", "scm", "fsh", "sdmfh", "gsfh", "lcmfh", "dsmfh"]
    distinct_codes = {
        train_method(name, DATASETS["multi-label"]).database_codes("image").tobytes() for name in names
    }
    assert len(distinct_codes) == len(names)


def test_cmfh_matches_reference(data):
    s, weights, mu, gamma = ReferenceData(data).centre(), (0.3, 0.7), 100, 0.01
    v = s.rng.random((s.n, BITS)).T
    p = [s.rng.random((len(x), BITS)).T for x in s.x]
    for _ in range(30):
        u = [solve_regression(x, v, gamma) for x in s.x]
        left = sum(weights[t] * u[t].T @ u[t] for t in (0, 1)) + (2 * mu + gamma) * eye(BITS)
        v = inv(left) @ sum((weights[t] * u[t].T + mu * p[t]) @ s.x[t] for t in (0, 1))
        p = [solve_regression(v, x, gamma) for x in s.x]
    method = train_method("cmfh", data, lambda_=0.3)
    assert_matches_reference(method, data, sgn(subtract_mean(v)), s.project(p))
    fits = [sum_squares(s.x[t] - u[t] @ v) + gamma * sum_squares(u[t]) for t in (0, 1)]
    hash_error = sum(sum_squares(v - p[t] @ s.x[t]) + gamma * sum_squares(p[t]) for t in (0, 1))
    assert_allclose(method.objective_[-1], np.dot(weights, fits) + mu * hash_error + gamma * sum_squares(v))
    assert_non_increasing(method.objective_)


def test_lcmfh_matches_reference(data):
    s, weights, mu, gamma = ReferenceData(data).centre(), (0.3, 0.7), 10, 1e-3
    labels = normalize_columns(s.labels)
    z = s.rng.random((len(labels), BITS)).T
    p = [s.rng.random((len(x), BITS)).T for x in s.x]
    for _ in range(20):
        u = [solve_regression(s.x[t], z @ labels, gamma / weights[t]) for t in (0, 1)]
        linear_term = sum((weights[t] * u[t].T + mu * p[t]) @ s.x[t] for t in (0, 1))
        scatter = weights[0] * u[0].T @ u[0] + weights[1] * u[1].T @ u[1]
        z = inv(scatter + (2 * mu + gamma) * eye(BITS)) @ linear_term @ pinv(labels)
        p = [solve_regression(z @ labels, x, gamma / mu) for x in s.x]
    method, v = train_method("lcmfh", data, lambda_=0.3), z @ labels
    assert_matches_reference(method, data, sgn(subtract_mean(v)), s.project(p), 1e-6)
    fit = sum(
        weights[t] * sum_squares(s.x[t] - u[t] @ v) + mu * sum_squares(v - p[t] @ s.x[t]) for t in (0, 1)
    )
    assert_allclose(method.objective_[-1], fit + gamma * sum(map(sum_squares, [*u, *p, v])))
    assert_non_increasing(method.objective_)


def run_reference_scm(s, bits):
    """Return [P_1, P_2], and the bit count at the end of the CCA fallback (None without a fallback)."""
    labels, x = normalize_columns(s.labels), s.x
    r = []
    for matrix in x:
        values, vectors = np.linalg.eigh(matrix @ matrix.T)
        r.append(vectors @ np.diag((values.clip(0) + 1e-6) ** -0.5) @ vectors.T)
    m = bits * r[0] @ x[0] @ (2 * labels.T @ labels - 1) @ x[1].T @ r[1]
    pairs, previous, fallback = [], np.inf, None
    while len(pairs) < bits:
        u, values, vt = np.linalg.svd(m)
        if fallback is None and values[0] > previous:
            cu, correlations, cvt = np.linalg.svd(r[0] @ x[0] @ x[1].T @ r[1])
            canonical = [(r[0] @ cu[:, j], r[1] @ cvt[j]) for j in range((correlations > 1e-3).sum())]
            pairs += canonical
            fallback = len(pairs)
        previous = values[0]
        pairs.append((r[0] @ u[:, 0], r[1] @ vt[0]))
        m = m - np.outer(*(r[t] @ x[t] @ sgn(x[t].T @ pairs[-1][t]) for t in (0, 1)))
    return [np.array(matrix[:bits]) for matrix in zip(*pairs, strict=True)], fallback


@pytest.mark.parametrize(
    ("dataset_name", "bits", "ending"),
    [("single-label", 32, "no fallback"), ("multi-label", 32, "within it"), ("multi-label", 200, "after it")],
)
def test_scm_matches_reference(dataset_name, bits, ending):
    data = DATASETS[dataset_name]
    s = ReferenceData(data).centre()
    p, fallback = run_reference_scm(s, bits)
    assert ending == ("no fallback" if not fallback else "within it" if bits < fallback else "after it")
    method = train_method("scm", data, bits=bits)
    # Both directions of a bit may be flipped together.
    flips = sgn((compute_query_values(method, data)[0] * s.project(p)[0]).sum(axis=1, keepdims=True))
    p = [flips * matrix for matrix in p]
    assert_matches_reference(method, data, sgn(p[0] @ s.x[0]), s.project(p))
    assert_array_equal(unpack_signs(method.database_codes("text"), bits).T, sgn(p[1] @ s.x[1]))


def indicate_nearest(distances, k):
    ranks = np.argsort(np.argsort(distances.round(10), axis=1, kind="stable"), axis=1)
    return (ranks < k).astype(float)


@pytest.mark.parametrize(("weight", "iterations"), [(300, 100), (30, 100), (30, 2)])
def test_fsh_matches_reference(data, weight, iterations):
    s, m, k = ReferenceData(data).apply(lambda matrix, _: normalize_columns(matrix)).centre(), 50, 10
    anchor_rows = s.rng.choice(s.n, m, replace=False)
    y = [x[:, anchor_rows] for x in s.x]
    anchor_distances = [cdist(matrix.T, matrix.T) for matrix in y]
    anchor_neighbours = [indicate_nearest(matrix - eye(m), k) for matrix in anchor_distances]
    a = [
        indicate_nearest(cdist(s.x[t].T, y[t].T), k)
        @ np.exp(-anchor_distances[t] / 2)
        @ anchor_neighbours[1 - t].T
        / k**2
        for t in (0, 1)
    ]
    p = [s.rng.standard_normal((len(x), BITS)).T for x in s.x]
    anchor_codes, eta = p[1] @ y[1], 0.5
    for _ in range(iterations):
        f = eta * a[0] + (1 - eta) * a[1]
        b = sgn(anchor_codes @ f.T + 2 * weight * (p[0] @ s.x[0] + p[1] @ s.x[1]))
        anchor_codes = sgn(b @ f)
        p = [solve_regression(b, x, 1e-6 * sum_squares(x) / len(x)) for x in s.x]
        e = [m - (anchor_codes * (b @ matrix)).sum() for matrix in a]
        eta = min(1, (e[0] / sum(e)) ** 2)
    assert_matches_reference(
        train_method("fsh", data, lambda_=weight, iterations=iterations), data, b, s.project(p)
    )


def solve_reference_gsfh_codes(s, group_ids):
    similarity = normalize_columns(s.labels).T @ normalize_columns(s.labels)
    shape = group_ids.max() + 1, BITS
    a = [2.0 * s.rng.integers(2, size=shape, dtype=np.int8)[group_ids].T - 1 for _ in (0, 1)]
    errors = []
    while len(errors) < 5 or (len(errors) < 99 and errors[-2] - errors[-1] > 1e-6 * errors[-1]):
        for t in (0, 1):
            o = a[1 - t]
            a[t] = (a[t] - o @ (o.T @ a[t] - BITS * similarity) / norm(o, 2) ** 2).clip(-1, 1)
        errors.append(norm(similarity - sgn(a[0]).T @ sgn(a[1]) / BITS))
    return [sgn(matrix) for matrix in a], errors


def compute_logistic_loss(w, k, h, penalty_gram):
    return np.logaddexp(0, -h * (w @ k)).sum() + np.vdot(w, w @ penalty_gram)


@pytest.mark.parametrize("group_size", [1, 4])
def test_gsfh_matches_reference(data, group_size):
    """The reference updates every row. Its accelerated steps must match the loss of 50 gradient steps."""
    s, m, c = ReferenceData(data).centre(), 40, 0.01
    _, group_ids, sizes = gsfh._group_rows(s.labels.T, group_size)
    assert sizes.max() == group_size
    anchor_rows = s.rng.choice(s.n, m, replace=False)
    targets, errors = solve_reference_gsfh_codes(s, group_ids)
    s.apply(
        lambda matrix, x: np.exp(
            -cdist(x.T[anchor_rows], matrix.T, "sqeuclidean") / (cdist(x.T, x.T) ** 2).mean()
        )
    )
    weights, fused_scores = [], 0
    for k, h in zip(s.x, targets, strict=True):
        bound = k @ k.T / 4 + 2 * c * k[:, anchor_rows]
        bound += 1e-10 * bound.trace() / m * eye(m)
        penalty_gram, theta = c * k[:, anchor_rows], 1
        w = y = descent_w = np.zeros((BITS, m))

        def take_step(w, k=k, h=h, penalty_gram=penalty_gram, bound=bound):
            return w + ((h * expit(-h * (w @ k))) @ k.T - 2 * w @ penalty_gram) @ inv(bound)

        for _ in range(10):
            next_w, next_theta = take_step(y), (1 + np.sqrt(1 + 4 * theta**2)) / 2
            y = next_w + (theta - 1) / next_theta * (next_w - w) + theta / next_theta * (next_w - y)
            w, theta = next_w, next_theta
        for _ in range(50):
            descent_w = take_step(descent_w)
        loss, descent_loss = (compute_logistic_loss(each, k, h, penalty_gram) for each in (w, descent_w))
        assert loss < 1.01 * descent_loss
        probability, prior = expit(w @ k), (h > 0).mean(axis=1, keepdims=True).clip(1 / s.n, 1 - 1 / s.n)
        fused_scores += probability / prior - (1 - probability) / (1 - prior)
        weights.append(w)
    method = train_method("gsfh", data, anchors=m, groups=-(-s.n // group_size))
    assert_matches_reference(method, data, sgn(fused_scores), s.project(weights), 1e-5)
    assert_allclose(method.objective_, errors, rtol=1e-7 if group_size == 1 else 1e-5)


@pytest.mark.parametrize("shape", [(40, 16), (1, 300), (400, 300)])
def test_largest_eigenvalue_matches_spectral_norm(shape):
    values = sgn(np.random.default_rng(0).standard_normal(shape))
    assert_allclose(gsfh.compute_largest_eigenvalue(values.T @ values), norm(values, 2) ** 2)


@pytest.mark.parametrize("alpha", [100, 0.1])
def test_sdmfh_matches_reference(data, alpha):
    s, weights, mu = ReferenceData(data).standardise(), (0.3, 0.7), 0.01
    b = sgn(subtract_mean(s.rng.standard_normal((len(s.labels), BITS)).T @ s.labels))
    initial_b = b.copy()
    for _ in range(10):
        u, w = [solve_regression(x, b, 1).T for x in s.x], solve_regression(s.labels, b, 1).T
        p = [solve_regression(b, x, s.n / len(x)) for x in s.x]
        h = alpha * w @ s.labels + sum((weights[t] * u[t] + mu * p[t]) @ s.x[t] for t in (0, 1))
        sweep_reference_bits(b, h, alpha * w @ w.T + sum(weights[t] * u[t] @ u[t].T for t in (0, 1)))
    assert alpha == 100 or (b != initial_b).any(), "the features should move the codes"
    p = [solve_regression(b, x, s.n / len(x)) for x in s.x]
    method = train_method("sdmfh", data, lambda_=0.3, alpha=alpha)
    assert_matches_reference(method, data, b, s.project(p))
    total = alpha * (sum_squares(s.labels - w.T @ b) + sum_squares(w))
    for t, x in enumerate(s.x):
        total += weights[t] * (sum_squares(x - u[t].T @ b) + sum_squares(u[t]))
        total += mu * (sum_squares(b - p[t] @ x) + s.n / len(x) * sum_squares(p[t]))
    assert_allclose(method.objective_[-1], total)
    if (b != initial_b).any():
        assert_non_increasing(method.objective_)


class ReferenceDSMFH:
    def __init__(self, data, kernel=False, anchors=0, alpha=1, beta=1e-3, gamma=None, delta=1e-3, rho=None):
        self.s = s = ReferenceData(data)
        if kernel:
            anchor_rows = s.rng.choice(s.n, anchors, replace=False)
            s.apply(
                lambda matrix, x: np.exp(
                    -((cdist(x.T[anchor_rows], matrix.T) / cdist(x.T[anchor_rows], x.T).mean()) ** 2) / 2
                )
            )
        s.standardise()
        self.weights, self.alpha, self.beta, self.delta = (0.3, 0.7), alpha, beta, delta
        self.gamma = 0.1 * s.n if gamma is None else gamma
        rho = (1e-3 if kernel else 1) if rho is None else rho
        self.ridges = [rho * s.n / len(x) for x in s.x]

    def run(self):
        """Return B, P, and the objective after each iteration."""
        s, alpha, weights, objective = self.s, self.alpha, self.weights, []
        w = s.rng.standard_normal((len(s.labels), BITS)).T
        b = sgn(subtract_mean(w @ s.labels))
        for _ in range(10):
            u = [solve_regression(x, w @ s.labels, self.delta) for x in s.x]
            q = solve_regression(w @ s.labels, b, self.gamma / alpha).T
            left = alpha * eye(BITS) + sum(weights[t] * u[t].T @ u[t] for t in (0, 1))
            right = alpha * q.T @ b + sum(weights[t] * u[t].T @ s.x[t] for t in (0, 1))
            w = inv(left) @ right @ pinv(s.labels)
            p = self.solve_p(b)
            sweep_reference_bits(
                b,
                alpha * q @ w @ s.labels + self.beta * sum(map(np.matmul, p, s.x, strict=True)),
                alpha * q @ q.T,
            )
            objective.append(self.compute_objective(u, q, w, p, b))
        return b, self.solve_p(b), objective

    def solve_p(self, b):
        return [solve_regression(b, x, ridge) for x, ridge in zip(self.s.x, self.ridges, strict=True)]

    def compute_objective(self, u, q, w, p, b):
        latent = w @ self.s.labels
        total = self.alpha * sum_squares(q.T @ b - latent) + self.gamma * sum_squares(q)
        for t, x in enumerate(self.s.x):
            total += self.weights[t] * (sum_squares(x - u[t] @ latent) + self.delta * sum_squares(u[t]))
            total += self.beta * (sum_squares(b - p[t] @ x) + self.ridges[t] * sum_squares(p[t]))
        return total


DSMFH_PARAMETERS = pytest.mark.parametrize(
    "parameters",
    [{}, {"kernel": True, "anchors": 30}, {"alpha": 0.2, "beta": 0.5, "gamma": 3}, POSTER_WEIGHTS],
    ids=["linear", "kernel", "features move the codes", "poster's weights"],
)


@DSMFH_PARAMETERS
def test_dsmfh_matches_reference(data, parameters):
    reference, method = (
        ReferenceDSMFH(data, **parameters),
        train_method("dsmfh", data, lambda_=0.3, **parameters),
    )
    b, p, objective = reference.run()
    assert_matches_reference(method, data, b, reference.s.project(p))
    assert_allclose(method.objective_, objective)


@DSMFH_PARAMETERS
def test_dsmfh_updates_never_increase_objective(data, parameters, monkeypatch):
    reference, values = ReferenceDSMFH(data, **parameters), []

    def record_objective(step):
        def run(variables):
            step(variables)
            if variables.p:
                u, p = ([matrix.T for matrix in variable] for variable in (variables.u, variables.p))
                values.append(
                    reference.compute_objective(
                        u, variables.q, variables.w.T, p, 2.0 * variables.codes.bits.T - 1
                    )
                )

        return run

    for name in ("solve_u", "solve_q", "solve_w", "solve_p", "solve_b"):
        monkeypatch.setattr(dsmfh.DSMFHVariables, name, record_objective(getattr(dsmfh.DSMFHVariables, name)))
    train_method("dsmfh", data, lambda_=0.3, **parameters).hash_functions()
    assert len(values) == 48  # The objective is defined after the first P update.
    assert_non_increasing(values)
