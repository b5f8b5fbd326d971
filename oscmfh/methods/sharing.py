"""Memoisation across the runs that train in lockstep on one stream.

The runner passes the same `Chunk` to every code length and parameter value of a method. Inside
`memoization_scope(chunk)`, `shared` stores its results on that chunk, so they are freed with it. A timed run
has its own chunks, and therefore reuses no other run's results.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import cast

import numpy as np

from oscmfh.data.chunk import Chunk, View
from oscmfh.data.features import Features, get_buffers

_current_chunk: ContextVar[Chunk | None] = ContextVar("current_chunk", default=None)


@contextmanager
def memoization_scope(chunk: Chunk | None) -> Iterator[None]:
    """Store memoised results on `chunk` inside the `with` block. `None` disables memoisation."""
    with _current_chunk.set(chunk):
        yield


def shared[Result](key: Hashable, compute: Callable[[], Result]) -> Result:
    """Return `compute()`, memoised under `key` for the current chunk.

    `key` must include every input of `compute` other than the stream. Callers must not modify the result.
    """
    chunk = _current_chunk.get()
    return compute() if chunk is None else chunk.shared(key, compute)


def memoize_for_view[Result](view: View, key: Hashable, compute: Callable[[], Result]) -> Result:
    """Like `shared`, for a result that depends on `view`. Only the current chunk's views are memoised."""
    chunk = _current_chunk.get()
    if chunk is None or view not in chunk.views:
        return compute()
    return shared((view.modality, key), compute)


def memoize_for_rows[Result](rows: Features, key: Hashable, compute: Callable[[], Result]) -> Result:
    """Like `shared`, for a result that depends on the contents of the matrix `rows`, such as queries."""
    if _current_chunk.get() is None:
        return compute()
    digests = [hashlib.sha256(np.ascontiguousarray(array).data).digest() for array in get_buffers(rows)]
    return shared((key, rows.shape, rows.dtype, *digests), compute)


class IdentityKey:
    """A key for an array that is never modified. It compares by identity, so it reads no element.

    The reference is weak: a key neither keeps its array alive nor matches a later array at the same address.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._reference, self._hash = weakref.ref(array), id(array)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        array = self._reference()
        return array is not None and isinstance(other, IdentityKey) and array is other._reference()


def memoize_by_parameters[Step: Callable[..., object]](*parameter_names: str) -> Callable[[Step], Step]:
    """Decorate a step of a `Method` whose result depends only on the stream and on `parameter_names`."""

    def decorate(step: Step) -> Step:
        @wraps(step)
        def run_step(method: object, *arguments: object) -> object:
            key = (step, *(getattr(method, name) for name in parameter_names))
            return shared(key, lambda: step(method, *arguments))

        return cast(Step, run_step)

    return decorate
