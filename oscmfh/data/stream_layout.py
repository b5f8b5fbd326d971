"""The layout of a stream: everything that the seed and the scenario decide. It copies no features."""

import math
from typing import Literal

import numpy as np

from oscmfh.data.dataset import Dataset, Pairs, concatenate_pairs

type StreamOrder = Literal["shuffled", "file", "by-class"]


class StreamLayout:
    """The mutable state that a scenario's transformations edit. Row indices refer to the training set.

    Attributes:
        dataset: The dataset with its original split.
        seed: The stream's seed.
        queries: The query pairs.
        query_indices: Their indices in the dataset's queries, or those that `set_split` received.
        true_labels: The training rows' ground truth.
        labels: The labels that methods train on.
        masks: A boolean array of shape (2, rows): whether each row has its image and its text.
        chunk_indices: The row indices of each chunk, in order of arrival.
        class_tasks: Each class's task index. Without tasks, all are 0.
        row_tasks: Each row's task index.
        task_ends: The round in which each task ends. Without tasks, it is empty.
    """

    def __init__(self, dataset: Dataset, chunk_size: int, seed: int, order: StreamOrder) -> None:
        self.dataset, self._chunk_size, self.seed, self._order = dataset, chunk_size, seed, order
        self.queries, self.true_labels = dataset.queries, dataset.train.labels
        self.labels, self.masks = dataset.labels_for_training.copy(), np.array(dataset.train.masks)
        self.class_tasks = np.zeros(self.labels.shape[1], np.int32)
        self.row_tasks = np.zeros(len(self.labels), np.int32)
        self.task_ends: list[int] = []
        self.chunk_indices = self._draw_chunks()
        self.query_indices = np.arange(len(self.queries))
        self._pooled_indices: np.ndarray | None = None

    def select_training_rows(self, indices: np.ndarray | slice) -> Pairs:
        """Return training pairs as the dataset stores them: unscaled, with their true labels."""
        if self._pooled_indices is None:
            return self.dataset.train.select_rows(indices)
        return self._select_pooled_rows(self._pooled_indices[indices])

    def get_source_indices(self, indices: np.ndarray) -> np.ndarray:
        """Convert training row `indices` to those of the dataset's training rows followed by its queries."""
        return indices if self._pooled_indices is None else self._pooled_indices[indices]

    def set_split(self, train_indices: np.ndarray, query_indices: np.ndarray) -> None:
        """Replace the split. The indices refer to the training rows followed by the query rows."""
        train, queries = self.dataset.train, self.dataset.queries
        self._pooled_indices, self.queries = train_indices, self._select_pooled_rows(query_indices)
        self.query_indices = query_indices
        self.true_labels = np.concatenate([train.labels, queries.labels])[train_indices]
        self.labels = self.true_labels.copy()
        self.masks = np.hstack([train.masks, queries.masks])[:, train_indices]
        self.chunk_indices = self._draw_chunks()

    def set_tasks(self, class_tasks: np.ndarray) -> None:
        """Sort the rows by task. No chunk spans two tasks, and the largest chunk is as small as possible."""
        task_count = int(class_tasks.max()) + 1
        self.class_tasks, self.row_tasks = class_tasks, get_row_tasks(self.true_labels, class_tasks)
        indices = np.concatenate(self.chunk_indices)
        indices = indices[np.argsort(self.row_tasks[indices], kind="stable")]
        row_counts = np.bincount(self.row_tasks, minlength=task_count)
        chunk_counts = np.minimum(row_counts, 1)
        for _ in range(count_chunks(len(indices), self._chunk_size, task_count) - chunk_counts.sum()):
            chunk_counts[np.argmax(row_counts / np.maximum(chunk_counts, 1))] += 1
        task_starts = np.cumsum(row_counts) - row_counts
        chunk_starts = [
            start + row_count * chunk // chunk_count
            for start, row_count, chunk_count in zip(task_starts, row_counts, chunk_counts, strict=True)
            for chunk in range(chunk_count)
        ]
        self.chunk_indices = np.split(indices, chunk_starts[1:])
        self.task_ends = np.cumsum(chunk_counts).tolist()

    def _draw_chunks(self) -> list[np.ndarray]:
        indices = draw_stream_order(self.true_labels, self.seed, self._order)
        return np.split(indices, range(self._chunk_size, len(indices), self._chunk_size))

    def _select_pooled_rows(self, indices: np.ndarray) -> Pairs:
        train, queries = self.dataset.train, self.dataset.queries
        is_query = indices >= len(train)
        pairs = concatenate_pairs(
            [train.select_rows(indices[~is_query]), queries.select_rows(indices[is_query] - len(train))]
        )
        order = np.argsort(is_query, kind="stable")
        return pairs if (np.diff(order) > 0).all() else pairs.select_rows(np.argsort(order))


def draw_stream_order(labels: np.ndarray, seed: int, order: StreamOrder = "shuffled") -> np.ndarray:
    """Return the row indices in order of arrival. "by-class" sorts the shuffled rows by their first label."""
    if order == "file":
        return np.arange(len(labels))
    indices = np.random.default_rng(seed).permutation(len(labels))
    if order == "by-class":
        return indices[np.argsort(labels.argmax(axis=1)[indices], kind="stable")]
    return indices


def count_chunks(row_count: int, chunk_size: int, task_count: int) -> int:
    """Return the number of chunks. Each task after the first adds one, so that none spans two tasks."""
    return min(row_count, math.ceil(row_count / chunk_size) + task_count - 1)


def get_row_tasks(labels: np.ndarray, class_tasks: np.ndarray) -> np.ndarray:
    """Return each row's task index: the maximum over its classes, or 0 for an unlabelled row."""
    row_tasks = np.zeros(len(labels), np.int32)
    rows, columns = np.nonzero(labels)
    np.maximum.at(row_tasks, rows, class_tasks[columns])
    return row_tasks
