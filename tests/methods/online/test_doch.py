import pytest

from oscmfh import InputError, make_method
from oscmfh.methods.online.doch import get_released_alpha


def test_default_alpha_uses_nearest_released_code_length():
    assert [get_released_alpha(bits) for bits in (4, 22, 23, 64, 4096)] == [0.45, 0.35, 0.25, 0.15, 0.1]
    with pytest.raises(InputError, match="alpha"):
        make_method("doch", alpha=0)
