"""Joins of the tables in different files, by row id and by column heading."""

from collections.abc import Collection, Sequence
from itertools import combinations, product

from oscmfh.data.alignment import RowIds, is_reordered, match_columns, match_rows
from oscmfh.io.formats.lazy_array import IdReader, LazyArray
from oscmfh.io.formats.shards import check_matching_shards
from oscmfh.io.layout.conversion import read_item_ids
from oscmfh.io.layout.names import Role
from oscmfh.io.layout.orientation import Layout
from oscmfh.io.layout.references import FileSet
from oscmfh.utils.errors import InputError, add_error_context

_HINT = "append :join=no to a file's reference to match it by position"


def join_rows(
    files: FileSet,
    arrays: Layout,
    *,
    item_ids: Sequence[object] | None = None,
    positional_roles: Collection[Role] = (),
) -> Layout:
    """Return `arrays`, which describe the same items, with their rows in the order of the first that has ids.

    Args:
        item_ids: The values of the array with the role `ids`, if there is one.
        positional_roles: Roles that refer to these rows by position, and so require a single order.
    """
    check_matching_shards(arrays.values())
    id_readers = {role: _find_id_reader(files, role, array) for role, array in arrays.items()}
    for first, second in combinations(arrays, 2):
        if not (id_readers[first] and id_readers[second]):
            _check_same_order(files, arrays[first], arrays[second])
    # The ids of a single table join nothing, and reading millions of them takes much memory.
    if len({array.path for role, array in arrays.items() if id_readers[role] or role.content == "ids"}) < 2:
        return arrays
    names = {
        role: "ids" if role.content == "ids" else f"{files.format_reference(array)} ({role})"
        for role, array in arrays.items()
    }
    row_ids = {names[role]: read() if read else None for role, read in id_readers.items()}
    with add_error_context(files.location):
        permutations = match_rows(row_ids | dict.fromkeys(map(str, positional_roles)), _HINT, item_ids)
    return {
        role: array.take(permutations[names[role]], 0, "joined by id")
        if names[role] in permutations
        else array
        for role, array in arrays.items()
    }


def join_columns(files: FileSet, arrays: Layout, contents: Collection[str]) -> Layout:
    """Return `arrays`, with the columns of those that hold `contents` in one order of their headings."""
    headings = {role: array.read_headings() for role, array in arrays.items() if role.content in contents}
    roles = [role for role in headings if headings[role]]
    joined = dict(arrays)
    for role in roles[1:]:
        names = files.format_reference(arrays[role]), files.format_reference(arrays[roles[0]])
        with add_error_context(files.location):
            permutation = match_columns(headings[role], headings[roles[0]], names, _HINT)
        if permutation is not None:
            joined[role] = arrays[role].take(permutation, 1, "joined by heading")
    return joined


def _find_id_reader(files: FileSet, role: Role, array: LazyArray) -> IdReader | None:
    """Return a reader of the table's id column, or else of the `ids` vector in the file of `array`."""
    if array.id_readers[0]:
        return array.read_ids
    is_joinable = array.is_joined and role.content not in ("ids", "relevance")
    if is_joinable and (vector := files.find_id_array(array, role.split)):
        # Integers may only count the rows, as an unnamed index does.
        return lambda: RowIds(read_item_ids(vector), is_explicit=not vector.is_numeric)
    return None


def _check_same_order(files: FileSet, first: LazyArray, second: LazyArray) -> None:
    """Reject matching by position if a vector of both files, such as `uid`, shows two orders."""
    if first.path == second.path or not (first.is_joined and second.is_joined):
        return
    for left, right in product(files.list_row_vectors(first), files.list_row_vectors(second)):
        if left.name == right.name and is_reordered(
            *(each.read().ravel().tolist() for each in (left, right))
        ):
            raise InputError(
                f"{files.location}: {files.format_reference(left)} and {files.format_reference(right)} have "
                f"the same values in different orders; rename both to `id` to join by them, or {_HINT}"
            )
