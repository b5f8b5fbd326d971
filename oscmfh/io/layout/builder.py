"""Reading the values of a dataset plan into splits."""

from typing import NamedTuple

import numpy as np

from oscmfh.data.dataset import Pairs, count_shared_rows
from oscmfh.data.features import MODALITIES
from oscmfh.data.labels import MIN_ROWS_FOR_ID_DETECTION, ClassName, Labels, align_labels, merge_class_names
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.conversion import equals_features, read_features, read_labels, read_mask
from oscmfh.io.layout.names import MODALITY_MASKS, SEEN_LABELS, SPLITS, Role, parse_role
from oscmfh.io.layout.planning import DatasetPlan
from oscmfh.io.layout.references import FileSet
from oscmfh.utils.errors import InputError, add_error_context
from oscmfh.utils.progress import ProgressCallback

type Masks = list[np.ndarray | None]


class DatasetValues(NamedTuple):
    """`splits` has the keys "train", "query" and optionally "database"."""

    splits: dict[str, Pairs]
    class_names: list[ClassName] | None
    seen_labels: np.ndarray | None


def read_dataset_values(
    files: FileSet, plan: DatasetPlan, progress: ProgressCallback | None = None
) -> DatasetValues:
    labels = {
        role.split: _read_nonempty_labels(a) for role, a in plan.arrays.items() if role.content == "labels"
    }
    with add_error_context(files.location):
        matrices = dict(zip(labels, align_labels(*labels.values()), strict=True))
    seen_labels = matrices.get(SEEN_LABELS.split)
    masks = [read_mask(plan.arrays[role]) if role in plan.arrays else None for role in MODALITY_MASKS]
    if plan.row_indices:
        splits = _read_indexed_splits(plan, matrices[""], masks, progress)
        seen_labels = None if seen_labels is None else seen_labels[plan.row_indices["train"]]
    else:
        splits = _read_separate_splits(files, plan, matrices, masks, progress)
    if not (has_modality := np.logical_or(*splits["train"].masks)).all():
        row = has_modality.argmin() + 1
        raise InputError(f"{files.location}: training row {row} has neither an image nor a text; remove it")
    class_names = merge_class_names(*labels.values()) or _read_class_names(
        files, splits["train"].labels.shape[1]
    )
    return DatasetValues(splits, class_names, seen_labels)


def _read_indexed_splits(
    plan: DatasetPlan, labels: np.ndarray, masks: Masks, progress: ProgressCallback | None
) -> dict[str, Pairs]:
    if MIN_ROWS_FOR_ID_DETECTION <= len(labels) == labels.shape[1] == np.count_nonzero(labels):
        raise InputError(
            f"{plan.arrays[Role('', 'labels')]} has a different class in every row, as item ids would; "
            "name the labels in keys"
        )
    indices = list(plan.row_indices.values())
    # Text is read first: it is often sparse, and its temporary buffers are freed before the images are read.
    texts = read_features(plan.arrays[Role("", "text")], indices, masks[1], progress)
    images = read_features(plan.arrays[Role("", "image")], indices, masks[0], progress)
    splits = {}
    for (split, rows), image, text in zip(plan.row_indices.items(), images, texts, strict=True):
        pairs = Pairs(image, text, labels[rows], *(None if mask is None else mask[rows] for mask in masks))
        if split != "train" and not pairs.is_complete:
            raise InputError(
                f"has_image or has_text is false in a {split} row; only training rows may be incomplete"
            )
        splits[split] = pairs if split == "train" else Pairs(image, text, pairs.labels)
    return splits


def _read_separate_splits(
    files: FileSet,
    plan: DatasetPlan,
    labels: dict[str, np.ndarray],
    masks: Masks,
    progress: ProgressCallback | None,
) -> dict[str, Pairs]:
    splits: dict[str, Pairs] = {}
    for split in (split for split in SPLITS if split in labels):
        image, text = (plan.arrays[Role(split, modality)] for modality in MODALITIES)
        split_masks = [_read_split_mask(files, Role(split, each), len(labels[split])) for each in MODALITIES]
        if (
            split == "database"
            and "train" in splits
            and all(mask is None for mask in split_masks)
            and _equals_pairs(splits["train"], image, text, labels[split])
        ):
            continue
        target = split if "train" in labels or split == "query" else "train"
        has_image, has_text = (
            mask if split_mask is None and target == "train" else split_mask
            for mask, split_mask in zip(masks, split_masks, strict=True)
        )
        [texts] = read_features(text, mask=has_text, progress=progress)
        [images] = read_features(image, mask=has_image, progress=progress)
        splits[target] = Pairs(images, texts, labels[split], has_image, has_text)
    if "train" not in labels:
        _check_queries_not_in_database(files, plan, splits["query"], splits["train"])
    return {split: splits[split] for split in SPLITS if split in splits}


def _check_queries_not_in_database(
    files: FileSet, plan: DatasetPlan, queries: Pairs, database: Pairs
) -> None:
    """Reject a database that is trained on and has most queries. Real data may have a few duplicates."""
    if (shared_count := count_shared_rows(queries, database)) > len(queries) / 2:
        keys = {
            Role("train", role.content): [files.format_reference(array), "an array without the queries"]
            for role, array in plan.arrays.items()
            if role.split == "database"
        }
        problem = f"there is no training split, and the database contains {shared_count:,} of the queries"
        raise files.make_ambiguity_error(problem, keys)


def _read_split_mask(files: FileSet, role: Role, row_count: int) -> np.ndarray | None:
    """Return the mask that is named as the features of `role` with `has_`, such as has_image_te, if any."""
    for array in files.arrays:
        name = (array.name or array.path.stem).lower()
        if "has_" in name and parse_role(name.replace("has_", "")) == role:
            if len(mask := read_mask(array)) != row_count:
                raise InputError(f"{array} has {len(mask):,} rows, but {role} has {row_count:,}")
            return mask
    return None


def _equals_pairs(pairs: Pairs, image: LazyArray, text: LazyArray, labels: np.ndarray) -> bool:
    return (
        np.array_equal(labels, pairs.labels)
        and equals_features(text, pairs.text)
        and equals_features(image, pairs.image)
    )


def _read_nonempty_labels(array: LazyArray) -> Labels:
    labels = read_labels(array)
    if not labels.matrix.any():
        raise InputError(f"{array} has no labelled row; name the labels in keys")
    return labels


def _read_class_names(files: FileSet, class_count: int) -> list[ClassName] | None:
    """Return the files' `class_names`, if that array has a distinct string for each label column."""
    for array in files.arrays:
        if array.name == "class_names" and array.type_name in ("text", "cell") and array.size == class_count:
            names = array.read().ravel().tolist()
            if all(isinstance(name, str) for name in names) and len(set(names)) == class_count:
                return list(names)
    return None
