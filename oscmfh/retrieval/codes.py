"""Packed binary codes: uint8 rows in every public array, and uint64 words inside the kernels."""

import math

import numpy as np
from numpy.typing import ArrayLike

from oscmfh.data.features import convert_tensor
from oscmfh.utils.errors import InputError
from oscmfh.utils.jit import compiled

_MIN_BITS = 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def pack_bits(values: np.ndarray) -> np.ndarray:
    """Return rows of real values as packed uint8 rows. A bit is set if its value is positive."""
    row_count, bits = values.shape
    # numpy packs one contiguous array several times faster than many short rows.
    padded = np.zeros((row_count, bits + -bits % 8), bool)
    padded[:, :bits] = values > 0
    return np.packbits(padded).reshape(row_count, padded.shape[1] // 8)


def unpack_bits(codes: np.ndarray, bits: int) -> np.ndarray:
    """Return the first `bits` bits of each packed row, as 0 and 1."""
    return np.unpackbits(codes, axis=1, count=bits)


def validate_packed_codes(queries: ArrayLike, database: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return both as matrices, or raise an InputError unless they are uint8 rows of equal length."""
    queries, database = np.atleast_2d(convert_tensor(queries)), np.asarray(convert_tensor(database))
    for split, codes in (("query", queries), ("database", database)):
        if codes.dtype != np.uint8 or codes.ndim != 2 or codes.shape[1] == 0:
            raise InputError(
                f"{split} codes must be packed uint8 rows, such as np.packbits(values > 0, axis=1), "
                f"but got {codes.dtype} of shape {codes.shape}"
            )
    if queries.shape[1] != database.shape[1]:
        raise InputError(
            "query and database codes must have the same length, "
            f"but got {queries.shape[1]} and {database.shape[1]} bytes"
        )
    return queries, database


def reject_unpacked_codes(queries: np.ndarray, database: np.ndarray) -> None:
    """Raise an InputError if the uint8 rows hold one bit per byte: only 0/1, 0/255, or ±1 cast to uint8."""
    if queries.shape[1] < _MIN_BITS:
        return
    for low, high in ((0, 1), (0, 255), (1, 255)):
        # The queries are tested first, because they are few and usually suffice to accept the codes.
        if all(np.isin(codes, (low, high)).all() for codes in (queries, database)) and np.ptp(database):
            raise InputError(
                f"every byte of the codes is {low} or {high}, so they appear to be unpacked; "
                f"pack them with np.packbits(codes == {high}, axis=1), or pass packed=True"
            )


def to_uint64_words(codes: np.ndarray) -> np.ndarray:
    """Return packed uint8 rows as rows of uint64 words, padded with zero bits."""
    row_count, byte_count = codes.shape
    if byte_count in (1, 2, 4):
        return np.ascontiguousarray(codes).view(f"u{byte_count}").astype(np.uint64)
    if byte_count % 8:
        padded = np.zeros((row_count, byte_count + -byte_count % 8), np.uint8)
        padded[:, :byte_count] = codes
        codes = padded
    # numba gives read-only and unaligned arrays their own types, which would trigger another compilation.
    return np.require(np.ascontiguousarray(codes).view(np.uint64), requirements=["A", "W"])


def to_word_major(rows: np.ndarray) -> np.ndarray:
    """Return `rows` as words × rows, the layout in which a scan over rows vectorises."""
    return np.ascontiguousarray(rows.T)


def allocate_aligned_words(*shape: int) -> np.ndarray:
    """Return zeros aligned to a cache line, since a vector load that spans two lines takes twice as long."""
    size = math.prod(shape)
    buffer = np.zeros(size + 7, np.uint64)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size].reshape(shape)


def group_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group equal rows of uint64 words. Return each group's first row index, and each row's group id.

    Group ids are assigned in order of first occurrence.
    """
    hash_table = np.zeros(1 << (2 * len(rows)).bit_length(), np.uint32)
    first_indices, group_ids = np.empty(len(rows), np.int64), np.empty(len(rows), np.uint32)
    group_count = _assign_group_ids(rows, hash_table, first_indices, group_ids)
    return first_indices[:group_count], group_ids


def group_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `group_rows` of a 0/1 label matrix, in which a group is a label set."""
    return group_rows(to_uint64_words(pack_bits(labels)))


@compiled
def _assign_group_ids(
    rows: np.ndarray, hash_table: np.ndarray, first_indices: np.ndarray, group_ids: np.ndarray
) -> int:
    """Return the group count. `hash_table` uses linear probing, and a slot holds a group id plus 1."""
    slot_mask = len(hash_table) - 1
    group_count = 0
    for row in range(rows.shape[0]):
        digest = np.uint64(0)
        for word in range(rows.shape[1]):
            digest = (digest ^ rows[row, word]) * _HASH_MULTIPLIER
            digest = (digest ^ (digest >> np.uint64(32))) * _HASH_MULTIPLIER
        slot = np.int64(digest >> np.uint64(32)) & slot_mask
        while True:
            if hash_table[slot] == 0:
                first_indices[group_count] = row
                group_count += 1
                hash_table[slot] = group_count
                break
            other_row = first_indices[hash_table[slot] - 1]
            difference = np.uint64(0)
            for word in range(rows.shape[1]):
                difference |= rows[row, word] ^ rows[other_row, word]
            if difference == 0:
                break
            slot = (slot + 1) & slot_mask
        group_ids[row] = hash_table[slot] - 1
    return group_count
