"""A `codes:` entry: importing the codes that an external program computed from an exported stream."""

import hashlib
import itertools
import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream import DataStream
from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.encoding import get_modalities
from oscmfh.experiment.planning import ExperimentPlan
from oscmfh.experiment.run_result import RunResult, name_code_arrays
from oscmfh.experiment.specs import Cell, MethodSpec
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.experiment.training import create_empty_result, list_encoded_rounds
from oscmfh.io.code_files import ExternalCodes, read_codes
from oscmfh.io.layout.conversion import read_vector
from oscmfh.io.layout.names import Role
from oscmfh.io.layout.references import open_files
from oscmfh.retrieval.evaluation import DIRECTIONS
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")

_logger = logging.getLogger(__name__)


def import_external_codes(plan: ExperimentPlan, store: RunStore) -> list[Cell]:
    """Read the files of every `codes` entry, store them under a content hash, and return the cells."""
    cells, summaries = [], {}
    for spec, stream_spec in itertools.product([spec for spec in plan.methods if spec.codes], plan.streams):
        stream = DataStream(plan.dataset, *stream_spec)
        for bits in plan.config.bits:
            cell = Cell(spec.label, "online", bits, stream_spec.seed, "", stream_spec.scenario)
            with add_error_context(f"{plan.config.origin.location}: {spec.label}: codes"):
                paths = _list_paths(plan, str(spec.codes), cell, stream)
                rounds = list_encoded_rounds(stream, plan.config.list_scored_rounds(stream.round_count))
                result, summaries[spec.label] = _read_result(spec, paths, rounds, bits, stream)
            if store.load_result(key := _hash_result(result, bits)) is None:
                store.save_result(key, result)
            cells.append(replace(cell, key=key))
    for label, summary in summaries.items():
        _logger.info("%s: %s", label, summary)
    return cells


def format_scenario_directory(config: Config, scenario: Scenario) -> str:
    """Return a name such as "label_noise=0.2" from the swept scenario keys, or "" if there are none.

    A list, such as `task_classes`, is named by its position in the sweep, from 1.
    """
    settings = []
    for key in config.scenario.swept_keys:
        value, sweep = getattr(scenario, key), getattr(config.scenario, key)
        settings.append(f"{key}={sweep.index(value) + 1 if isinstance(value, tuple) else value}")
    return ",".join(settings)


def _list_paths(plan: ExperimentPlan, pattern: str, cell: Cell, stream: DataStream) -> dict[int, Path]:
    """Return the file of each round up to the last scored one, or without {round} of the last round only."""
    config, origin = plan.config, plan.config.origin
    rounds = config.list_scored_rounds(stream.round_count)
    values = {
        "bits": cell.bits,
        "seed": cell.seed,
        "scenario": format_scenario_directory(config, cell.scenario),
        "dataset": origin.subdirectory or plan.dataset.name,
    }
    is_required = {
        "bits": len(config.bits) > 1,
        "seed": len(config.seeds) > 1,
        "scenario": bool(config.scenario.swept_keys),
        "dataset": bool(origin.subdirectory),
        "round": rounds[-1] < stream.round_count,
    }
    placeholders = _PLACEHOLDER.findall(pattern)
    for name in placeholders:
        if name not in is_required:
            raise make_unknown_name_error("placeholder", name, is_required)
    for name in is_required:
        if is_required[name] and name not in placeholders:
            raise InputError(
                f"this config needs a file for each {{{name}}}; add that placeholder to {pattern!r}"
            )

    def format_path(round_: int) -> Path:
        path = _PLACEHOLDER.sub(lambda match: str({**values, "round": round_}[match[1]]), pattern)
        return origin.method_directory / Path(path).expanduser()

    file_rounds = range(1, rounds[-1] + 1) if "round" in placeholders else rounds[-1:]
    return {round_: format_path(round_) for round_ in file_rounds}


def _read_result(
    spec: MethodSpec, paths: dict[int, Path], rounds: list[int], bits: int, stream: DataStream
) -> tuple[RunResult, str]:
    """Return one run's codes in `rounds` and its times, and a summary of how the last file was read."""

    def read_round(round_: int) -> ExternalCodes:
        _check_stream(paths[round_], stream)
        row_counts = {"query": len(stream.queries), "database": stream.get_database_size(round_)}
        return read_codes(paths[round_], spec.entry.keys, row_counts=row_counts, bits=bits)

    result = create_empty_result(stream, max(paths), spec.database)
    arrays, reported_seconds = dict(result.arrays), {}
    for round_ in filter(paths.__contains__, rounds):
        content, codes = read_round(round_), {}
        for direction in DIRECTIONS:
            query_modality, database_modality = get_modalities(direction, spec.database)
            query, database = Role("query", query_modality), Role("database", database_modality)
            if not content.codes.keys() >= {query, database}:
                raise InputError(
                    f"{paths[round_]}: it has no codes for {direction}, but a table row needs both directions"
                )
            codes[direction] = content.codes[query], content.codes[database]
        arrays |= name_code_arrays(round_, codes)
        reported_seconds[round_] = content.seconds
    if content.seconds is not None and content.seconds.size == 1:
        # Each file has the time of its own round, so the unscored rounds are needed too.
        for round_, path in paths.items():
            if round_ not in reported_seconds and path.exists():
                reported_seconds[round_] = read_round(round_).seconds
    with add_error_context(paths[max(paths)]):
        seconds = _merge_seconds(reported_seconds)
    return replace(result, arrays=arrays, seconds=seconds), " ".join([content.array_summary, *content.notes])


def _check_stream(path: Path, stream: DataStream) -> None:
    """Compare the file's optional `stream_check`, since codes of another stream have the right shape too."""
    with open_files(path) as files:
        checks = [
            read_vector(array, "stream_check") for array in files.arrays if array.name == "stream_check"
        ]
    if checks and checks[0].tolist() != [stream.stream_check]:
        raise InputError(
            f"{path}: its `stream_check` differs from that of this config's stream; "
            "export the config again, and run your program on the new files"
        )


def _merge_seconds(reported: dict[int, np.ndarray | None]) -> list[float]:
    """Return the time of each round, or [] if no file has `seconds`.

    Args:
        reported: Each file's `seconds` by round: the times of all rounds so far, or of that round alone.
    """
    arrays = {round_: np.ravel(array) for round_, array in sorted(reported.items()) if array is not None}
    if not arrays:
        return []
    last_round = max(reported)
    last = arrays.get(last_round, np.empty(0))
    seconds = np.concatenate([array[-1:] for array in arrays.values()]) if len(last) == 1 else last
    if len(seconds) != last_round:
        raise InputError(
            f"`seconds` must have a time for each of the {last_round:,} rounds so far, in this file or one "
            f"in each round's file, but has {len(seconds):,}; fix it or omit it"
        )
    if invalid := [value for value in seconds if not 0 <= value < np.inf]:
        raise InputError(f"`seconds` must be finite and non-negative, not {invalid[0]:g}; fix it or omit it")
    return list(map(float, seconds))


def _hash_result(result: RunResult, bits: int) -> str:
    digest = hashlib.sha256(repr((bits, result.class_count, result.seconds, result.task_ends)).encode())
    for name, array in result.arrays.items():
        digest.update(repr((name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
