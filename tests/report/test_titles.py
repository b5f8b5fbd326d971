from dataclasses import replace

import pytest

from oscmfh.data.scenarios import Scenario
from oscmfh.experiment.result_set import ResultSet
from oscmfh.report.document import Report


@pytest.mark.parametrize(
    ("scenarios", "expected_headers", "expected_note"),
    [
        ([Scenario(), Scenario(label_flip=0.2)], ["clean", "20% flipped"], "With flipped labels"),
        ([Scenario(), Scenario(missing_modalities=0.4)], ["clean", "40% incomplete"], "With incomplete rows"),
        (
            [Scenario(task_classes=((0,), (1,))), Scenario(task_classes=((1,), (0,)))],
            ["task_classes=0/1", "task_classes=1/0"],
            "For named tasks",
        ),
    ],
)
def test_scenarios_have_distinct_headers_and_notes(run_report, scenarios, expected_headers, expected_note):
    report = run_report()
    [source], frames = report.results.sources, report.results.frames
    results = ResultSet.concat(ResultSet([replace(source, scenario=each)], frames) for each in scenarios)
    combined = Report(results, report.folder)
    assert combined.build_tables()[0].headers[1:] == expected_headers
    assert expected_note in combined.text("markdown")
