"""Writing datasets as HDF5 files that `load_dataset` reads without keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from oscmfh.data.dataset import Dataset
from oscmfh.data.features import to_dense
from oscmfh.io.provenance import Provenance, write_provenance
from oscmfh.utils.errors import InputError
from oscmfh.utils.filesystem import atomic_write

if TYPE_CHECKING:
    import h5py


def check_output_path(path: Path, replace: bool = False) -> None:
    """Reject a `path` without an HDF5 suffix, or one that exists unless `replace` is set."""
    if path.exists() and not replace:
        raise InputError(f"{path} exists already; remove it first, or specify another --out")
    if path.suffix.lower() not in (".h5", ".hdf5") or path.is_dir():
        raise InputError(f"{path}: the dataset is written as HDF5; set --out to a file name that ends in .h5")


@contextmanager
def create_dataset_file(path: Path, provenance: Provenance) -> Iterator[h5py.File]:
    """Yield a temporary HDF5 file, which gets `provenance` and replaces `path` if the block succeeds."""
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary_path, h5py.File(temporary_path, "w", locking=False) as file:
        yield file
        write_provenance(file, provenance)


def write_split_dataset(path: Path, dataset: Dataset) -> None:
    """Write `dataset` with one group per split, and its description as the provenance."""
    with create_dataset_file(path, Provenance(dataset.description, chunk_size=dataset.chunk_size)) as file:
        for split, pairs in zip(("train", "query", "database"), dataset.parts, strict=False):
            file[f"{split}/image"] = to_dense(pairs.image)
            file[f"{split}/text"] = to_dense(pairs.text)
            file[f"{split}/labels"] = pairs.labels
        if not dataset.train.is_complete:
            file["has_image"], file["has_text"] = dataset.train.masks
        if dataset.class_names:
            file["class_names"] = list(map(str, dataset.class_names))
