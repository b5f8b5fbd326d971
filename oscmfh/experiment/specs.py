"""The value types that describe an experiment: its methods, streams, runs and table cells.

The manifest serialises `MethodSpec`, `Cell` and `Choice` under their field names, which must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from oscmfh.data.preprocessing import ScalingMode
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream_layout import StreamOrder
from oscmfh.experiment.config.schema import Mode
from oscmfh.experiment.config.sections import DatabaseMode, MethodEntry
from oscmfh.methods.base import Method
from oscmfh.retrieval.evaluation import TieRule
from oscmfh.retrieval.metrics import Metric

# The `basis` of a method whose codes come from an external program.
EXTERNAL_BASIS = "OUTSIDE"

# The metrics to compute, by tie rule and round. A round with no metrics is encoded but not scored.
type ScoreRequests = dict[tuple[TieRule, int], list[Metric]]


@dataclass(frozen=True)
class MethodSpec:
    """One row of the tables: a method with fixed parameters, or the codes of an external program.

    Attributes:
        label: The name in CSV files.
        title: The name in tables.
        family: The title without the swept values.
        name: The registered name of the method or variant, or the class name of a user-defined method.
        changed: The parameters that differ from the method's defaults.
        swept: This row's values of the parameters that the config sweeps.
        tuned: The parameters that `select` chooses for each code length.
        codes: The path pattern of an external program's files.
        is_users: Whether the method is user-defined rather than built in.
        frozen_codes: Whether a database row keeps the code from the round in which it arrived.
        refreshes_codes: Whether the method recomputes the learned codes of earlier rows. None if unknown.
        input_scale: The RMS radius that the method's defaults assume, if `features: auto` provides it.
        latex_label: The name that starts `title`, and the LaTeX source that replaces it.
        mode: The training mode, where a `ResultSet` lists the spec once per mode.
        entry: The item of `methods` that the spec was expanded from.
        method: The first argument of `make_method`, or None for external codes.
        candidates: The values of the `tuned` parameters among which `select` chooses.
    """

    label: str
    title: str
    family: str
    name: str
    changed: dict[str, Any]
    swept: dict[str, Any]
    database: DatabaseMode
    group: str
    basis: str
    tuned: list[str] = field(default_factory=list)
    codes: str | None = None
    is_users: bool = False
    frozen_codes: bool = False
    refreshes_codes: bool | None = None
    input_scale: float | None = None
    latex_label: tuple[str, str] | None = None
    mode: Annotated[Mode, Field(exclude=True)] = "online"
    entry: Annotated[MethodEntry, Field(exclude=True)] = field(
        default_factory=MethodEntry.model_construct, compare=False
    )
    method: Annotated[str | type[Method] | None, Field(exclude=True)] = field(default=None, compare=False)
    candidates: Annotated[list[dict[str, Any]], Field(exclude=True)] = field(
        default_factory=list, compare=False
    )


class StreamSpec(NamedTuple):
    """The arguments of `DataStream` after the dataset. Runs with equal specs receive the same chunks."""

    chunk_size: int
    seed: int
    order: StreamOrder
    scenario: Scenario
    features: ScalingMode
    input_scale: float | None = None


@dataclass(frozen=True)
class RunSpec:
    """One method trained on one stream.

    Attributes:
        parameters: The keyword arguments of `method`, including `bits` and `seed`.
        is_cacheable: Whether a stored result may be reused without `--resume`.
        score_requests: The scores that the experiments need. Unlike the settings, they do not affect codes.
    """

    method: type[Method]
    parameters: dict[str, Any]
    stream: StreamSpec
    mode: Mode
    database: DatabaseMode
    frozen_codes: bool
    is_timed: bool
    threads: int
    is_user_defined: bool
    is_cacheable: bool
    score_requests: ScoreRequests

    @property
    def rounds(self) -> set[int]:
        """The rounds whose codes are requested."""
        return {round_ for _, round_ in self.score_requests}

    @property
    def model_key(self) -> str | None:
        """A key under which runs that differ only in their database codes share one model, if they may.

        Only built-in batch methods may: their `learn` just stores the rows, so a failure corrupts no state.
        """
        if self.method.is_online or self.is_user_defined:
            return None
        return repr((self.parameters, self.mode))

    def make_method(self) -> Method:
        return self.method(**self.parameters)

    def merge(self, other: RunSpec) -> Self:
        """Combine two specs that have the same cache key into one that satisfies both."""
        requests = dict(self.score_requests)
        for key, metrics in other.score_requests.items():
            requests[key] = list(dict.fromkeys([*requests.get(key, []), *metrics]))
        return replace(self, score_requests=requests, is_cacheable=self.is_cacheable and other.is_cacheable)


@dataclass(frozen=True)
class Cell:
    """One seed of a table cell, with the cache key of its run. Several cells may share a run."""

    label: str
    mode: Mode
    bits: int
    seed: int
    key: str
    scenario: Scenario = field(default_factory=Scenario)

    def __str__(self) -> str:
        mode = " offline" if self.mode == "offline" else ""
        scenario = "" if self.scenario.is_default else f", {self.scenario}"
        return f"{self.label}{mode}, {self.bits} bits, seed {self.seed}{scenario}"


@dataclass(frozen=True)
class Choice:
    """A candidate that `select` evaluated. `value` is its mean validation score, or None if a run failed."""

    label: str
    scenario: Scenario
    bits: int
    setting: dict[str, Any]
    value: float | None
    collapsed: bool
    chosen: bool = False


def format_settings(settings: Mapping[str, object]) -> str:
    """Format parameters as in "gamma=0.1 specific=false"."""
    return " ".join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}".removesuffix(".0")
        for name, value in settings.items()
    )
