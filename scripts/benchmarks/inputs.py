"""Benchmark inputs. All are generated, except that of `load_edges`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np
import yaml
from scipy.io import loadmat

from oscmfh import load_dataset, make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import iter_row_blocks, to_dense
from oscmfh.data.synthetic import SHAPES, DatasetShape, generate_dataset
from oscmfh.io.datasets.registry import get_data_directory
from oscmfh.methods.base import Method

REAL_LABELS = {"mscoco": "mscoco/labels.mat", "nuswide": "nuswide/top10-labels.mat"}
INPUTS = SHAPES | {
    "dense-768": DatasetShape(30_000, 1_000, 768, 768, 80, 3_000, 2.9, tags_per_row=None),
    "chunks-of-50": DatasetShape(5_000, 500, 300, 600, 20, 50),
}


@lru_cache(maxsize=1)
def get_generated_dataset(name: str) -> Dataset:
    """Generate the shape `name`, with its dataset's real labels if they are in the data directory."""
    has_real_labels = name in REAL_LABELS and (get_data_directory() / REAL_LABELS[name]).exists()
    return generate_with_real_labels(name) if has_real_labels else generate_dataset(INPUTS[name], name)


def generate_with_real_labels(name: str) -> Dataset:
    labels = np.ascontiguousarray(loadmat(get_data_directory() / REAL_LABELS[name])["LAll"], np.uint8)
    return generate_dataset(SHAPES[name], name, labels)


def load_edges() -> Dataset | None:
    path = get_data_directory() / "mirflickr" / "mirflickr-edges.mat"
    return replace(load_dataset(path, queries=836), chunk_size=2000) if path.exists() else None


def iter_chunks(pairs: Pairs, chunk_size: int) -> Iterator[Chunk]:
    """Yield the unscaled chunks of `pairs`, in the order of seed 0's shuffled stream."""
    indices = np.random.default_rng(0).permutation(len(pairs))
    return (Chunk(pairs.take(indices[block])) for block in iter_row_blocks(len(pairs), chunk_size))


def train_method(name: str, bits: int, dataset: Dataset) -> Method:
    """Train on a shuffled stream, and compute the hash functions and database codes."""
    method = make_method(name, bits=bits)
    for chunk in iter_chunks(dataset.train, dataset.chunk_size):
        method.learn(chunk)
    method.hash_functions()
    method.database_codes("image")
    return method


def get_named_arrays(dataset: Dataset) -> dict:
    """Return the arrays in the layout I_tr, T_tr, L_tr, I_te, …"""
    return {
        f"{letter}_{split}": array
        for split, pairs in (("tr", dataset.train), ("te", dataset.queries))
        for letter, array in zip("ITL", (pairs.image, pairs.text, pairs.labels), strict=True)
    }


def write_hdf5(path: Path, dataset: Dataset, times: int = 1) -> Path:
    """Write dense arrays, with tags as uint8 and the training rows repeated `times` times."""
    with h5py.File(path, "w") as file:
        for name, array in get_named_arrays(dataset).items():
            rows, copies = array.shape[0], times if name.endswith("tr") else 1
            dtype = array.dtype if isinstance(array, np.ndarray) else np.uint8
            stored = file.create_dataset(name, (copies * rows, array.shape[1]), dtype)
            for block in iter_row_blocks(rows, 20_000):
                values = to_dense(array[block].astype(dtype))
                for copy in range(copies):
                    stored[copy * rows + block.start : copy * rows + block.stop] = values
    return path


def write_config(path: Path, **settings: object) -> Path:
    path.write_text(yaml.safe_dump(settings))
    return path
