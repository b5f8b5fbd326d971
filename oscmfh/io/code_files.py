"""Codes that another program saved, with the labels or relevance matrix to score them against."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from oscmfh.data.features import MODALITIES, to_dense
from oscmfh.data.labels import align_labels
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.bits import expand_bit_strings, read_packed_codes
from oscmfh.io.layout.conversion import read_labels, read_vector
from oscmfh.io.layout.joins import join_columns, join_rows
from oscmfh.io.layout.names import CONTENTS, Role, parse_role
from oscmfh.io.layout.orientation import Layout, orient_arrays
from oscmfh.io.layout.paths import Location, get_stem
from oscmfh.io.layout.references import FileSet, Source, open_files
from oscmfh.io.layout.roles import (
    Candidates,
    Keys,
    check_distinct_sources,
    exclude_assigned_columns,
    find_candidates,
    resolve_keys,
    select_sources,
)
from oscmfh.io.layout.splits import read_row_indices
from oscmfh.retrieval.evaluation import check_labels_in_common
from oscmfh.utils.errors import InputError, add_error_context

# The roles of each direction's query codes and database codes.
DIRECTIONS = {
    f"{query[0]}2{target[0]}": (Role("query", query), Role("database", target))
    for query, target in product(MODALITIES, repeat=2)
}
_RELEVANCE, _SELF_MATCHES = Role("", "relevance"), Role("own", "rows")
_LABEL_ROLES = (Role("query", "labels"), Role("database", "labels"))
_ROLES = [Role(split, content) for split in ("query", "database") for content in CONTENTS]


@dataclass(frozen=True)
class ExternalCodes:
    """The result of `read_codes`.

    Attributes:
        codes: The packed codes.
        labels: The label matrices of "query" and "database", if labels were read.
        relevance: A queries × database matrix, if a key named one.
        self_match_indices: Each query's index in the database, if a key named them.
        seconds: The training times that the file reports.
        array_summary: The sentence that lists the arrays that were read.
        notes: Remarks on values that are not bits.
    """

    codes: dict[Role, np.ndarray]
    bits: int
    directions: list[str]
    labels: dict[str, np.ndarray]
    relevance: np.ndarray | None
    self_match_indices: np.ndarray | None
    seconds: np.ndarray | None
    array_summary: str
    notes: list[str]


def read_codes(
    source: Location | Sequence[Location],
    keys: Keys | None = None,
    *,
    directions: Sequence[str] = (),
    packed: bool | None = None,
    relevance_rows: str | None = None,
    row_counts: Mapping[str, int] | None = None,
    bits: int | None = None,
) -> ExternalCodes:
    """Read codes from a file, a directory or a list of files.

    Args:
        keys: References by role, for arrays whose names are not recognised, as in `{"query_image": "Bx"}`.
        directions: Keys of `DIRECTIONS`. The default is those in the file, cross-modal if there are any.
        packed: Whether an integer holds several bits. If it is None, integers that may do so are rejected.
        relevance_rows: "queries" or "database": the meaning of the rows of a square relevance matrix.
        row_counts: The expected row counts of "query" and "database". If it is given, no labels are read.
        bits: The expected code length.
    """
    with open_files(source, uses_options=not row_counts) as files:
        explicit = resolve_keys(files, keys or {}, [*_ROLES, _RELEVANCE, _SELF_MATCHES])
        candidates = _find_code_candidates(files, explicit)
        directions = list(dict.fromkeys(directions or _list_default_directions(candidates, explicit)))
        arrays = _build_layout(files, candidates, explicit, directions, row_counts)
        if _RELEVANCE in explicit:
            arrays[_RELEVANCE] = _orient_relevance(
                explicit[_RELEVANCE].interpretations, arrays, relevance_rows
            )
        arrays = _join_tables(files, arrays, has_self_matches=_SELF_MATCHES in explicit)
        code_arrays = {role: array for role, array in arrays.items() if role.content in MODALITIES}
        if not packed:
            _check_not_features(files, code_arrays, explicit)
        codes, code_length, notes = read_packed_codes(code_arrays, packed, bits)

        labels = _read_label_matrices(files, arrays) if _LABEL_ROLES[0] in arrays else {}
        relevance = _read_relevance(arrays[_RELEVANCE]) if _RELEVANCE in arrays else None
        self_matches = seconds = None
        if _SELF_MATCHES in explicit:
            arrays[_SELF_MATCHES] = explicit[_SELF_MATCHES].interpretations[0]
            self_matches = _read_self_matches(arrays, labels)
        if not files.uses_options:
            seconds = next((read_vector(a, "seconds") for a in files.arrays if a.name == "seconds"), None)
        summary = files.format_summary(arrays)
    return ExternalCodes(
        codes, code_length, directions, labels, relevance, self_matches, seconds, summary, notes
    )


def read_codes_for_scoring(
    sources: Sequence[Location],
    keys: Keys,
    directions: Sequence[str],
    packed: bool | None,
    relevance_rows: str | None,
) -> ExternalCodes:
    """Call `read_codes`. For one cross-modal direction, also read the other's codes if the file has them.

    Only codes of the same modality show which queries are in the database.
    """
    read = partial(read_codes, sources, keys, packed=packed, relevance_rows=relevance_rows)
    if set(directions) in ({"i2t"}, {"t2i"}):
        with suppress(InputError):
            return replace(read(directions=["i2t", "t2i"]), directions=[directions[0]])
    return read(directions=directions)


def _find_code_candidates(files: FileSet, explicit: dict[Role, Source]) -> Candidates:
    """Return the candidates of each role. Without a database, the training rows are the database."""
    named = find_candidates(files, explicit)

    def list_sources(splits: Sequence[str], content: str) -> list[Source]:
        return [source for split in splits for source in named.get(Role(split, content), [])]

    query_splits, database_priorities = ["query"], [["database", "code_database"], ["train"], [""]]
    # If the queries' names say "codes", the names that do not are a dataset's features.
    has_code_names = any(role.split == "query" and role.content.endswith("codes") for role in named)
    candidates: Candidates = {}
    label_splits = [split for splits in database_priorities for split in splits]
    for split, modality in product(("query", "database"), MODALITIES):
        contents = [f"{modality}_codes"] if has_code_names else [modality, f"{modality}_codes"]
        # Codes without a modality are the database of both modalities, or the queries of image hashing.
        if modality == "image" or (split == "database" and not list_sources(query_splits, "codes")):
            contents.append("codes")
        options = product([query_splits] if split == "query" else database_priorities, contents)
        splits, content = next((option for option in options if list_sources(*option)), ([], ""))
        candidates[Role(split, modality)] = list_sources(splits, content)
        if split == "database" and list_sources(splits, "labels"):
            label_splits = splits
    for role, splits in zip(_LABEL_ROLES, (query_splits, label_splits), strict=True):
        candidates[role] = list_sources(splits, "labels")
    return candidates | {role: [source] for role, source in explicit.items()}


def _list_default_directions(candidates: Candidates, explicit: dict[Role, Source]) -> list[str]:
    """Return the directions with both arrays, cross-modal if possible, and those with one explicit array."""
    complete = [name for name, roles in DIRECTIONS.items() if all(candidates[role] for role in roles)]
    defaults = [name for name in ("i2t", "t2i") if name in complete] or complete
    unused_roles = set(explicit).difference(*(DIRECTIONS[name] for name in defaults))
    incomplete = [name for name in ("i2t", "t2i") if unused_roles.intersection(DIRECTIONS[name])]
    return defaults + incomplete or ["i2t", "t2i"]


def _build_layout(
    files: FileSet,
    candidates: Candidates,
    explicit: dict[Role, Source],
    directions: list[str],
    row_counts: Mapping[str, int] | None,
) -> Layout:
    """Return the oriented codes of `directions`, and the labels if they define relevance."""
    required = {role for name in directions for role in DIRECTIONS[name]}
    if _RELEVANCE in explicit:
        matrix = explicit[_RELEVANCE].interpretations[0]
        is_square = matrix.row_count == matrix.column_count
        row_counts = dict.fromkeys(("query", "database"), matrix.row_count) if is_square else None
    elif not row_counts:
        required.update(_LABEL_ROLES)
        if not any(candidates[role] for role in _LABEL_ROLES):
            problem = "no labels are recognised; name them, or pass a relevance matrix with --relevance"
            raise files.make_ambiguity_error(problem, {role: [] for role in _LABEL_ROLES})
    sources = select_sources(files, {role: candidates[role] for role in _ROLES if role in required})
    interpretations = {
        role: source.interpretations if role in _LABEL_ROLES else expand_bit_strings(source.interpretations)
        for role, source in exclude_assigned_columns(sources).items()
    }
    arrays = orient_arrays(files, interpretations, explicit, row_counts or {}, column_groups=[MODALITIES])
    check_distinct_sources(files, arrays, shareable=[{"query", "database", *MODALITIES}])
    return arrays


def _join_tables(files: FileSet, arrays: Layout, has_self_matches: bool) -> Layout:
    """Join each split's arrays by id, and the codes by heading. A relevance matrix has ids on both axes."""
    arrays = dict(arrays)
    for split in ("query", "database"):
        group = {role: array for role, array in arrays.items() if role.split == split or role == _RELEVANCE}
        arrays |= join_rows(files, group, positional_roles=[_SELF_MATCHES] if has_self_matches else [])
        if _RELEVANCE in arrays:
            arrays[_RELEVANCE] = arrays[_RELEVANCE].transpose()
    return join_columns(files, arrays, MODALITIES)


