"""Non-cryptographic hashes of matrix rows, which are equal for dense and sparse storage."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from oscmfh.data.features import MAX_FEATURE_COUNT, Features, iter_row_blocks

_BLOCK_ROWS = 2048


def hash_features(features: Sequence[Features], masks: np.ndarray) -> np.ndarray:
    """Return a non-zero 32-bit hash of each sample's features as float32, ignoring missing modalities."""
    hashes = np.zeros(len(masks), np.uint64)
    for modality, rows in enumerate(features):
        keys = _generate_column_keys(rows.shape[1], modality * MAX_FEATURE_COUNT)
        for block in iter_row_blocks(len(hashes), _BLOCK_ROWS):
            hashes[block] += (_to_bit_patterns(rows[block]) @ keys) * masks[block, modality]
    return (hashes >> 32).astype(np.uint32) | np.uint32(1)


def find_unique_sets(labels: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the unique rows of `labels`, sorted by their 64-bit hashes, and each row's index among them."""
    hashes = labels.astype(np.uint64) @ _generate_column_keys(labels.shape[1])
    _, first_indices, set_indices = np.unique(hashes, return_index=True, return_inverse=True)
    return labels[first_indices].sorted_indices(), set_indices


def _generate_column_keys(count: int, offset: int = 0) -> np.ndarray:
    """Return `count` outputs of SplitMix64 from `offset`. A row's hash is its dot product with them."""
    keys = np.arange(offset + 1, offset + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _to_bit_patterns(rows: Features) -> Features:
    if not isinstance(rows, np.ndarray):
        return sparse.csr_array((_to_bit_patterns(rows.data), rows.indices, rows.indptr), shape=rows.shape)
    # Adding zero converts −0 to 0.
    return (rows.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
