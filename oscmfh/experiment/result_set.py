"""ResultSet: the results of one or more output directories, as long-format data frames."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from oscmfh.data.scenarios import Scenario
from oscmfh.experiment.config.schema import Config, Mode
from oscmfh.experiment.specs import MethodSpec
from oscmfh.experiment.storage.manifest import DatasetMetadata, Manifest
from oscmfh.retrieval.metrics import Metric, parse_metrics
from oscmfh.utils.errors import InputError

_RUN_COLUMNS = ["method", "mode", "bits", "seed"]
FRAME_COLUMNS = {
    "scores": [*_RUN_COLUMNS, "round", "direction", "metric", "value", "queries"],
    "task_scores": [*_RUN_COLUMNS, "after", "task", "direction", "metric", "value", "queries"],
    "query_scores": [*_RUN_COLUMNS, "direction", "metric", "value"],
    "times": [*_RUN_COLUMNS, "round", "seconds", "wall_seconds", "query_seconds"],
    "objectives": [*_RUN_COLUMNS, "iteration", "value"],
    "collapses": [*_RUN_COLUMNS, "note"],
    "failures": [*_RUN_COLUMNS, "reason"],
    "choices": ["method", "bits", "setting", "value", "collapsed", "chosen"],
    "baselines": ["baseline", "direction", "metric", "value"],
}

type _SourcesByCell = dict[tuple[int, int, int], list[ResultSource]]


@dataclass(frozen=True, eq=False)
class ResultSource:
    """The provenance of rows of a `ResultSet`: one scenario of one output directory."""

    directory: Path
    manifest: Manifest
    scenario: Scenario

    @property
    def config(self) -> Config:
        return self.manifest.config

    @property
    def data(self) -> DatasetMetadata:
        return self.manifest.data

    @property
    def chunk_count(self) -> int:
        return self.scenario.count_chunks(self.data.train, self.data.chunk_size)

    @property
    def rounds(self) -> list[int]:
        """The scored rounds, in ascending order."""
        return self.config.list_scored_rounds(self.chunk_count)

    @cached_property
    def metrics(self) -> list[Metric]:
        return parse_metrics(self.config.metrics)


class ResultSet:
    """Results whose protocols agree, so that they can share a table.

    Each frame has the columns that `FRAME_COLUMNS` lists, and the indices `source` and `condition`. Frames
    with one or more rows per run also have the index `series`.

    Args:
        sources: The provenance of the rows.
        frames: Data frames by name, each with a `source` column that indexes `sources`. The default is empty.

    Attributes:
        conditions: The sources grouped by dataset and scenario. A group has several sources if several
            directories hold different methods on the same data.
        series: One spec per method and mode: a row of a table, or a curve of a figure.
        source_by_cell: The source of each table cell, by (condition, series, bits).
        scores: The mean score over queries, by round. Under tasks, `queries` is their count.
        task_scores: The score of each task's queries after each task. Both count from 1.
        query_scores: An array of per-query scores in the last scored round. Loaded only for `report.ours`.
        times: Strictly timed rounds, and the times that an external program reported. Each source keeps
            its own, even for a cell that another source provides.
        objectives: The objective by iteration of round 1.
        collapses: Warnings about degenerate codes in the last scored round.
        failures: The runs that have no scores.
        choices: The candidate settings that `select` evaluated.
        baselines: The scores of the query-independent rankings (`floors` in a config). `direction` is
            empty if both directions score the same rows.

    Raises:
        InputError: If the protocols of two sources differ, or if one label denotes two methods.
    """

    def __init__(self, sources: Sequence[ResultSource], frames: Mapping[str, pd.DataFrame]) -> None:
        self.sources = list(sources)
        self.config = sources[0].config
        self.frames = {
            name: frames[name] if name in frames else pd.DataFrame(columns=[*columns, "source"])
            for name, columns in FRAME_COLUMNS.items()
        }
        for first, second in itertools.combinations(sources, 2):
            _check_same_protocol(first, second)
            _check_consistent_labels(first, second)
        groups: dict[tuple[str, Scenario], list[ResultSource]] = {}
        for source in sources:
            groups.setdefault((source.data.name, source.scenario), []).append(source)
        self.conditions = list(groups.values())
        self.series, sources_by_cell = self._index_cells()
        self.source_by_cell = {cell: sources[0] for cell, sources in sources_by_cell.items()}

        cell_indices = self._tabulate_cells(sources_by_cell)
        first_indices = cell_indices.drop_duplicates(["condition", "series", "bits"])
        indexed = {name: _join_indices(frame, first_indices) for name, frame in self.frames.items()}
        self.scores = indexed["scores"]
        self.task_scores = indexed["task_scores"]
        self.query_scores = indexed["query_scores"]
        self.times = _join_indices(self.frames["times"], cell_indices)
        self.objectives = indexed["objectives"]
        self.collapses = indexed["collapses"]
        self.failures = indexed["failures"]
        self.choices = indexed["choices"]
        self.baselines = indexed["baselines"]

    @classmethod
    def from_source(cls, source: ResultSource, frames: Mapping[str, pd.DataFrame]) -> Self:
        """Create the result set of one source. `frames` need no `source` column."""
        return cls([source], {name: frame.assign(source=0) for name, frame in frames.items() if len(frame)})

    @classmethod
    def concat(cls, result_sets: Iterable[ResultSet]) -> Self:
        """Combine result sets, in order."""
        sources: list[ResultSource] = []
        frames: dict[str, list[pd.DataFrame]] = {}
        for results in result_sets:
            for name, frame in results.frames.items():
                if len(frame):
                    frames.setdefault(name, []).append(frame.assign(source=frame["source"] + len(sources)))
            sources += results.sources
        return cls(sources, {name: pd.concat(group, ignore_index=True) for name, group in frames.items()})

    def split(self) -> list[Self]:
        """Return one result set per source."""
        return [
            self.from_source(
                source, {name: frame[frame["source"] == index] for name, frame in self.frames.items()}
            )
            for index, source in enumerate(self.sources)
        ]

    @cached_property
    def final_scores(self) -> pd.DataFrame:
        """The rows of `scores` from the last scored round."""
        last_rounds = {index: sources[0].rounds[-1] for index, sources in enumerate(self.conditions)}
        return self.scores[self.scores["round"] == self.scores["condition"].map(last_rounds)]

    @cached_property
    def metrics(self) -> list[Metric]:
        return list(dict.fromkeys(metric for source in self.sources for metric in source.metrics))

    @property
    def table_metrics(self) -> list[Metric]:
        """The metrics that are not points of a curve."""
        return [metric for metric in self.metrics if metric.curve is None]

    @property
    def columns(self) -> list[tuple[int, int]]:
        """The (condition, bits) of each column of a score table."""
        return sorted({(condition, bits) for condition, _, bits in self.source_by_cell})

    def _index_cells(self) -> tuple[list[MethodSpec], _SourcesByCell]:
        """Return the distinct series, and the sources of each (condition, series, bits)."""
        series: list[MethodSpec] = []
        series_indices: dict[tuple[str, str, bool, Mode], int] = {}
        sources_by_cell: _SourcesByCell = defaultdict(list)
        for condition, sources in enumerate(self.conditions):
            for source, spec in _iter_series(sources):
                key = (spec.label, spec.database, spec.frozen_codes, spec.mode)
                index = series_indices.setdefault(key, len(series))
                if index == len(series):
                    series.append(spec)
                for bits in source.config.bits:
                    sources_by_cell[condition, index, bits].append(source)
                    first = sources_by_cell[condition, index, bits][0]
                    if first is not source and self._identify_runs(first, spec, bits) != self._identify_runs(
                        source, spec, bits
                    ):
                        raise InputError(
                            f"{first.directory} and {source.directory} each have a {spec.label!r} on "
                            f"{source.data.name}, from different settings or code; change the `label` of one"
                        )
        return series, sources_by_cell

    def _identify_runs(self, source: ResultSource, spec: MethodSpec, bits: int) -> set[object]:
        """Return the cache keys of a table cell. User-defined runs are identified by their scores too."""
        expected = (spec.label, spec.mode, bits, source.scenario)
        cells = source.manifest.cells
        identity: set[object] = {
            cell.key.partition("-")[0]  # Without the suffix of `compute_timed_keys`.
            for cell in cells
            if (cell.label, cell.mode, cell.bits, cell.scenario) == expected
        }
        if spec.is_users:
            scores = self.frames["scores"]
            row = [self.sources.index(source), spec.label, spec.mode, bits, source.rounds[-1]]
            identity.update(
                scores["value"][scores[["source", "method", "mode", "bits", "round"]].eq(row).all(axis=1)]
            )
        return identity

    def _tabulate_cells(self, sources_by_cell: _SourcesByCell) -> pd.DataFrame:
        rows = [
            (
                self.sources.index(source),
                self.series[series].label,
                self.series[series].mode,
                bits,
                condition,
                series,
            )
            for (condition, series, bits), sources in sources_by_cell.items()
            for source in sources
        ]
        return pd.DataFrame(rows, columns=["source", "method", "mode", "bits", "condition", "series"])


def _join_indices(frame: pd.DataFrame, cell_indices: pd.DataFrame) -> pd.DataFrame:
    """Add the index columns. The join drops the rows of cells that another source already provides."""
    keys = [key for key in ("source", "method", "mode", "bits") if key in frame]
    indices = ["condition", "series"] if "mode" in keys else ["condition"]
    if frame.empty:
        return frame.assign(**dict.fromkeys(indices, 0))
    return frame.merge(cell_indices[[*keys, *indices]].drop_duplicates(), on=keys)


def _iter_series(sources: Iterable[ResultSource]) -> Iterator[tuple[ResultSource, MethodSpec]]:
    for source in sources:
        for spec in source.manifest.rows:
            # External codes have no offline mode.
            for mode in [spec.mode] if spec.codes else source.config.modes:
                yield source, replace(spec, mode=mode)


def _check_same_protocol(first: ResultSource, second: ResultSource) -> None:
    is_same_dataset = first.data.name == second.data.name
    are_both_timed = first.config.is_timed and second.config.is_timed
    protocol, other = (_describe_protocol(each, is_same_dataset, are_both_timed) for each in (first, second))
    for setting, value in protocol.items():
        if value != other[setting]:
            raise InputError(
                f"{first.directory} and {second.directory} differ in {setting} ({value} against "
                f"{other[setting]}), so they cannot share a table; report them separately, or run one again "
                "to match the other"
            )


def _check_consistent_labels(first: ResultSource, second: ResultSource) -> None:
    """Require that a label denotes one method everywhere, and one setting of it on each dataset."""
    is_same_dataset = first.data.name == second.data.name
    specs = {spec.label: spec for spec in first.manifest.rows}
    for spec in second.manifest.rows:
        other = specs.get(spec.label, spec)
        if spec.name != other.name or (is_same_dataset and spec.changed != other.changed):
            raise InputError(
                f"{first.directory} and {second.directory} each have a {spec.label!r}, but not the same "
                "method with the same settings; change the `label` of one"
            )


def _describe_protocol(
    source: ResultSource, include_dataset: bool, include_timing: bool
) -> dict[str, object]:
    """Return the settings that must be equal between sources, by their names in error messages."""
    config, data, last_round = source.config, source.data, source.rounds[-1]
    protocol: dict[str, object] = {
        "`ties`": config.ties,
        "`order`": config.order,
        "`database`": config.database or "learned",
        "`frozen_codes`": config.frozen_codes,
        # `auto` leaves in-range features unchanged, and the table notes state any exception.
        "`features`": "as-is" if config.features == "auto" else config.features,
        "`seeds`": sorted(config.seeds),
        "the queries": "validation rows" if config.validation and not config.select else "test queries",
        "the last round scored": last_round if last_round < source.chunk_count else "the stream's end",
    }
    if include_dataset:
        protocol |= {
            "the data's content": data.hash[:8],
            "`chunk_size`": data.chunk_size,
            "the features' scaling": data.scaling or "none",
        }
        if include_timing:
            protocol |= {"`threads`": source.manifest.threads, "the machine": source.manifest.hardware}
    return protocol