def _check_not_features(files: FileSet, code_arrays: Layout, explicit: dict[Role, Source]) -> None:
    """Reject real values under a dataset's name, such as `I_db`, unless the user named them as codes."""
    for role, array in code_arrays.items():
        name_role = parse_role(array.name or get_stem(array.path))
        has_dataset_name = (
            name_role and name_role.split != "code_database" and "codes" not in name_role.content
        )
        may_be_features = role.split == "database" and role not in explicit and has_dataset_name
        if may_be_features and len(np.unique(to_dense(next(array.iter_blocks())[1]))) > 3:
            problem = f"{files.format_reference(array)} looks like features. If it contains codes, name it"
            raise files.make_ambiguity_error(problem, {role: [] for role in code_arrays})


def _get_row_counts(arrays: Layout) -> tuple[int, int]:
    """Return the numbers of queries and of database items."""
    counts = {role.split: array.row_count for role, array in arrays.items() if role.content in MODALITIES}
    return counts["query"], counts["database"]


def _read_label_matrices(files: FileSet, arrays: Layout) -> dict[str, np.ndarray]:
    labels = [read_labels(arrays[role]) for role in _LABEL_ROLES]
    with add_error_context(files.location):
        query, database = align_labels(*labels)
        check_labels_in_common(query, database)
    return {"query": query, "database": database}


