"""Interrupts and a faster interpreter shutdown, for the processes that oscmfh owns."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwrap_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt for an error that it caused, such as an extension module's ImportError."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise


def skip_final_collection_at_exit() -> None:
    """Skip the garbage collection at exit, which takes a fifth of a short command."""
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    if "torch" not in sys.modules:  # The nanobind modules that it loads would report frozen objects as leaks.
        gc.freeze()
