"""The contents of a data file, the roles of its arrays, and warnings about its values."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from oscmfh.data.dataset import Pairs, count_shared_rows
from oscmfh.data.features import MODALITIES, Features, iter_feature_blocks, to_dense
from oscmfh.data.labels import ClassName, is_sorted_by_class
from oscmfh.data.lazy_features import LazyFeatures
from oscmfh.data.preprocessing import compute_rms_radius, is_in_typical_range
from oscmfh.data.synthetic import SHAPES
from oscmfh.io.datasets.registry import DATASET_REGISTRY, SYNTHETIC_DATASETS
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.builder import read_dataset_values
from oscmfh.io.layout.names import Role
from oscmfh.io.layout.planning import DatasetPlan, plan_dataset
from oscmfh.io.layout.references import FileSet, open_files
from oscmfh.io.layout.roles import Keys
from oscmfh.utils.errors import InputError
from oscmfh.utils.progress import ProgressCallback

type Table = list[dict[str, str]]

# The scale of features on disk is estimated from about this many evenly spaced rows.
_SCALE_SAMPLE_SIZE = 2_000


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_data`. If the data cannot be loaded, only `arrays` and `error` are set."""

    arrays: Table
    error: InputError | None = None
    split_description: str = ""
    splits: Table = field(default_factory=list)
    classes: Table = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def inspect_data(
    sources: Sequence[str],
    keys: Keys | None = None,
    query_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> Inspection:
    """Inspect files and directories, or one registered dataset, which is never downloaded."""
    default_query_count = None
    if len(sources) == 1 and sources[0].lower() in SYNTHETIC_DATASETS:
        raise InputError(f"{sources[0]} is generated and has no file; inspect a file or a downloaded dataset")
    if len(sources) == 1 and (entry := DATASET_REGISTRY.get(sources[0].lower())):
        if not entry.path.exists():
            raise entry.make_not_found_error()
        sources, default_query_count = [str(entry.path)], SHAPES[entry.name].query_count
    with open_files(sources) as files:
        plan = None
        try:
            plan = plan_dataset(files, keys or {}, query_count, default_query_count)
            splits, class_names, _ = read_dataset_values(files, plan, progress)
        except InputError as error:
            return Inspection(_tabulate_arrays(files, plan), error)
        class_names = class_names or list(range(1, splits["train"].labels.shape[1] + 1))
        class_counts = {split: pairs.labels.sum(axis=0) for split, pairs in splits.items()}
        return Inspection(
            _tabulate_arrays(files, plan),
            split_description=plan.split_description
            + (f" ({plan.provenance.description})" if plan.provenance else ""),
            splits=[_summarize_split(split, pairs) for split, pairs in splits.items()],
            classes=[
                {"class": str(name)}
                | {split: f"{counts[column]:,}" for split, counts in class_counts.items()}
                for column, name in enumerate(class_names)
            ],
            warnings=[
                *_iter_layout_warnings(plan),
                *_iter_label_warnings(splits, class_names),
                *_iter_feature_warnings(splits),
            ],
        )


def _tabulate_arrays(files: FileSet, plan: DatasetPlan | None) -> Table:
    layout = plan.arrays if plan else {}
    roles = {str(array): _describe_role(role, array) for role, array in layout.items()}
    arrays = {str(array): array for array in files.arrays}
    arrays |= {str(array): array for array in layout.values() if str(array) not in arrays}
    return [
        {"array": files.format_reference(array), "shape": array.shape_text, "type": array.type_name}
        | ({"read as": roles.get(name, "not used")} if plan else {})
        for name, array in arrays.items()
    ]


def _describe_role(role: Role, array: LazyArray) -> str:
    if array.column_count == 1 or role.content == "rows":
        details = ["ids or names"] if role.content == "labels" else []
    else:
        details = ["transposed" if array.is_transposed else "rows first"]
    return ", ".join([str(role), *details, *array.remarks])


def _summarize_split(split: str, pairs: Pairs) -> dict[str, str]:
    summary = {"split": split, "rows": f"{len(pairs):,}"}
    for modality in MODALITIES:
        features = getattr(pairs, modality)
        storage = "dense" if isinstance(features[:0], np.ndarray) else "sparse"
        density = _count_row_nonzeros(features).mean() / features.shape[1]
        summary[modality] = f"{features.shape[1]:,} {storage}, {density:.1%} non-zero"
    counts = pairs.labels.sum(axis=1)
    return summary | {"labels per row": f"{counts.mean():.2f} ({counts.min()} to {counts.max()})"}


def _count_row_nonzeros(features: Features) -> np.ndarray:
    return np.concatenate(
        [
            np.count_nonzero(block, axis=1) if isinstance(block, np.ndarray) else np.diff(block.indptr)
            for _, block in iter_feature_blocks(features)
        ]
    )


def _count_constant_columns(features: Features) -> int:
    first_row, is_constant = to_dense(features[:1]), np.ones(features.shape[1], bool)
    for _, block in iter_feature_blocks(features):
        is_constant &= (to_dense(block) == first_row).all(axis=0)
        if not is_constant.any():
            break
    return int(is_constant.sum())


def _iter_layout_warnings(plan: DatasetPlan) -> Iterator[str]:
    image = next(array for role, array in plan.arrays.items() if role.content == "image")
    if re.search(r"\d", image.name) and not image.column_indices:
        yield f"{image.name} is read as the images; if it is the text, swap the two views in keys"


def _iter_label_warnings(splits: dict[str, Pairs], class_names: list[ClassName]) -> Iterator[str]:
    for split, pairs in splits.items():
        if unlabelled_count := np.count_nonzero(~pairs.labels.any(axis=1)):
            yield f"{split} rows with no label: {unlabelled_count:,}"
    labels = splits["train"].labels
    for mask, quantifier in ((~labels.any(axis=0), "no"), (labels.all(axis=0), "every")):
        if mask.any():
            names = ", ".join(str(class_names[column]) for column in np.flatnonzero(mask)[:10])
            yield f"classes that {quantifier} training row has: {names}{', …' if mask.sum() > 10 else ''}"
    if is_sorted_by_class(labels):
        yield "the training rows are sorted by class, which matters if they are streamed in file order"


def _iter_feature_warnings(splits: dict[str, Pairs]) -> Iterator[str]:
    train = splits["train"]
    for modality in MODALITIES:
        features = getattr(train, modality)
        if constant_count := _count_constant_columns(features):
            yield f"{modality} features that are constant over the training rows: {constant_count:,}"
        for split, pairs in splits.items():
            is_zero = _count_row_nonzeros(getattr(pairs, modality)) == 0
            if zero_row_count := np.count_nonzero(is_zero & pairs.masks[MODALITIES.index(modality)]):
                yield f"{split} rows whose {modality} features are all zero: {zero_row_count:,}"
        sample = (
            features[:: 1 + len(train) // _SCALE_SAMPLE_SIZE]
            if isinstance(features, LazyFeatures)
            else features
        )
        if not is_in_typical_range(sample):
            radius = f"RMS distance from the mean: {compute_rms_radius(sample):.2g}"
            yield f"the {modality} features are in extreme units ({radius}); `features: auto` rescales them"
        if features.shape == train.labels.shape and np.array_equal(to_dense(features), train.labels):
            yield f"the {modality} features equal the labels"
    if duplicate_count := count_shared_rows(splits["query"], train):
        yield f"queries that are also training rows: {duplicate_count:,}"
