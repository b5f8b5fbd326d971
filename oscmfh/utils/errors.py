"""The exception type for invalid user input, and helpers that build its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid user input. The message names the invalid value and how to fix it."""


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return an error that suggests the closest of `valid_names`, or lists them all if none is close."""
    by_lower_case = {choice.lower(): choice for choice in valid_names}
    closest = get_close_matches(str(name).lower(), by_lower_case, n=1)
    if closest:
        return InputError(f"unknown {category} {name!r}; did you mean {by_lower_case[closest[0]]!r}?")
    return InputError(f"unknown {category} {name!r}; choose from {', '.join(by_lower_case.values())}")


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Prefix the message of any InputError raised in the block with `location`, a file or a key."""
    try:
        yield
    except InputError as error:
        error.args = (f"{location}: {error}",)
        raise
