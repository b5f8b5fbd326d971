"""The converter for NUS-WIDE's raw text files: the ten most frequent concepts, and the rows with any."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np

from oscmfh.data.synthetic import SHAPES
from oscmfh.io.distribution import DistributionFile, RawDistribution
from oscmfh.io.provenance import Provenance
from oscmfh.io.writing import create_dataset_file
from oscmfh.utils.errors import InputError
from oscmfh.utils.progress import ProgressCallback

_SHAPE = SHAPES["nuswide"]
# Each modality's file name, feature count and dtype.
_FEATURE_FILES: dict[str, tuple[str, int, type[np.integer]]] = {
    "image": ("BoW_int.dat", _SHAPE.image_feature_count, np.uint16),
    "text": ("AllTags1k.txt", _SHAPE.text_feature_count, np.uint8),
}
_BLOCK_LINES = 2_000
PROVENANCE = Provenance(
    "NUS-WIDE prepared by oscmfh data prepare from its authors' features, in the ten most frequent concepts",
    follows="nuswide",
    queries=_SHAPE.query_count,
    chunk_size=_SHAPE.chunk_size,
)


def prepare_nuswide(
    distribution: RawDistribution, output_path: Path, progress: ProgressCallback | None = None
) -> int:
    """Convert the text files to the HDF5 file `output_path` block by block, and return its row count."""
    sources = {
        modality: distribution.find_files(name)[0] for modality, (name, _, _) in _FEATURE_FILES.items()
    }
    concepts, labels = _read_most_frequent_concepts(distribution)
    is_labelled, line_count = labels.any(axis=1), len(labels)
    row_count = int(is_labelled.sum())
    with create_dataset_file(output_path, PROVENANCE) as file:
        file["labels"] = labels[is_labelled]
        file["class_names"] = concepts
        for file_index, (modality, (_, feature_count, dtype)) in enumerate(_FEATURE_FILES.items()):
            array = file.create_dataset(modality, (row_count, feature_count), dtype)
            read_count = written_count = 0
            for block in _read_blocks(sources[modality], feature_count, dtype):
                read_count += len(block)
                if read_count <= line_count:
                    rows = block[is_labelled[read_count - len(block) : read_count]]
                    array[written_count : written_count + len(rows)] = rows
                    written_count += len(rows)
                if progress:
                    progress(file_index * line_count + read_count, len(_FEATURE_FILES) * line_count)
            _check_line_count(sources[modality], read_count, line_count)
    return row_count


def _read_most_frequent_concepts(distribution: RawDistribution) -> tuple[list[str], np.ndarray]:
    label_files = distribution.find_files("Labels_*.txt", "AllLabels")
    paths = {path.stem.removeprefix("Labels_"): path for path in label_files}
    columns = {
        name: np.concatenate(list(_read_blocks(path, 1, np.uint8))) > 0 for name, path in paths.items()
    }
    line_count = max(map(len, columns.values()))
    for name, column in columns.items():
        _check_line_count(paths[name], len(column), line_count)
    concepts = sorted(columns, key=lambda name: -np.count_nonzero(columns[name]))[: _SHAPE.class_count]
    return concepts, np.hstack([columns[name] for name in concepts]).astype(np.uint8)


def _read_blocks(path: DistributionFile, column_count: int, dtype: type[np.integer]) -> Iterator[np.ndarray]:
    line_count = 0
    with path.open(encoding="utf-8-sig") as file:
        try:
            for lines in batched((line for line in file if not line.isspace()), _BLOCK_LINES, strict=False):
                values = np.loadtxt(lines, dtype, ndmin=2)
                if values.shape[1] != column_count:
                    raise ValueError(f"found {values.shape[1]}")
                line_count += len(lines)
                yield values
        except ValueError as error:
            reason = str(error).split(";")[0]
            raise InputError(
                f"{path}: each line from {line_count + 1:,} on must have {column_count:,} integers "
                f"({reason}); extract the archive again"
            ) from None
    if not line_count:
        raise InputError(f"{path} is empty; extract the archive again")


def _check_line_count(path: DistributionFile, line_count: int, expected_count: int) -> None:
    if line_count != expected_count:
        raise InputError(
            f"{path} has {line_count:,} lines, but the labels have {expected_count:,}; "
            "extract the archive again"
        )
