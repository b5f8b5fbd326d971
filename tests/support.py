"""Shared test helpers."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from oscmfh import evaluate, make_method
from oscmfh.cli import main
from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import iter_row_blocks, to_dense
from oscmfh.data.scenarios import Scenario
from oscmfh.data.stream import DataStream
from oscmfh.data.stream_layout import draw_stream_order
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from oscmfh.retrieval.codes import unpack_bits


def get_data_file(name):
    """Return the path of a real data file under $OSCMFH_DATA, or skip the test."""
    directory = os.environ.get("OSCMFH_DATA")
    if not directory or not (Path(directory) / name).exists():
        pytest.skip(f"needs real data: {name} under $OSCMFH_DATA")
    return Path(directory) / name


def make_small_dataset(rows=240, classes=5, labels_per_row=1.8, tags=3, seed=0):
    """Generate 12 dense image features and 60 sparse tags (dense text features if `tags` is None)."""
    shape = DatasetShape(rows, 40, 12, 60, classes, 60, labels_per_row, tags)
    return generate_dataset(shape, seed=seed)


def unpack_signs(codes, bits):
    """Unpack codes into rows of ±1."""
    return unpack_bits(codes, bits) * 2.0 - 1


def iter_chunks(pairs, chunk_size, seed, order="shuffled"):
    """Yield the unscaled chunks of `pairs`, in the runner's order."""
    indices = draw_stream_order(pairs.labels, seed, order)
    for block in iter_row_blocks(len(pairs), chunk_size):
        yield Chunk(pairs.take(indices[block]))


def add_label_noise(labels, fraction, seed):
    """Return the labels that the runner trains on under `label_noise: fraction`, in their original order."""
    pairs = Pairs(labels, labels, labels)
    scenario = Scenario(label_noise=fraction)
    stream = DataStream(Dataset("noisy", "", pairs, pairs), len(labels), seed, "file", scenario, "as-is")
    return stream.get_training_pairs(np.arange(len(labels))).labels.copy()


def fit_stream(method, pairs, chunk_size, order="file"):
    for chunk in iter_chunks(pairs, chunk_size, method.seed, order):
        method.learn(chunk)
    return method


def compute_mean_scores(name, dataset, chunk_size, seeds, metric="map@100", order="shuffled", **parameters):
    """Return [image→text, text→image] under the paper's protocol, as means over `range(seeds)`."""
    scores = []
    for seed in range(seeds):
        method = fit_stream(make_method(name, seed=seed, **parameters), dataset.train, chunk_size, order)
        labels = dataset.train.labels[draw_stream_order(dataset.train.labels, seed, order)]
        for query, target in (("image", "text"), ("text", "image")):
            codes = method.encode(getattr(dataset.queries, query), query), method.database_codes(target)
            scores.append(evaluate(*codes, dataset.queries.labels, labels, metric)[metric])
    return np.reshape(scores, (seeds, 2)).mean(axis=0)


def run_cli(*arguments, status=0):
    """Run a command in this process, and check its exit status."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def save_dataset(path, dataset):
    """Save `dataset` as an .npz file in the layout I_tr, T_tr, L_tr, I_te, …"""
    arrays = {
        f"{letter}_{split}": to_dense(array)
        for split, pairs in (("tr", dataset.train), ("te", dataset.queries), ("db", dataset.database))
        if pairs
        for letter, array in zip("ITL", (pairs.image, pairs.text, pairs.labels), strict=True)
    }
    np.savez(path, **arrays)


def start_cli_process(*arguments, **options):
    """Start a command in a subprocess."""
    command = [sys.executable, "-m", "oscmfh", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_process(process, status=0):
    """Check the exit status of `process`, and return (stdout, stderr)."""
    output = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def keep_features_on_disk():
    """Return a context manager in which every array that is loaded counts as too large for memory."""
    return mock.patch("oscmfh.io.layout.conversion._MAX_MEMORY_FRACTION", 0)
