"""Method lookup by name: built-in methods, `oscmfh.methods` entry points, and `file.py:Class`."""

import dataclasses
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from oscmfh.methods.base import Method
from oscmfh.methods.builtin import BUILT_IN, VARIANTS, Variant
from oscmfh.methods.from_file import is_file_reference, load_class_from_file, validate_method_class
from oscmfh.methods.parameters import get_public_name
from oscmfh.utils.errors import InputError, make_unknown_name_error

ENTRY_POINT_GROUP = "oscmfh.methods"


def list_method_names() -> list[str]:
    """Return every method name that a config accepts, including variants."""
    return list(dict.fromkeys([*BUILT_IN, *VARIANTS, *_find_plugins()]))


def find_variant(name: str) -> Variant:
    """Resolve `name` to a method and its preset parameters. Only `file.py:Class` is case-sensitive."""
    if is_file_reference(str(name)):
        return Variant(name, name, load_method_class(name).about.title)
    key = str(name).strip().lower().replace("_", "-")
    return VARIANTS.get(key) or Variant(key, key, load_method_class(key).about.title)


def load_method_class(name: str) -> type[Method]:
    """Import and return the class of the method `name`. A `file.py:Class` reference executes that file."""
    if is_file_reference(name):
        return load_class_from_file(name)
    if name in BUILT_IN:
        cls = EntryPoint(name, f"oscmfh.methods.{BUILT_IN[name]}", ENTRY_POINT_GROUP).load()
    elif name in _find_plugins():
        try:
            cls = _find_plugins()[name].load()
        except Exception as error:
            raise InputError(
                f"the package that provides method {name!r} failed to load: {error!r}"
            ) from error
    else:
        raise make_unknown_name_error("method", name, list_method_names())
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise InputError(f"the entry point {name!r} must name a subclass of oscmfh.methods.base.Method")
    return cls


def is_installed(name: str | None) -> bool:
    """Return whether `name` is a built-in method or an entry point, and so not a file reference."""
    return name in BUILT_IN or name in _find_plugins()


def find_installed_name(cls: type[Method]) -> str | None:
    """Return the built-in or entry point name of `cls`, or None if it has neither."""
    for name, reference in BUILT_IN.items():
        if f"oscmfh.methods.{reference}" == f"{cls.__module__}:{cls.__name__}":
            return name
    for name, entry_point in _find_plugins().items():
        if entry_point.attr == cls.__name__ and load_method_class(name) is cls:
            return name
    return None


def get_registered_name(method: Method) -> str:
    """Return the method's name in configs if it is installed, and otherwise its class name."""
    return find_installed_name(type(method)) or type(method).__name__


def make_method(name: str | type[Method], /, **parameters: object) -> Method:
    """Create an untrained method, with any of the parameters that `oscmfh methods` lists.

    Args:
        name: A name that `oscmfh methods` lists (case-insensitive); "file.py:Class", which executes that
            file; or a subclass of `Method`.
        **parameters: `bits`, `seed` and method-specific parameters. `lambda` may be written `lambda_`.

    >>> make_method("OSCMFH-U", bits=16).update_old
    False
    """
    if isinstance(name, type):
        cls = validate_method_class(name)
        variant = Variant(cls.__name__, cls.__name__, cls.about.title)
    else:
        variant = find_variant(name)
        cls = load_method_class(variant.method)
    field_names = {get_public_name(field.name).lower(): field.name for field in dataclasses.fields(cls)}
    arguments = dict(variant.parameters)
    for key, value in parameters.items():
        if (normalized_key := get_public_name(key).lower().replace("-", "_")) not in field_names:
            raise make_unknown_name_error(f"{variant.title} parameter", key, field_names)
        arguments[field_names[normalized_key]] = value
    return cls(**arguments)


@cache
def _find_plugins() -> dict[str, EntryPoint]:
    return {entry.name.lower().replace("_", "-"): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
