"""Compilation of numba kernels, and the LLVM intrinsics that they share."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, overload

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils, event

from oscmfh.utils.kernel_cache import KernelCache

log = logging.getLogger(__name__)


@overload
def compiled[F: Callable[..., Any]](function: F) -> F: ...
@overload
def compiled[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]: ...
def compiled(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorate a kernel with `numba.njit`: serial, without the GIL, and cached on disk.

    The cache is beside the source or, for a read-only install, in the user's cache directory.
    """
    if function is None:
        return partial(compiled, **options)
    dispatcher = njit(function, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # Neither directory is writable.
        dispatcher._cache = KernelCache(function)  # As `cache=True` does with numba's own class.
    return dispatcher


def intrinsic(emitter: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that emits LLVM code: `numba.extending.intrinsic`, with type annotations."""
    function: Callable[..., Any] = extending.intrinsic(emitter)
    return function


@intrinsic
def popcount(_typing: Any, _word: Any) -> Any:
    """Return the number of set bits in a uint64."""
    return types.int64(types.uint64), lambda _context, builder, _signature, args: builder.ctpop(args[0])


def emit_broadcast(builder: Any, value: Any, count: int) -> Any:
    """Emit an LLVM vector with `value` in each of `count` lanes."""
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), None), value, value.type(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), count), None))


def emit_vector_pointer(builder: Any, array: Any, start: Any, count: int) -> Any:
    """Emit a pointer to `array[start : start + count]` as one vector. `array` must be contiguous."""
    first = builder.gep(array.data, [start])
    return builder.bitcast(first, ir.VectorType(first.type.pointee, count).as_pointer())


def emit_vector_call(builder: Any, name: str, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic that returns the type of its first argument, a vector of integers."""
    vector = arguments[0].type
    signature = ir.FunctionType(vector, [argument.type for argument in arguments])
    full_name = f"{name}.v{vector.count}i{vector.element.width}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), arguments)


@cache
def _log_compilation_once() -> None:
    log.info("Compiling kernels for this machine. This takes a few seconds and is cached for later runs.")


class _CompilationListener(event.Listener):  # type: ignore[misc]
    def on_start(self, compile_event: Any) -> None:
        # This is called for every function that numba compiles in the process; `__module__` can be None.
        if str(compile_event.data["dispatcher"].py_func.__module__).startswith("oscmfh."):
            _log_compilation_once()

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
