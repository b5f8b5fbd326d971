"""Declarations of the state that an object serialises, so that it can be saved without pickle."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar


@dataclass(frozen=True)
class Schema:
    """The serialised form of a class. Files contain these names, never the class or attribute names.

    A subclass inherits the keys of its base classes.

    Args:
        kind: The type name in files. It must be unique among all classes.
        state: A mapping from each saved key to the attribute that holds its value.
        cache: The same for attributes that can be recomputed from the state. If a file's cache is missing
            or stale, loading sets all of them to None.
        version: Increment it, and add a migration, when a released key changes its meaning.
    """

    kind: str
    state: Mapping[str, str] = field(default_factory=dict)
    cache: Mapping[str, str] = field(default_factory=dict)
    version: int = 1


class State:
    """The base class of serialisable objects.

    Attributes may be None, numbers, strings, numpy arrays, CSR arrays, a Generator, other State objects,
    and lists, tuples and dicts of these. A class that sets `saved_as` must declare all attributes there.
    Any other class is saved under its class name and attribute names.
    """

    saved_as: ClassVar[Schema]

    def _serialize_state(self) -> dict[str, Any]:
        """Return the values by saved key. Override these three methods to convert the in-memory form."""
        attributes, names = vars(self), get_schema(type(self)).state
        return {key: attributes[name] for key, name in names.items() if name in attributes}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        """Set the attributes from the values by saved key. `__init__` has not run."""
        names = get_schema(type(self)).state
        vars(self).update({names[key]: value for key, value in saved.items()})

    def _get_derived_attributes(self) -> Iterable[str]:
        """Return the attributes that an override of `_restore_state` sets, which need no key."""
        return ()


def get_schema(cls: type[State]) -> Schema:
    """Return the schema of `cls` with inherited keys. Without `saved_as`, it is `package.Class` version 0."""
    state: dict[str, str] = {}
    cache: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if base_schema := vars(base).get("saved_as"):
            state |= base_schema.state
            cache |= base_schema.cache
    if schema := vars(cls).get("saved_as"):
        return Schema(schema.kind, state, cache, schema.version)
    # A module that was loaded from a `file.py:Class` reference is named `stem@digest`.
    package = re.split("[.@]", cls.__module__)[0]
    return Schema(f"{package}.{cls.__qualname__}", state, cache, version=0)


def get_undeclared_attributes(instance: State) -> dict[str, Any]:
    """Return the attributes that are not in the schema, except cached properties, which are recomputed."""
    cls, schema = type(instance), get_schema(type(instance))
    declared_names = {*schema.state.values(), *schema.cache.values(), *instance._get_derived_attributes()}
    return {
        name: value
        for name, value in vars(instance).items()
        if name not in declared_names and not isinstance(getattr(cls, name, None), cached_property)
    }


def iter_state_classes(root: type[State] = State) -> Iterator[type[State]]:
    """Yield every defined subclass of `root`. Classes with the same bases come in order of definition."""
    for cls in root.__subclasses__():
        yield cls
        yield from iter_state_classes(cls)
