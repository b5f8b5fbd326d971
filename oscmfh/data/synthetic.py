"""Generated multi-label data for the demo and for benchmarks of size and speed, never of accuracy."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import Features, iter_row_blocks, to_compact


@dataclass(frozen=True)
class DatasetShape:
    """A dataset's dimensions, as in the paper's Table 1. `tags_per_row=None` means dense text features."""

    train_count: int
    query_count: int
    image_feature_count: int
    text_feature_count: int
    class_count: int
    chunk_size: int
    labels_per_row: float = 2.0
    tags_per_row: int | None = 6


SHAPES = {
    "demo": DatasetShape(4_000, 400, 64, 300, 12, 500),
    "wiki": DatasetShape(2_173, 693, 128, 10, 10, 200, labels_per_row=1, tags_per_row=None),
    "mirflickr": DatasetShape(15_902, 836, 150, 500, 24, 2_000, labels_per_row=3.8),
    "nuswide": DatasetShape(184_710, 1_867, 500, 1_000, 10, 5_000, labels_per_row=1.8),
    "mscoco": DatasetShape(18_000, 7_762, 4_096, 2_000, 80, 2_000, labels_per_row=2.9, tags_per_row=20),
}


def generate_dataset(
    shape: DatasetShape, name: str = "generated", labels: np.ndarray | None = None, seed: int = 0
) -> Dataset:
    """Generate noisy features conditioned on rows sampled from `labels`, or else on random labels."""
    rng = np.random.default_rng(seed)
    row_count = shape.train_count + shape.query_count
    if labels is None:
        labels = _draw_labels(row_count, shape, rng)
    else:
        labels = labels[rng.permutation(len(labels))[:row_count]]
    image = _draw_dense_features(labels, shape.image_feature_count, 2.0, rng)
    if shape.tags_per_row is None:
        text: Features = _draw_dense_features(labels, shape.text_feature_count, 3.0, rng)
    else:
        text = _draw_tags(labels, shape.text_feature_count, shape.tags_per_row, rng)
    pairs = Pairs(image, text, labels)
    train, queries = pairs.take(slice(shape.train_count)), pairs.take(slice(shape.train_count, row_count))
    return Dataset(name, "generated data", train, queries, chunk_size=shape.chunk_size)


def _draw_labels(row_count: int, shape: DatasetShape, rng: np.random.Generator) -> np.ndarray:
    """Draw one primary class per row from a long-tailed distribution, then classes that co-occur with it."""
    class_count = shape.class_count
    weights = 1 / np.sqrt(np.arange(1, class_count + 1))
    primary = rng.choice(class_count, row_count, p=weights / weights.sum())
    cooccurrence = rng.dirichlet(np.full(class_count, 0.5), class_count) * (shape.labels_per_row - 1)
    labels: np.ndarray = rng.random((row_count, class_count), np.float32) < cooccurrence[primary]
    labels[np.arange(row_count), primary] = True
    return labels.astype(np.uint8)


def _draw_dense_features(
    labels: np.ndarray, feature_count: int, separation: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw unit Gaussian noise around the sum of each row's class centres, of norm about `separation`."""
    scale = np.float32(separation / feature_count**0.5)
    centres = rng.standard_normal((labels.shape[1], feature_count), np.float32) * scale
    features = rng.standard_normal((len(labels), feature_count), np.float32)
    for block in iter_row_blocks(len(labels), 4096):
        features[block] += labels[block] @ centres
    return features


def _draw_tags(labels: np.ndarray, tag_count: int, tags_per_row: int, rng: np.random.Generator) -> Features:
    """Draw each tag from the vocabulary of one of the row's classes or, with probability 0.5, uniformly."""
    row_count, class_count = labels.shape
    vocabularies = rng.integers(tag_count, size=(class_count, max(1, tag_count // class_count)))
    rows = np.repeat(np.arange(row_count, dtype=np.int32), tags_per_row)
    label_rows, label_columns = np.nonzero(labels)
    label_counts = np.bincount(label_rows, minlength=row_count)
    label_starts = np.cumsum(label_counts) - label_counts
    label_indices = label_starts[rows] + (rng.random(len(rows)) * label_counts[rows]).astype(int)
    classes = label_columns[np.minimum(label_indices, len(label_columns) - 1)]
    class_tags = vocabularies[classes, rng.integers(vocabularies.shape[1], size=len(rows))]
    tags = np.where(rng.random(len(rows)) < 0.5, class_tags, rng.integers(tag_count, size=len(rows)))
    text = sparse.csr_array((np.ones(len(tags)), (rows, tags.astype(np.int32))), (row_count, tag_count))
    text.data[:] = 1
    return to_compact(text)
