"""User-defined methods that draw from global random generators."""

import random

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.experiment.support import ClassCodes, run_and_count
from tests.support import start_cli_process, wait_for_process

pytestmark = pytest.mark.usefixtures("no_figures")

LAZY_TORCH_METHOD = """
from oscmfh.methods.base import About, Basis, Linear, Method


class Lazy(Method):
    about = About("Lazy", "A test", Basis.OWN, supervised=False)

    def _start(self, chunk):
        import torch

        self._weights = [torch.randn(width, self.bits).numpy() for width in self.widths_]

    def _learn(self, chunk):
        pass

    def _hash_functions(self):
        return [Linear(weights) for weights in self._weights]

    def _database_codes(self, modality):
        raise NotImplementedError
"""


@pytest.mark.parametrize("draw", [np.random.random, random.random], ids=["numpy", "random"])
def test_global_generator_gives_same_scores_alone_and_in_grid(settings, tmp_path, draw):
    class Noisy(ClassCodes):
        def _learn(self, chunk):
            super()._learn(chunk)
            self._sums[0] *= np.array([draw() - 0.3 for _ in range(self.bits)])

        def _hash_functions(self):
            draw()
            return super()._hash_functions()

    state = np.random.get_state()[2], random.getstate()  # noqa: NPY002
    alone, _ = run_and_count(settings, tmp_path / "alone", methods=Noisy, seeds=[1])
    grid, _ = run_and_count(settings, tmp_path / "grid", methods=Noisy, bits=[12, 8], rounds="all")
    in_grid = grid.scores.query("bits == 8 and seed == 1 and round == 4")
    assert in_grid.value.tolist() == alone.scores.value.tolist()
    assert state == (np.random.get_state()[2], random.getstate())  # noqa: NPY002


def test_lazily_imported_torch_is_seeded(settings, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "lazy.py").write_text(LAZY_TORCH_METHOD)
    settings |= {"methods": f"{tmp_path}/lazy.py:Lazy", "database": "encoded", "seeds": 1, "bits": [8]}
    (tmp_path / "lazy.yaml").write_text(yaml.safe_dump(settings))
    wait_for_process(start_cli_process("run", tmp_path / "lazy.yaml", "--out", tmp_path / "alone", "-j", 1))
    grid, _ = run_and_count(settings, tmp_path / "grid", bits=[12, 8])
    alone = pd.read_csv(tmp_path / "alone/runs.csv")
    assert alone.value.tolist() == pytest.approx(grid.scores.query("bits == 8").value.tolist())
