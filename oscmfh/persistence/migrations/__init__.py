"""The migration table: for each released type name and version, the conversion to a later version.

A migration receives a `Stored` and returns serialised data. Nested objects are still in the file's version
when it runs, and those that it returns are migrated afterwards.
"""

from oscmfh.persistence.migrations import index, mesh, methods, parts
from oscmfh.persistence.stored import Migration

MIGRATIONS: dict[tuple[str, int], Migration] = {
    **parts.MIGRATIONS,
    **methods.MIGRATIONS,
    **mesh.MIGRATIONS,
    **index.MIGRATIONS,
}
