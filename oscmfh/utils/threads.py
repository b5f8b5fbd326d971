"""The limit on BLAS threads during training."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_active_block_count = 0


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Train with this many BLAS threads inside the block. With nested blocks, the outermost applies.

    The default is one. numpy and scipy each have a pool of busy-waiting threads, and a solver that
    alternates between them can run tens of times slower with two threads than with one. More threads help
    only with thousands of features and idle cores. Apple's Accelerate ignores the limit.

    Args:
        count: The number of threads, a positive integer.
    """
    global _active_block_count
    with _lock:
        if not _active_block_count:
            _limit.enter_context(_get_controller().limit(limits=count, user_api="blas"))
        _active_block_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_block_count -= 1
            if not _active_block_count:
                _limit.close()


def can_limit_threads() -> bool:
    """Return whether `blas_threads` affects both numpy and scipy. It does not affect Apple's Accelerate."""
    import numpy
    import scipy

    blas_builds = (library.show_config("dicts")["Build Dependencies"]["blas"] for library in (numpy, scipy))
    is_accelerate = any("accelerate" in blas["name"].lower() for blas in blas_builds)
    return not is_accelerate and bool(_get_controller().select(user_api="blas").info())


@cache
def _get_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)

    return ThreadpoolController()
