"""The versions that manifests record."""

import oscmfh
from oscmfh.experiment import environment


def test_version_is_independent_of_stale_installation_metadata(monkeypatch):
    monkeypatch.setattr(environment, "version", lambda name: "0.0")
    versions = environment.get_versions.__wrapped__()
    assert (versions["oscmfh"], versions["numpy"]) == (oscmfh.__version__, "0.0")
