"""Failure: the exception of a run, as strings that a worker can return and a manifest can store."""

import sysconfig
import traceback as tracebacks
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oscmfh.experiment.environment import PACKAGE_DIRECTORY, SITE_DIRECTORY_NAMES

_LIBRARY_DIRECTORIES = (PACKAGE_DIRECTORY, Path(sysconfig.get_path("stdlib")))


@dataclass(frozen=True)
class Failure:
    """`reason` is a one-line summary for tables and the terminal, and `traceback` the formatted exception."""

    reason: str
    traceback: str = ""

    @classmethod
    def from_exception(cls, error: BaseException, round_: int | None = None) -> Self:
        """Summarise `error`, with the round and the innermost frame of user code."""
        locations = [f"round {round_}"] if round_ else []
        frames = tracebacks.extract_tb(error.__traceback__)
        if user_frames := [frame for frame in frames if _is_user_file(frame.filename)]:
            locations.append(f"{Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}")
        reason = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
        if locations:
            reason += f" ({', '.join(locations)})"
        return cls(reason, "".join(tracebacks.format_exception(error)))


def _is_user_file(filename: str) -> bool:
    """Return whether `filename` is outside the standard library, installed libraries and this package."""
    path = Path(filename)
    is_library = SITE_DIRECTORY_NAMES.intersection(path.parts) or any(
        map(path.is_relative_to, _LIBRARY_DIRECTORIES)
    )
    # Tracebacks also have frames of Cython sources and of generated code.
    return not (is_library or path.suffix in (".pyx", ".pxd") or filename.startswith(("<frozen", "<string")))
