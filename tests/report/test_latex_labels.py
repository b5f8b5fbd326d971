"""`latex_label` in tables and legends."""

import pytest

from oscmfh import InputError
from oscmfh.report.figures.rendering import _build_figure

SOURCE = r"w/o $\mathcal{L}_{pred}$"


def test_latex_label_is_unescaped_only_in_latex(run_report):
    methods = [
        {"name": "oscmfh", "label": "No_pred", "latex_label": SOURCE, "gamma": [1, 2], "frozen_codes": True},
        {"name": "doch", "label": "$x_1$"},
    ]
    report = run_report(methods=methods)
    latex = report.text("latex")
    assert rf"{{{SOURCE} $\gamma$=2 (frozen)}} &" in latex and r"\$x\_1\$ &" in latex
    assert "No_pred γ=2 (frozen)" in str(report) and "mathcal" not in str(report) + report.text("csv")


def test_legend_renders_mathematics_or_falls_back_to_label(run_report, caplog):
    methods = [
        {"name": "oscmfh", "label": "Math", "latex_label": SOURCE},
        {"name": "doch", "label": "$plain$"},
        {"name": "lemon", "label": "Macro", "latex_label": r"$\mymacro$"},
        {"name": "ocmh", "label": "Text", "latex_label": r"\textsc{Ours}"},
    ]
    plot = run_report(methods=methods, bits=[8, 16]).plots[0]
    texts = _build_figure(plot.panels, plot.width, 2).legends[0].get_texts()
    assert [(text.get_text(), text.get_parse_math()) for text in texts] == [
        (SOURCE, True),
        ("$plain$", False),
        ("Macro", False),
        ("Textʳ", False),
    ]
    assert caplog.text.count("cannot render the latex_label") == 2


@pytest.mark.parametrize("source", ["$x", "50% less", "a & b", r"\emph{x", "$\beta$", "a\\"])
def test_invalid_latex_label_is_rejected(run_report, source):
    with pytest.raises(InputError, match="item 1: latex_label: "):
        run_report(methods={"name": "oscmfh", "latex_label": source})
