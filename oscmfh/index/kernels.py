"""Compiled search kernels: the sketch scan, and top-k selection."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from oscmfh.utils.jit import compiled, emit_broadcast, intrinsic

# Sketches are stored word-major in blocks of this size, so that one instruction handles several sketches.
LANES = 32
# Block sizes: sketches per scan tile, and distances per vectorised threshold test.
_TILE, _STRIDE = 256, 64
_EXCLUDED, _SCATTERED = -1, -2
# A query is quantised to this many bit planes, with the optimal uniform step for a standard normal variable.
# Quantisation adds 1% to the error of a sketch.
_PLANES, _STEP = 4, 0.335
_LEVELS = 1 << _PLANES
# Items with a similarity term below this fraction of the reference item's are visited by label set.
_NEAR_FRACTION = 0.2
# Bounds that keep the similarity term finite for an exact duplicate.
_MIN_DISTANCE = 1e-7
_MAX_EXPONENT = 600.0
# Calibrated distances have about the standard deviation of cross-modal ones. Its estimate gives the prior the
# weight of this many rows.
_CALIBRATED_STD, _PRIOR_ROW_COUNT = 0.064, 8
# Below this distance an item is a duplicate of the query, and its calibrated distance also tends to 0.
_DUPLICATE_DISTANCE = 0.02


class OutputSlots(NamedTuple):
    """The output index of each sketch's distance. An excluded sketch has −1, a scratch element at the end.

    `by_tile` is a tile's first slot if its slots are contiguous, and otherwise `_EXCLUDED` or `_SCATTERED`.
    """

    by_row: np.ndarray
    by_tile: np.ndarray


def make_output_slots(by_row: np.ndarray) -> OutputSlots:
    """Classify the tiles of `by_row`, which has one int32 slot per sketch."""
    starts = np.arange(0, len(by_row), _TILE)
    shifts = by_row - np.arange(len(by_row), dtype=np.int32)
    is_contiguous = np.minimum.reduceat(shifts, starts) == np.maximum.reduceat(shifts, starts)
    by_tile = np.where(is_contiguous & (by_row[starts] >= 0), by_row[starts], _SCATTERED)
    by_tile[np.maximum.reduceat(by_row, starts) < 0] = _EXCLUDED
    return OutputSlots(by_row, by_tile)


@compiled(fastmath=True)
def scan_sketches(
    blocks: np.ndarray,
    norms: np.ndarray,
    segment_starts: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    curvature: np.float32,
    slots: np.ndarray,
    tile_slots: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Write each sketch's distance from one query to its slot in `distances`.

    A sketch encodes a residual r, and its segment has a query direction w. Its similarity to the query is
    s = offset + w·r − curvature·‖r‖². The distance is 1 − s if `curvature` is positive, which implies
    s ≤ 1. Otherwise it is √(1 + s²) − s, which approximates 1 − s and is positive.
    """
    planes = np.empty((blocks.shape[1], _PLANES), np.uint64)
    differences = np.empty(_TILE, np.int32)
    buffer = np.empty(_TILE, np.float32)
    for segment in range(len(segment_starts)):
        start = segment_starts[segment]
        stop = segment_starts[segment + 1] if segment + 1 < len(segment_starts) else len(norms)
        base, slope = _quantize_query(directions[segment], planes)
        offset = offsets[segment]
        for tile in range(start - start % _TILE, stop, _TILE):
            first, last = max(start, tile), min(stop, tile + _TILE)
            if tile_slots[tile // _TILE] == _EXCLUDED:
                continue
            is_contiguous = tile_slots[tile // _TILE] != _SCATTERED
            slot = tile_slots[tile // _TILE] + first - tile
            for block in range(first // LANES, (last + LANES - 1) // LANES):
                _count_weighted_differences(blocks, block, planes, differences, block * LANES - tile)
            output = distances[slot : slot + last - first] if is_contiguous else buffer[: last - first]
            tile_differences = differences[first - tile :]
            _convert_to_distances(tile_differences, norms[first:last], offset, base, slope, curvature, output)
            if not is_contiguous:
                for lane in range(last - first):
                    distances[slots[first + lane]] = buffer[lane]


@compiled(inline="always")
def _convert_to_distances(
    differences: np.ndarray,
    norms: np.ndarray,
    offset: np.float32,
    base: np.float32,
    slope: np.float32,
    curvature: np.float32,
    distances: np.ndarray,
) -> None:
    zero, one = np.float32(0), np.float32(1)
    for lane in range(len(distances)):
        norm = norms[lane]
        s = offset + norm * (base - slope * np.float32(differences[lane]) - curvature * norm)
        distances[lane] = max(one - s, zero) if curvature else np.sqrt(one + s * s) - s


@compiled
def _quantize_query(direction: np.ndarray, planes: np.ndarray) -> tuple[np.float32, np.float32]:
    """Quantise w to odd integers u = Σ ±2^plane, write the signs to `planes`, and return (base, slope).

    With signs b, w·r ≈ ‖w‖·‖r‖·(u·b)/‖u‖₁, which is exact when r = w. In terms of the weighted count of
    differing bits, that is ‖r‖·(base − slope·count).
    """
    squares = 0.0
    for value in direction:
        squares += np.float64(value) ** 2
    scale = 1 / max(_STEP * np.sqrt(squares / len(direction)), 1e-300)
    total = 0
    for word in range(len(planes)):
        for plane in range(_PLANES):
            planes[word, plane] = 0
        for bit in range(64):
            value = direction[64 * word + bit]
            magnitude = min(int(abs(value) * scale), _LEVELS // 2 - 1)
            level = _LEVELS // 2 + magnitude if value > 0 else _LEVELS // 2 - 1 - magnitude
            total += 2 * magnitude + 1
            for plane in range(_PLANES):
                planes[word, plane] |= np.uint64(level >> plane & 1) << np.uint64(bit)
    unit = np.sqrt(squares) / total
    return np.float32(unit * (_LEVELS - 1) * len(direction)), np.float32(2 * unit)


@intrinsic
def _count_weighted_differences(
    _typing: Any, blocks: Any, _block: Any, planes: Any, differences: Any, _start: Any
) -> Any:
    """From `differences[start]` on, write each sketch's Σ 2^plane · its Hamming distance from that plane.

    Explicit LLVM vectors keep the sums in registers, so that the scan is limited by memory bandwidth.
    """
    from llvmlite import ir
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored, query, out = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 3)
        )
        word = ir.IntType(64)
        lanes, small_lanes = ir.VectorType(word, LANES), ir.VectorType(ir.IntType(32), LANES)
        popcount_type = ir.FunctionType(lanes, [lanes])
        count_bits = cgutils.get_or_insert_function(builder.module, popcount_type, f"llvm.ctpop.v{LANES}i64")
        words = cgutils.unpack_tuple(builder, stored.shape)[1]
        totals = [cgutils.alloca_once_value(builder, ir.Constant(lanes, None)) for _ in range(_PLANES)]
        with cgutils.for_range(builder, words) as loop:
            block_word = builder.add(builder.mul(args[1], words), loop.index)
            first = builder.gep(stored.data, [builder.mul(block_word, word(LANES))])
            bits = builder.load(builder.bitcast(first, lanes.as_pointer()), align=8)
            for plane, total in enumerate(totals):
                plane_index = builder.add(builder.mul(loop.index, word(_PLANES)), word(plane))
                query_word = emit_broadcast(
                    builder, builder.load(builder.gep(query.data, [plane_index])), LANES
                )
                differing = builder.call(count_bits, [builder.xor(bits, query_word)])
                builder.store(builder.add(builder.load(total), differing), total)
        weighted = builder.load(totals[-1])
        for total in reversed(totals[:-1]):
            weighted = builder.add(builder.add(weighted, weighted), builder.load(total))
        target = builder.bitcast(builder.gep(out.data, [args[4]]), small_lanes.as_pointer())
        builder.store(builder.trunc(weighted, small_lanes), target, align=4)

    return types.void(blocks, types.int64, planes, differences, types.int64), generate


@compiled(fastmath=True)
def compute_std(values: np.ndarray) -> float:
    """Return the standard deviation, in one pass and without a temporary array."""
    total = squares = 0.0
    for index in range(len(values)):
        centred = np.float64(values[index] - values[0])
        total += centred
        squares += centred * centred
    return math.sqrt(max(squares / len(values) - (total / len(values)) ** 2, 0.0))


@compiled
def select_nearest(distances: np.ndarray, values: np.ndarray, indices: np.ndarray) -> None:
    """Write the smallest `distances` to `values` and `indices`, in the order of a stable sort."""
    _initialize_heap(values, indices)
    for start in range(0, len(distances), _STRIDE):
        block = distances[start : start + _STRIDE]
        if _has_value_within(block, np.float32(values[0])):
            for lane in range(len(block)):
                if block[lane] < values[0]:
                    _replace_root(values, indices, len(values), block[lane], start + lane)
    _sort_heap(values, indices)


@compiled(fastmath=True)
def estimate_distribution(distances: np.ndarray, prior_scale: float) -> tuple[float, float]:
    """Return the mean and the scale of the square roots of `distances`.

    Only the lower tail is ranked, so the scale is the standard deviation of the normal distribution with the
    same fourth lower partial moment. The nearest item is winsorised, so that a match in a small group does
    not mask itself.
    """
    count, nearest, second = len(distances), np.float32(1e30), np.float32(1e30)
    for index in range(count):
        if distances[index] < second:
            nearest, second = min(nearest, distances[index]), max(nearest, distances[index])
    min_distance, total, moment = second if count > 1 else nearest, 0.0, 0.0
    for index in range(count):
        total += np.sqrt(max(distances[index], min_distance))
    mean = np.float32(total / count)
    for index in range(count):
        square = min(np.sqrt(max(distances[index], min_distance)) - mean, np.float32(0)) ** 2
        moment += square * square
    return float(mean), (
        (moment / 1.5 + _PRIOR_ROW_COUNT * prior_scale**4) / (count + _PRIOR_ROW_COUNT)
    ) ** 0.25


@compiled(fastmath=True)
def calibrate_distances(distances: np.ndarray, mean: float, scale: float) -> None:
    """Standardise the square roots of `distances` in place, and map them to the cross-modal scale."""
    centre, factor, one = np.float32(mean), np.float32(_CALIBRATED_STD / scale), np.float32(1)
    for index in range(len(distances)):
        s = factor * (centre - np.sqrt(distances[index]))
        duplicate_factor = min(one, distances[index] / np.float32(_DUPLICATE_DISTANCE))
        distances[index] = (np.sqrt(one + s * s) - s) * duplicate_factor


@compiled
def compute_label_overlaps(
    probabilities: np.ndarray,
    set_starts: np.ndarray,
    classes: np.ndarray,
    set_sizes: np.ndarray,
    set_offsets: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Write (intersection − offset) / union of weighted `probabilities` and each CSR label set to `gains`."""
    total = probabilities.sum()
    for label_set in range(len(gains)):
        intersection = 0.0
        for entry in range(np.uint64(set_starts[label_set]), np.uint64(set_starts[label_set + 1])):
            intersection += probabilities[classes[entry]]
        union = total + set_sizes[label_set] - intersection
        gains[label_set] = (intersection - set_offsets[label_set]) / max(union, 1.0)


@compiled
def select_top_scores(
    distances: np.ndarray,
    set_indices: np.ndarray,
    member_starts: np.ndarray,
    members: np.ndarray,
    gains: np.ndarray,
    similarity_term: tuple[float, float, float],
    scores: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write the largest gains[label set] + weight · (reference / distance)^power to `scores` and `indices`.

    `similarity_term` is (weight, reference, power). `member_starts` and `members` list the items of each
    label set in CSR form. Only the nearest items and the sets with the largest gains are visited.
    """
    _initialize_heap(scores, indices)  # The heap retains the smallest values, so scores are negated.
    weight, reference, power = similarity_term[0], max(similarity_term[1], _MIN_DISTANCE), similarity_term[2]
    near_distance = np.float32(reference * _NEAR_FRACTION ** (-1 / power))
    for start in range(0, len(distances), _STRIDE):
        if _has_value_within(distances[start : start + _STRIDE], near_distance):
            for index in range(start, min(start + _STRIDE, len(distances))):
                if distances[index] <= near_distance:
                    gain = gains[set_indices[index]]
                    if distances[index] <= reference or gain + weight >= -scores[0]:
                        _push_candidate(
                            scores, indices, gain, distances[index], weight, reference, power, index
                        )
    for label_set in range(len(gains)):
        if gains[label_set] + weight * _NEAR_FRACTION < -scores[0]:
            continue
        max_distance = _invert_similarity_term(-scores[0] - gains[label_set], weight, reference, power)
        for entry in range(member_starts[label_set], member_starts[label_set + 1]):
            index = int(members[entry])
            if near_distance < distances[index] <= max_distance:
                _push_candidate(
                    scores, indices, gains[label_set], distances[index], weight, reference, power, index
                )
                max_distance = _invert_similarity_term(
                    -scores[0] - gains[label_set], weight, reference, power
                )
    _sort_heap(scores, indices)
    for rank in range(len(scores)):
        scores[rank] = -scores[rank]


@compiled(inline="always")
def _invert_similarity_term(term: float, weight: float, reference: float, power: float) -> float:
    """Return the largest distance whose similarity term is at least `term`, with a margin for rounding."""
    return reference * ((term - 1e-12) / weight) ** (-1 / power) * (1 + 1e-9) if term > 1e-12 else np.inf


@compiled(inline="always")
def _push_candidate(
    scores: np.ndarray,
    indices: np.ndarray,
    gain: float,
    distance: float,
    weight: float,
    reference: float,
    power: float,
    index: int,
) -> None:
    exponent = power * np.log(reference / max(distance, _MIN_DISTANCE))
    negated = -gain - weight * np.exp(min(exponent, _MAX_EXPONENT))
    if negated < scores[0] or (negated == scores[0] and index < indices[0]):
        _replace_root(scores, indices, len(scores), negated, index)


@compiled(inline="always")
def _has_value_within(distances: np.ndarray, limit: np.float32) -> bool:
    count = np.int32(0)
    for index in range(len(distances)):
        count += np.int32(distances[index] <= limit)
    return bool(count > 0)


@compiled(inline="always")
def _initialize_heap(values: np.ndarray, indices: np.ndarray) -> None:
    for node in range(len(values)):
        values[node], indices[node] = np.inf, 0


@compiled
def _replace_root(values: np.ndarray, indices: np.ndarray, size: int, value: float, index: int) -> None:
    """Replace the root of a max-heap of (value, index) entries, and restore the heap property."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and (values[child + 1], indices[child + 1]) > (values[child], indices[child]):
            child += 1
        if (values[child], indices[child]) <= (np.float64(value), index):
            break
        values[node], indices[node] = values[child], indices[child]
        node = child
    values[node], indices[node] = value, index


@compiled
def _sort_heap(values: np.ndarray, indices: np.ndarray) -> None:
    for size in range(len(values) - 1, 0, -1):
        root, root_index = values[0], indices[0]
        _replace_root(values, indices, size, values[size], indices[size])
        values[size], indices[size] = root, root_index
