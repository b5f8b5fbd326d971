"""A set of open files, and references to their arrays: `ARRAY`, `FILE`, `FILE:ARRAY`, `FILE:COLUMN`."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import replace
from pathlib import Path
from typing import cast

from oscmfh.data.labels import MIN_ROWS_FOR_ID_DETECTION
from oscmfh.io.formats.detection import open_arrays
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.formats.shards import is_shard_pattern, open_shards
from oscmfh.io.formats.text.ids import IdReader
from oscmfh.io.formats.text.labels import LabelReader
from oscmfh.io.formats.text.matrices import MatrixReader, RowIndexReader
from oscmfh.io.formats.text.reader import TextReader
from oscmfh.io.layout.names import Role, parse_numbered_role, parse_role
from oscmfh.io.layout.paths import (
    Location,
    expand_user,
    get_stem,
    has_data_suffix,
    list_data_files,
    list_fallback_files,
    to_paths,
)
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error

type Source = LazyArray | TextReader

_MAX_LISTED_ARRAYS = 40
_TEXT_READERS: dict[str, type[TextReader]] = {"labels": LabelReader, "ids": IdReader, "rows": RowIndexReader}


class AmbiguousLayoutError(InputError):
    """The roles cannot be inferred. The message lists the arrays, and the keys to add."""


class FileSet:
    """The files in `paths`, whose directories are expanded. Other files are relative to the first path.

    With `uses_options`, messages name roles as command-line options rather than as config keys.
    """

    def __init__(self, paths: list[Path], stack: ExitStack, uses_options: bool) -> None:
        self._stack, self.uses_options = stack, uses_options
        self._arrays_by_path: dict[Path, list[LazyArray] | None] = {}
        self.location = ", ".join(map(str, paths)) or "the files"
        self.directory = Path() if not paths else paths[0] if paths[0].is_dir() else paths[0].parent
        self.paths = [file for path in paths for file in (list_data_files(path) if path.is_dir() else [path])]
        self.arrays = [array for path in self.paths for array in self._open(path) or []]
        self.fallback_paths = [file for path in paths if path.is_dir() for file in list_fallback_files(path)]

    def find_fallback_sources(self, role: Role) -> list[Source]:
        """Return the sources in `fallback_paths` whose file names spell `role`. No other is opened."""
        paths = [path for path in self.fallback_paths if parse_role(get_stem(path)) == role]
        return [self.resolve(self._format_path(path), role.content) for path in paths]

    def list_row_vectors(self, array: LazyArray) -> list[LazyArray]:
        """Return the readable, named vectors in the file of `array` that have one value per row of it."""
        return [
            other
            for other in self._open(array.path) or []
            if other.name
            and other.is_vector
            and other.size == array.row_count
            and other.type_name not in ("object", "unreadable")
        ]

    def find_id_array(self, array: LazyArray, split: str) -> LazyArray | None:
        """Return the vector in the file of `array` that has the ids of its rows, which belong to `split`."""
        matches = [
            other
            for other in self.list_row_vectors(array)
            if (role := parse_role(other.name))
            and role.content == "ids"
            and role.split.removeprefix("code_") in ("", split)
        ]
        return matches[0] if len(matches) == 1 else None

    def iter_named_roles(self, paths: list[Path]) -> Iterator[tuple[Source, Role]]:
        """Yield the arrays and text files in `paths` whose names spell a role that suits their values."""
        for path in paths:
            arrays, stem = self._open(path), get_stem(path)
            if arrays is None and (role := parse_role(stem)):
                column = "3" if stem.endswith("txt_img_cat") else ""  # Wiki's original distribution.
                yield (
                    self._make_text_reader(path, column, "labels" if role.content == "y" else role.content),
                    role,
                )
            large_names = {array.name for array in arrays or [] if array.size >= MIN_ROWS_FOR_ID_DETECTION}
            for array in arrays or []:
                # With several files the file name counts too: `train.npz` may contain `image`.
                name = f"{stem}.{array.name}".rstrip(".") if len(paths) > 1 else array.name or stem
                role = parse_numbered_role(array.name, large_names) if array.name in large_names else None
                role = role or parse_role(name)
                if _find_only_array(arrays or []) is array and (file_role := parse_role(stem)):
                    role = file_role if role in (None, Role("", file_role.content)) else role
                if role and f"{array.name}{{1}}" not in large_names and _suits_role(array, role):
                    yield array, role

    def resolve(self, reference: Location, content: str) -> Source:
        """Return the source that `reference` names. `content` selects among a file's several arrays."""
        text = os.fspath(reference).strip()
        if text.endswith("'"):
            return self.resolve(text[:-1], content).interpretations[0].transpose()
        if (remainder := re.sub(r":join=no(?=:|$)", "", text)) != text:
            source = self.resolve(remainder, content)
            return cast(Source, replace(source, is_joined=False))
        if content == "rows" and (match := re.fullmatch(r"(.+):base=([^:]*)(.*)", text)):
            if match[2] not in ("0", "1"):
                raise InputError(f"{text}: base must be 0 or 1, but got {match[2]!r}")
            array = self.resolve(match[1] + match[3], content).interpretations[0]
            return replace(array, index_base=int(match[2]))
        if content == "rows" and re.fullmatch(r"(?i)(first|last)\s*[\d,]+|[\d\s:-]+", text):
            return LazyArray(self.paths[0] if self.paths else self.directory, text, (), "range", lambda: text)
        if matches := _find_by_name(self.arrays, text):
            if len(matches) > 1:
                raise InputError(
                    f"several arrays are named {text}; write {self.format_reference(matches[0])}"
                )
            return matches[0]
        path, name = self._split_reference(text)
        if (arrays := self._open(path)) is None:
            return self._make_text_reader(path, name, content)
        if not name:
            return self._select_array(path, arrays, content)
        if matches := _find_by_name(arrays, name):
            return matches[0]
        if arrays and name in (headings := arrays[0].read_headings()):  # A column of a table's matrix.
            return arrays[0].select_column(headings.index(name), name)
        with add_error_context(path):
            raise make_unknown_name_error("array", name, [array.name or path.stem for array in arrays])

    def format_reference(self, source: Source) -> str:
        """Return the shortest reference to `source`."""
        if is_range(source) or (source.name and self.arrays and self.paths == [source.path]):
            return source.name
        path = self._format_path(source.path)
        return f"{path}:{source.name}" if source.name else path

    def format_key(self, role: Role) -> str:
        return f"--{role}".replace("_", "-") if self.uses_options else str(role)

    def format_summary(self, arrays: dict[Role, LazyArray]) -> str:
        """Return the sentence that lists `arrays` with their roles."""
        entries = []
        for role, array in arrays.items():
            remarks = list(dict.fromkeys(array.remarks))
            if array.is_transposed and not array.is_vector:
                remarks.insert(0, "transposed")
            elif array.has_header and not array.name:
                remarks.insert(0, "below its header")
            suffix = f" ({', '.join(remarks)})" if remarks else ""
            entries.append(f"{self.format_reference(array)}{suffix} as {' '.join(filter(None, role))}")
        return f"Read {', '.join(entries)}."

    def make_ambiguity_error(self, problem: str, choices: dict[Role, list[str]]) -> AmbiguousLayoutError:
        """Return an error that lists the arrays, and for each role a key with its alternatives."""
        lines = [f"{self.location}: {problem}."]
        if self.arrays:
            lines = [f"{lines[0]} The arrays are:", self._format_listing(self.arrays)]
        if names := list(map(self._format_path, self.fallback_paths[:_MAX_LISTED_ARRAYS])):
            lines.append(f"These files are read only if they are assigned a role: {', '.join(names)}")
        lines.append("Assign the roles" + (":" if self.uses_options else " in the config:\n  keys:"))
        for role, references in choices.items():
            first, *others = references or ["ARRAY", "FILE:ARRAY", "TEXT_FILE:COLUMN"]
            line = (
                f"{self.format_key(role)} {shlex.quote(first)}" if self.uses_options else f"{role}: {first}"
            )
            lines.append(f"    {line}" + (f"  # or {', '.join(others)}" if others else ""))
        return AmbiguousLayoutError("\n".join(lines))

    def _format_listing(self, arrays: list[LazyArray]) -> str:
        lines = [
            f"  {self.format_reference(array)}: {array.shape_text} {array.type_name}" for array in arrays
        ]
        if len(lines) > _MAX_LISTED_ARRAYS:
            lines[_MAX_LISTED_ARRAYS:] = [f"  and {len(lines) - _MAX_LISTED_ARRAYS:,} more"]
        return "\n".join(lines) or "  none"

    def _format_path(self, path: Path) -> str:
        return str(
            path.relative_to(self.directory) if path.is_relative_to(self.directory) else path.absolute()
        )

    def _make_text_reader(self, path: Path, name: str, content: str) -> TextReader:
        return _TEXT_READERS.get(content, MatrixReader)(path, name, content, self._format_path(path))

    def _open(self, path: Path) -> list[LazyArray] | None:
        if path not in self._arrays_by_path:
            open_path = open_shards if is_shard_pattern(path) else open_arrays
            self._arrays_by_path[path] = open_path(path, self._stack)
        return self._arrays_by_path[path]

    def _split_reference(self, text: str) -> tuple[Path, str]:
        """Split `FILE:NAME`. A file name may contain a colon, so the longest existing path is used."""
        offsets = [len(text), *(offset for offset in range(len(text) - 1, 0, -1) if text[offset] == ":")]
        candidates = [(self.directory / expand_user(text[:at]), text[at + 1 :].strip()) for at in offsets]
        for path, name in candidates:
            if path.is_file() or is_shard_pattern(path):
                return path, name
        missing_paths = [path for path, _ in candidates if has_data_suffix(path)]
        if self.arrays and not missing_paths:
            raise make_unknown_name_error("array", text, map(self.format_reference, self.arrays))
        return missing_paths[0] if missing_paths else candidates[0][0], ""

    def _select_array(self, path: Path, arrays: list[LazyArray], content: str) -> Source:
        """Return the array whose name spells `content`, or else the file's only array."""
        roles = list(self.iter_named_roles([path]))
        contents = {role.content for _, role in roles}
        if len(contents & {"text", "labels"}) == 1 and content in {"text", "labels"} - contents:
            roles = [(array, Role("", content)) for array, role in roles if role.content == "y"]
        matches = [array for array, role in roles if role.content == content]
        if len(matches) == 1:
            return matches[0]
        if only_array := _find_only_array(arrays):
            return only_array
        raise InputError(
            f"{path}: specify the array that holds the {content}, as in {path}:ARRAY. "
            f"The arrays are:\n{self._format_listing(arrays)}"
        )


