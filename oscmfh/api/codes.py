"""`load_codes`: one stored run's codes, labels and row indices."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np

from oscmfh.experiment.encoding import get_modalities
from oscmfh.experiment.results import MISSING_RESULT_REASON
from oscmfh.experiment.run_result import RunResult
from oscmfh.experiment.specs import Cell
from oscmfh.experiment.storage.manifest import Manifest, open_store, read_manifest
from oscmfh.retrieval.codes import unpack_bits
from oscmfh.retrieval.evaluation import DIRECTIONS
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error


def load_codes(
    directory: str | PathLike[str],
    method: str | None = None,
    bits: int | None = None,
    seed: int | None = None,
    *,
    scenario: str | None = None,
    round: int | None = None,
    direction: str | None = None,
) -> dict[str, np.ndarray]:
    """Return the arrays of one run by name, with exactly the rows that its table cell scores.

    `query_image_codes`, `query_text_codes`, `database_image_codes` and `database_text_codes` are int8
    matrices of ±1, with one column per bit. `query_labels` and `database_labels` are the true 0/1 labels.
    docs/reports.md defines `query_indices` and `database_indices`, which a stored run may lack.

    Args:
        directory: The output directory of one dataset.
        method: A `method` of runs.csv, in any letter case. Like `bits`, `seed` and `scenario`, it may be
            omitted if the directory has only one.
        bits: The code length.
        seed: The seed.
        scenario: A `scenario` of runs.csv, such as "label_noise=0.2", or "clean" for none.
        round: A scored round. The default is the last.
        direction: "i2t" or "t2i", for only that direction's arrays. It is required if rows lack a modality.

    >>> import tempfile
    >>> from oscmfh import run_experiment
    >>> with tempfile.TemporaryDirectory() as out:
    ...     report = run_experiment({"dataset": "demo", "bits": 16, "seeds": 1}, out)
    ...     load_codes(out, "oscmfh")["query_image_codes"].shape
    (400, 16)
    """
    path = Path(directory).expanduser()
    manifest = read_manifest(path)
    if not isinstance(manifest, Manifest):
        raise InputError(
            f"{path} combines several directories; specify one of {', '.join(map(str, manifest))}"
        )
    with add_error_context(path):
        cell = _select_cell(manifest, method, bits, seed, scenario)
        result = open_store(path, manifest).load_result(cell.key)
        if result is None:
            raise InputError(f"{cell}: {manifest.failures.get(cell.key, MISSING_RESULT_REASON)}")
        chunk_count = cell.scenario.count_chunks(manifest.data.train, manifest.data.chunk_size)
        round_ = manifest.config.list_scored_rounds(chunk_count)[-1] if round is None else round
        if round_ not in result.rounds:
            raise InputError(f"round {round_} is not stored; choose one of {sorted(result.rounds)}")
        if direction is None and result.has_incomplete_rows:
            raise InputError(
                "rows lack a modality, so each direction has its own; specify `direction`: i2t or t2i"
            )
        if direction not in (None, *DIRECTIONS):
            raise make_unknown_name_error("direction", direction, DIRECTIONS)
    database = next(spec.database for spec in manifest.rows if spec.label == cell.label)
    arrays: dict[str, np.ndarray] = {}
    for each in [direction] if direction else DIRECTIONS:
        arrays |= _unpack_direction(result, round_, each, get_modalities(each, database), cell.bits)
    return arrays


def _select_cell(
    manifest: Manifest, method: str | None, bits: int | None, seed: int | None, scenario: str | None
) -> Cell:
    selectors: dict[str, tuple[object, Callable[[Cell], object]]] = {
        "method": (method, lambda cell: cell.label + (" (offline)" if cell.mode == "offline" else "")),
        "bits": (bits, lambda cell: cell.bits),
        "seed": (seed, lambda cell: cell.seed),
        "scenario": ("clean" if scenario == "" else scenario, lambda cell: str(cell.scenario) or "clean"),
    }
    cells = manifest.cells
    for name, (value, get_value) in selectors.items():
        choices = list(dict.fromkeys(str(get_value(cell)) for cell in cells))
        matches = [each for each in choices if value is None or each.lower() == str(value).lower()]
        matches = [str(value)] if str(value) in matches else matches
        if len(matches) != 1:
            problem = f"specify `{name}`" if value is None else f"there is no run with {name} {value!r}"
            raise InputError(f"{problem}; choose one of {', '.join(map(repr, choices))}")
        cells = [cell for cell in cells if str(get_value(cell)) == matches[0]]
    return cells[0]


def _unpack_direction(
    result: RunResult, round_: int, direction: str, modalities: tuple[str, str], bits: int
) -> dict[str, np.ndarray]:
    selections = result.select_queries(round_, direction), result.select_items(round_, direction)
    splits = zip(
        ("query", "database"), modalities, result.get_codes(round_, direction), selections, strict=True
    )
    arrays = {}
    for split, modality, codes, rows in splits:
        arrays[f"{split}_{modality}_codes"] = 2 * unpack_bits(codes[rows], bits).astype(np.int8) - 1
        arrays[f"{split}_labels"] = unpack_bits(result.arrays[f"{split}_labels"][rows], result.class_count)
        if f"{split}_indices" in result.arrays:
            arrays[f"{split}_indices"] = result.arrays[f"{split}_indices"][rows].astype(np.int64)
    return arrays
