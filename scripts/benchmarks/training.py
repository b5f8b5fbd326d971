"""Every method's training and encoding, against the dense Gram products over the same rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from oscmfh import make_method
from oscmfh.data.dataset import Dataset
from oscmfh.methods.base import Method
from oscmfh.methods.registry import list_method_names
from scripts.benchmarks.inputs import get_generated_dataset, iter_chunks, load_edges, train_method
from scripts.benchmarks.measure import Cost, Measurement, measure_call
from scripts.benchmarks.reference_timings import measure_cpu_seconds, measure_gram_seconds

# These variants cost the same as their base methods.
EXCLUDED_VARIANTS = ("oscmfh-s", "oscmfh-u", "rohlse-nuswide", "rohlse-iapr")
METHODS = [name for name in list_method_names() if name not in EXCLUDED_VARIANTS]
ONLINE = [name for name in METHODS if make_method(name).is_online]
EDGES_LIMITS = {
    "ocmh": 1.2,
    "ocmfh": 6,
    "olsh": 1.2,
    "fomh": 4,
    "oash": 1.2,
    "doch": 4,
    "lemon": 1.2,
    "ohpkl": 5,
    "rohlse": 5,
    "ocean": 5,
    "ochmm": 8,
    "docmh": 8,
    "mesh": 3,
}


def measure_targets(directory: Path) -> Iterator[Measurement]:
    data = get_generated_dataset("nuswide")
    yield Measurement(
        "train oscmfh", "nuswide, 64 bits", _train("oscmfh", 64, data)[0], "Gram", _measure_gram(data), 0.5
    )
    if real := load_edges():
        gram = _measure_gram(real)
        for name, limit in EDGES_LIMITS.items():
            cost = measure_call(lambda name=name: _encode(train_method(name, 64, real), real))
            yield Measurement(f"train and encode {name}", "real edges, 64 bits", cost, "Gram", gram, limit)


def measure_shapes(directory: Path) -> Iterator[Measurement]:
    for shape, bits in (("wiki", 24), ("chunks-of-50", 24), ("dense-768", 256), ("mscoco", 24)):
        data = get_generated_dataset(shape)
        gram, query_gram = _measure_gram(data), _measure_gram(replace(data, train=data.queries))
        for name in METHODS:
            cost, method = _train(name, bits, data)
            yield Measurement(f"train {name}", f"{shape}, {bits} bits", cost, "Gram", gram)
            cost = measure_call(partial(_encode, method, data))
            yield Measurement(
                f"encode {name}", f"{shape}, {bits} bits", cost, "Gram of the queries", query_gram
            )


def measure_recent_methods(directory: Path) -> Iterator[Measurement]:
    """Time the most expensive methods, each once on a small shape and on a wide one."""
    for shape in ("wiki", "mscoco"):
        data = get_generated_dataset(shape)
        gram = measure_gram_seconds(data, data.chunk_size)
        for name in ("ohpkl", "rohlse", "ochmm", "ocean", "docmh", "mesh", "mesh-net"):
            cost, _ = _train(name, 64, data, repeat=shape == "wiki")
            yield Measurement(f"train {name}", f"{shape}, 64 bits", cost, "Gram", gram)


def measure_long_stream(directory: Path) -> Iterator[Measurement]:
    data = get_generated_dataset("nuswide")
    gram = _measure_gram(data)
    for name in METHODS:
        bits = 64 if name in ONLINE else 128
        yield Measurement(f"train {name}", f"nuswide, {bits} bits", _train(name, bits, data)[0], "Gram", gram)
    for name in ONLINE:
        method = make_method(name, bits=64)
        stream = iter_chunks(data.train.take(slice(36 * 1000)), 1000)
        seconds = [measure_cpu_seconds(partial(method.learn, chunk), repeats=1) for chunk in stream]
        late = Cost("library", np.median(seconds[-8:]), 0)
        yield Measurement(
            f"round 32 of {name}", "nuswide, chunks of 1000", late, "round 6", np.median(seconds[2:10])
        )


def _measure_gram(dataset: Dataset) -> float:
    return min(measure_gram_seconds(dataset, dataset.chunk_size) for _ in range(2))


def _train(name: str, bits: int, dataset: Dataset, repeat: bool = True) -> tuple[Cost, Method]:
    small = replace(dataset, train=dataset.train.take(slice(200)), chunk_size=100)
    narrow_pairs = replace(
        small.train, image=small.train.image[:, :8].copy(), text=small.train.text[:, :8].copy()
    )
    train_method(
        name, 16, replace(small, train=narrow_pairs)
    )  # Imports and compiling stay outside the timer.
    last = {}
    return measure_call(lambda: last.update(method=train_method(name, bits, dataset)), repeat), last["method"]


def _encode(method: Method, dataset: Dataset) -> None:
    method.encode(dataset.queries.image, "image")
    method.encode(dataset.queries.text, "text")
