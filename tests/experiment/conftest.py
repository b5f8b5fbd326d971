import os

import pytest

from oscmfh.report.document import Report
from tests.support import make_small_dataset, save_dataset

PLUGIN = """
import os
import time

import numpy as np

from oscmfh.methods.base import About, Basis, Linear, Method
from oscmfh.methods.parameters import parameter


class Projection(Method):
    about = About("Projection", "A test", Basis.OWN, supervised=False)

    outcome: str = parameter("succeeds", "or raises, or exits")
    delay: float = parameter(0.0, "seconds per round")

    def _start(self, chunk):
        self._weights = [self._rng.standard_normal((count, self.bits)) for count in self.widths_]
        self._codes = []

    def _learn(self, chunk):
        if self.bits != 16:  # Skipped during warm-up.
            time.sleep(self.delay)
            if self.outcome == "raises":
                raise ArithmeticError("simulated failure")
            if self.outcome == "exits":
                os._exit(9)
        self._codes.append(np.packbits(chunk.views[0].rows @ self._weights[0] > 0, axis=1))

    def _hash_functions(self):
        return [Linear(weights) for weights in self._weights]

    def _database_codes(self, modality):
        return np.vstack(self._codes)
"""


@pytest.fixture
def settings(tmp_path):
    save_dataset(tmp_path / "small.npz", make_small_dataset())
    dataset = str(tmp_path / "small.npz")
    return {"dataset": dataset, "chunk_size": 60, "bits": 8, "seeds": 2, "metrics": ["map"]}


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Install a package with the method "projection" for subprocesses, and return its source file."""
    site = tmp_path / "site"
    info = site / "their_package-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[oscmfh.methods]\nprojection = their_package:Projection\n")
    (site / "their_package.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    return site / "their_package.py"


@pytest.fixture
def no_figures(monkeypatch):
    """Skip the figures, which take most of a small experiment's time and which tests/report covers."""
    monkeypatch.setattr(Report, "plots", [])
