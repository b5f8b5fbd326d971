"""The entry points: load a dataset by name or path, or the arrays of some items by reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from oscmfh.data.dataset import Dataset
from oscmfh.data.features import MODALITIES, Features, Modality, to_dense
from oscmfh.data.labels import Labels
from oscmfh.data.synthetic import SHAPES, generate_dataset
from oscmfh.io.datasets.registry import DATASET_REGISTRY, SYNTHETIC_DATASETS, list_dataset_names
from oscmfh.io.datasets.verification import verify_registered_dataset
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.builder import read_dataset_values
from oscmfh.io.layout.conversion import read_features, read_item_ids, read_labels
from oscmfh.io.layout.joins import join_rows
from oscmfh.io.layout.names import Role
from oscmfh.io.layout.orientation import orient_arrays
from oscmfh.io.layout.paths import Location, get_stem, to_paths
from oscmfh.io.layout.planning import plan_dataset
from oscmfh.io.layout.references import Source, open_files
from oscmfh.io.layout.roles import Keys, check_distinct_sources, exclude_assigned_columns
from oscmfh.utils.errors import InputError, make_unknown_name_error
from oscmfh.utils.progress import ProgressCallback

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ItemArrays:
    """The result of `read_items`. Features that have headings are data frames, so that they can be joined."""

    ids: list[int | str] | None
    features: dict[Modality, Features | pd.DataFrame]
    labels: Labels | None
    array_summary: str


def load_dataset(
    source: Location | Sequence[Location],
    *,
    queries: int | None = None,
    keys: Keys | None = None,
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Load a registered dataset by name, or a file, a directory or a list of files.

    Args:
        source: A name such as "wiki", a path as a string or a `Path`, or a list of paths.
        queries: The number of rows to hold out as queries, if the data has no split.
        keys: The array of each role, as in `{"image": "X{1}", "labels": "classes.csv:3"}`.
        progress: A function of the processed and the total byte count of a download or a large array.

    >>> data = load_dataset("demo")
    >>> data.train.image.shape, len(data.queries), data.description
    ((4000, 64), 400, 'generated data')
    """
    name = source.lower() if isinstance(source, str) else ""
    if name in SYNTHETIC_DATASETS:
        if queries is not None or keys:
            raise InputError(f"{name} is generated, with its own split; remove `queries` and `keys`")
        return generate_dataset(SHAPES[SYNTHETIC_DATASETS[name]], name)
    if name in DATASET_REGISTRY:
        path = DATASET_REGISTRY[name].fetch(progress)
        dataset = _load_files(path, queries, keys, SHAPES[name].query_count, progress)
        return verify_registered_dataset(DATASET_REGISTRY[name], path, dataset, has_keys=bool(keys))
    paths = to_paths(source)
    if not paths:
        raise InputError("the list of data files is empty; name at least one")
    if name.replace("-", "").replace("_", "").isalnum() and not paths[0].exists():
        raise make_unknown_name_error("dataset or file", source, list_dataset_names())
    return _load_files(source, queries, keys, progress=progress)


def read_items(
    ids: Location | None = None,
    image: Location | None = None,
    text: Location | None = None,
    labels: Location | None = None,
    feature_counts: Sequence[int | None] | None = None,
    row_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> ItemArrays:
    """Read the given arrays of some items, oriented by their shapes and joined by their ids.

    Args:
        ids, image, text, labels: Each is `FILE`, `FILE:ARRAY` or `FILE:COLUMN`.
        feature_counts: The expected numbers of image and text features. Either may be None.
        row_count: The number of items, if it is known.
        progress: As for `load_dataset`.
    """
    references = {"ids": ids, "image": image, "text": text, "labels": labels}
    column_counts: dict[str, int | None] = {
        "ids": 1,
        **dict(zip(MODALITIES, feature_counts or (), strict=False)),
    }
    with open_files(uses_options=True) as files:
        sources = {Role("", name): files.resolve(value, name) for name, value in references.items() if value}
        interpretations = {
            role: _filter_by_column_count(source, role, column_counts.get(role.content))
            for role, source in exclude_assigned_columns(sources).items()
        }
        layout = orient_arrays(files, interpretations, set(sources), {"": row_count} if row_count else {})
        check_distinct_sources(files, layout, shareable=[set(MODALITIES)])
        item_ids = read_item_ids(layout[Role("", "ids")]) if ids else None
        layout = join_rows(files, layout, item_ids=item_ids)
        arrays = {role.content: array for role, array in layout.items()}
        return ItemArrays(
            item_ids,
            {
                modality: _read_feature_table(arrays[modality], progress)
                for modality in MODALITIES
                if modality in arrays
            },
            read_labels(arrays["labels"]) if labels else None,
            files.format_summary(layout),
        )


def _filter_by_column_count(source: Source, role: Role, column_count: int | None) -> list[LazyArray]:
    arrays = [array for array in source.interpretations if column_count in (None, array.column_count)]
    if not arrays:
        stored = source.interpretations[0]
        raise InputError(f"{stored} is {stored.shape_text}; {role} must have {column_count:,} column(s)")
    return arrays


def _read_feature_table(array: LazyArray, progress: ProgressCallback | None) -> Features | pd.DataFrame:
    [features] = read_features(array, progress=progress)
    if not (headings := array.read_headings()):
        return features
    import pandas as pd

    return pd.DataFrame(to_dense(features), columns=headings, copy=False)


def _load_files(
    source: Location | Sequence[Location],
    query_count: int | None,
    keys: Keys | None,
    default_query_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> Dataset:
    with open_files(source) as files:
        plan = plan_dataset(files, keys or {}, query_count, default_query_count)
        values = read_dataset_values(files, plan, progress)
    paths = [path.resolve() if path.is_dir() else path for path in to_paths(source)]
    origin = " + ".join(path.name for path in paths)
    if plan.provenance:
        origin += f" ({plan.provenance.description})"
    return Dataset(
        paths[0].name if paths[0].is_dir() else get_stem(paths[0]),
        f"{origin} with {plan.split_description}",
        values.splits["train"],
        values.splits["query"],
        values.splits.get("database"),
        chunk_size=plan.provenance.chunk_size if plan.provenance else None,
        seen_labels=values.seen_labels,
        arrays=files.format_summary(plan.arrays),
        class_names=values.class_names,
        loader=partial(
            _load_files,
            [path.absolute() for path in paths],
            query_count,
            dict(keys or {}),
            default_query_count,
        ),
    )
