import numpy as np
import pytest

from oscmfh import OSCMFH
from oscmfh.experiment.config.bundled import list_bundled_configs
from oscmfh.experiment.config.yaml_parser import read_yaml
from oscmfh.report.figures.panels import list_legend_entries
from tests.support import make_small_dataset, save_dataset


def get_plot(report, name):
    [plot] = [plot for plot in report.plots if plot.name == name]
    return plot


@pytest.mark.parametrize(
    ("config", "figures"),
    [
        ("time", {"bits", "times", "accuracy-time"}),
        ("ablation", {"bits"}),
        ("rounds", {"bits", "rounds-map-100"}),
        ("sensitivity", {"sweep-map-100-32"}),
        ("convergence", {"objective"}),
        ("iterations", {"sweep-map-100-32"}),
        ("poster-wiki", {"bits", "precision-recall"}),
        ("noisy-labels", {"label-noise"}),
        ("hidden-labels", {"hidden-labels"}),
        ("tasks", {"tasks", "each-task", "times", "accuracy-time"}),
    ],
)
def test_bundled_config_produces_expected_figures(run_report, tmp_path, config, figures):
    save_dataset(tmp_path / "small.npz", make_small_dataset())
    settings = read_yaml(list_bundled_configs()[config]) | {"dataset": tmp_path / "small.npz", "seeds": 1}
    if len(settings["methods"]) > 3:
        settings["methods"] = "oscmfh"
    report = run_report(**settings)
    assert not report.failures
    assert {plot.name for plot in report.plots} == figures


def test_sweep_plot_has_all_values_from_lists_and_arrays(run_report):
    methods = [{"name": "dsmfh", "rho": [None, 1, 8]}, {"name": "oscmfh", "mu": np.logspace(-1, 1, 3)}]
    panels = get_plot(
        run_report(methods=methods, bits=np.array([8]), seeds=range(1)), "sweep-map-100-8"
    ).panels
    assert [(panel.x_label, panel.curves[0].x) for panel in panels[::2]] == [
        ("ρ", ["unset", 1, 8]),
        ("μ", [0.1, 1, 10]),
    ]


def test_heat_map_values_match_summary(run_report):
    report = run_report(methods=[{"name": "oscmfh", "mu": [1, 2, 3], "gamma": [0.1, 10]}])
    panel = get_plot(report, "heat-map-100-8").panels[1]
    assert (panel.x_label, panel.x, panel.y_label, panel.y) == ("μ", [1, 2, 3], "γ", [0.1, 10])
    means = report.summary.set_index(["method", "direction"])["mean"]
    assert panel.values[0, 2] == means["oscmfh mu=3 gamma=0.1", "t2i"]


def test_radius_curve_pairs_precision_with_recall(run_report):
    report = run_report(
        metrics=["pr:radius", "precision@r2", "recall@r2", "precision:curve", "precision@100"]
    )
    means = report.summary[report.summary.direction == "i2t"].set_index("metric")["mean"]
    [curve] = get_plot(report, "precision-recall-radius").panels[0].curves
    assert dict(zip(curve.x, curve.mean, strict=True))[means["recall@r2"]] == means["precision@r2"]
    assert max(curve.x) == 1
    [curve] = get_plot(report, "precision-retrieved").panels[0].curves
    assert curve.mean[curve.x.index(100)] == means["precision@100"]


def test_label_noise_plot_matches_summary(run_report):
    report = run_report(scenario={"label_noise": [0, 0.4]})
    [curve] = get_plot(report, "label-noise").panels[0].curves
    assert curve.x == [0, 0.4]
    assert curve.mean.tolist() == report.summary[report.summary.direction == "i2t"]["mean"].tolist()
    assert "| clean" in report.text("markdown") and "| 40% noise" in report.text("markdown")


class UserMethod(OSCMFH):
    pass


def test_user_defined_method_is_highlighted(run_report):
    report = run_report(methods=["oash", {"name": UserMethod, "label": "Ours"}], bits=[8, 16])
    assert {
        entry.title: entry.is_highlighted for entry in list_legend_entries(get_plot(report, "bits").panels)
    } == {
        "OASHʳ": False,
        "Ours": True,
    }


def test_objective_plot_excludes_batch_methods(run_report):
    report = run_report(methods=["cmfh", "oscmfh"], objective=True)
    assert [entry.title for entry in list_legend_entries(get_plot(report, "objective").panels)] == ["OSCMFH"]


def test_objectives_of_different_methods_span_same_range(run_report):
    report = run_report(methods=["ocmfh", "oscmfh"], objective=True)
    [panel] = get_plot(report, "objective").panels
    assert [(curve.mean.min(), curve.mean.max()) for curve in panel.curves] == [(0, 1), (0, 1)]
    assert panel.y_label == "Normalised objective"


def test_non_finite_objectives_are_not_plotted_as_converged(run_report):
    class Diverging(OSCMFH):
        def learn(self, chunk):
            super().learn(chunk)
            self.objective_ = [1.0, 3.0, np.inf, np.nan]

    report = run_report(methods=[Diverging, "ocmfh"], objective=True)
    curve = get_plot(report, "objective").panels[0].curves
    assert [0, 1] in [each.mean.tolist() for each in curve]


def test_curves_end_at_database_size_and_full_recall(run_report, tmp_path):
    data = make_small_dataset()
    save_dataset(tmp_path / "small.npz", data)
    report = run_report(dataset=tmp_path / "small.npz", bits=32, metrics=["precision:curve", "pr:radius"])
    assert (
        len(data.train) - 50
        < max(get_plot(report, "precision-retrieved").panels[0].curves[0].x)
        <= len(data.train)
    )
    means = report.summary[report.summary.direction == "i2t"].set_index("metric")["mean"]
    radius = next(radius for radius in range(33) if means[f"recall@r{radius}:curve"] == 1)
    [curve] = get_plot(report, "precision-recall-radius").panels[0].curves
    assert radius < 32 and curve.mean[curve.x.index(1)] == means[f"precision@r{radius}:curve"]
