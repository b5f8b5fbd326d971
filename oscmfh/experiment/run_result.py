"""The data that a finished run produces: its codes and its scores."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oscmfh.retrieval.evaluation import TieRule

# The tie rule, the round, the task index (None for all queries so far), the direction and the metric name.
type ScoreKey = tuple[TieRule, int, int | None, str, str]


class RetrievalInputs(NamedTuple):
    """The packed codes and packed labels of the rows that one direction scores."""

    query_codes: np.ndarray
    database_codes: np.ndarray
    query_labels: np.ndarray
    database_labels: np.ndarray

    @property
    def is_empty(self) -> bool:
        return not (len(self.query_codes) and len(self.database_codes))


@dataclass(frozen=True)
class RunResult:
    """The codes of a run, with the labels that are needed to score them.

    Attributes:
        arrays: Packed codes under the names of `name_code_arrays`, the packed true `query_labels` and
            `database_labels` (in stream order), the rows' `query_indices` and `database_indices`,
            `query_tasks` if the stream has tasks, and
            `DIRECTION/query_mask` or `DIRECTION/database_mask` if rows lack that direction's modality.
        task_ends: The round in which each task ends. Empty if the stream has no tasks.
        seconds: The training CPU time of each round of a timed run, or what an external program reported.
        objective: The objective after each iteration of round 1.
        wall_seconds: The wall-clock training time of each round. oscmfh 0.2.0 stored that as `seconds`.
        query_seconds: The CPU time to encode the queries after each round, or NaN if it was not encoded.
    """

    arrays: Mapping[str, np.ndarray]
    class_count: int
    task_ends: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    objective: list[float] = field(default_factory=list)
    wall_seconds: list[float] = field(default_factory=list)
    query_seconds: list[float] = field(default_factory=list)

    @property
    def rounds(self) -> set[int]:
        """The rounds that have codes."""
        paths = (name.split("/") for name in self.arrays)
        return {int(path[0]) for path in paths if path[1:] == ["database"]}

    @property
    def has_incomplete_rows(self) -> bool:
        return any(name.endswith("_mask") for name in self.arrays)

    def get_codes(self, round_: int, direction: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the query codes and the database codes."""
        name = f"{round_}/{direction}/database"
        database = self.arrays[name if name in self.arrays else f"{round_}/database"]
        return self.arrays[f"{round_}/{direction}/queries"], database

    def select_queries(self, round_: int, direction: str, task: int | None = None) -> np.ndarray | slice:
        """Return an index of the queries that have the modality, and belong to `task` or any task so far."""
        mask = self.arrays.get(f"{direction}/query_mask", True)
        if task is not None:
            mask = mask & (self.arrays["query_tasks"] == task)
        elif ends := self.task_ends:
            # A task without training rows ends in the same round as its predecessor.
            current_task = max(bisect_left(ends, round_), bisect_right(ends, round_) - 1)
            mask = mask & (self.arrays["query_tasks"] <= current_task)
        return slice(None) if mask is True else np.flatnonzero(mask)

    def select_items(self, round_: int, direction: str) -> np.ndarray | slice:
        """Return an index of the database rows that have arrived by `round_` and have the modality."""
        arrived = slice(len(self.arrays[f"{round_}/database"]))
        mask = self.arrays.get(f"{direction}/database_mask")
        return arrived if mask is None else np.flatnonzero(mask[arrived])

    def get_retrieval_inputs(self, round_: int, direction: str, task: int | None = None) -> RetrievalInputs:
        """Return the rows of `select_queries` and `select_items`."""
        queries, items = self.select_queries(round_, direction, task), self.select_items(round_, direction)
        query_codes, database_codes = self.get_codes(round_, direction)
        labels = self.arrays["query_labels"][queries], self.arrays["database_labels"][items]
        return RetrievalInputs(query_codes[queries], database_codes[items], *labels)


@dataclass(frozen=True)
class RunScores:
    """The scores of a run. They can always be recomputed from its `RunResult`.

    Attributes:
        means: The mean score over queries.
        query_scores: The score of each query, for the table metrics of the last scored round.
        collapses: Warnings about degenerate codes, by round.
        baselines: Scores by (baseline, direction, metric), in one run per label set. Not stored.
    """

    means: dict[ScoreKey, float] = field(default_factory=dict)
    query_scores: dict[ScoreKey, np.ndarray] = field(default_factory=dict)
    collapses: dict[int, list[str]] = field(default_factory=dict)
    baselines: dict[tuple[str, str, str], float] = field(default_factory=dict)


def name_code_arrays(
    round_: int, codes: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Convert `{direction: (query codes, database codes)}` of one round to entries of `RunResult.arrays`."""
    arrays: dict[str, np.ndarray] = {}
    for direction, (queries, database) in codes.items():
        arrays[f"{round_}/{direction}/queries"] = queries
        # Most methods have one database for both directions, which is stored once.
        if not np.array_equal(arrays.setdefault(f"{round_}/database", database), database):
            arrays[f"{round_}/{direction}/database"] = database
    return arrays
