"""Helpers for the reference implementations: direct, dense transcriptions of each method's equations."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh.data.features import MODALITIES, to_dense
from tests.support import make_small_dataset, unpack_signs

# More classes than bits, so that every matrix that is whitened has full rank and needs no random columns.
BITS, SEED = 6, 2
DATA = make_small_dataset(rows=300, classes=10, labels_per_row=2.5, tags=3)
DATA.train.image[:] += 3
DATA.train.labels[5::9] = 0


def sgn(values, zero=-1):
    return np.where(values == 0, zero, np.sign(values))


def soft_threshold(values, threshold):
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)


def normalize_rows(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def whiten_rows(z):
    left, _, right = np.linalg.svd(z - z.mean(axis=0), full_matrices=False)
    return len(z) ** 0.5 * left @ right


def stack_chunks(chunks, t, array_index):
    """Return the images (0), texts (1) or labels (2) of rounds 0 to `t`."""
    return np.vstack([chunk[array_index] for chunk in chunks[: t + 1]])


def split_into_chunks(pairs, sizes):
    """Return dense [images, texts, labels] for each round."""
    arrays = [to_dense(array).astype(float) for array in (pairs.image, pairs.text, pairs.labels)]
    return [
        [array[end - size : end] for array in arrays]
        for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ]


def assert_matches_reference(method, reference, parameters, chunks):
    """`reference` returns the database codes, and a function from (rows, modality) to real values."""
    for chunk in chunks:
        method.partial_fit(*chunk)
    codes, project = reference(chunks, np.random.default_rng([SEED, 1]), **parameters)
    assert_array_equal(unpack_signs(method.database_codes(), BITS), codes)
    for modality_index, modality in enumerate(MODALITIES):
        queries = getattr(DATA.queries, modality)
        values = project(to_dense(queries).astype(float), modality_index)
        assert_allclose(
            method.hash_functions()[modality_index](queries), values, atol=1e-6 * np.abs(values).max()
        )


def get_method_name(reference):
    return reference.__name__.removeprefix("run_")
