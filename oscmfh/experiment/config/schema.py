"""Config: the validated settings of an experiment."""

# Pydantic copies a default list for each instance.
# ruff: noqa: RUF012

from collections.abc import Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from oscmfh.data.preprocessing import ScalingMode
from oscmfh.data.stream_layout import StreamOrder
from oscmfh.experiment.config.section import CommaSeparated, ConfigSection, Distinct, Keyword, parse_list
from oscmfh.experiment.config.sections import (
    DatabaseMode,
    DataSource,
    MethodEntry,
    ReportConfig,
    ScenarioSweep,
)
from oscmfh.methods.base import MAX_BITS, MIN_BITS
from oscmfh.retrieval.evaluation import TieRule
from oscmfh.retrieval.metrics import parse_metrics
from oscmfh.utils.errors import InputError

MAX_RUN_COUNT = 100_000

type Mode = Literal["online", "offline"]
type Bits = Annotated[int, Field(ge=MIN_BITS, le=MAX_BITS)]
type RoundName = Annotated[Literal["last", "all"], Keyword]


@dataclass(frozen=True)
class ConfigOrigin:
    """Where a config was loaded from. It is not serialised.

    Attributes:
        name: The config file's stem.
        location: The prefix of error messages about the config.
        data_directory: The base of relative dataset paths.
        method_directory: The base of relative paths to method files and external codes.
        has_other_data: Whether the dataset differs from the one that the config file specifies.
        subdirectory: For one of several `datasets`, the name of its output subdirectory.
    """

    name: str = "experiment"
    location: str = "config"
    data_directory: Path = Path()
    method_directory: Path = Path()
    has_other_data: bool = False
    subdirectory: str = ""


def _choose_tie_rule(settings: dict[str, Any]) -> TieRule:
    """Default to "expected" if the runner sorts the stream, since "order" would favour the first classes."""
    has_tasks = any(settings["scenario"].tasks + settings["scenario"].task_classes)
    return "expected" if has_tasks or settings["order"] == "by-class" else "order"


class Config(ConfigSection):
    """The settings of an experiment. docs/configs.md describes each key."""

    title: str | None = None
    dataset: DataSource | None = None
    datasets: Annotated[list[DataSource], CommaSeparated, Field(min_length=1)] | None = None
    validation: PositiveInt | None = None
    select: str | None = None
    scenario: ScenarioSweep = ScenarioSweep()
    features: Annotated[ScalingMode, Keyword] = "auto"
    chunk_size: PositiveInt | Annotated[Literal["all"], Keyword] | None = None
    order: Annotated[StreamOrder, Keyword] = "shuffled"
    methods: Annotated[list[MethodEntry], CommaSeparated, Field(min_length=1)] = [MethodEntry(name="oscmfh")]
    bits: Annotated[list[Bits], CommaSeparated, Distinct] = [16, 32, 64, 128]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Distinct] = [0, 1, 2, 3, 4]
    metrics: Annotated[list[str], CommaSeparated] = ["map@100"]
    rounds: RoundName | Annotated[list[PositiveInt], CommaSeparated, Distinct] = "last"
    modes: Annotated[list[Annotated[Mode, Keyword]], CommaSeparated, Distinct] = ["online"]
    database: Annotated[DatabaseMode, Keyword] | None = None
    frozen_codes: bool = False
    ties: Annotated[TieRule, Keyword] = Field(default_factory=_choose_tie_rule)
    timing: bool = False
    threads: PositiveInt = 1
    objective: bool = False
    floors: bool = True
    report: ReportConfig = ReportConfig()

    _origin: ConfigOrigin = PrivateAttr(ConfigOrigin())

    @field_validator("seeds", mode="before")
    @classmethod
    def _parse_seeds(cls, value: object) -> list[Any]:
        if isinstance(value, Sized) and (not isinstance(value, str) or "," in value):
            return parse_list(value)
        count = str(value).strip()
        if not (count.isdecimal() and len(count) < 10 and 1 <= int(count) <= MAX_RUN_COUNT):
            raise InputError(f"specify a count from 1 to {MAX_RUN_COUNT:,} or a list of seeds, not {value!r}")
        return list(range(int(count)))

    @field_validator("metrics")
    @classmethod
    def _normalize_metrics(cls, names: list[str], info: ValidationInfo) -> list[str]:
        max_bits = max(info.data.get("bits", [MIN_BITS]))
        return [metric.name for metric in parse_metrics(names, max_bits)]

    @field_validator("select")
    @classmethod
    def _normalize_selection_metric(cls, name: str) -> str:
        metric, *others = parse_metrics(name)
        if others or metric.curve:
            raise InputError(f"specify one metric to select by, such as map, not {name!r}")
        return metric.name

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if not (self.dataset or self.datasets):
            raise InputError("dataset: this key is missing; add it")
        if self.dataset and self.datasets:
            raise InputError("specify either `dataset` or `datasets`, not both")
        if self.select and "random" in self.scenario.split:
            raise InputError(
                "select: with `split: random`, the rows that choose a setting for one seed are another "
                "seed's test queries; choose without it, then write the chosen setting into the config"
            )
        return self

    @property
    def is_timed(self) -> bool:
        return self.timing or "offline" in self.modes

    @property
    def origin(self) -> ConfigOrigin:
        return self._origin

    @property
    def source(self) -> DataSource:
        """`dataset`, for code that handles a single dataset."""
        if self.dataset is None:
            raise InputError(f"{self.origin.location}: expected one `dataset`, but got several `datasets`")
        return self.dataset

    def with_origin(self, **changes: Any) -> Self:
        """Return a copy with these attributes of `origin` replaced."""
        config = self.model_copy()
        config._origin = replace(self._origin, **changes)
        return config

    def list_scored_rounds(self, chunk_count: int) -> list[int]:
        """Return the rounds to score in a stream of `chunk_count` chunks, in ascending order."""
        if isinstance(self.rounds, str):
            return [chunk_count] if self.rounds == "last" else list(range(1, chunk_count + 1))
        if max(self.rounds) > chunk_count:
            raise InputError(
                f"rounds: the stream has only {chunk_count} chunks, but round {max(self.rounds)} was "
                "requested; request an earlier round, or lower `chunk_size`"
            )
        return sorted(self.rounds)


def validate_config(settings: object) -> Config:
    """Convert `settings` to a Config, or raise an InputError for the first invalid value."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        location = _format_location(first["loc"])
        if first["type"] == "value_error":
            reason = str(first["ctx"]["error"])
        elif first["type"] == "missing":
            reason = "this key is missing; add it"
        else:
            reason = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r}"
        raise InputError(f"{location}: {reason}" if location else reason) from None


def _format_location(location: tuple[int | str, ...]) -> str:
    """Join the keys and item numbers of `location`, omitting pydantic's names for the branches of a union."""
    keys = {*Config.model_fields, *DataSource.model_fields, *MethodEntry.model_fields}
    keys |= {*ScenarioSweep.model_fields, *ReportConfig.model_fields}
    return ": ".join(
        f"item {segment + 1}" if isinstance(segment, int) else segment
        for segment in location
        if isinstance(segment, int) or segment in keys
    )
