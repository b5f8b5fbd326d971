"""A dataset as a stream of chunks, which depends only on the seed and the scenario."""

import hashlib
import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np

from oscmfh.data.chunk import Memo
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import get_buffers, to_memory, zero_rows
from oscmfh.data.preprocessing import FeatureScaler, ScalingMode
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream_layout import StreamLayout, StreamOrder, get_row_tasks


class DataStream:
    """One seed's stream under one scenario: the input of methods, and the ground truth for scoring.

    Training, `oscmfh export` and the scoring of external codes all use this class. Rounds count from 1, and
    row indices refer to the training set.

    Args:
        dataset: The dataset. A random split moves rows between its splits, but keeps their sizes.
        chunk_size: The maximum number of rows per round.
        seed: The seed of the stream order and of the scenario's draws.
        order: The order in which the rows arrive.
        scenario: The transformations of the stream.
        features: The scaling mode.
        input_scale: The method's `input_scale`, which applies if `features` is "auto".

    Attributes:
        round_count: The number of chunks.
        chunk_ends: The number of rows that have arrived by the end of each round.
        task_ends: The round in which each task ends. Without tasks, it is empty.
    """

    def __init__(
        self,
        dataset: Dataset,
        chunk_size: int,
        seed: int,
        order: StreamOrder = "shuffled",
        scenario: Scenario = Scenario(),  # noqa: B008
        features: ScalingMode = "auto",
        input_scale: float | None = None,
    ) -> None:
        self.dataset, self._scaling_mode, self._input_scale = dataset, features, input_scale
        self._layout = layout = StreamLayout(dataset, chunk_size, seed, order)
        for transform in scenario.transforms:
            transform.apply(layout, transform.make_generator(seed))
        if layout.task_ends:  # Label noise must not reveal a class before its task.
            layout.labels *= layout.class_tasks <= layout.row_tasks[:, None]
        self._indices = np.concatenate(layout.chunk_indices)
        self.round_count, self.task_ends = len(layout.chunk_indices), layout.task_ends
        self.chunk_ends = list(itertools.accumulate(map(len, layout.chunk_indices)))

    @cached_property
    def scaler(self) -> FeatureScaler:
        """The feature scaling, fitted for each modality on the first chunk that has it."""
        image_indices, text_indices = map(self._find_first_rows, self._layout.masks)
        image = to_memory(self._layout.select_training_rows(image_indices).image)
        text = to_memory(self._layout.select_training_rows(text_indices).text)
        return FeatureScaler.fit(self._scaling_mode, image, text, self._input_scale)

    @cached_property
    def queries(self) -> Pairs:
        """The scaled queries."""
        return self._preprocess(self._layout.queries)

    @cached_property
    def query_tasks(self) -> np.ndarray:
        """Each query's task index."""
        return get_row_tasks(self._layout.queries.labels, self._layout.class_tasks)

    @cached_property
    def database(self) -> Pairs:
        """The scaled database to encode: the dataset's own, or all training rows in file order."""
        return self._preprocess(self.dataset.database or self._select_training_rows(slice(None)))

    @cached_property
    def stream_check(self) -> int:
        """A checksum of the data, scaling, chunks, training labels and masks. It is exact in a float64."""
        layout, dataset = self._layout, self.dataset
        if layout.queries is not dataset.queries:
            dataset = replace(dataset, train=layout.select_training_rows(slice(None)), queries=layout.queries)
        digest = hashlib.sha256(
            repr((dataset.content_hash, self.scaler.describe(), self.chunk_ends)).encode()
        )
        digest.update(self._indices.astype("<i8").tobytes())
        digest.update(np.packbits(layout.labels > 0).tobytes())
        if not layout.masks.all():
            digest.update(np.packbits(layout.masks).tobytes())
        return int(digest.hexdigest()[:12], 16)

    def get_chunk_indices(self, round_: int) -> np.ndarray:
        """Return the indices of the rows that arrive in `round_`."""
        return self._layout.chunk_indices[round_ - 1]

    def get_indices_until(self, round_: int) -> np.ndarray:
        """Return the indices of the rows that arrive in rounds 1 to `round_`, in order of arrival."""
        return self._indices[: self.chunk_ends[round_ - 1]]

    def get_training_pairs(self, indices: np.ndarray, round_: int | None = None) -> Pairs:
        """Return scaled training rows with the scenario's labels and masks, read-only since runs share them.

        Args:
            indices: The row indices.
            round_: If given, the labels have only the columns `get_class_columns(round_)`, as a method must
                see them. Otherwise they have the dataset's columns.
        """
        pairs = self.select_training_pairs(indices).to_memory()
        if round_ is not None and self.task_ends:
            pairs = replace(pairs, labels=pairs.labels.take(self.get_class_columns(round_), axis=1))
        for buffer in pairs.buffers:
            buffer.setflags(write=False)
        return pairs

    def select_training_pairs(self, indices: np.ndarray) -> Pairs:
        """Return `get_training_pairs(indices)`, except that features on disk stay there."""
        pairs = replace(self._select_training_rows(indices), labels=self._layout.labels[indices])
        return self._preprocess(pairs)

    def get_class_columns(self, round_: int) -> np.ndarray:
        """Return the dataset's label columns whose tasks have begun by `round_`, in order of arrival."""
        class_tasks = self._layout.class_tasks
        columns = np.argsort(class_tasks, kind="stable")
        return columns[class_tasks[columns] <= np.searchsorted(self.task_ends, round_)]

    def get_database_size(self, round_: int) -> int:
        """Return the number of database rows after `round_`."""
        return len(self.dataset.database or self.get_indices_until(round_))

    def get_database_labels(self, round_: int) -> np.ndarray:
        """Return the true labels of the database after `round_`. Training rows are in order of arrival."""
        if self.dataset.database:
            return self.dataset.database.labels
        return self._layout.true_labels.take(self.get_indices_until(round_), axis=0)

    def get_row_indices(self, round_: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the dataset's row index of each query, and of each row of `get_database_labels(round_)`.

        They count within the queries and within the database. Under a random split, both count the training
        rows followed by the queries.
        """
        layout = self._layout
        if self.dataset.database:
            return layout.query_indices, np.arange(len(self.dataset.database))
        return layout.query_indices, layout.get_source_indices(self.get_indices_until(round_))

    def get_database_masks(self, round_: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `has_image` and `has_text` masks of the rows of `get_database_labels(round_)`."""
        if self.dataset.database:
            return self.dataset.database.masks
        has_image, has_text = self._layout.masks[:, self.get_indices_until(round_)]
        return has_image, has_text

    def _find_first_rows(self, mask: np.ndarray) -> np.ndarray:
        chunks = self._layout.chunk_indices
        return next((indices[mask[indices]] for indices in chunks if mask[indices].any()), chunks[0])

    def _select_training_rows(self, indices: np.ndarray | slice) -> Pairs:
        masks = self._layout.masks[:, indices]
        has_image, has_text = (None, None) if masks.all() else np.ascontiguousarray(masks)
        return replace(self._layout.select_training_rows(indices), has_image=has_image, has_text=has_text)

    def _preprocess(self, pairs: Pairs) -> Pairs:
        """Scale the features, and zero those of missing modalities so that no method can use them."""
        pairs = self.scaler.apply_to_pairs(pairs)
        if pairs.is_complete:
            return pairs
        has_image, has_text = pairs.masks
        return replace(pairs, image=zero_rows(pairs.image, has_image), text=zero_rows(pairs.text, has_text))


class MomentCache:
    """The moments of a stream's first chunks, up to `capacity` bytes, for reuse by later runs.

    Every run reads the chunks in order, so a least-recently-used policy would never produce a hit.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._memos: dict[int, Memo] = {}

    def get_memo(self, round_: int) -> Memo:
        """Return the dictionary for the moments of `round_`. It is cached only while there is capacity."""
        if round_ in self._memos:
            return self._memos[round_]
        sizes = [
            sum(buffer.nbytes for moment in memo.values() for buffer in get_buffers(moment))
            for memo in self._memos.values()
        ]
        memo: Memo = {}
        if sum(sizes) + max(sizes, default=0) < self._capacity:
            self._memos[round_] = memo
        return memo
