import itertools
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv, norm, pinv
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import orth

from oscmfh import OSCMFH, evaluate, load_method, save_method
from oscmfh.data.features import to_dense
from oscmfh.methods.parts import label_gram
from tests.support import compute_mean_scores, fit_stream, iter_chunks, make_small_dataset, unpack_signs


def run_algorithm_1(chunks, k, iterations, specific, update_old, lam=0.1, mu=0.01, gamma=0.01):
    """Apply the paper's equations to full matrices, with samples as columns and all previous rows stored.

    Yields V, [P1, P2], the means and the objective's trace after each round.
    """
    rng, weight, eye = np.random.default_rng([0, 1]), (lam, 1 - lam), np.eye
    k1 = 3 * k // 4 if specific else k
    sizes = {"u": k1, "x1": k - k1, "x2": k - k1} if specific else {"u": k}
    pairs = [(name, i) for name, i in (("u", 0), ("u", 1), ("x1", 0), ("x2", 1)) if name in sizes]
    code_names = [name for name in ("u", "x2") if name in sizes]
    raw, xs, ls = [[], []], [[], []], []
    original_v = {name: [] for name in sizes}  # each chunk's V at the end of its round
    updated_v = {name: [] for name in sizes}  # each chunk's V after the updates of later rounds
    initial_columns = {name: np.zeros((size, 0)) for name, size in sizes.items()}
    u, w, z = {}, None, {}

    def solve_z(x, labels):
        a = labels @ labels.T
        for name, size in sizes.items():
            left = gamma * eye(size) + sum(weight[i] * u[n, i].T @ u[n, i] for n, i in pairs if n == name)
            right = sum(weight[i] * u[n, i].T @ x[i] @ labels.T for n, i in pairs if n == name)
            if name == "x1":
                left, right = left + mu * w.T @ w, right + mu * w.T @ z["x2"] @ a
            if name == "x2":
                left, right = left + mu * eye(size), right + mu * w @ z["x1"] @ a
            exact = inv(left) @ right @ pinv(a)
            # Z leaves the span of its initial columns only by rounding error, which later steps amplify.
            z[name] = initial_columns[name] @ pinv(initial_columns[name]) @ exact
            assert norm(z[name] - exact) < 1e-7 * norm(exact)

    def stack_v(name):
        return np.hstack([*original_v[name], z[name] @ ls[-1]])

    for chunk in chunks:
        labels = chunk.labels.T.astype(float)
        means = []
        for i, rows in enumerate((chunk.image, chunk.text)):
            raw[i].append(to_dense(rows).T.astype(float))
            means.append(np.hstack(raw[i]).mean(axis=1, keepdims=True))
            xs[i].append(raw[i][-1] - means[i])
        x, all_x = [matrix[-1] for matrix in xs], [np.hstack(matrix) for matrix in xs]
        old_labels = np.hstack([np.zeros((len(labels), 0)), *ls])
        if ls:
            solve_z(x, labels)
        new = labels.any(axis=1) & ~old_labels.any(axis=1)
        for name, size in sizes.items():
            known = labels.any(axis=1) & ~new
            z.setdefault(name, np.zeros((size, len(labels))))
            if ls:
                span = orth(initial_columns[name])
                values, vectors = np.linalg.eigh(
                    span.T @ np.hstack(original_v[name]) @ np.hstack(original_v[name]).T @ span
                )
                null_space = span @ vectors[:, values <= 1e-10 * values.max()]
                if null_space.size:
                    z[name][:, known] += null_space @ null_space.T @ (rng.random((size, known.sum())) - 0.5)
            z[name][:, new] = rng.random((size, new.sum()))
            initial_columns[name] = np.hstack([initial_columns[name], z[name][:, new]])
        ls.append(labels)

        previous_u, trace = dict(u), []
        for _ in range(iterations):
            for name, i in pairs:
                v = stack_v(name)
                u[name, i] = all_x[i] @ v.T @ inv(v @ v.T + gamma / weight[i] * eye(len(v)))
            if specific:
                v1, v2 = stack_v("x1"), stack_v("x2")
                w = v2 @ v1.T @ inv(v1 @ v1.T + gamma / mu * eye(len(v1)))
            solve_z(x, labels)
            loss = sum(weight[i] * norm(all_x[i] - u[n, i] @ stack_v(n)) ** 2 for n, i in pairs)
            loss += gamma * sum(norm(m) ** 2 for m in [*u.values(), *map(stack_v, sizes)])
            if specific:
                loss += mu * norm(stack_v("x2") - w @ stack_v("x1")) ** 2 + gamma * norm(w) ** 2
            trace.append(loss)

        for name, size in sizes.items():
            if update_old and previous_u:
                pooled = np.hstack(updated_v[name]) @ pinv(old_labels)
                left = gamma * eye(size) + sum(weight[i] * u[n, i].T @ u[n, i] for n, i in pairs if n == name)
                right = sum(weight[i] * u[n, i].T @ previous_u[n, i] for n, i in pairs if n == name)
                updated_v[name] = [inv(left) @ right @ pooled @ old_labels]
            updated_v[name].append(z[name] @ labels)
            original_v[name].append(z[name] @ labels)
        targets = np.vstack([np.hstack(original_v[name]) for name in code_names])
        p = [targets @ matrix.T @ inv(matrix @ matrix.T + gamma * eye(len(matrix))) for matrix in all_x]
        yield np.vstack([np.hstack(updated_v[name]) for name in code_names]), p, means, trace


