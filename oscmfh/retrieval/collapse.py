"""Detection of collapsed codes (constant bits or few distinct codes), which a score alone can hide."""

import numpy as np

from oscmfh.retrieval.codes import group_labels, group_rows, to_uint64_words

# Codes are collapsed if fewer than half of min(this value, label set count, 2 ** bits) are distinct.
_EXPECTED_DISTINCT_CODES = 32
# With fewer label sets than this, valid codes have many constant bits by chance: half, for two sets.
_MIN_SETS_FOR_VARYING_BITS = 8


def describe_collapse(codes: np.ndarray, bits: int, labels: np.ndarray) -> list[str]:
    """Return one message per sign of collapse in the packed `codes` of rows with these `labels`."""
    if len(codes) < _EXPECTED_DISTINCT_CODES:
        return []
    messages = []
    distinct_codes = codes[group_rows(to_uint64_words(codes))[0]]
    varying_bits = np.bitwise_or.reduce(distinct_codes ^ distinct_codes[0])
    constant_count = bits - int(np.bitwise_count(varying_bits).sum())
    set_count = len(group_labels(labels)[0])
    if constant_count >= (bits if 1 < set_count < _MIN_SETS_FOR_VARYING_BITS else bits / 4):
        messages.append(f"{constant_count} of {bits} bits are constant")
    if len(distinct_codes) < min(set_count, _EXPECTED_DISTINCT_CODES, 2**bits) / 2:
        messages.append(f"only {len(distinct_codes)} distinct codes for {set_count:,} label sets")
    return messages
