"""Each file format, against a raw read of the same file or against its own library's reader."""

import gzip
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file
from scipy.io import savemat

from oscmfh import load_dataset
from oscmfh.data.features import to_dense
from oscmfh.io.loading import read_items
from scripts.benchmarks.inputs import get_generated_dataset, get_named_arrays, write_hdf5
from scripts.benchmarks.measure import Measurement, measure_call, measure_command
from scripts.benchmarks.reference_timings import measure_cpu_seconds


def measure_formats(directory: Path) -> Iterator[Measurement]:
    for shape in ("wiki", "mscoco", "nuswide"):
        for format_name, path in _write_files(directory / shape, shape).items():
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            raw = measure_cpu_seconds(lambda files=files: [file.read_bytes() for file in files])
            yield Measurement(
                f"load {format_name}", shape, measure_call(partial(load_dataset, path)), "raw read", raw
            )
            yield Measurement(
                f"inspect {format_name}", shape, measure_command("inspect", path), "raw read", raw
            )
            for file in files:
                file.unlink()


def measure_text_files(directory: Path) -> Iterator[Measurement]:
    rng, rows = np.random.default_rng(0), 200_000
    tables = {
        ("image", "5,000 × 512 reals"): pd.DataFrame(rng.normal(size=(5_000, 512)).round(6)),
        ("labels", "200,000 × 10 flags"): pd.DataFrame(rng.integers(2, size=(rows, 10))),
        ("labels", "200,000 class names"): pd.DataFrame({"label": rng.choice(["sky", "polar bear"], rows)}),
        ("ids", "200,000 ids"): pd.DataFrame({"id": [f"p{row}" for row in range(rows)]}),
    }
    for (role, name), table in tables.items():
        content = table.to_csv(index=False).encode()
        for suffix, stored in {"csv": content, "csv.gz": gzip.compress(content, 1)}.items():
            (path := directory / f"table.{suffix}").write_bytes(stored)
            cost = measure_call(partial(read_items, **{role: path}, row_count=len(table)))
            seconds = measure_cpu_seconds(partial(pd.read_csv, path))
            yield Measurement(f"load {path.name}", name, cost, "pandas.read_csv", seconds)
        path = directory / "list.json"
        path.write_text(json.dumps(table.to_numpy().squeeze().tolist()))
        cost = measure_call(partial(read_items, **{role: path}, row_count=len(table)))
        seconds = measure_cpu_seconds(lambda path=path: json.loads(path.read_bytes()))
        yield Measurement(f"load {path.name}", name, cost, "json.loads", seconds)


def measure_embedding_formats(directory: Path) -> Iterator[Measurement]:
    """Pairs of 256 + 256 float32 features, with string ids wherever the format has them."""
    for row_count in (2_000, 200_000):
        name = f"{row_count:,} pairs"
        for format_name, (path, keys) in _write_embeddings(directory / str(row_count), row_count).items():
            files = [file for file in (path, *path.rglob("*")) if file.is_file()]
            reference = "pyarrow" if format_name.startswith("Parquet") else "raw read"
            read = partial(pq.read_table, use_threads=False) if reference == "pyarrow" else Path.read_bytes
            seconds = measure_cpu_seconds(lambda read=read, files=files: list(map(read, files)))
            cost = measure_call(partial(load_dataset, path, keys=keys))
            yield Measurement(f"load {format_name}", name, cost, reference, seconds)
            cost = measure_command("inspect", path, *(f"--key={role}={key}" for role, key in keys.items()))
            yield Measurement(f"inspect {format_name}", name, cost, reference, seconds)


def _write_embeddings(directory: Path, row_count: int) -> dict[str, tuple[Path, dict[str, str]]]:
    """Return the path and the keys of each format."""
    rng, ids = np.random.default_rng(0), [f"item-{row}" for row in range(row_count)]
    image, text = rng.random((2, row_count, 256), np.float32)
    labels = rng.integers(20, size=row_count)
    for name in ("joined", "clip/img_emb", "clip/text_emb", "clip/metadata"):
        (directory / name).mkdir(parents=True)
    save_file({"image": image, "text": text, "labels": labels}, directory / "data.safetensors")
    lists = [pa.FixedSizeListArray.from_arrays(features.ravel(), 256) for features in (image, text)]
    table = pa.table([ids, *lists, labels], ["id", "image", "text", "labels"])
    pq.write_table(table, directory / "data.parquet", use_dictionary=False)
    for role, values in {"image": image, "text": text, "labels": labels}.items():
        frame = (
            pd.DataFrame(values, pd.Index(ids, name="id"))
            .rename(columns=str if values.ndim > 1 else {0: "label"})
            .sample(frac=1, random_state=rng)
        )
        frame.to_parquet(directory / f"joined/{role}.parquet", use_dictionary=False)
    for shard, rows in enumerate(np.array_split(np.arange(row_count), row_count // 1000)):
        np.save(directory / f"clip/img_emb/img_emb_{shard}", image[rows])
        np.save(directory / f"clip/text_emb/text_emb_{shard}", text[rows])
        pq.write_table(
            table.select(["id", "labels"]).take(rows), directory / f"clip/metadata/{shard}.parquet"
        )
    return {
        "safetensors": (directory / "data.safetensors", {}),
        "Parquet lists": (directory / "data.parquet", {}),
        "Parquet columns, joined by id": (directory / "joined", {"labels": "labels.parquet:label"}),
        "clip-retrieval shards": (directory / "clip", {"labels": "metadata/*.parquet:labels"}),
    }


def _write_files(directory: Path, shape: str) -> dict[str, Path]:
    (directory / "npy").mkdir(parents=True)
    source_arrays = get_named_arrays(get_generated_dataset(shape))
    dense_arrays = {
        name: a if isinstance(a, np.ndarray) else to_dense(a.astype(np.uint8))
        for name, a in source_arrays.items()
    }
    savemat(directory / "v5.mat", source_arrays)
    np.savez(directory / "data.npz", **dense_arrays)
    with h5py.File(directory / "v73.mat", "w", userblock_size=512) as file:
        for name, array in dense_arrays.items():
            np.save(directory / "npy" / name, array)
            file[name] = array.T
            file[name].attrs["MATLAB_class"] = np.bytes_("uint8" if array.dtype == np.uint8 else "single")
    with (directory / "v73.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return {
        "MATLAB v5": directory / "v5.mat",
        "MATLAB v7.3": directory / "v73.mat",
        "HDF5": write_hdf5(directory / "data.h5", get_generated_dataset(shape)),
        ".npz": directory / "data.npz",
        ".npy": directory / "npy",
    }
