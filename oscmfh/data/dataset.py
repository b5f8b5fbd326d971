"""A dataset: training pairs, query pairs, and an optional separate database."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from oscmfh.data.alignment import align_rows
from oscmfh.data.features import (
    Features,
    convert_tensor,
    count_rows,
    get_buffers,
    iter_feature_blocks,
    iter_row_blocks,
    select_rows,
    stack_rows,
    to_dense,
    to_memory,
)
from oscmfh.data.labels import ClassName
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.utils.errors import InputError

_HASH_BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Pairs:
    """Image–text pairs, one per row.

    Args:
        image: A numpy array, a scipy CSR array, or an on-disk array that reads `image[rows]` on demand.
        text: The text features, in any of those formats.
        labels: A binary uint8 matrix with one column per class. `run_experiment` also accepts a class id,
            a class name or a set of them per row, and data frames as features.
        has_image: A boolean mask of the rows that have an image, or None if all do. The other rows are
            placeholders.
        has_text: The same mask for `text`.
    """

    image: Features
    text: Features
    labels: np.ndarray
    has_image: np.ndarray | None = None
    has_text: np.ndarray | None = None

    def __post_init__(self) -> None:
        columns = dict(vars(self))
        for name, aligned in zip(columns, align_rows(**columns), strict=True):
            is_mask = name.startswith("has_") and aligned is not None
            object.__setattr__(self, name, np.asarray(convert_tensor(aligned)) if is_mask else aligned)
        image_count, text_count, row_count = map(count_rows, (self.image, self.text, self.labels))
        if not image_count == text_count == row_count:
            raise InputError(
                f"there are {image_count:,} image rows, {text_count:,} text rows and {row_count:,} label "
                "rows; the three row counts must be equal"
            )
        for name, mask in (("has_image", self.has_image), ("has_text", self.has_text)):
            if mask is not None and (mask.dtype != np.bool_ or mask.shape != (row_count,)):
                raise InputError(
                    f"{name} must be a boolean array of shape ({row_count},), "
                    f"but got {mask.dtype} of shape {mask.shape}"
                )

    def __len__(self) -> int:
        return count_rows(self.labels)

    def take(self, rows: np.ndarray | slice) -> Pairs:
        """Return a subset of the pairs, in memory.

        Args:
            rows: The row indices, as an array or a slice.
        """
        return self.select_rows(rows).to_memory()

    def select_rows(self, rows: np.ndarray | slice) -> Pairs:
        """Return a subset of the pairs, whose features stay on disk if they are there.

        Args:
            rows: As for `take`.
        """
        image, text, labels = (select_rows(each, rows) for each in (self.image, self.text, self.labels))
        masks = (None if mask is None else mask[rows] for mask in (self.has_image, self.has_text))
        return Pairs(image, text, labels, *masks)

    def to_memory(self) -> Pairs:
        """Return the pairs, after reading any features that are on disk."""
        return replace(self, image=to_memory(self.image), text=to_memory(self.text))

    @property
    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """`has_image` and `has_text`, with an all-true array in place of None."""
        all_rows = np.ones(len(self), bool)
        return (
            all_rows if self.has_image is None else self.has_image,
            all_rows if self.has_text is None else self.has_text,
        )

    @property
    def is_complete(self) -> bool:
        """Whether every row has both modalities."""
        return all(mask is None or mask.all() for mask in (self.has_image, self.has_text))

    @property
    def is_on_disk(self) -> bool:
        """Whether the features of either modality are read on demand."""
        return isinstance(self.image, LazyFeatures) or isinstance(self.text, LazyFeatures)

    @property
    def buffers(self) -> list[np.ndarray]:
        """The numpy arrays that store the labels, the masks and the features that are in memory."""
        masks = [mask for mask in (self.has_image, self.has_text) if mask is not None]
        return [*get_buffers(self.image), *get_buffers(self.text), self.labels, *masks]

    @property
    def nbytes(self) -> int:
        """The total size of `buffers` in bytes, plus what the features on disk would occupy in memory."""
        lazy_features = [each for each in (self.image, self.text) if isinstance(each, LazyFeatures)]
        return sum(buffer.nbytes for buffer in self.buffers) + sum(each.nbytes for each in lazy_features)


def concatenate_pairs(blocks: Sequence[Pairs]) -> Pairs:
    """Return the rows of all `blocks` in order."""
    pairs = Pairs(
        stack_rows([block.image for block in blocks]),
        stack_rows([block.text for block in blocks]),
        np.concatenate([block.labels for block in blocks]),
    )
    if all(block.is_complete for block in blocks):
        return pairs
    has_image, has_text = np.hstack([block.masks for block in blocks])
    return replace(pairs, has_image=has_image, has_text=has_text)


@dataclass(frozen=True, eq=False)
class Dataset:
    """The data of an experiment.

    Args:
        name: The dataset's name in tables and CSV files.
        description: A phrase that identifies the data in every table's caption.
        train: The training pairs.
        queries: The query pairs.
        database: The retrieval set, or None if it is the training set.
        chunk_size: The number of rows per round in the dataset's paper, if there is one.
        is_papers: Whether `load_dataset` verified it as the paper's data, so that published scores apply.
        seen_labels: The labels to train on instead of `train.labels`, which still define relevance.
        arrays: A sentence that lists the file's arrays and their roles.
        class_names: The class id or name of each label column, or None.
        loader: A picklable function with which cluster workers reload the dataset, or None.
    """

    name: str
    description: str
    train: Pairs
    queries: Pairs
    database: Pairs | None = None
    chunk_size: int | None = None
    is_papers: bool = False
    seen_labels: np.ndarray | None = None
    arrays: str = ""
    class_names: Sequence[ClassName] | None = None
    loader: Callable[[], Dataset] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.seen_labels is not None:
            train = {name: getattr(self.train, name) for name in ("image", "text", "labels")}
            object.__setattr__(self, "seen_labels", align_rows(**train, seen_labels=self.seen_labels)[-1])

    @property
    def parts(self) -> list[Pairs]:
        """The splits: `train`, `queries`, and `database` if there is one."""
        return [split for split in (self.train, self.queries, self.database) if split is not None]

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of image features and of text features."""
        return self.train.image.shape[1], self.train.text.shape[1]

    @property
    def labels_for_training(self) -> np.ndarray:
        """`seen_labels`, or `train.labels` if that is None."""
        return self.train.labels if self.seen_labels is None else self.seen_labels

    @cached_property
    def content_hash(self) -> str:
        """The SHA-256 digest of all the arrays. It is the same whether they are in memory or on disk."""
        digest = hashlib.sha256()
        for split in self.parts:
            digest.update(repr((split.image.shape, split.text.shape, split.labels.shape)).encode())
            if not split.is_complete:
                digest.update(np.packbits(split.masks).data)
            for matrix in (split.image, split.text, split.labels):
                for block in _iter_buffer_bytes(matrix):
                    digest.update(block)
        if self.seen_labels is not None:
            digest.update(np.ascontiguousarray(self.seen_labels).data)
        return digest.hexdigest()

    def with_training_sample(self, count: int) -> Dataset:
        """Return a copy that trains on a sample and keeps the full database: the deep methods' protocol.

        Args:
            count: The sample size. The rows are the first of `default_rng(0).permutation`, in file order.
        """
        if count > len(self.train):
            raise InputError(f"train: {count:,} rows were requested, but there are only {len(self.train):,}")
        indices = np.sort(np.random.default_rng(0).permutation(len(self.train))[:count])
        return replace(
            self._take_training_rows(indices),
            description=f"{self.description}; a fixed sample of {count:,} rows trains",
            database=self.database or self.train,
            loader=self.loader and partial(_load_derived, self.loader, Dataset.with_training_sample, count),
        )

    def for_validation(self, count: int) -> Dataset:
        """Return a copy whose queries are held-out training rows instead of the test queries.

        Args:
            count: The number of rows to hold out. They are the same for every seed.
        """
        query_indices, train_indices = split_query_rows(len(self.train), count)
        return replace(
            self._take_training_rows(train_indices),
            description=f"{self.description}; queries are {count:,} held-out training rows (validation)",
            queries=self.train.select_rows(query_indices),
            database=None,
            loader=self.loader and partial(_load_derived, self.loader, Dataset.for_validation, count),
        )

    def _take_training_rows(self, indices: np.ndarray) -> Dataset:
        seen_labels = None if self.seen_labels is None else select_rows(self.seen_labels, indices)
        return replace(self, train=self.train.select_rows(indices), seen_labels=seen_labels, is_papers=False)


