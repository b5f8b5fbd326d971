"""manifest.json: the index of an output directory, and the provenance of its results.

A directory that combines the results of other directories has a manifest with only their paths, as `parts`.
The field names of the classes below are the file format.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.specs import Cell, Choice, MethodSpec
from oscmfh.experiment.storage.migrations import Format1Store, upgrade_format_1_manifest
from oscmfh.experiment.storage.run_store import FORMAT_VERSION, RunStore
from oscmfh.utils.errors import InputError

MANIFEST_NAME = "manifest.json"
TRACEBACKS_NAME = "failures.txt"


class DamagedManifestError(InputError):
    """The manifest cannot be parsed, so a new run may replace it."""


class DatasetMetadata(BaseModel):
    """The description of a dataset in tables and captions.

    Attributes:
        title: The name in tables, if that differs from `name`.
        hash: The content hash of the scored data.
        source: A hash of the data's location and of the options for reading it. Empty if unknown.
        train: The number of training rows. `queries` and `classes` are counts too.
        database: The number of rows in a database that is separate from the training rows.
        has_seen_labels: Whether training used other labels than the true ones.
        has_incomplete_rows: Whether the dataset itself has rows that lack a modality.
        scaling: A description of the feature scaling. Empty if the features are unchanged.
    """

    name: str
    title: str = ""
    description: str
    hash: str
    source: str = ""
    is_papers: bool
    train: int
    queries: int
    database: int | None
    image_width: int
    text_width: int
    classes: int
    chunk_size: int
    has_papers_chunks: bool
    has_seen_labels: bool = False
    has_incomplete_rows: bool = False
    scaling: str = ""


class Manifest(BaseModel):
    """The description of the results on one dataset.

    Attributes:
        store_version: The format of the stored runs that `cells` refer to.
        is_one_of_many: Whether `name` also denotes results on other datasets.
        failures: The reason for each failed run, by cache key.
        tracebacks: The cells that failed with each traceback.
    """

    format_version: int = FORMAT_VERSION
    store_version: int = FORMAT_VERSION
    name: str
    is_one_of_many: bool = False
    config: Config
    data: DatasetMetadata
    versions: dict[str, str]
    hardware: dict[str, Any]
    threads: int
    rows: list[MethodSpec]
    cells: list[Cell]
    choices: list[Choice] = []
    failures: dict[str, str] = {}
    tracebacks: dict[str, list[str]] = {}


def serialize_manifest(manifest: Manifest) -> dict[str, bytes]:
    """Return manifest.json and, if a run raised an exception, failures.txt, by file name."""
    files = {MANIFEST_NAME: (manifest.model_dump_json(indent=1) + "\n").encode()}
    if manifest.tracebacks:
        sections = ("\n".join([*cells, "", traceback]) for traceback, cells in manifest.tracebacks.items())
        files[TRACEBACKS_NAME] = "\n".join(sections).encode(errors="backslashreplace")
    return files


def serialize_combined_manifest(sources: Iterable[Path], directory: Path) -> dict[str, bytes]:
    """Return a manifest.json that lists `sources` relative to `directory`, so that they can move together."""
    paths = [_make_relative_path(source.resolve(), directory.resolve()) for source in sources]
    content = {"format_version": FORMAT_VERSION, "parts": paths}
    return {MANIFEST_NAME: (json.dumps(content, indent=1) + "\n").encode()}


def read_manifest(directory: Path) -> Manifest | list[Path]:
    """Return the manifest of `directory`, or the directories that it combines."""
    path = directory / MANIFEST_NAME
    if not path.is_file():
        raise InputError(
            f"{directory}: there is no {MANIFEST_NAME}; specify a directory in which `oscmfh run` finished"
        )
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] == 1:
            content = upgrade_format_1_manifest(content)
        if content["format_version"] <= FORMAT_VERSION:
            if "parts" in content:
                return [directory / relative_path for relative_path in content["parts"]]
            return Manifest.model_validate(content)
    except ValueError, KeyError, TypeError:
        raise DamagedManifestError(
            f"{path}: the file is damaged; run the config again to rewrite it"
        ) from None
    raise InputError(f"{path}: a newer oscmfh wrote it (format {content['format_version']}); upgrade oscmfh")


def read_manifests(directory: Path) -> dict[Path, Manifest]:
    """Return the manifest of `directory`, or of each directory that it combines, by directory."""
    content = read_manifest(directory)
    if isinstance(content, Manifest):
        return {directory: content}
    manifests = {}
    for source in content:
        if not isinstance(manifest := read_manifest(source), Manifest):
            raise InputError(
                f"{directory / MANIFEST_NAME}: {source} no longer holds one dataset's results; run it again"
            )
        manifests[source] = manifest
    return manifests


def open_store(directory: Path, manifest: Manifest) -> RunStore:
    """Return the store that holds the runs of `manifest`."""
    return (
        Format1Store(directory, manifest.config.is_timed)
        if manifest.store_version == 1
        else RunStore(directory)
    )


def _make_relative_path(path: Path, start: Path) -> str:
    # On Windows there is no relative path to another drive.
    return Path(os.path.relpath(path, start) if path.anchor == start.anchor else path).as_posix()
