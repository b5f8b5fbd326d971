"""Reading output directories of format 1, which oscmfh 0.1.0 wrote."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import numpy as np

from oscmfh.experiment.run_result import RunResult, RunScores
from oscmfh.experiment.storage.run_store import RunStore, decode_result


def upgrade_format_1_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a parsed manifest to format 2. Format 1 scaled no features, and had curves every round."""
    config = content["config"] | {"features": "as-is"}
    if config["rounds"] == "all":
        config["rounds"] = content["rounds"]
    return content | {"format_version": 2, "store_version": 1, "config": config}


class Format1Store(RunStore):
    """A read-only view of `store/v1`, whose files have no checksum and hold times even of untimed runs."""

    def __init__(self, output_directory: Path, is_timed: bool) -> None:
        self.directory = output_directory / "store" / "v1"
        self._is_timed = is_timed

    @override
    def load_result(self, key: str) -> RunResult | None:
        try:
            with self._get_result_path(key).open("rb") as file, np.load(file, allow_pickle=False) as archive:
                result = decode_result(dict(archive))  # Decompressing every member verifies its CRC.
        except OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error:
            return None
        return result if self._is_timed else replace(result, seconds=[])

    @override
    def load_scores(self, key: str) -> RunScores:
        return RunScores()

    @override
    def save_scores(self, key: str, scores: RunScores) -> None:
        pass
