"""Verification that a registered dataset's file contains the paper's data."""

from dataclasses import replace
from pathlib import Path

from oscmfh.data.dataset import Dataset
from oscmfh.data.synthetic import SHAPES, DatasetShape
from oscmfh.io.datasets import nuswide
from oscmfh.io.datasets.registry import DatasetEntry
from oscmfh.io.provenance import has_valid_checksum, open_unlocked_hdf5, read_provenance


def verify_registered_dataset(entry: DatasetEntry, path: Path, dataset: Dataset, has_keys: bool) -> Dataset:
    """Return `dataset`, loaded from `path`, with the name, chunk size and description of `entry`.

    `is_papers` is set only if it has the dimensions of Table 1, was loaded without keys, and its file is
    either the published one or the output of `oscmfh data prepare` with the paper's settings.
    """
    shape = SHAPES[entry.name]
    dataset = replace(dataset, name=entry.name, chunk_size=shape.chunk_size)
    if not _has_shape(dataset, shape):
        reason = "its sizes differ from Table 1"
    elif has_keys:
        reason = "its arrays were selected by keys"
    elif description := _describe_verified_origin(entry, path):
        return replace(dataset, description=description, is_papers=True)
    else:
        reason = "it is neither a published file nor prepared with the paper's settings"
    description = f"{dataset.description}, not the paper's {entry.title} data ({reason})"
    return replace(dataset, description=description, is_papers=False)


def _has_shape(dataset: Dataset, shape: DatasetShape) -> bool:
    return (
        dataset.database is None
        and (len(dataset.train), len(dataset.queries)) == (shape.train_count, shape.query_count)
        and dataset.widths == (shape.image_feature_count, shape.text_feature_count)
        and dataset.train.labels.shape[1] == shape.class_count
    )


def _describe_verified_origin(entry: DatasetEntry, path: Path) -> str | None:
    if entry.remote and entry.remote.matches_checksum(path):
        return f"{entry.title}, the paper's features and split"
    provenance = read_provenance(path)
    if provenance and provenance.follows == entry.name and has_valid_checksum(path):
        return provenance.description
    if provenance is None and entry.name == "nuswide" and _has_concepts_attribute(path):
        return nuswide.PROVENANCE.description
    return None


def _has_concepts_attribute(path: Path) -> bool:
    """Return whether `path` has the only marker that version 0.1 of `data prepare nuswide` wrote."""
    import h5py

    if not h5py.is_hdf5(path):
        return False
    with open_unlocked_hdf5(path) as file:
        return "labels" in file and "concepts" in file["labels"].attrs
