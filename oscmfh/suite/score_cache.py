"""The scores of a job, saved beside its page.

Git tracks this file but not the run store, so that a clone can render every page without data or training.
"""

import gzip
import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from oscmfh.data.scenarios import Scenario
from oscmfh.experiment.result_set import FRAME_COLUMNS, ResultSet, ResultSource
from oscmfh.experiment.storage.manifest import Manifest
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write

SCORES_FILE_NAME = ".scores.json.gz"
# Failures have their own key. Per-query scores are too large, so only their tests are saved.
_SAVED_FRAMES = [name for name in FRAME_COLUMNS if name not in ("failures", "query_scores")]
_COMPARISON_KEYS = ["source", "method", "mode", "bits"]


@dataclass(frozen=True)
class SavedScores:
    """The results of a job, and the output of `compute_pairwise_comparisons` for them."""

    results: ResultSet
    comparisons: pd.DataFrame


def save_scores(directory: Path, scores: SavedScores) -> None:
    results = scores.results
    comparisons = scores.comparisons.merge(_list_cells(results)).drop(columns=["condition", "series"])
    content = {
        "manifest": results.sources[0].manifest.model_dump(mode="json"),
        "scenarios": [_serialize_scenario(scenario_results) for scenario_results in results.split()],
        "comparisons": comparisons.to_dict("list"),
    }
    with atomic_write(directory / SCORES_FILE_NAME) as temporary_path:
        temporary_path.write_bytes(gzip.compress(json.dumps(content).encode(), mtime=0))


def load_scores(directory: Path) -> SavedScores | None:
    """Return the scores that `save_scores` wrote to `directory`, or None if there is no file."""
    path = directory / SCORES_FILE_NAME
    if not path.exists():
        return None
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
        manifest = Manifest.model_validate(content["manifest"])
        results = ResultSet.concat(
            _deserialize_scenario(directory, manifest, scenario) for scenario in content["scenarios"]
        )
        comparisons = pd.DataFrame(content.get("comparisons"))
        return SavedScores(
            results, comparisons.merge(_list_cells(results)) if len(comparisons) else comparisons
        )
    except gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError, IndexError:
        raise InputError(f"{path}: the file is damaged; restore it, or run that dataset again") from None


def _list_cells(results: ResultSet) -> pd.DataFrame:
    """Map the indices of each table cell to its labels, which do not depend on the order of the series."""
    return results.scores[[*_COMPARISON_KEYS, "condition", "series"]].drop_duplicates()


def _serialize_scenario(results: ResultSet) -> dict[str, Any]:
    [source] = results.sources
    cell_indices = {
        (cell.label, cell.mode, cell.bits, cell.seed): index
        for index, cell in enumerate(source.manifest.cells)
        if cell.scenario == source.scenario
    }
    return {
        "scenario": asdict(source.scenario),
        "failures": [
            [cell_indices[row.method, row.mode, row.bits, row.seed], row.reason]
            for row in results.failures.itertuples()
        ],
        "frames": {
            name: results.frames[name].drop(columns="source").to_dict("list") for name in _SAVED_FRAMES
        },
    }


def _deserialize_scenario(directory: Path, manifest: Manifest, content: dict[str, Any]) -> ResultSet:
    failures = [(manifest.cells[index], reason) for index, reason in content["failures"]]
    rows: dict[str, list[tuple[object, ...]]] = {
        "failures": [(cell.label, cell.mode, cell.bits, cell.seed, reason) for cell, reason in failures],
    }
    if "facts" in content:  # The baselines as oscmfh 0.1.0 and 0.2.0 saved them.
        floors = content["facts"]["floors"]
        rows["baselines"] = [(name, "", *score) for name in floors for score in floors[name].items()]
    frames = {name: pd.DataFrame(columns) for name, columns in content["frames"].items()}
    frames |= {name: pd.DataFrame(values, columns=FRAME_COLUMNS[name]) for name, values in rows.items()}
    # Columns that are newer than the file are NaN.
    frames = {name: frame.reindex(columns=FRAME_COLUMNS[name]) for name, frame in frames.items()}
    scenario = TypeAdapter(Scenario).validate_python(content["scenario"])
    return ResultSet.from_source(ResultSource(directory, manifest, scenario), frames)
