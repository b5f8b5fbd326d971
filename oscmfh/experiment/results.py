"""`load_results`: assembling the runs of an output directory into a ResultSet. It never writes."""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from oscmfh.experiment.result_set import FRAME_COLUMNS, ResultSet, ResultSource
from oscmfh.experiment.run_result import RunResult, RunScores
from oscmfh.experiment.specs import Cell, format_settings
from oscmfh.experiment.storage.manifest import Manifest, open_store

MISSING_RESULT_REASON = "its stored result is missing or damaged; run the config again"

type _Rows = dict[str, list[tuple[object, ...]]]


def load_results(directory: Path, manifest: Manifest, scores: Mapping[Cell, RunScores]) -> ResultSet:
    """Combine `scores` with the stored times and objectives. A cell without scores is listed as a failure."""
    sources = [ResultSource(directory, manifest, scenario) for scenario in manifest.config.scenario.scenarios]
    return ResultSet.concat(_load_source(source, scores) for source in sources)


def _load_source(source: ResultSource, scores: Mapping[Cell, RunScores]) -> ResultSet:
    manifest, last_round = source.manifest, source.rounds[-1]
    store = open_store(source.directory, manifest)
    row_indices = {spec.label: index for index, spec in enumerate(manifest.rows)}
    cells = [cell for cell in manifest.cells if cell.scenario == source.scenario]
    rows: _Rows = {name: [] for name in FRAME_COLUMNS}
    for cell in sorted(cells, key=lambda cell: (row_indices[cell.label], cell.mode != "online", cell.bits)):
        if cell in scores and (result := store.load_result(cell.key)):
            run_rows = _tabulate_run(result, scores[cell], last_round)
            rows["baselines"] += [(*key, value) for key, value in scores[cell].baselines.items()]
        else:
            run_rows = {"failures": [(manifest.failures.get(cell.key, MISSING_RESULT_REASON),)]}
        for name, new_rows in run_rows.items():
            rows[name] += [(cell.label, cell.mode, cell.bits, cell.seed, *row) for row in new_rows]
    rows["choices"] = [
        (each.label, each.bits, format_settings(each.setting), each.value, each.collapsed, each.chosen)
        for each in manifest.choices
        if each.scenario == source.scenario
    ]
    frames = {name: pd.DataFrame(rows[name], columns=FRAME_COLUMNS[name]) for name in rows if rows[name]}
    if "choices" in frames:
        frames["choices"] = frames["choices"].astype({"value": float})
    if "baselines" in frames:  # The mean over seeds.
        frames["baselines"] = (
            frames["baselines"]
            .groupby(["baseline", "direction", "metric"], as_index=False, sort=False)
            .mean()
        )
    return ResultSet.from_source(source, frames)


def _tabulate_run(result: RunResult, scores: RunScores, last_round: int) -> _Rows:
    """Return the rows that one run adds to each frame, without the columns that identify the run."""

    @cache
    def count_queries(round_: int, direction: str, task: int | None) -> float:
        selection = result.select_queries(round_, direction, task)
        return len(selection) if isinstance(selection, np.ndarray) else math.nan

    times = itertools.zip_longest(
        result.seconds, result.wall_seconds, result.query_seconds, fillvalue=math.nan
    )
    means = [
        (round_, task, direction, metric, value, count_queries(round_, direction, task))
        for (_, round_, task, direction, metric), value in scores.means.items()
    ]
    return {
        "scores": [(round_, *score) for round_, task, *score in means if task is None],
        "task_scores": [
            (finished_task + 1, task + 1, *score)
            for finished_task, end in enumerate(result.task_ends)
            for round_, task, *score in means
            if round_ == end and task is not None and task <= finished_task
        ],
        "query_scores": [
            (direction, metric, values) for (*_, direction, metric), values in scores.query_scores.items()
        ],
        "times": [(round_, *seconds) for round_, seconds in enumerate(times, 1) if round_ <= last_round],
        "objectives": list(enumerate(result.objective, 1)),
        "collapses": [(note,) for note in scores.collapses[last_round]],
    }
