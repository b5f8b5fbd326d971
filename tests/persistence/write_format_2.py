"""Write format-2.zip. Run this script with commit f05a25e installed, never with a later one.

The archive has one saved method for each entry of `CASES`, and `expected.npz`: the generated data, and the
codes that f05a25e computed when it saved each file and after the remaining chunks.
"""

import tempfile
import zipfile
from pathlib import Path

import numpy as np

import oscmfh
from oscmfh.methods.base import About, Basis, Linear, Method
from oscmfh.methods.parameters import parameter

METHOD_NAMES = (
    "ocmh ocmfh olsh fomh oash doch oscmfh oscmfh-s lemon rohlse ohpkl docmh ocean ochmm mesh "
    "cmfh scm fsh sdmfh gsfh lcmfh dsmfh dsmfh-kernel mesh-net"
)
KERNEL_METHODS = {"fomh", "rohlse", "ohpkl", "ocean", "ochmm", "gsfh", "dsmfh-kernel"}
SMALL_MODEL_PARAMETERS = {name: {"anchors": 12} for name in KERNEL_METHODS} | {
    "mesh": {"kernel": False},
    "mesh-net": {"hidden": 8},
}
# File stem: (method, parameters, rounds before saving, whether the hash functions were solved).
CASES = {
    **{name: (name, SMALL_MODEL_PARAMETERS.get(name, {}), 3, True) for name in METHOD_NAMES.split()},
    "mesh-noisy": ("mesh", {"kernel": False}, 3, True),
    "mesh-unsolved": ("mesh", {"kernel": False}, 3, False),
    "mesh-kernel": ("mesh", {}, 3, False),
    "oscmfh-u": ("oscmfh-u", {}, 3, False),
    "cmfh-unsolved": ("cmfh", {}, 3, False),
    "oash-untrained": ("oash", {}, 0, False),
    "centroids": ("centroids", {"rounds": 2}, 3, True),
}
CHUNKS = [slice(0, 50), slice(50, 90), slice(90, 92), slice(92, 140)]
QUERIES = slice(140, 170)


class Centroids(Method):
    """A user-defined method without a `Schema`."""

    about = About("Centroids", "A test", Basis.OWN)

    rounds: int = parameter(1, "unused")

    def _start(self, chunk):
        self._codewords = self._rng.standard_normal((chunk.classes, self.bits))
        self._sums = [np.zeros((width, self.bits)) for width in self.widths_]
        self._codes = []

    def _learn(self, chunk):
        codes = np.sign(chunk.labels @ self._codewords)
        for sums, view in zip(self._sums, chunk.views, strict=True):
            sums += view.rows.T @ (codes - codes.mean(axis=0))
        self._codes.append(np.packbits(codes > 0, axis=1))

    def _hash_functions(self):
        return [Linear(sums.copy()) for sums in self._sums]

    def _database_codes(self, modality):
        return np.vstack(self._codes)


def generate_data():
    """Generate 4 classes with dense images and sparse tags. `noisy_labels` has every third row wrong."""
    rng, row_count = np.random.default_rng(0), 1400
    class_ids = rng.integers(4, size=row_count)
    labels, text = np.eye(4, dtype=np.uint8)[class_ids], np.zeros((row_count, 24), np.float32)
    noisy_labels = labels.copy()
    noisy_labels[::3] = np.eye(4)[(class_ids + rng.integers(1, 4, size=row_count))[::3] % 4]
    labels[::9, 0] = 1
    image = (labels @ rng.normal(size=(4, 6)) + rng.normal(0, 0.4, (row_count, 6))).astype(np.float32)
    for _ in range(2):
        text[np.arange(row_count), 6 * class_ids + rng.integers(6, size=row_count)] = 1
    return {"image": image, "text": text, "labels": labels, "noisy_labels": noisy_labels}


def fit_chunks(method, data, case, chunks):
    """Train on `chunks`. The noisy case has 10 times the rows, which MESH needs to estimate label noise."""
    labels, factor = (data["noisy_labels"], 10) if case == "mesh-noisy" else (data["labels"], 1)
    for chunk in chunks:
        rows = slice(factor * chunk.start, factor * chunk.stop)
        method.partial_fit(data["image"][rows], data["text"][rows], labels[rows])
    return method


def compute_codes(method, data):
    """Stack the image query, text query, image database and text database codes."""
    queries = [method.encode(data[modality][QUERIES], modality) for modality in ("image", "text")]
    return np.vstack([*queries, method.database_codes("image"), method.database_codes("text")])


def write_archive(directory):
    data = generate_data()
    expected = dict(data)
    for case, (name, parameters, round_count, is_solved) in CASES.items():
        method = oscmfh.make_method(Centroids if name == "centroids" else name, bits=16, seed=1, **parameters)
        fit_chunks(method, data, case, CHUNKS[:round_count])
        if is_solved:
            compute_codes(method, data)
        oscmfh.save_method(method, directory / f"{case}.h5")
        if round_count:
            expected[f"{case} saved"] = compute_codes(method, data)
        if name == "mesh":
            assert (method.label_noise > 0) == (case == "mesh-noisy")
        expected[f"{case} later"] = compute_codes(fit_chunks(method, data, case, CHUNKS[round_count:]), data)
    np.savez(directory / "expected.npz", **expected)
    with zipfile.ZipFile(Path(__file__).with_name("format-2.zip"), "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted(directory.iterdir()):
            archive.write(path, path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_archive(Path(temporary_directory))
