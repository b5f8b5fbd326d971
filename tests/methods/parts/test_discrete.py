import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oscmfh.methods.parts.discrete import compute_signs, draw_random_signs, sweep_bits


def test_compute_signs_maps_zero_as_requested():
    values = np.array([-2.0, -0.0, 0.0, 1e-300])
    assert_array_equal(compute_signs(values), [-1, -1, -1, 1])
    assert_array_equal(compute_signs(values, zero=1), [-1, 1, 1, 1])


def test_random_signs_are_uniform():
    signs = draw_random_signs(np.random.default_rng(0), 100, 100)
    assert set(signs.flat) == {-1, 1}
    assert abs(signs.mean()) < 0.04


@pytest.mark.parametrize("zero", [-1, 1])
@pytest.mark.parametrize("sweeps", [1, 3])
def test_sweep_bits_matches_sequential_updates(zero, sweeps):
    rng = np.random.default_rng(0)
    # Small integers, so that ties occur and are exact.
    factor, targets = rng.integers(-1, 2, (9, 4)), rng.integers(-3, 4, (200, 9))
    coupling, codes = factor @ factor.T, draw_random_signs(rng, 200, 9)
    expected, flip_count = codes.copy(), 0
    for bit in list(range(9)) * sweeps:
        margin = targets[:, bit] - np.delete(expected, bit, 1) @ np.delete(coupling[bit], bit)
        column = np.where(margin == 0, zero, np.sign(margin))
        flip_count += np.count_nonzero(column != expected[:, bit])
        expected[:, bit] = column
    assert sweep_bits(codes, targets, coupling, sweeps, zero) == flip_count
    assert_array_equal(codes, expected)
