"""The nested sections of a config: a dataset, an item of `methods`, the scenario and the report."""

# Pydantic copies a default list for each instance.
# ruff: noqa: RUF012

import itertools
import re
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    PositiveInt,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from oscmfh.data.dataset import Dataset
from oscmfh.data.scenarios import Scenario
from oscmfh.data.validation import validate_dataset
from oscmfh.experiment.config.section import ConfigSection, Distinct, Keyword, parse_list, to_list
from oscmfh.methods.base import Method
from oscmfh.utils.errors import InputError

type DatabaseMode = Literal["learned", "encoded", "same-modality"]


class DataSource(ConfigSection):
    """A registered dataset's `name`, a `path` (file, directory or list of files), or `data` in memory."""

    name: str | None = None
    path: str | list[str] | None = None
    queries: PositiveInt | None = None
    train: PositiveInt | None = None
    keys: dict[str, str] | None = None
    description: str | None = None
    title: str | None = None
    data: Annotated[InstanceOf[Dataset], AfterValidator(validate_dataset)] | None = Field(None, exclude=True)

    @classmethod
    def expand_shorthand(cls, value: object) -> object:
        from oscmfh.io.datasets.registry import list_dataset_names

        if isinstance(value, str) and value.strip().lower() in list_dataset_names():
            return {"name": value.strip().lower()}
        if isinstance(value, Dataset):
            return {"name": value.name or "data", "data": value}
        if isinstance(value, str | PathLike | list):
            value = {"path": value}
        if isinstance(value, Mapping) and isinstance(value.get("path"), PathLike):
            return {**value, "path": fspath(value["path"])}
        return value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not (self.name or self.path):
            raise InputError("specify a dataset name such as wiki, or the `path` of a file")
        if self.data and (self.path or self.queries or self.keys):
            raise InputError("a Dataset has its own arrays and split; remove `path`, `queries` and `keys`")
        return self

    @property
    def paths(self) -> list[str]:
        return to_list(self.path) if self.path else []


class MethodEntry(ConfigSection):
    """An item of `methods`: a method's `name` and parameters, or the `codes` of an external program.

    `cache` says whether stored runs may be reused. The default is true for built-in methods only.
    """

    name: str | type[Method] | None = None
    codes: str | None = None
    keys: dict[str, str] | None = None
    label: str | None = None
    latex_label: str | None = None
    group: str = ""
    database: Annotated[DatabaseMode, Keyword] | None = None
    frozen_codes: bool | None = None
    cache: bool | None = None
    parameters: dict[str, list[Any]] = {}

    @classmethod
    def expand_shorthand(cls, value: object) -> object:
        entry: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"name": value}
        _check_name(entry.get("name"))
        if isinstance(entry.get("codes"), PathLike):
            entry["codes"] = fspath(entry["codes"])
        nested = entry.pop("parameters", None) or {}
        if not isinstance(nested, Mapping):
            raise InputError(f"parameters: expected `name: value` pairs, not {nested!r}")
        inline = {key: entry.pop(key) for key in list(entry) if key not in cls.model_fields}
        if duplicates := inline.keys() & nested.keys():
            raise InputError(f"{min(duplicates)} is given both inside `parameters` and beside it; keep one")
        return entry | {"parameters": {key: to_list(values) for key, values in {**inline, **nested}.items()}}

    @model_validator(mode="after")
    def _check_method_or_codes(self) -> Self:
        if self.codes is None and self.name is None:
            raise InputError("name: this key is missing; add it")
        if self.codes is None and self.keys:
            raise InputError("`keys` names the arrays in the files of `codes`; remove it")
        if self.codes is not None and (self.name or self.parameters):
            extra = "name" if self.name else next(iter(self.parameters))
            raise InputError(f"external codes take a `label`, and no `{extra}`; remove it")
        if self.codes is not None and not self.label:
            raise InputError("label: external codes need one, as their name in tables")
        return self

    @field_validator("latex_label")
    @classmethod
    def _check_latex_label(cls, source: str) -> str:
        """Reject the mistakes that would break the whole table."""
        if not source.isprintable():
            raise InputError(f"{source!r} has a control character; use single quotes, which keep backslashes")
        unescaped = re.sub(r"\\.", "", source)
        if (
            re.search(r"[%&#\\]", unescaped)
            or unescaped.count("$") % 2
            or unescaped.count("{") != unescaped.count("}")
        ):
            raise InputError(f"'{source}' is not valid LaTeX; close every $ and brace, and escape %, & and #")
        return source

    @field_validator("parameters")
    @classmethod
    def _check_serializable(cls, parameters: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Reject values that JSON cannot represent, since cache keys and manifests must identify them."""
        for name, values in parameters.items():
            try:
                to_jsonable_python(values)
            except ValueError:
                raise InputError(
                    f"{name}: expected numbers or strings, but got {values!r:.60}; "
                    "have the class look up other objects by name"
                ) from None
        return parameters

    @field_serializer("name", when_used="json")
    def _serialize_name(self, name: str | type[Method] | None) -> str | None:
        return name.__name__ if isinstance(name, type) else name


def _check_name(name: object) -> None:
    if isinstance(name, Method):
        raise InputError(f"pass the class {type(name).__name__} and its parameters, not an instance of it")
    if isinstance(name, type) and not issubclass(name, Method):
        raise InputError(f"{name.__name__} must be a subclass of oscmfh.methods.base.Method")


def _parse_sweep(value: object) -> list[Any]:
    """Return the values of a scenario key. A list of flat lists, as for `task_classes`, is one value."""
    values = parse_list(value)
    lists = [item for item in values if isinstance(item, list | tuple)]
    return (
        [values]
        if lists and not any(isinstance(each, list | tuple) for each in itertools.chain(*lists))
        else values
    )


def _make_sweep_field(value_type: Any, default: object) -> Any:
    return Annotated[list[Annotated[value_type, Keyword]], BeforeValidator(_parse_sweep), Distinct], [default]


_ScenarioKeys = create_model(
    "ScenarioKeys",
    __base__=ConfigSection,
    **{field.name: _make_sweep_field(field.type, field.default) for field in fields(Scenario)},
)


class ScenarioSweep(_ScenarioKeys):  # type: ignore[misc, valid-type]
    """The `scenario` section. Each field of `Scenario` has a list of values, and every combination is run."""

    @model_validator(mode="after")
    def _check_task_keys(self) -> Self:
        Scenario(tasks=any(self.tasks), task_classes=any(self.task_classes))  # Rejects having both.
        return self

    @property
    def swept_keys(self) -> list[str]:
        """The keys that have several values."""
        return [key for key, values in self if len(values) > 1]

    @property
    def scenarios(self) -> list[Scenario]:
        sweep = dict(self)
        return [
            Scenario(**dict(zip(sweep, values, strict=True))) for values in itertools.product(*sweep.values())
        ]


class ReportConfig(ConfigSection):
    """The `report` section. It affects tables and figures, but not training."""

    ours: str | None = None
    spread: bool = True
    published: bool = True
