"""The plan of a dataset: its arrays, oriented and joined, and the rows of each split."""

from dataclasses import dataclass

import numpy as np

from oscmfh.data.dataset import split_query_rows
from oscmfh.data.features import MODALITIES
from oscmfh.data.labels import MIN_ROWS_FOR_ID_DETECTION
from oscmfh.io.layout.conversion import check_feature_array, read_labels, read_mask
from oscmfh.io.layout.joins import join_columns, join_rows
from oscmfh.io.layout.names import MODALITY_MASKS, TRAINING_ROLES, Role, parse_role
from oscmfh.io.layout.orientation import Layout, orient_arrays
from oscmfh.io.layout.references import FileSet
from oscmfh.io.layout.roles import Keys, assign_dataset_roles, check_distinct_sources
from oscmfh.io.layout.splits import build_indexed_split
from oscmfh.io.layout.unused import check_unused_features, check_unused_index_vectors
from oscmfh.io.provenance import Provenance, read_provenance
from oscmfh.utils.errors import InputError, add_error_context
from oscmfh.utils.memory import check_available_memory

# Row indices, their sort order and a sparse row pointer are all in memory while a split is built.
_BYTES_PER_ROW = 48
_MAX_DEFAULT_QUERY_COUNT = 2_000


@dataclass(frozen=True)
class DatasetPlan:
    """`row_indices` selects each split from arrays of all rows; it is empty if each split has its own."""

    provenance: Provenance | None
    arrays: Layout
    row_indices: dict[str, np.ndarray]
    split_description: str


def plan_dataset(
    files: FileSet, keys: Keys, query_count: int | None, default_query_count: int | None
) -> DatasetPlan:
    """Plan how to read `files`. `default_query_count` applies if nothing else sets a split."""
    provenance = read_provenance(files.paths[0]) if len(files.paths) == 1 else None
    default_query_count = (provenance.queries if provenance else None) or default_query_count
    explicit_roles = {role for key in keys if (role := parse_role(key))}
    arrays, vectors = _build_layout(files, keys, None if provenance else explicit_roles)
    if any(array.path not in files.paths for role, array in arrays.items() if role.content in MODALITIES):
        provenance = None
    splits = {role.split for role in arrays if role not in TRAINING_ROLES}
    if query_count is not None and (vectors or "query" in splits):
        raise InputError(f"{files.location} has its own split; remove `queries`")
    if "query" in splits:
        if (
            len({role.split for role in explicit_roles} & splits) < 2
        ):  # Keys for two splits define the layout.
            check_unused_features(files, arrays | vectors)
        return DatasetPlan(provenance, arrays | vectors, {}, "its own split")
    if len(splits) > 1:
        raise InputError(
            f"{files.location} has no queries; set query_image, query_text and query_labels in keys"
        )

    arrays = {
        role if role in TRAINING_ROLES else Role("", role.content): array for role, array in arrays.items()
    }
    row_count = arrays[Role("", "labels")].row_count
    arrays |= vectors
    if query_count is None and not any(role.content == "rows" for role in explicit_roles):
        check_unused_index_vectors(files, arrays, row_count)
    if vectors:
        vectors_by_split = {role.split: array for role, array in vectors.items()}
        return DatasetPlan(provenance, arrays, *build_indexed_split(vectors_by_split, row_count))
    if provenance and provenance.repeats_photos:
        raise InputError(
            f"{files.location} has several rows for one image, so a random split would train on the queries' "
            "images; join each image's texts in one row and embed again, or set the key query_rows"
        )
    if query_count is None and default_query_count and default_query_count < row_count:
        query_count = default_query_count
    with add_error_context(f"{files.location}: queries"):
        return DatasetPlan(provenance, arrays, *_build_random_split(arrays, query_count))


def _build_layout(files: FileSet, keys: Keys, explicit_roles: set[Role] | None) -> tuple[Layout, Layout]:
    """Return the features and labels, and the index vectors. `explicit_roles=None` means all roles."""
    interpretations = {
        role: source.interpretations for role, source in assign_dataset_roles(files, keys).items()
    }
    vectors = {role: interpretations.pop(role)[0] for role in list(interpretations) if role.content == "rows"}
    training_only = {role: interpretations.pop(role) for role in TRAINING_ROLES if role in interpretations}
    arrays = orient_arrays(
        files, interpretations, set(interpretations) if explicit_roles is None else explicit_roles
    )
    check_distinct_sources(files, arrays | vectors, shareable=[{"train", "database"}])
    for role, array in arrays.items():
        check_available_memory(array.row_count * _BYTES_PER_ROW, array)
        if role.content in MODALITIES:
            check_feature_array(array)

    splits = list(dict.fromkeys(role.split for role in arrays))
    training_split = next(split for split in ("", "train", "database") if split in splits)
    training_count = arrays[Role(training_split, "labels")].row_count
    extras: Layout = {}
    for role, candidates in training_only.items():
        extras |= orient_arrays(files, {role: candidates}, [role], {role.split: training_count})
    for split in splits:
        group = {role: array for role, array in arrays.items() if role.split == split}
        group |= extras if split == training_split else {}
        arrays |= join_rows(files, group, positional_roles=vectors)
    for modality in MODALITIES:
        arrays = _drop_label_copies(join_columns(files, arrays, [modality]), modality)
    return arrays, vectors


def _drop_label_copies(arrays: Layout, modality: str) -> Layout:
    """Remove a column that repeats the class ids in every split from features that are whole text files."""
    roles = [role for role in arrays if role.content == modality]
    tables = [(arrays[role], arrays[Role(role.split, "labels")]) for role in roles]
    if sum(features.row_count for features, _ in tables) < MIN_ROWS_FOR_ID_DETECTION or not all(
        features.column_indices and not features.name and labels.column_count == 1
        for features, labels in tables
    ):
        return arrays
    is_copy = np.ones(tables[0][0].column_count, bool)
    for features, label_array in tables:
        labels = read_labels(label_array)
        class_ids = [name for name in labels.names or [] if isinstance(name, int)]
        if len(class_ids) != labels.shape[1]:
            return arrays
        is_copy &= (features.read() == (labels.sparse @ np.array(class_ids, float))[:, None]).all(axis=0)
    if is_copy.all() or not is_copy.any():
        return arrays
    remark = "without its copy of the labels"
    return arrays | {role: arrays[role].take(np.flatnonzero(~is_copy), 1, remark) for role in roles}


def _build_random_split(arrays: Layout, query_count: int | None) -> tuple[dict[str, np.ndarray], str]:
    """Return the row indices of a seeded split, and its description. Only complete pairs become queries."""
    is_complete = np.ones(arrays[Role("", "labels")].row_count, bool)
    for role in arrays.keys() & MODALITY_MASKS:
        is_complete &= read_mask(arrays[role])
    candidates = np.flatnonzero(is_complete)
    default_count = max(1, min(len(candidates) // 10, _MAX_DEFAULT_QUERY_COUNT))
    count = default_count if query_count is None else query_count
    query_indices = candidates[split_query_rows(len(candidates), count)[0]]
    train_indices = np.delete(np.arange(len(is_complete)), query_indices)
    description = f"a {'default ' if query_count is None else ''}seeded split of {count:,} queries"
    return {"train": train_indices, "query": query_indices}, description
