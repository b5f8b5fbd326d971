"""The choice of orientation and header for each array, such that all shapes are consistent."""

from collections.abc import Collection, Mapping
from itertools import product

from oscmfh.data.features import MAX_FEATURE_COUNT, MODALITIES
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.names import CONTENTS, Role
from oscmfh.io.layout.references import FileSet
from oscmfh.utils.errors import InputError

type Layout = dict[Role, LazyArray]


def orient_arrays(
    files: FileSet,
    interpretations: dict[Role, list[LazyArray]],
    explicit_roles: Collection[Role],
    row_counts: Mapping[str, int] = {},
    column_groups: Collection[Collection[str]] = (["image"], ["text"]),
) -> Layout:
    """Choose one of each role's `interpretations`, so that every array has one row per sample.

    Args:
        explicit_roles: The roles that the user named. They are read as stored if nothing else decides.
        row_counts: The row count of each split for which it is known.
        column_groups: Groups of contents whose arrays must have equal column counts.
    """
    layouts_by_split = [
        _list_consistent_layouts(
            files,
            {role: arrays for role, arrays in interpretations.items() if role.split == split},
            row_counts.get(split),
        )
        for split in dict.fromkeys(role.split for role in interpretations)
    ]
    layouts = [
        {role: split[role] for split in splits for role in split} for splits in product(*layouts_by_split)
    ]
    for contents in column_groups:
        counts = ", ".join(
            f"{files.format_reference(a)} {a.column_count:,}" for a in _select(layouts[0], contents)
        )
        layouts = [
            layout for layout in layouts if len({a.column_count for a in _select(layout, contents)}) < 2
        ]
        if not layouts:
            raise InputError(f"{files.location}: column counts differ: {counts}; they must be equal")
    best, *others = sorted(layouts, key=lambda layout: _compute_penalty(layout, explicit_roles))
    for other in others:
        if _compute_penalty(other, explicit_roles) == _compute_penalty(best, explicit_roles):
            keys = {role: _suggest_references(files, best[role], other[role]) for role in best}
            if any(best[role].has_header != other[role].has_header for role in best):
                raise files.make_ambiguity_error("a first line may be a header or a row", keys)
            if any(len(references) > 1 for references in keys.values()):
                problem = "the shapes fit both rows first and features first (X' is features first)"
                raise files.make_ambiguity_error(problem, keys)
    return best


def _list_consistent_layouts(
    files: FileSet, interpretations: dict[Role, list[LazyArray]], row_count: int | None
) -> list[Layout]:
    """Return the layouts of one split in which all arrays have the same row count."""
    layouts = [
        dict(zip(interpretations, arrays, strict=True))
        for arrays in product(*interpretations.values())
        if {array.row_count for array in arrays} == {row_count or arrays[0].row_count}
    ]
    if not layouts:
        stored = [arrays[0] for arrays in interpretations.values()]
        shapes = ", ".join(f"{files.format_reference(array)} is {array.shape_text}" for array in stored)
        hint = f"expected {row_count:,} rows each" if row_count else "each array needs one row per item"
        if any(array.has_header is False for array in stored):
            hint += ", and if a text file begins with a header, write FILE:header=yes"
        raise InputError(f"{files.location}: row counts differ: {shapes}; {hint}")
    return layouts


def _select(layout: Layout, contents: Collection[str]) -> list[LazyArray]:
    return [array for role, array in layout.items() if role.content in contents]


def _compute_penalty(layout: Layout, explicit_roles: Collection[Role]) -> tuple[int, ...]:
    """Return the evidence against `layout`, most significant first. A square array follows the others."""

    def is_mixed(group: list[LazyArray]) -> bool:
        return len({array.is_transposed for array in group if not array.is_vector}) > 1

    arrays, features = _select(layout, CONTENTS), _select(layout, MODALITIES)
    # Features and labels often have opposite orientations, so labels alone cannot orient square features.
    peers = features if features and all(a.row_count == a.column_count for a in features) else arrays
    return (
        any(a.column_count > MAX_FEATURE_COUNT for a in arrays) + any(a.column_count == 1 for a in features),
        any(array.row_count == 1 for array in arrays),
        sum(is_mixed([a for a in peers if a.path == path]) for path in {array.path for array in arrays}),
        sum(is_mixed(_select(layout, [content])) for content in CONTENTS),
        is_mixed(features),
        is_mixed(peers),
        sum(array.is_transposed for role, array in layout.items() if role in explicit_roles),
    )


def _suggest_references(files: FileSet, first: LazyArray, second: LazyArray) -> list[str]:
    """Return the references that select each of two interpretations of one array."""
    reference = files.format_reference(first)
    if first.has_header != second.has_header:
        return [f"{reference}:header=yes", f"{reference}:header=no"]
    return sorted({f"{reference}'" if array.is_transposed else reference for array in (first, second)})
