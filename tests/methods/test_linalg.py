import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes

from oscmfh.methods import linalg
from oscmfh.methods.linalg import TridiagonalSolver, solve_shifted


@given(size=st.integers(2, 90), rank=st.integers(0, 90), columns=st.integers(1, 70))
def test_shifted_solutions_satisfy_equation(size, rank, columns):
    rng = np.random.default_rng(size)
    rows, right = rng.normal(size=(rank, size)), rng.normal(size=(size, columns))
    gram, shifts = rows.T @ rows, 10 ** rng.uniform(-3, 3, columns)
    solution = TridiagonalSolver(gram).solve(right, shifts)
    assert_allclose(gram @ solution + solution * shifts, right, atol=1e-7)


def test_shift_below_rounding_error_gives_finite_solution():
    gram = np.full((4, 4), 1e30)
    assert np.abs(TridiagonalSolver(gram).solve(np.eye(4), np.ones(4))).max() < 1


@pytest.mark.parametrize("steps", [200, 2], ids=["converging", "not converging"])
@pytest.mark.parametrize(("rank", "scale"), [(0, 1), (30, 1), (400, 0.01), (400, 1), (400, 100)])
def test_conjugate_gradients_match_tridiagonal_solver(rank, scale, steps, monkeypatch):
    rng = np.random.default_rng(0)
    rows, right = scale * rng.normal(size=(rank, 200)), rng.normal(size=(200, 5)) * [1, 1, 0, 1e-9, 1]
    gram, shifts = rows.T @ rows, np.array([1.0, 3, 10, 40, 2000])
    expected = TridiagonalSolver(gram).solve(right, shifts)
    monkeypatch.setattr(linalg, "_CG_MIN_SIZE", 0)
    monkeypatch.setattr(linalg, "_CG_MAX_ITERATIONS", steps)
    if steps == 200:
        monkeypatch.setattr(linalg, "TridiagonalSolver", None)
    errors = np.linalg.norm(solve_shifted(gram, right, shifts) - expected, axis=0)
    assert (errors <= 1e-10 * np.linalg.norm(expected, axis=0)).all()


@pytest.mark.parametrize(
    "values",
    [[3, 2, 1, 1, 1], [3, 2, 1, 0, 0], [0] * 5, [1, 1, 1, 1e-14, 0]],
    ids=["full", "deficient", "zero", "ambiguous"],
)
@pytest.mark.parametrize("rotated", [False, True])
def test_minimum_norm_solver_matches_pseudo_inverse(values, rotated):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(5, 5)))[0] if rotated else np.eye(5)[[3, 0, 4, 1, 2]]
    gram, right = basis * values @ basis.T, rng.normal(size=(5, 3))
    expected = basis * [value and 1 / value for value in values] @ basis.T @ right
    # Rounding error perturbs an eigenvalue of 1e-14.
    tolerance = (0.05 if 1e-14 in values else 1e-12) * np.abs(expected).max()
    assert_allclose(linalg.MinimumNormSolver(gram).solve(right), expected, atol=tolerance)


@pytest.mark.parametrize("count", [1, 40])
def test_ridge_solver_divide_inverts_product(count):
    rng = np.random.default_rng(0)
    x, rows = rng.normal(size=(4, 6)), rng.normal(size=(count, 6))
    assert_allclose(linalg.RidgeSolver(x.T @ x, 0.5).divide(rows) @ (x.T @ x + 0.5 * np.eye(6)), rows)


@given(rank=st.integers(0, 80), log_ridge=st.integers(-9, 2), log_scale=st.sampled_from([-100, 0, 100]))
def test_approximate_solver_error_is_bounded_for_any_conditioning(rank, log_ridge, log_scale):
    rng, scale = np.random.default_rng(rank), 10.0**log_scale
    rows, right = rng.normal(size=(rank, 40)), rng.normal(size=(40, 3))
    gram, ridge = rows.T @ rows, 10.0**log_ridge
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(linalg, "_FLOAT32_MIN_SIZE", 40)
        solver = linalg.create_approximate_solver(scale * gram, scale * ridge)
    if rank >= 60 or log_ridge >= 0:
        assert isinstance(solver, linalg.Float32RidgeSolver)
    expected = np.linalg.solve(gram + ridge * np.eye(40), right)
    assert_allclose(solver.solve(scale * right), expected, atol=0.02 * np.abs(expected).max())
    form = right.T @ expected
    assert_allclose(solver.compute_quadratic_form(scale**0.5 * right), form, atol=0.02 * form.max())


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("column_count", [0, 3])
def test_tridiagonal_solver_matches_dense_solution(size, column_count):
    rng = np.random.default_rng(0)
    rows, right = rng.normal(size=(40, size)), rng.normal(size=(size, column_count))
    gram = rows.T @ rows
    solver = TridiagonalSolver(np.triu(gram))
    assert_allclose(solver.compute_eigenvalues(), np.linalg.eigvalsh(gram))
    solution = solver.unrotate(solver.solve_rotated(0.5, solver.rotate(right)))
    assert_allclose(solution, np.linalg.solve(gram + 0.5 * np.eye(size), right))


def test_solve_procrustes_matches_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 20, 5))
    assert_allclose(linalg.solve_procrustes(a.T @ b), orthogonal_procrustes(a, b)[0])
