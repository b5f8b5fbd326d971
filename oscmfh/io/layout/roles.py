"""Assignment of arrays to roles, by the user's `keys` and otherwise by their names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import replace
from itertools import combinations, product

import numpy as np

from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.text.matrices import MatrixReader
from oscmfh.io.layout.conversion import read_labels
from oscmfh.io.layout.names import CONTENTS, MODALITY_MASKS, ROLES, TRAINING_ROLES, Role, parse_role
from oscmfh.io.layout.paths import Location
from oscmfh.io.layout.references import FileSet, Source, is_range
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error

type Keys = Mapping[str, Location]
type Candidates = dict[Role, list[Source]]


def assign_dataset_roles(files: FileSet, keys: Keys) -> dict[Role, Source]:
    if not (keys or files.arrays or len(files.paths) > 1):
        raise InputError(
            f"{files.location} has no arrays; specify an array file, a directory of them or a glob of "
            "shards such as 'data/*.parquet', or name text files in keys"
        )
    masks = {role: array for role in MODALITY_MASKS for array in files.arrays if array.name == str(role)}
    explicit = masks | resolve_keys(files, keys, [*ROLES, *TRAINING_ROLES])
    candidates = {
        role: sources for role, sources in find_candidates(files, explicit).items() if role in ROLES
    }
    with add_error_context(files.location):
        required = _list_required_roles(
            candidates, {role: explicit[role] for role in explicit if role in ROLES}
        )
    sources = select_sources(files, {role: candidates.get(role, []) for role in required}) | explicit
    return exclude_assigned_columns(sources)


def resolve_keys(files: FileSet, keys: Keys, roles: list[Role]) -> dict[Role, Source]:
    """Return the source that the user named for each role. `roles` are the valid ones."""
    explicit: dict[Role, Source] = {}
    roles_by_name = {str(role): role for role in roles}
    with add_error_context(files.location if files.uses_options else f"{files.location}: keys"):
        for key, reference in keys.items():
            if (role := roles_by_name.get(key) or parse_role(str(key))) is None or role not in roles:
                raise make_unknown_name_error("role", key, roles_by_name)
            if role in explicit:
                raise InputError(f"{role} is given twice; remove one of its keys")
            with add_error_context(files.format_key(role)):
                explicit[role] = files.resolve(str(reference), role.content)
    return explicit


def find_candidates(files: FileSet, explicit: dict[Role, Source]) -> Candidates:
    """Return for each role its `explicit` source, or else all sources whose names spell it."""
    assigned = set(map(str, explicit.values()))
    candidates: Candidates = defaultdict(list)
    for source, role in files.iter_named_roles(files.paths):
        if str(source) not in assigned:
            candidates[role].append(source)
    candidates.update({role: [source] for role, source in explicit.items()})
    for split in [role.split for role in candidates if role.content == "y"]:
        # `Y` is the labels if it is a vector or equals them. Otherwise it takes whichever role is missing.
        text_role, labels_role = Role(split, "text"), Role(split, "labels")
        has_text, labels = text_role in candidates, candidates.get(labels_role, [])[:1]
        for source in candidates.pop(Role(split, "y")):
            if (has_text and not labels) or _is_vector(source) or _are_equal_labels([*labels, source]):
                candidates[labels_role] += [] if labels else [source]
            elif labels and text_role not in explicit:
                candidates[text_role].append(source)
    return dict(candidates)


def select_sources(files: FileSet, candidates: Candidates) -> dict[Role, Source]:
    """Return the only candidate of each role, or raise AmbiguousLayoutError if it has none or several."""
    candidates = {role: sources or files.find_fallback_sources(role) for role, sources in candidates.items()}
    labels = {role: sources for role, sources in candidates.items() if role.content == "labels"}
    for role, sources in labels.items():
        # Class ids and an equal one-hot matrix are one candidate. All splits then use the same format.
        if _are_equal_labels(sources):
            uses_ids = all(any(map(_is_vector, alternatives)) for alternatives in labels.values())
            candidates[role] = [min(sources, key=lambda source: _is_vector(source) != uses_ids)]
    references = {role: sorted(map(files.format_reference, sources)) for role, sources in candidates.items()}
    for role, names in references.items():
        if len(names) != 1:
            problem = (
                f"{role} could be {' or '.join(names)}" if names else f"no array is recognised as {role}"
            )
            raise files.make_ambiguity_error(problem, references)
    return {role: sources[0] for role, sources in candidates.items()}


def exclude_assigned_columns(sources: dict[Role, Source]) -> dict[Role, Source]:
    """Make each matrix that is a whole text file skip the columns that other roles read from that file."""
    matrices = {
        role: source
        for role, source in sources.items()
        if isinstance(source, MatrixReader) and not source.selector
    }
    result = dict(sources)
    for role, matrix in matrices.items():
        others = [
            source for key, source in sources.items() if key not in matrices and source.path == matrix.path
        ]
        columns = {
            index
            for other in others
            if not is_range(other)
            for index in other.interpretations[0].column_indices
        }
        if columns:
            result[role] = replace(matrix, excluded_columns=frozenset(columns))
    return result


def check_distinct_sources(
    files: FileSet, arrays: dict[Role, LazyArray], shareable: Iterable[set[str]]
) -> None:
    """Reject an array or text column with two roles, unless they differ only within a set in `shareable`."""
    for (first_role, first), (second_role, second) in combinations(arrays.items(), 2):
        difference = set(first_role) ^ set(second_role)
        if first.path != second.path or any(difference <= allowed for allowed in shareable):
            continue
        if common_columns := set(first.column_indices) & set(second.column_indices):
            subject = f"column {min(common_columns) + 1} of {first.path.name}"
        elif first.name == second.name and not first.column_indices:
            subject = files.format_reference(first)
        else:
            continue
        raise InputError(f"{files.location}: {subject} cannot be both {first_role} and {second_role}")


def _list_required_roles(candidates: Candidates, explicit: dict[Role, Source]) -> list[Role]:
    """Return the layout's roles: arrays per split, or else arrays of all rows and any index vectors."""
    explicit_splits, splits = (
        {r.split for r in roles if r.content in CONTENTS} for roles in (explicit, candidates)
    )
    if "" in explicit_splits and len(explicit_splits) > 1:
        raise InputError("keys name both arrays of all rows and arrays of one split; use only one layout")
    complete_splits = {
        split for split in splits if all(Role(split, content) in candidates for content in CONTENTS)
    }
    is_unsplit = splits <= {""} or (Role("", "image") in candidates and "query" not in complete_splits)
    has_row_keys = any(role.content == "rows" for role in explicit)
    if "" in explicit_splits or has_row_keys or (is_unsplit and not explicit_splits):
        # A range is the user's own split, which the file's index vectors would overlap.
        vectors = explicit if any(map(is_range, explicit.values())) else candidates
        return [role for role in ROLES if not role.split or (role.content == "rows" and role in vectors)]
    if "query" in explicit_splits and len(explicit_splits) > 1:
        splits = explicit_splits | complete_splits  # The keys define the splits, so one array adds none.
    if not splits & {"train", "database"}:
        splits.add("train")
    return [role for role in ROLES if role.split in splits - {""} and role.content in CONTENTS]


def _is_vector(source: Source) -> bool:
    with suppress(InputError):
        return source.interpretations[0].is_vector
    return False


def _are_equal_labels(sources: list[Source]) -> bool:
    """Whether there are several `sources`, and all assign the same classes to the rows."""

    def read_nonempty_columns(array: LazyArray) -> np.ndarray:
        matrix = read_labels(array).matrix
        return matrix[:, matrix.any(axis=0)]

    def are_equal(first: Source, second: Source) -> bool:
        pairs = product(first.interpretations, second.interpretations)
        for left, right in sorted(pairs, key=lambda pair: -pair[0].row_count):
            if left.row_count == right.row_count and len({left.column_count, right.column_count} - {1}) < 2:
                return np.array_equal(read_nonempty_columns(left), read_nonempty_columns(right))
        return False

    with suppress(InputError):
        return len(sources) > 1 and all(are_equal(sources[0], other) for other in sources[1:])
    return False