@pytest.mark.parametrize(("specific", "update_old"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize(("bits", "labels_per_row"), [(4, 2), (16, 1), (48, 2)])
def test_every_round_matches_algorithm_1(bits, labels_per_row, specific, update_old):
    data = make_small_dataset(labels_per_row=labels_per_row)
    data.train.labels[:60, 3] = 0  # a class that first appears in round 2
    data.train.labels[120:180, 1] = 0  # a class that is absent from round 3
    chunks = [chunk.pairs for chunk in iter_chunks(data.train, 60, 0, "file")]
    method = OSCMFH(bits=bits, iterations=6, tolerance=0, specific=specific, update_old=update_old)
    for pairs, (v, p, means, trace) in zip(
        chunks, run_algorithm_1(chunks, bits, 6, specific, update_old), strict=True
    ):
        method.partial_fit(pairs.image, pairs.text, pairs.labels)
        assert_allclose(method.objective_, trace, rtol=1e-7)
        is_unambiguous = np.abs(v.T) > 1e-7 * np.abs(v).max()
        assert is_unambiguous.mean() > 0.7
        assert (unpack_signs(method.database_codes(), bits) == np.sign(v.T))[is_unambiguous].all()
        for i, queries in enumerate((data.queries.image, data.queries.text)):
            expected = (p[i] @ (to_dense(queries).T - means[i])).T
            assert_allclose(method.hash_functions()[i](queries), expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("labels_per_row", [1, 1.1])
@pytest.mark.parametrize("first_size", [10, 150])
def test_sparse_and_dense_label_grams_give_equal_models(labels_per_row, first_size, monkeypatch):
    data = make_small_dataset(rows=450, classes=100, labels_per_row=labels_per_row)
    pairs, methods = data.train, [OSCMFH(bits=16, iterations=6, tolerance=0) for _ in range(2)]
    for method, max_class_count in zip(methods, (100, 0), strict=True):
        monkeypatch.setattr(label_gram, "MAX_DENSE_CLASS_COUNT", max_class_count)
        for rows in np.split(np.arange(450), [first_size, 300]):
            method.partial_fit(pairs.image[rows], pairs.text[rows], pairs.labels[rows])
    dense_method, sparse_method = methods
    assert sparse.issparse(sparse_method._label_gram)
    assert_allclose(sparse_method.objective_, dense_method.objective_, rtol=1e-7)
    assert_array_equal(sparse_method.database_codes(), dense_method.database_codes())
    assert_array_equal(*(method.codes_of_scores(pairs.labels) for method in methods))
    assert_array_equal(*(method.encode(data.queries.text, "text") for method in methods))


def test_model_with_sparse_label_gram_resumes_after_saving(tmp_path):
    rng = np.random.default_rng(0)
    image, text, labels = rng.normal(size=(1800, 6)), rng.normal(size=(1800, 5)), np.arange(1800) // 2
    method = OSCMFH(bits=8, iterations=3)
    for rows in (slice(600), slice(600, 1400)):  # The class count passes MAX_DENSE_CLASS_COUNT in round 2.
        method.partial_fit(image[rows], text[rows], labels[rows])
    save_method(method, tmp_path / "model.h5")
    methods = method, load_method(tmp_path / "model.h5")
    assert_array_equal(
        *(m.partial_fit(image[1400:], text[1400:], labels[1400:]).database_codes() for m in methods)
    )


def test_objective_is_non_increasing_within_round():
    method = OSCMFH(tolerance=0)
    for chunk in iter_chunks(make_small_dataset().train, 60, 0):
        method.learn(chunk)
        assert len(method.objective_) == 40
        assert (np.diff(method.objective_) <= 1e-9 * method.objective_[0]).all()


def test_weights_are_invariant_to_large_feature_mean():
    data = make_small_dataset().train
    baseline = fit_stream(OSCMFH(), data, 60)
    perturbed = fit_stream(OSCMFH(), type(data)(data.image.astype(float) + 1e7, data.text, data.labels), 60)
    assert_allclose(perturbed.hash_functions()[0].weights, baseline.hash_functions()[0].weights, atol=1e-6)


def test_maximum_code_length():
    data = make_small_dataset()
    method = fit_stream(OSCMFH(bits=4096), data.train, 60)
    codes = method.encode(data.queries.text, "text"), method.database_codes()
    assert codes[1].shape == (240, 512)
    assert evaluate(*codes, data.queries.labels, data.train.labels, "map")["map"] > 0.7


def test_late_classes_get_distinct_codes():
    data = make_small_dataset(labels_per_row=1).train
    method = fit_stream(OSCMFH(bits=32), data, 20, order="by-class")
    assert len(np.unique(method.database_codes()[:-20], axis=0)) == 5


def test_data_frame_columns_are_class_names():
    data = make_small_dataset(labels_per_row=1).train
    names = np.array(list("abcde"))[data.labels.argmax(axis=1)]
    by_name, by_frame = OSCMFH(), OSCMFH()
    for rows in (np.flatnonzero(names > "b"), np.flatnonzero(names < "d")):
        by_name.partial_fit(data.image[rows], data.text[rows], names[rows])
        by_frame.partial_fit(data.image[rows], data.text[rows], pd.get_dummies(names[rows]))
    assert (by_name.database_codes() == by_frame.database_codes()).all()


@pytest.mark.parametrize("bits", [16, 32, 64, 128])
def test_wiki_is_within_003_of_table_2(wiki, bits):
    published_scores = pd.read_csv(files("oscmfh.report") / "papers/map.csv")
    published = published_scores.query("table == 2 and method == 'oscmfh' and bits == @bits").sort_values(
        "direction"
    )
    assert_allclose(compute_mean_scores("oscmfh", wiki, 200, 10, bits=bits), published["map"], atol=0.03)


def test_edges_map_increases_with_bits_and_update_old(edges):
    scores = [compute_mean_scores("oscmfh", edges, 2000, 3, bits=bits) for bits in (16, 32, 128)]
    assert all((shorter < longer).all() for shorter, longer in itertools.pairwise(scores))
    assert (scores[-1] > compute_mean_scores("oscmfh-u", edges, 2000, 3, bits=128)).all()


@pytest.mark.parametrize("bits", [16, 64])
def test_wiki_scores_are_stable_under_rounding_noise(wiki, bits):
    noise = 1 + 1e-12 * np.random.default_rng(0).standard_normal(wiki.train.image.shape)
    perturbed = replace(wiki, train=replace(wiki.train, image=wiki.train.image * noise))
    scores = [compute_mean_scores("oscmfh", data, 200, 3, bits=bits) for data in (wiki, perturbed)]
    assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("first_size", [1, 2, 5, 30])
def test_small_first_chunk_does_not_reduce_final_map(first_size):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=1000)
    image, text = (5 * (rng.normal(size=(10, n))[labels] + rng.normal(size=(1000, n))) for n in (64, 32))
    method = OSCMFH(bits=64)
    for rows in np.split(np.arange(900), [first_size, 300, 600]):
        method.partial_fit(image[rows], text[rows], labels[rows])
    codes = method.encode(text[900:], "text"), method.database_codes()
    assert evaluate(*codes, labels[900:], labels[:900], "map")["map"] > 0.95