@contextmanager
def open_files(source: Location | Sequence[Location] = (), uses_options: bool = False) -> Iterator[FileSet]:
    with ExitStack() as stack:
        yield FileSet(to_paths(source), stack, uses_options)


def is_range(source: Source) -> bool:
    """Whether `source` is a row range such as `last 2000`."""
    return isinstance(source, LazyArray) and source.type_name == "range"


def _find_only_array(arrays: list[LazyArray]) -> LazyArray | None:
    """Return a file's only array, not counting a table's ids, or the columns beside a table's matrix."""
    data_arrays = [array for array in arrays if not array.name] or [a for a in arrays if not a.is_id_column]
    return (data_arrays or arrays)[0] if len(data_arrays or arrays) == 1 else None


def _suits_role(array: LazyArray, role: Role) -> bool:
    """Exclude file names or pixels in `images`, and a count in `train`."""
    if len(array.shape) > 2 or (array.size <= 1 and role != Role("query", "labels")):
        return False
    if role.content == "rows":
        return array.is_numeric and array.is_vector
    return array.is_numeric or role.content not in ("image", "text") or array.has_bit_strings()


def _find_by_name(arrays: list[LazyArray], name: str) -> list[LazyArray]:
    """Return the arrays named exactly `name`, or else in any letter case. A slash equals a dot."""
    name = name.strip("/").replace("/", ".")
    names = [((array.name or array.path.stem).replace("/", "."), array) for array in arrays]
    exact_matches = [array for array_name, array in names if array_name == name]
    return exact_matches or [array for array_name, array in names if array_name.lower() == name.lower()]
