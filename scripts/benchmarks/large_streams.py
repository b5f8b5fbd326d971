"""`oscmfh run` on generated datasets that exceed a limit on private memory. Linux only."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import perf_counter, process_time, sleep

import click
import numpy as np
import pandas as pd
import psutil

from oscmfh.data.features import iter_row_blocks
from scripts.benchmarks.inputs import get_generated_dataset, write_config, write_hdf5

_FEATURE_COUNT, _CLASS_COUNT, _SHARD_ROWS, _NOISE_POOL_ROWS = 512, 20, 100_000, 20_000


def write_shards(directory: Path, row_count: int) -> dict[str, object]:
    """Write float16 shards in clip-retrieval's layout, and return the config's `dataset`.

    A row is its class's centre plus two rows from a pool of noise, which is quicker than drawing every value.
    """
    rng = np.random.default_rng(0)
    labels = rng.integers(_CLASS_COUNT, size=row_count)
    (directory / "metadata").mkdir(parents=True)
    for index, rows in enumerate(iter_row_blocks(row_count, _SHARD_ROWS)):
        pd.DataFrame({"label": labels[rows]}).to_parquet(directory / f"metadata/metadata_{index}.parquet")
    for name in ("img_emb", "text_emb"):
        (directory / name).mkdir()
        centres = 0.004 * rng.standard_normal((_CLASS_COUNT, _FEATURE_COUNT), np.float32)
        noise = 0.03 * rng.standard_normal((_NOISE_POOL_ROWS, _FEATURE_COUNT), np.float32)
        for index, rows in enumerate(iter_row_blocks(row_count, _SHARD_ROWS)):
            shard = np.empty((len(labels[rows]), _FEATURE_COUNT), np.float16)
            for block in iter_row_blocks(len(shard), 500):
                first, second = rng.integers(len(noise), size=(2, len(shard[block])))
                shard[block] = centres[labels[rows][block]] + noise[first] + noise[second]
            np.save(directory / f"{name}/{name}_{index}.npy", shard)
    return {"path": str(directory), "keys": {"labels": "metadata/*.parquet:label"}}


def measure_raw_read(paths: list[Path]) -> str:
    buffer, wall_start, cpu_start = bytearray(1 << 22), perf_counter(), process_time()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return f"{process_time() - cpu_start:.1f} s CPU, {perf_counter() - wall_start:.1f} s wall-clock"


def evict_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_run(config: Path, max_private_bytes: int | None) -> str:
    """Run `config` in one process. Private memory is the data segment, which RLIMIT_DATA limits."""
    output_directory, start, peak_bytes = config.with_suffix(""), perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "oscmfh", "run", config, "--out", output_directory],
        stdout=subprocess.DEVNULL,
    )
    if max_private_bytes:
        process.rlimit(psutil.RLIMIT_DATA, (max_private_bytes, max_private_bytes))
    while process.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, process.memory_info().data)
            cpu_seconds = sum(process.cpu_times()[:2])
        sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"{config} ended with exit status {process.returncode}")
    scores = pd.read_csv(output_directory / "runs.csv").value.tolist()
    return (
        f"{cpu_seconds:.1f} s CPU, {perf_counter() - start:.1f} s wall-clock, "
        f"{peak_bytes / 1e9:.2f} GB private, scores {scores}"
    )


@click.command("large-streams")
@click.argument("layout", type=click.Choice(["shards", "hdf5"]))
@click.option("--rows", "row_count", default=5_000_000, show_default=True, help="The pairs in the shards.")
@click.option("--method", "methods", multiple=True, default=["oscmfh", "mesh"], show_default=True)
def main(layout: str, row_count: int, methods: tuple[str, ...]) -> None:
    """Run shuffled streams: float16 shards under a 2 GB limit, or NUS-WIDE's shape × 10 as HDF5 under none.

    The data is written under $TMPDIR: 10 GB for the shards, and 5.6 GB for HDF5.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        dataset: object
        if layout == "shards":
            dataset = write_shards(directory / "data", row_count)
        else:
            dataset = str(write_hdf5(directory / "data.h5", get_generated_dataset("nuswide"), 10))
        paths = [path for path in directory.rglob("*") if path.is_file()]
        print(f"{sum(path.stat().st_size for path in paths) / 1e9:.1f} GB in {len(paths)} files")
        evict_from_page_cache(paths)
        for source in ("cold", "repeated"):
            print(f"raw read, {source}: {measure_raw_read(paths)}", flush=True)
        for method in methods:
            config = write_config(
                directory / f"{method}.yaml", dataset=dataset, methods=method, bits=64, seeds=1
            )
            print(f"{method}: {measure_run(config, 2 * 10**9 if layout == 'shards' else None)}", flush=True)
