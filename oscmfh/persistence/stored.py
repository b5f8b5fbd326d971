"""The serialised form of an object, which files store and migrations transform."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Stored:
    """A serialised `State` object. Its values are numbers, strings, arrays, containers and other `Stored`.

    `state` and `cache` hold the declared values by key, and `attributes` the undeclared ones by attribute
    name. Format 1 had no schemas, so its objects are `package.Class`, version 0, with only attributes.
    """

    kind: str
    version: int = 1
    state: dict[str, Any] = field(default_factory=dict)
    cache: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)


type Migration = Callable[[Stored], Any]


def make_rename_migration(
    type_name: str, state: Mapping[str, str], cache: Mapping[str, str] | None = None
) -> Migration:
    """Return a migration from format 1 that maps each key to an old attribute and drops all others."""

    def migrate(old: Stored) -> Stored:
        def select_attributes(names: Mapping[str, str]) -> dict[str, Any]:
            # An untrained method has only a few of its attributes.
            return {key: old.attributes[name] for key, name in names.items() if name in old.attributes}

        return Stored(
            type_name, 1, old.state | select_attributes(state), old.cache | select_attributes(cache or {})
        )

    return migrate
