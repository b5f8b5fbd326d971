"""A progress bar, displayed only if stderr is a terminal."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(description: str, **style: Any) -> Iterator[Callable[[float, float | None], None]]:
    """Yield a callback `update(done, total)`. The bar is displayed from its first call until `done >= total`.

    The total may change. If `done` decreases, or the previous bar was complete, a new bar starts.
    """
    from tqdm import tqdm

    # The default multiprocessing lock starts a resource tracker process, which warns after Ctrl-C.
    tqdm.set_lock(threading.RLock())
    bar: tqdm | None = None

    def close() -> None:
        nonlocal bar
        if bar is not None:
            bar.close()
        bar = None

    def update(done: float, total: float | None) -> None:
        nonlocal bar
        if bar is not None and done < bar.n - 1e-6:
            close()
        if bar is None:
            bar = tqdm(desc=description, total=total, initial=done, disable=None, leave=False, **style)
        bar.total = total
        if total is not None and done >= total:
            close()
        else:
            bar.update(done - bar.n)

    try:
        yield update
    finally:
        close()
