"""Generated items for the index tests."""

import numpy as np
import pytest

parametrize_methods = pytest.mark.parametrize("method", ["mesh", "oscmfh"])

rng = np.random.default_rng(0)
CLASS_IDS = np.arange(600) % 6
IMAGE, TEXT = (
    rng.normal(size=(6, feature_count))[CLASS_IDS] + rng.normal(0, 0.3, (600, feature_count))
    for feature_count in (12, 9)
)
LABELS = np.array([f"kind {class_id}" for class_id in CLASS_IDS])


def add_rows(index, rows, *omitted):
    rows = np.asarray(rows)
    arguments = {"image": IMAGE[rows], "text": TEXT[rows], "labels": LABELS[rows]}
    index.add(rows, **{name: values for name, values in arguments.items() if name not in omitted})


def make_correlated_pairs(count=600, feature_count=96, shared_space=False):
    """Return (image, text, class ids), where each pair shares a latent vector as well as its class."""
    rng, class_ids = np.random.default_rng(2), np.arange(count) % 6
    content = rng.normal(size=(6, feature_count))[class_ids] + rng.normal(size=(count, feature_count))
    image, text = (
        content + rng.normal(0, 0.3, content.shape) + rng.normal(0, 2, feature_count) for _ in range(2)
    )
    return image, text if shared_space else text @ rng.normal(size=(feature_count, 80)), class_ids


def compute_hit_rate(index, queries, modality, ids, k=1, **options):
    """Return the fraction of `queries` whose top `k` contains the corresponding id."""
    return (index.search(queries, modality, k, **options)[1] == np.asarray(ids)[:, None]).any(axis=1).mean()
