"""The callback through which long operations report their progress."""

from collections.abc import Callable

# It receives the amount done so far and the total, if that is known.
type ProgressCallback = Callable[[int, int | None], None]


class ProgressCounter:
    """Accumulates increments, and reports their sum to an optional `callback`."""

    def __init__(self, callback: ProgressCallback | None, total: int) -> None:
        self._callback, self._total, self._done = callback, total, 0

    def add(self, increment: int) -> None:
        self._done += increment
        if self._callback:
            self._callback(self._done, self._total)
