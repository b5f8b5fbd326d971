"""The base class and the field validators that all config sections share."""

from collections.abc import Mapping
from typing import Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from oscmfh.utils.errors import InputError, make_unknown_name_error


def to_list(value: object) -> list[Any]:
    """Return the items of a list, tuple, range or array, or a list that contains a scalar `value`."""
    value = _to_builtin(value)
    return [_to_builtin(item) for item in value] if isinstance(value, list | tuple | range) else [value]


def parse_list(value: object) -> list[Any]:
    """Like `to_list`, but split a string at its commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return to_list(value)


def _to_builtin(value: object) -> object:
    """Convert a numpy array or scalar to a JSON-serialisable Python value."""
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_keyword(value: object) -> object:
    return value.strip().lower().replace("_", "-").replace(" ", "-") if isinstance(value, str) else value


def _deduplicate[Item](values: list[Item]) -> list[Item]:
    if not values:
        raise InputError("the list is empty; specify at least one value")
    return list(dict.fromkeys(values))


Keyword = BeforeValidator(_normalize_keyword)
CommaSeparated = BeforeValidator(parse_list)
Distinct = AfterValidator(_deduplicate)


class ConfigSection(BaseModel):
    """A mapping in a config. An unknown key is an error, and a key with a null value takes its default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: object) -> dict[str, object]:
        settings = cls.expand_shorthand(value)
        if not isinstance(settings, Mapping):
            raise InputError(f"expected a mapping of `key: value` lines, but got {settings!r:.60}")
        for key in settings:
            if key not in cls.model_fields:
                raise make_unknown_name_error("key", key, cls.model_fields)
        return {key: setting for key, setting in settings.items() if setting is not None}

    @classmethod
    def expand_shorthand(cls, value: object) -> object:
        """Convert a short form, such as a bare name, to the equivalent mapping."""
        return value
