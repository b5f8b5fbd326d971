"""Translation of the exceptions that file libraries raise into messages that name the cause."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from oscmfh.utils.errors import InputError


@contextmanager
def translate_read_errors(subject: object) -> Iterator[None]:
    """Convert an exception into an InputError about `subject`. Libraries raise every class for bad bytes."""
    try:
        yield
    except InputError, ImportError:
        raise
    except Exception as error:
        raise InputError(f"{subject} {_describe_cause(error)}") from error


def _describe_cause(error: Exception) -> str:
    code = error.errno if isinstance(error, OSError) else None
    # HDF5 and zlib report a failed allocation only in their message.
    is_allocation = re.search(r"(?i)allocation failed|(unable to|can't|cannot) allocate", str(error))
    if isinstance(error, MemoryError) or code == errno.ENOMEM or is_allocation:
        return "does not fit in memory; use fewer rows, or raise the process's memory limit"
    if isinstance(error, PermissionError):
        return "is not readable; check its permissions"
    if isinstance(error, BlockingIOError) or "already open for write" in str(error):
        return "is open for writing in another program; close it there"
    if isinstance(error, NotImplementedError):
        return f"uses an unsupported feature ({error}); save it again without that feature"
    if code and code != errno.EINVAL:  # EINVAL comes from seeking to a corrupt offset.
        return f"cannot be read because of an operating system error: {os.strerror(code)}"
    return f"is truncated or damaged ({error}); download, copy or save it again"