def _load_derived(
    loader: Callable[[], Dataset], derive: Callable[[Dataset, int], Dataset], count: int
) -> Dataset:
    return derive(loader(), count)


def _iter_buffer_bytes(matrix: Features) -> Iterator[bytes | memoryview]:
    """Yield the dtype and then the content of each buffer that `matrix` has, or would have in memory."""
    if not isinstance(matrix, LazyFeatures):
        for buffer in get_buffers(matrix):
            yield buffer.dtype.str.encode()
            yield np.ascontiguousarray(buffer).data
        return
    for index, empty_buffer in enumerate(get_buffers(matrix[:0])):
        yield empty_buffer.dtype.str.encode()
        yield empty_buffer.data  # CSR's row pointers start with 0, and continue across the blocks.
        value_count = 0
        for _, block in iter_feature_blocks(matrix):
            buffer = get_buffers(block)[index]
            if len(empty_buffer):
                buffer = (buffer[1:].astype(np.int64) + value_count).astype(empty_buffer.dtype)
            yield np.ascontiguousarray(buffer).data
            value_count += block.size


def split_query_rows(row_count: int, query_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `query_count` indices of `default_rng(0).permutation`, and the others sorted."""
    if not 0 < query_count < row_count:
        raise InputError(
            f"queries must be between 1 and {row_count - 1:,} for {row_count:,} rows, but got {query_count:,}"
        )
    indices = np.random.default_rng(0).permutation(row_count)
    return indices[:query_count], np.sort(indices[query_count:])


def count_shared_rows(queries: Pairs, pairs: Pairs) -> int:
    """Return the number of `queries` whose image and text features are also a row of `pairs`."""
    # Hashing a few columns is fast, and usually leaves few rows to hash completely.
    rows = np.flatnonzero(np.isin(_hash_rows(pairs, 32), _hash_rows(queries, 32)))
    hashes = [_hash_rows(pairs.take(rows[block])) for block in iter_row_blocks(len(rows), _HASH_BLOCK_ROWS)]
    return int(np.isin(_hash_rows(queries), np.concatenate(hashes)).sum()) if hashes else 0


def _hash_rows(pairs: Pairs, max_columns: int | None = None) -> np.ndarray:
    """Return a 64-bit hash of each pair. It uses integer sums, which do not depend on the summation order."""
    hashes = np.zeros(len(pairs), np.uint64)
    rng = np.random.default_rng(0)
    for features in (pairs.image, pairs.text):
        column_count = min(features.shape[1], max_columns or features.shape[1])
        weights = rng.integers(1 << 63, size=column_count, dtype=np.uint64) | np.uint64(1)
        for rows in iter_row_blocks(len(pairs), _HASH_BLOCK_ROWS):
            values = to_dense(features[rows][:, :column_count]).astype(np.float32)
            hashes[rows] += values.view(np.uint32) @ weights
    return hashes
