"""`oscmfh export`: each seed's stream as a MATLAB file, for a method in an external program."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path

import numpy as np

from oscmfh.data.features import Features
from oscmfh.data.stream import DataStream
from oscmfh.experiment.external_codes import format_scenario_directory
from oscmfh.experiment.planning import ExperimentPlan
from oscmfh.io.formats.detection import open_arrays
from oscmfh.io.matlab_writer import write_matlab_file
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write
from oscmfh.utils.progress import ProgressCallback

_TEMPLATE_NAME = "oscmfh_template.m"
# The suffixes of each split's matrices and of its masks. The training masks are named as in a dataset file.
_SUFFIXES = {"train": ("_tr", ""), "query": ("_te", "_te"), "database": ("_db", "_db")}
_MASK_NAMES = ("has_image", "has_text")
_VARIABLE_NAMES = {
    "chunk_ends",
    "code_lengths",
    "stream_check",
    *(f"{prefix}{suffix}" for prefix in "ITL" for suffix, _ in _SUFFIXES.values()),
    *(f"{prefix}{suffix}" for prefix in _MASK_NAMES for _, suffix in _SUFFIXES.values()),
}


def export_streams(
    plan: ExperimentPlan, directory: Path, progress: ProgressCallback | None = None
) -> Iterator[Path]:
    """Write seed-N.mat for each stream of `plan`, and yield its path. Swept scenarios get subdirectories."""
    paths = {
        stream: directory
        / format_scenario_directory(plan.config, stream.scenario)
        / f"seed-{stream.seed}.mat"
        for stream in plan.streams
    }
    for path in paths.values():
        _check_replaceable(path)
    for stream, path in paths.items():
        variables = _collect_variables(DataStream(plan.dataset, *stream))
        variables["code_lengths"] = np.array([plan.config.bits])
        path.parent.mkdir(parents=True, exist_ok=True)
        write_matlab_file(path, variables, progress)
        yield path


def write_template(directory: Path) -> None:
    """Copy the MATLAB template into `directory`, unless it exists there and so may have been edited."""
    if not (path := directory / _TEMPLATE_NAME).exists():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes((files("oscmfh.experiment") / _TEMPLATE_NAME).read_bytes())


def _collect_variables(stream: DataStream) -> dict[str, Features]:
    """Return the stream's matrices by variable name. Only a split with incomplete rows has masks."""
    splits = {
        "train": stream.select_training_pairs(stream.get_indices_until(stream.round_count)),
        "query": stream.queries,
    }
    if stream.dataset.database:
        splits["database"] = stream.database
    variables: dict[str, Features] = {}
    for split, pairs in splits.items():
        suffix, mask_suffix = _SUFFIXES[split]
        variables |= {f"I{suffix}": pairs.image, f"T{suffix}": pairs.text, f"L{suffix}": pairs.labels}
        if not pairs.is_complete:
            for name, mask in zip(_MASK_NAMES, pairs.masks, strict=True):
                variables[f"{name}{mask_suffix}"] = mask[:, None]
    variables["chunk_ends"] = np.array([stream.chunk_ends])
    variables["stream_check"] = np.array([[stream.stream_check]])
    return variables


def _check_replaceable(path: Path) -> None:
    """Reject an existing file unless it is an earlier export."""
    if not path.exists():
        return
    names = set()
    with suppress(InputError), ExitStack() as stack:
        names = {array.name for array in open_arrays(path, stack) or []}
    if "chunk_ends" not in names or not names <= _VARIABLE_NAMES:
        raise InputError(
            f"{path}: `oscmfh export` did not write this file; move it or choose another directory"
        )
