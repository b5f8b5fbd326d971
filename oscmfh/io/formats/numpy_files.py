"""NumPy's .npy and .npz files, and those of `scipy.sparse.save_npz`."""

import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import replace
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from scipy import sparse

from oscmfh.data.features import iter_row_blocks
from oscmfh.io.formats.lazy_array import BLOCK_BYTES, LazyArray, get_type_name, validate_sparse, wrap_array
from oscmfh.io.formats.mapped_files import FileSegment, FileVersion
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory

# In a local file header of the ZIP format, which ends with the name and the extra field.
_ZIP_NAME_LENGTH_OFFSET = 26


def list_arrays(path: Path, stack: ExitStack) -> Iterator[LazyArray]:
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            yield _read_header(path, "", file, partial(np.load, path, mmap_mode="r"))
            return
    archive = stack.enter_context(ZipFile(path))
    members = [member for member in archive.namelist() if member.endswith(".npy")]
    if not members:
        raise InputError(f"{path} is a zip archive without .npy files; extract it, or save a table as CSV")
    if {"format.npy", "shape.npy", "data.npy"} <= set(members):
        check_available_memory(sum(member.file_size for member in archive.infolist()), path)
        yield wrap_array(path, "", validate_sparse(sparse.load_npz(path)))
        return
    for member in members:
        name = member.removesuffix(".npy").replace("/", ".")
        with archive.open(member) as member_file:
            array = _read_header(path, name, member_file, partial(_load_member, archive, member))
        if segment := array.segment:
            stream_rows = partial(_stream_member, archive, member, segment)
            mappable = _locate_member(path, archive.getinfo(member), segment)
            array = replace(array, segment=mappable, stream_rows=stream_rows)
        yield array


def _locate_member(path: Path, member: ZipInfo, segment: FileSegment) -> FileSegment | None:
    """Return `segment` with its offset in the archive instead of in `member`, unless that is compressed."""
    if member.compress_type != ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset + _ZIP_NAME_LENGTH_OFFSET)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
        return replace(segment, offset=file.tell() + name_length + extra_length + segment.offset)


def _stream_member(archive: ZipFile, member: str, segment: FileSegment) -> Iterator[np.ndarray]:
    """Yield the rows of `segment`, whose offset is within `member`. Reading to the end verifies the CRC."""
    with archive.open(member) as file:
        file.read(segment.offset)
        for rows in iter_row_blocks(segment.shape[0], BLOCK_BYTES // segment.row_bytes):
            row_count = rows.stop - rows.start
            yield np.frombuffer(file.read(row_count * segment.row_bytes), segment.dtype).reshape(
                row_count, -1
            )


def _load_member(archive: ZipFile, member: str) -> np.ndarray:
    location = f"{archive.filename}:{member.removesuffix('.npy')}"
    check_available_memory(archive.getinfo(member).file_size, location)
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_header(path: Path, name: str, file: IO[bytes], load: Callable[[], np.ndarray]) -> LazyArray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_column_major, dtype = read_header(file)
    if dtype.kind == "V" and not dtype.names:
        error = f"its dtype is {dtype.str}, as numpy saves bfloat16 and float8"
        return LazyArray(path, name, shape, "unreadable", load, error=error)
    array = LazyArray(path, name, shape, get_type_name(dtype), load)
    if is_column_major or not array.is_numeric or len(shape) < 2 or 0 in shape:
        return array
    return replace(array, segment=FileSegment(FileVersion.from_path(path), file.tell(), shape, dtype))