def _read_self_matches(arrays: Layout, labels: dict[str, np.ndarray]) -> np.ndarray:
    array, (query_count, database_count) = arrays[_SELF_MATCHES], _get_row_counts(arrays)
    [indices] = read_row_indices({_SELF_MATCHES.split: array}, database_count)[0].values()
    if len(indices) != query_count:
        raise InputError(
            f"{array} selects {len(indices):,} rows; expected one for each of {query_count:,} queries"
        )
    if labels and (labels["database"][indices] != labels["query"]).any(axis=1).mean() > 0.5:
        raise InputError(
            f"{array}: most of these rows have other labels, so they are not the queries; "
            "check the indices, and whether they count from 0 or from 1"
        )
    return indices


def _orient_relevance(
    interpretations: list[LazyArray], arrays: Layout, relevance_rows: str | None
) -> LazyArray:
    shape, stored = _get_row_counts(arrays), interpretations[0]
    matches = [
        array
        for array in interpretations
        if array.is_numeric and (array.row_count, array.column_count) == shape
    ]
    if not matches:
        raise InputError(f"{stored} is {stored.shape_text}; expected {shape[0]:,} × {shape[1]:,} numbers")
    if len(matches) > 1 and not relevance_rows and not np.array_equal(matrix := stored.read(), matrix.T):
        raise InputError(f"{stored} is square; add --relevance-rows queries, or --relevance-rows database")
    return matches[-1 if relevance_rows == "database" else 0]


def _read_relevance(array: LazyArray) -> np.ndarray:
    matrix = array.read()
    if matrix.min() < 0 and np.all(np.abs(matrix) == 1):
        matrix = matrix > 0
    if not (matrix.min() >= 0 and 0 < matrix.max() < np.inf):
        raise InputError(f"{array} must be 0/1, −1/+1 or grades from 0 up, with at least one relevant item")
    return np.ascontiguousarray(matrix)
