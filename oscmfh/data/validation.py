"""Validation of a `Dataset` that a user constructed in Python."""

from dataclasses import replace

import numpy as np

from oscmfh.data.alignment import align_columns, get_headings
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import MODALITIES, as_features, to_compact
from oscmfh.data.labels import align_labels, as_labels, merge_class_names
from oscmfh.utils.errors import InputError, add_error_context


def validate_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with the checks and conversions that `load_dataset` applies to a file.

    `is_papers` is reset, since the arrays may have been modified after loading.
    """
    splits = dict(zip(("train", "queries", "database"), dataset.parts, strict=False))
    input_labels = {name: split.labels for name, split in splits.items()}
    if dataset.seen_labels is not None:
        input_labels["seen_labels"] = dataset.seen_labels
    labels = {name: as_labels(values) for name, values in input_labels.items()}
    matrices = dict(zip(labels, align_labels(*labels.values()), strict=True))
    if (row_count := len(matrices.get("seen_labels", dataset.train))) != len(dataset.train):
        raise InputError(f"seen_labels has {row_count:,} rows, but train has {len(dataset.train):,}")
    for name, split in splits.items():
        with add_error_context(name):
            splits[name] = _validate_pairs(split, matrices[name], dataset.train)
            _check_feature_counts(splits[name], splits["train"])
    class_names = merge_class_names(*labels.values()) or dataset.class_names
    if class_names is not None and len(class_names) != matrices["train"].shape[1]:
        class_names = None  # The label columns were changed after loading.
    return replace(
        dataset,
        train=splits["train"],
        queries=splits["queries"],
        database=splits.get("database"),
        seen_labels=matrices.get("seen_labels"),
        class_names=class_names,
        is_papers=False,
    )


def _validate_pairs(pairs: Pairs, labels: np.ndarray, train: Pairs) -> Pairs:
    if not labels.size:
        raise InputError(f"the labels have shape {labels.shape}; expected at least one row and one class")
    if not (has_modality := np.logical_or(*pairs.masks)).all():
        raise InputError(f"row {has_modality.argmin() + 1} has neither an image nor a text; remove it")
    features = []
    for modality in MODALITIES:
        values = align_columns(getattr(pairs, modality), get_headings(getattr(train, modality)), modality)
        features.append(to_compact(as_features(values, modality)))
    return replace(pairs, image=features[0], text=features[1], labels=labels)


def _check_feature_counts(pairs: Pairs, train: Pairs) -> None:
    for modality in MODALITIES:
        feature_count, expected_count = (getattr(split, modality).shape[1] for split in (pairs, train))
        if feature_count != expected_count:
            raise InputError(f"{modality} has {feature_count:,} features, but train has {expected_count:,}")
