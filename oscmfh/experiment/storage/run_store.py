"""RunStore: the codes and the scores of finished runs, under their cache keys."""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from oscmfh.experiment.run_result import RunResult, RunScores
from oscmfh.experiment.storage.cache_key import compute_package_hash
from oscmfh.utils.filesystem import atomic_write

FORMAT_VERSION = 2
HEADER_NAME = "summary.json"

_CHECKSUM_SIZE = 32


class RunStore:
    """The directory `store/v2` of an output directory. Each run has two files.

    `KEY.npz` holds the `RunResult`, followed by the SHA-256 of the key and the content. `KEY.scores` holds
    the `RunScores` in the same format; its checksum covers the result's checksum and the package hash in
    place of the key. So a damaged, misnamed or outdated file reads as absent.
    """

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / "store" / f"v{FORMAT_VERSION}"

    def load_result(self, key: str) -> RunResult | None:
        """Return the result, or None if it is absent or damaged. Its arrays are decompressed on access."""
        archive = _read_archive(self._get_result_path(key), key.encode())
        return None if archive is None else decode_result(archive)

    def save_result(self, key: str, result: RunResult) -> None:
        header = {
            "classes": result.class_count,
            "task_ends": result.task_ends,
            "seconds": result.seconds,
            "objective": result.objective,
            "wall_seconds": result.wall_seconds,
            "query_seconds": result.query_seconds,
        }
        _write_archive(self._get_result_path(key), key.encode(), header, result.arrays)

    def load_scores(self, key: str) -> RunScores:
        """Return the scores that were saved for the stored result under `key`, which may be none."""
        archive = _read_archive(self._get_scores_path(key), self._read_scores_salt(key))
        if archive is None:
            return RunScores()
        header = json.loads(archive[HEADER_NAME])
        return RunScores(
            means={tuple(score_key): value for score_key, value in header["means"]},
            query_scores={
                tuple(score_key): archive[str(index)]
                for index, score_key in enumerate(header["query_scores"])
            },
            collapses=dict(header["collapses"]),
        )

    def save_scores(self, key: str, scores: RunScores) -> None:
        header = {
            "means": list(scores.means.items()),
            "query_scores": list(scores.query_scores),
            "collapses": list(scores.collapses.items()),
        }
        arrays = {str(index): values for index, values in enumerate(scores.query_scores.values())}
        _write_archive(self._get_scores_path(key), self._read_scores_salt(key), header, arrays)

    def link_run(self, key: str, source: RunStore) -> None:
        """Add the run's files from `source`, if it has them, as hard links or else as copies."""
        for path in (self._get_result_path(key), self._get_scores_path(key)):
            if (source_path := source.directory / path.name).exists():
                self.directory.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(source_path, path)
                except OSError:
                    _write_file(path, source_path.read_bytes())

    def remove_run(self, key: str) -> None:
        for path in (self._get_result_path(key), self._get_scores_path(key)):
            with suppress(FileNotFoundError):
                path.unlink()

    def _get_result_path(self, key: str) -> Path:
        return self.directory / f"{key}.npz"

    def _get_scores_path(self, key: str) -> Path:
        return self.directory / f"{key}.scores"

    def _read_scores_salt(self, key: str) -> bytes:
        with self._get_result_path(key).open("rb") as file:
            file.seek(-_CHECKSUM_SIZE, os.SEEK_END)
            return file.read() + compute_package_hash().encode()


def decode_result(archive: Mapping[str, Any]) -> RunResult:
    """Convert an opened .npz file to a RunResult, whose `arrays` also list the header."""
    header = json.loads(archive[HEADER_NAME])
    names = ("task_ends", "seconds", "objective", "wall_seconds", "query_seconds")
    return RunResult(archive, header["classes"], **{name: header.get(name, []) for name in names})


def _read_archive(path: Path, salt: bytes) -> Mapping[str, Any] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload, checksum = content[:-_CHECKSUM_SIZE], content[-_CHECKSUM_SIZE:]
    return (
        np.load(BytesIO(payload), allow_pickle=False)
        if checksum == _compute_checksum(salt, payload)
        else None
    )


def _write_archive(
    path: Path, salt: bytes, header: Mapping[str, object], arrays: Mapping[str, np.ndarray]
) -> None:
    buffer = BytesIO()
    # `np.savez_compressed` cannot select the fastest compression level.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(HEADER_NAME, json.dumps(header))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    payload = buffer.getvalue()
    _write_file(path, payload + _compute_checksum(salt, payload))


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def _compute_checksum(salt: bytes, payload: bytes) -> bytes:
    digest = hashlib.sha256(salt)
    digest.update(payload)
    return digest.digest()
