"""Every built-in method's memory estimate, against its peak allocation on generated data."""

import tracemalloc
from functools import cache

import pytest

from oscmfh import make_method
from oscmfh.data.chunk import Chunk
from oscmfh.data.features import iter_row_blocks
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from oscmfh.methods.builtin import BUILT_IN
from oscmfh.utils import memory
from oscmfh.utils.errors import InputError
from tests.support import make_small_dataset

# In each shape, a different term dominates: the Gram matrices, the copies of the rows, or neither.
SHAPES = {
    "wide": DatasetShape(400, 1, 500, 20, 5, 200, tags_per_row=None),
    "tall": DatasetShape(20_000, 1, 128, 64, 5, 10_000, tags_per_row=None),
    "sparse": DatasetShape(6000, 1, 32, 600, 5, 3000, tags_per_row=5),
}
FAST_PARAMETERS = {"anchors": 100, "iterations": 5, "steps": 1, "passes": 1}


@cache
def generate_chunks(shape_name):
    """Return the training pairs as two chunks."""
    pairs = generate_dataset(SHAPES[shape_name]).train
    return [pairs.take(block) for block in iter_row_blocks(len(pairs), len(pairs) // 2)]


def make_fast_method(name):
    names = make_method(name).get_params().keys() & FAST_PARAMETERS.keys()
    return make_method(name, bits=16, **{key: FAST_PARAMETERS[key] for key in names})


def measure_peak(method, chunks):
    """Return the peak bytes allocated by training on `chunks` and solving for the hash functions."""
    tracemalloc.start()
    try:
        for pairs in chunks:
            method.learn(Chunk(pairs))
        method.hash_functions()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape_name", SHAPES)
@pytest.mark.parametrize("name", [*BUILT_IN, "dsmfh-kernel"])
def test_estimate_is_close_to_measured_peak(name, shape_name):
    warmup_pairs = make_small_dataset().train  # Imports and JIT compilation must precede the measurement.
    make_fast_method(name).fit(warmup_pairs.image, warmup_pairs.text, warmup_pairs.labels).hash_functions()
    method, chunks = make_fast_method(name), generate_chunks(shape_name)
    peak = measure_peak(method, chunks)
    row_count = len(chunks[0]) * (1 if method.is_online else 2)
    estimate = method.estimate_memory(chunks[0], row_count)
    assert 0.7 < estimate / peak < 3
    if shape_name != "sparse":
        assert method.memory_needed(method.widths_, row_count) == pytest.approx(estimate, rel=0.02)


def test_batch_method_checks_memory_for_all_rows(monkeypatch):
    method = make_method("fsh")
    for pairs in generate_chunks("tall"):
        method.learn(Chunk(pairs))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 50 * 10**6)
    with pytest.raises(InputError, match="FSH on 128 image features and 64 text features"):
        method.hash_functions()


def test_sparse_rows_are_not_estimated_as_dense():
    method, pairs = make_method("fsh"), generate_chunks("sparse")[0]
    assert method.estimate_memory(pairs, 10**6) < method.memory_needed((32, 600), 10**6) / 3
