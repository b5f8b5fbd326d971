"""Conversion between `State` objects and `Stored`, according to their schemas and the migrations."""

import sys
from collections.abc import Callable
from typing import Any

from oscmfh.methods.state import State, get_schema, get_undeclared_attributes, iter_state_classes
from oscmfh.persistence.migrations import MIGRATIONS
from oscmfh.persistence.stored import Stored
from oscmfh.utils.errors import InputError


class Serializer:
    """Converts `State` objects to `Stored`. References to one object yield the same `Stored`."""

    def __init__(self) -> None:
        # Holding the object prevents its id from being reused.
        self._results_by_id: dict[int, tuple[State, Stored]] = {}

    def serialize(self, value: object) -> Any:
        """Return `value` with every nested `State` replaced by a `Stored`."""
        if not isinstance(value, State):
            return _map_container(self.serialize, value)
        if id(value) not in self._results_by_id:
            self._results_by_id[id(value)] = value, self._serialize_object(value)
        return self._results_by_id[id(value)][1]

    def _serialize_object(self, instance: State) -> Stored:
        schema, attributes = get_schema(type(instance)), get_undeclared_attributes(instance)
        if schema.version and attributes:
            raise TypeError(f"{type(instance).__name__}.saved_as does not declare {', '.join(attributes)}")
        cache = {key: vars(instance).get(name) for key, name in schema.cache.items()}
        return Stored(
            schema.kind, schema.version, *self.serialize([instance._serialize_state(), cache, attributes])
        )


class Deserializer:
    """Converts `Stored` to instances of classes that are already defined. It imports nothing.

    Args:
        preferred_classes: Classes by type name, for names that match several defined classes or none.
    """

    def __init__(self, preferred_classes: dict[str, type[State]]) -> None:
        self._preferred_classes = preferred_classes
        self._classes_by_name: dict[str, list[type[State]]] = {}
        for cls in iter_state_classes():
            self._classes_by_name.setdefault(get_schema(cls).kind, []).append(cls)
        self._instances: dict[Stored, object] = {}

    def deserialize(self, value: object) -> Any:
        """Return `value` with every nested `Stored` migrated and replaced by an instance."""
        if not isinstance(value, Stored):
            return _map_container(self.deserialize, value)
        if value not in self._instances:
            self._instances[value] = self._deserialize_object(value)
        return self._instances[value]

    def _deserialize_object(self, stored: Stored) -> object:
        cls = self._find_class(stored.kind)
        if cls is None or get_schema(cls).version != stored.version:
            if migrate := MIGRATIONS.get((stored.kind, stored.version)):
                return self.deserialize(migrate(stored))
            raise _make_unsupported_type_error(stored, cls)
        instance = object.__new__(cls)
        instance._restore_state(self.deserialize(stored.state))
        vars(instance).update(self._deserialize_cache(stored, cls))
        vars(instance).update(self.deserialize(stored.attributes))
        return instance

    def _deserialize_cache(self, stored: Stored, cls: type[State]) -> dict[str, Any]:
        """Return the cached values by attribute. They are interdependent, so one stale value clears all."""
        names = get_schema(cls).cache
        try:
            return {name: self.deserialize(stored.cache[key]) for key, name in names.items()}
        except InputError, KeyError:
            return dict.fromkeys(names.values())

    def _find_class(self, type_name: str) -> type[State] | None:
        if type_name in self._preferred_classes:
            return self._preferred_classes[type_name]
        classes = self._classes_by_name.get(type_name, [])
        sources = {getattr(sys.modules.get(cls.__module__), "__file__", cls.__module__) for cls in classes}
        if len(sources) > 1:
            raise InputError(
                f"several classes are saved as {type_name}; select one with load_method(path, cls)"
            )
        return classes[-1] if classes else None


def _map_container(convert: Callable[[object], object], value: object) -> object:
    """Apply `convert` to each element of a list, tuple or dict. Return any other value unchanged."""
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item) for item in value]
    if isinstance(value, tuple):
        return tuple(convert(item) for item in value)
    return value


def _make_unsupported_type_error(stored: Stored, cls: type[State] | None) -> InputError:
    if cls is None:
        return InputError(
            f"the file contains the type {stored.kind}, which is not defined; for a user-defined class, "
            "import it or call load_method(path, cls), and otherwise upgrade oscmfh"
        )
    return InputError(
        f"the file contains version {stored.version} of {stored.kind}, but the installed class reads version "
        f"{get_schema(cls).version}; load it with the code that wrote it, or with a newer version"
    )
