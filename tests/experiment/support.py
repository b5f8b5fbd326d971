"""Helpers for the experiment tests: a counting runner, and small user-defined methods."""

import numpy as np

from oscmfh import run_experiment
from oscmfh.methods.base import About, Basis, Linear, Method
from oscmfh.methods.parameters import parameter


def run_and_count(settings, out, *, force=False, resume=False, **changes):
    """Run `settings | changes` in this process. Return the report and the number of trained runs."""
    counts = []
    options = {"force": force, "resume": resume, "progress": lambda done, total: counts.append(done)}
    return run_experiment(settings | changes, out, jobs=1, **options), np.count_nonzero(counts)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class ClassCodes(Method):
    """Each class has a random code, and the features are regressed onto the rows' codes."""

    about = About("ClassCodes", "A test", Basis.OWN)

    ridge: float = parameter(1.0, "ridge of the regression", gt=0)

    def _start(self, chunk):
        self._class_codes = np.empty((0, self.bits))
        self._grams = [self.ridge * np.eye(feature_count) for feature_count in self.widths_]
        self._sums = [np.zeros((feature_count, self.bits)) for feature_count in self.widths_]
        self._codes = []

    def _learn(self, chunk):
        new_codes = self._rng.standard_normal((chunk.classes - len(self._class_codes), self.bits))
        self._class_codes = np.vstack([self._class_codes, new_codes])
        codes = np.sign(chunk.labels @ self._class_codes)
        for gram, sums, view in zip(self._grams, self._sums, chunk.views, strict=True):
            gram += view.rows.T @ view.rows
            sums += view.rows.T @ codes
        self._codes.append(np.packbits(codes > 0, axis=1))

    def _hash_functions(self):
        return [Linear(np.linalg.solve(*pair)) for pair in zip(self._grams, self._sums, strict=True)]

    def _database_codes(self, modality):
        return np.vstack(self._codes)


def make_spy_class(on_chunk):
    """Return a method class that calls `on_chunk(method, chunk)` before it learns from each chunk."""

    class Spy(ClassCodes):
        def learn(self, chunk):
            on_chunk(self, chunk)
            super().learn(chunk)

    return Spy
