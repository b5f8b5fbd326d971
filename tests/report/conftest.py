import pytest

from oscmfh import run_experiment
from oscmfh.report.figures.plot import Plot


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Return a function that runs a small experiment in the directory `name`, without rendering figures."""
    monkeypatch.setattr(Plot, "render_files", lambda plot, directory: {})

    def run_report(name="out", **settings):
        data = {} if "datasets" in settings else {"dataset": "demo"}
        return run_experiment(data | {"bits": 8, "seeds": 1} | settings, tmp_path / name, jobs=1)

    return run_report
