"""The paper's preprocessing of MIRFlickr's text: filter rows by tag count, then apply PCA to the tags."""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from oscmfh.data.dataset import Dataset, concatenate_pairs, split_query_rows
from oscmfh.data.features import Features, get_buffers, to_dense
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory


def reduce_tags(dataset: Dataset, min_tags: int = 2, components: int = 500, queries: int = 836) -> Dataset:
    """Keep the rows with at least `min_tags` tags, and replace the tags by their principal components.

    All splits are pooled and split again, so that there are exactly `queries` queries. The components are
    fitted on the training rows only. The defaults are the paper's values for MIRFlickr.

    Args:
        dataset: A `Dataset` whose text features are binary indicators or counts of tags.
        min_tags: The minimum number of distinct tags per row.
        components: The number of principal components.
        queries: The number of rows to hold out, by the default seeded split.
    """
    pairs = concatenate_pairs(dataset.parts).to_memory()
    values = get_buffers(pairs.text)[0]
    if np.any((values < 0) | (values != np.floor(values))):
        raise InputError("the text features must be indicators or counts of tags; embed the text with `bow`")
    has_enough_tags = sparse.csr_array(pairs.text).count_nonzero(axis=1) >= min_tags
    pairs = pairs.take(np.flatnonzero(has_enough_tags & pairs.masks[1]))
    query_indices, train_indices = split_query_rows(len(pairs), queries)
    mean, axes = _fit_pca(pairs.text[train_indices], components)
    pairs = replace(pairs, text=(pairs.text @ axes - mean @ axes).astype(np.float32))
    description = (
        f"{dataset.description}; filtered to the rows with at least {min_tags} tags, the tags reduced to "
        f"{components:,} principal components, and {queries:,} queries redrawn"
    )
    return Dataset(
        dataset.name,
        description,
        pairs.take(train_indices),
        pairs.take(query_indices),
        chunk_size=dataset.chunk_size,
        class_names=dataset.class_names,
    )


def _fit_pca(rows: Features, component_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `rows`, and the principal axes as columns in order of decreasing variance."""
    row_count, tag_count = rows.shape
    max_count = min(tag_count, row_count - 1)
    if not 1 <= component_count <= max_count:
        raise InputError(
            f"components must be between 1 and {max_count:,} for {row_count:,} training rows of "
            f"{tag_count:,} tags, but got {component_count:,}"
        )
    check_available_memory(3 * 8 * tag_count**2, f"the covariance of {tag_count:,} tags", "use fewer tags")
    rows = rows.astype(np.float64)
    mean = rows.mean(axis=0)
    covariance = to_dense(rows.T @ rows) / row_count - np.outer(mean, mean)
    axes = linalg.eigh(covariance, subset_by_index=(tag_count - component_count, tag_count - 1))[1][:, ::-1]
    # An eigenvector's sign is arbitrary. A positive largest entry makes it the same on every platform.
    largest_entries = axes[np.abs(axes).argmax(axis=0), np.arange(component_count)]
    return mean, axes * np.sign(largest_entries)
