"""Write format-1.zip. Run this script with version 0.1.0 installed, never with a later one.

The archive has one saved method for each entry of `CASES`, and `expected.npz`: the generated data, and the
codes that version 0.1.0 computed when it saved each file and after the remaining chunks.
"""

import tempfile
import zipfile
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np

import oscmfh
from oscmfh.methods import registry
from oscmfh.methods.base import About, Basis, HashFunction, Method
from oscmfh.methods.parameters import parameter

METHOD_NAMES = "ocmh ocmfh olsh fomh oash doch oscmfh lemon mesh cmfh scm fsh sdmfh gsfh lcmfh dsmfh"
SMALL_MODEL_PARAMETERS = {"fomh": {"anchors": 12}, "gsfh": {"anchors": 12}, "mesh": {"anchors": 20}}
# File stem: (method, parameters, rounds before saving, whether the hash functions were solved).
CASES = {
    **{name: (name, SMALL_MODEL_PARAMETERS.get(name, {}), 3, True) for name in METHOD_NAMES.split()},
    "dsmfh-kernel": ("dsmfh-kernel", {"anchors": 12}, 3, True),
    "oscmfh-u": ("oscmfh-u", {}, 3, False),
    "mesh-before-its-anchors": ("mesh", {}, 3, False),
    "cmfh-unsolved": ("cmfh", {}, 3, False),
    "oash-untrained": ("oash", {}, 0, False),
    "centroids": ("centroids", {"rounds": 2}, 3, True),
}
# The third chunk is short, so its labels are still pending deduplication when the file is saved.
CHUNKS = [slice(0, 50), slice(50, 90), slice(90, 92), slice(92, 140)]
QUERIES = slice(140, 170)


class Projection(HashFunction):
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, features):
        return features @ self.weights


class Centroids(Method):
    """A user-defined method without a `Schema`. Its parameter `rounds` has the name of a format-2 key."""

    about = About("Centroids", "A test", Basis.OWN)

    rounds: int = parameter(1, "unused")

    def _start(self, chunk):
        self._words = self._rng.standard_normal((chunk.classes, self.bits))
        self._sums = [np.zeros((width, self.bits)) for width in self.widths_]
        self._codes = []

    def _learn(self, chunk):
        codes = np.sign(chunk.labels @ self._words)
        for sums, view in zip(self._sums, chunk.views, strict=True):
            sums += view.rows.T @ (codes - codes.mean(axis=0))
        self._codes.append(np.packbits(codes > 0, axis=1))

    def _hash_functions(self):
        return [Projection(sums.copy()) for sums in self._sums]

    def _database_codes(self, modality):
        return np.vstack(self._codes)


def generate_data():
    """Generate 4 classes with dense images and sparse tags. Every ninth row has a second label."""
    rng = np.random.default_rng(0)
    class_ids = rng.integers(4, size=170)
    labels, text = np.eye(4, dtype=np.uint8)[class_ids], np.zeros((170, 24))
    labels[::9, 0] = 1
    image = (labels @ rng.normal(size=(4, 6)) + rng.normal(0, 0.4, (170, 6))).astype(np.float32)
    for _ in range(2):
        text[np.arange(170), 6 * class_ids + rng.integers(6, size=170)] = 1
    return {"image": image, "text": text, "labels": labels}


def fit_chunks(method, data, chunks):
    for rows in chunks:
        method.partial_fit(data["image"][rows], data["text"][rows], data["labels"][rows])
    return method


def compute_codes(method, data):
    """Stack the image query, text query, image database and text database codes."""
    queries = [method.encode(data[modality][QUERIES], modality) for modality in ("image", "text")]
    return np.vstack([*queries, method.database_codes("image"), method.database_codes("text")])


def write_archive(directory):
    assert oscmfh.__version__ == "0.1.0"
    # Version 0.1.0 saved only installed methods, so simulate an entry point.
    registry._added()["centroids"] = EntryPoint("centroids", "__main__:Centroids", registry.GROUP)
    data = generate_data()
    expected = dict(data)
    for case, (name, parameters, round_count, is_solved) in CASES.items():
        method = fit_chunks(
            oscmfh.make_method(name, bits=16, seed=1, **parameters), data, CHUNKS[:round_count]
        )
        if is_solved:
            compute_codes(method, data)
        oscmfh.save_method(method, directory / f"{case}.h5")
        if round_count:
            expected[f"{case} saved"] = compute_codes(method, data)
        expected[f"{case} later"] = compute_codes(fit_chunks(method, data, CHUNKS[round_count:]), data)
    np.savez(directory / "expected.npz", **expected)
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip"), "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted(directory.iterdir()):
            archive.write(path, path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_archive(Path(temporary_directory))
