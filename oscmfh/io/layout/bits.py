"""Conversion of lazy arrays to packed codes, from one value per bit, bit strings or packed integers."""

from copy import replace

import numpy as np

from oscmfh.data.features import check_finite, to_dense
from oscmfh.io.formats.lazy_array import LazyArray
from oscmfh.io.layout.conversion import check_feature_array, normalize_block
from oscmfh.io.layout.names import Role
from oscmfh.retrieval.codes import pack_bits
from oscmfh.utils.errors import InputError


def expand_bit_strings(interpretations: list[LazyArray]) -> list[LazyArray]:
    """Return `interpretations`, with a vector of bit strings converted to a boolean matrix."""
    if not interpretations[0].has_bit_strings():
        return interpretations
    return [_parse_bit_strings(array) for array in interpretations if array.column_count == 1]


def read_packed_codes(
    arrays: dict[Role, LazyArray], is_packed: bool | None, expected_bits: int | None
) -> tuple[dict[Role, np.ndarray], int, list[str]]:
    """Return the packed codes by role, the code length, and notes on zeros among signed values."""
    first = next(iter(arrays.values()))
    notes: list[str] = []
    for array in arrays.values():
        check_feature_array(array)
    if is_packed:
        codes = _read_bytes(arrays)
        bits = 8 * next(iter(codes.values())).shape[1]
    else:
        codes = {role: _read_signs(array, is_packed, notes) for role, array in arrays.items()}
        bits = first.column_count
    if expected_bits and bits != (expected_bits + -expected_bits % 8 if is_packed else expected_bits):
        raise InputError(f"{first} has codes of {bits:,} bits; expected {expected_bits:,}")
    return codes, expected_bits or bits, list(dict.fromkeys(notes))


def _parse_bit_strings(array: LazyArray) -> LazyArray:
    strings = np.strings.strip(array.read().ravel().astype(str))
    length = len(strings[-1])
    is_invalid = (np.strings.str_len(strings) != length) | (np.strings.strip(strings, "01") != "")
    if is_invalid.any():
        raise InputError(f"{array}: row {is_invalid.argmax() + 1} is not a string of {length} bits")
    bits = strings.astype(f"S{length}").view(np.uint8).reshape(-1, length) == ord("1")
    return replace(
        array,
        shape=bits.shape,
        type_name="bool",
        load=lambda: bits,
        is_load_transposed=False,
        is_transposed=False,
    )


def _read_signs(array: LazyArray, is_packed: bool | None, notes: list[str]) -> np.ndarray:
    blocks, zero_count, min_value, is_binary, is_integral = [], 0, 0, True, True
    for rows, block in array.iter_blocks():
        values = to_dense(normalize_block(block, array))
        check_finite(values, str(array), rows.start)
        blocks.append(pack_bits(values))
        zero_count += int(np.count_nonzero(values == 0))
        min_value = min(min_value, values.min())
        is_integral = is_integral and (values.dtype.kind != "f" or np.array_equal(values, np.floor(values)))
        is_binary = is_binary and is_integral and values.min() >= -1 and values.max() <= 1
    if is_integral and not is_binary and (is_packed is None or min_value >= 0):
        hint = "add --no-packed if each sign is a bit" if min_value < 0 else "save one 0/1 value per bit"
        raise InputError(
            f"{array} has integers other than 0 and ±1; add --packed if they are packed, or {hint}"
        )
    if not is_binary and min_value >= 0:
        raise InputError(
            f"{array} has no negative value and is not 0/1, so its signs are not its bits; "
            "subtract the threshold (0.5 after a sigmoid)"
        )
    if min_value < 0 and zero_count:
        notes.append(f"{array.name or array.path.name} has {zero_count:,} zeros, which count as −1")
    return np.concatenate(blocks)


def _read_bytes(arrays: dict[Role, LazyArray]) -> dict[Role, np.ndarray]:
    """Return the bytes of the narrowest integer dtype that fits: bytes are often saved in a wider one."""
    matrices = {role: array.read() for role, array in arrays.items()}
    first = next(iter(arrays.values()))
    if len(type_names := sorted({array.type_name for array in arrays.values()})) > 1:
        raise InputError(
            f"{first.path}: the packed codes are {' and '.join(type_names)}; save all in one dtype"
        )
    values = np.concatenate(list(matrices.values()))
    # Where consecutive floats differ by more than 1, the low bits of a word have been rounded.
    if values.dtype.kind == "f" and not np.all(
        (np.spacing(np.abs(values)) <= 1) & (values == np.floor(values))
    ):
        hint = "save bytes, or an integer dtype in an array file"
        raise InputError(f"{first.path}: packed codes must be exact integers; {hint}")
    min_value, max_value = int(values.min()), int(values.max())
    if (
        min_value < max_value
        and first.column_count >= 4
        and np.all((values == min_value) | (values == max_value))
    ):
        raise InputError(
            f"{first} has only the values {min_value} and {max_value}; save it as 0/1, without --packed"
        )
    dtype = np.min_scalar_type(min(min_value, -max_value - 1) if min_value < 0 else max_value)
    return {role: np.ascontiguousarray(matrix, dtype).view(np.uint8) for role, matrix in matrices.items()}
