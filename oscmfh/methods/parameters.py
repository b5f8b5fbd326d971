"""Method parameters: dataclass fields with a type, bounds and a description."""

import dataclasses
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from oscmfh.utils.errors import InputError


def parameter[Value](default: Value, doc: str, **bounds: float) -> Value:
    """Declare a parameter of a method. Arguments are validated against its annotation and its bounds.

    Args:
        default: The default value.
        doc: A short description, shown by `oscmfh methods`.
        **bounds: Any of `gt`, `ge`, `lt` and `le`: greater than, at least, less than, at most.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "bounds": bounds})


def get_public_name(field_name: str) -> str:
    """Return a parameter's name in configs: `lambda` for the field `lambda_`."""
    return field_name.removesuffix("_")


def validate_parameter(cls: type, field_name: str, value: object) -> object:
    """Return `value` converted to the field's type, or raise an InputError if it is invalid."""
    try:
        converted = _build_validators(cls)[field_name].validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise InputError(f"{get_public_name(field_name)} {reason}, not {value!r}") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise InputError(f"{get_public_name(field_name)} should be a number, not {value!r}")
    return converted


@cache
def _build_validators(cls: type) -> dict[str, TypeAdapter[object]]:
    annotate: Any = Annotated
    field_types, config = get_type_hints(cls), ConfigDict(allow_inf_nan=False)
    return {
        field.name: TypeAdapter(
            annotate[field_types[field.name], Field(**field.metadata.get("bounds", {}))], config=config
        )
        for field in dataclasses.fields(cls)
    }
