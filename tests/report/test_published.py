import pytest

from tests.support import get_data_file, run_cli


@pytest.fixture(autouse=True)
def require_wiki():
    get_data_file("wiki/wikiData.mat")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [0.2382, 0.6471]),
        ({"chunk_size": 100}, []),
        ({"ties": "expected"}, []),
        ({"database": "encoded"}, []),
        ({"validation": 300}, []),
        ({"rounds": [3]}, []),
        ({"order": "by-class"}, []),
        ({"features": "unit"}, []),
        ({"scenario": {"label_noise": 0.1}}, []),
        ({"scenario": {"split": "random"}}, []),
        ({"methods": [{"name": "oscmfh", "mu": 1}]}, []),
        ({"methods": [{"name": "oscmfh", "mu": [1, 2]}], "validation": 300, "select": "map"}, []),
        ({"methods": "scm", "bits": 24, "metrics": "map"}, []),
        ({"methods": "scm", "bits": 24, "metrics": "map", "database": "same-modality"}, [0.1496, 0.5354]),
    ],
)
def test_published_scores_require_published_protocol(run_report, change, expected):
    assert (
        run_report(**{"dataset": "wiki", "bits": 16} | change).summary.published.dropna().tolist() == expected
    )


def test_no_published_option_removes_published_rows(run_report):
    report = run_report(dataset="wiki", bits=16)
    assert "0.2382" in str(report) and "0.2382" in (report.folder / "table-map-100.tex").read_text()
    assert "Δ is the score above minus" in report.text("markdown")
    assert "Wiki has the OSCMFH paper's features" in (report.folder / "protocol.tex").read_text()
    assert "ublished" not in run_cli("report", report.folder, "--no-published").stdout
    assert "0.2382" not in (report.folder / "table-map-100.tex").read_text()


def test_stand_in_has_no_difference_from_published_score(run_report):
    report = run_report(dataset="wiki", methods="sdmfh", bits=24, metrics="map", chunk_size="all")
    assert "0.3019 (not reproduced)" in report.text("markdown")
