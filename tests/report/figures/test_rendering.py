import logging
import re
from io import BytesIO

import numpy as np
import pytest
from matplotlib.colors import to_hex

from oscmfh.methods.builtin import BUILT_IN
from oscmfh.report.figures.panels import Curve, CurvePanel, HeatMapPanel
from oscmfh.report.figures.plot import Plot
from oscmfh.report.figures.styles import LegendEntry, assign_styles
from tests.report.latex import extract_words

BASELINES = [LegendEntry(name.upper(), name) for name in BUILT_IN]


def make_plot(entries, panel_count=2, x=(16, 32)):
    curves = [
        Curve(entry, list(x), np.arange(len(x)) + index, np.ones(len(x)))
        for index, entry in enumerate(entries)
    ]
    return Plot("figure", "Heading", "Footnote", [CurvePanel("panel", "bits", "mAP", curves)] * panel_count)


def test_fourteen_methods_have_distinct_markers():
    styles = assign_styles(BASELINES[:14]).values()
    assert len({(style["marker"], style["markerfacecolor"] == "white") for style in styles}) == 14


def test_builtin_style_is_independent_of_other_entries():
    assert assign_styles(BASELINES[5:6])[BASELINES[5]] == assign_styles(BASELINES)[BASELINES[5]]


def test_highlighted_styles_differ_from_baseline_styles():
    highlighted = [LegendEntry(f"Ours {index}", is_highlighted=True) for index in range(4)]
    variants = [LegendEntry(f"variant {index}", "oscmfh") for index in range(30)]
    styles = assign_styles([*highlighted, *BASELINES, *variants])
    highlighted_styles = [styles.pop(entry) for entry in highlighted]
    assert not {to_hex(style["color"]) for style in highlighted_styles} & {
        to_hex(style["color"]) for style in styles.values()
    }
    assert highlighted_styles[0]["linewidth"] > max(style["linewidth"] for style in styles.values())


@pytest.mark.parametrize(("panel_count", "width"), [(1, 239.76), (8, 239.76), (10, 504)])
def test_pdf_has_column_or_page_width(panel_count, width):
    pdf = make_plot(BASELINES[:2], panel_count).render_files()["figure.pdf"]
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == pytest.approx(width)
    assert b"/Type3" not in pdf


def test_pdf_has_verbatim_labels_and_no_title(tmp_path):
    labels = ["_first", "$\\frac{1}$", "Метод", "λ=1"]
    (tmp_path / "figure.pdf").write_bytes(
        make_plot(list(map(LegendEntry, labels)), x=("$a^$", "b")).render_files()["figure.pdf"]
    )
    words = {word for word, _ in extract_words(tmp_path / "figure.pdf")}
    assert {*labels, "$a^$"} <= words and not {"Heading", "Footnote"} & words


def test_existing_files_are_reused_only_if_content_is_equal(tmp_path):
    for name, content in make_plot(BASELINES[:1], panel_count=1).render_files().items():
        (tmp_path / name).write_bytes(content + b"cached")
    unchanged, modified = (make_plot(BASELINES[:1], panel_count=1) for _ in range(2))
    modified.panels[0].curves[0].std[1] += 1e-9
    assert all(content.endswith(b"cached") for content in unchanged.render_files(tmp_path).values())
    assert not any(content.endswith(b"cached") for content in modified.render_files(tmp_path).values())


def test_heat_maps_and_log_axes_have_value_labels(tmp_path):
    curves = [Curve(BASELINES[0], [0.5, 0.6], np.array([0.002, 30]), np.zeros(2))]
    heat = HeatMapPanel("", "μ", "γ", [1, "unset"], [0.5], np.array([[0.125, np.nan]]))
    for panel, expected_words in (
        (heat, {"0.125", "unset"}),
        (CurvePanel("", "x", "y", curves, "log", "log"), {"0.01", "10"}),
    ):
        (tmp_path / "figure.pdf").write_bytes(Plot("figure", "", "", [panel]).render_files()["figure.pdf"])
        assert expected_words <= {word for word, _ in extract_words(tmp_path / "figure.pdf")}


def test_long_legend_is_not_clipped():
    from PIL import Image

    entries = [*BASELINES, LegendEntry("W" * 30 + " a very long label indeed" * 3)]
    image = np.asarray(Image.open(BytesIO(make_plot(entries).render_files()["figure.png"])).convert("L"))
    assert min(image[:, 0].min(), image[:, -1].min(), image[-1].min()) > 240


def test_missing_glyph_logs_one_warning(caplog, recwarn):
    with caplog.at_level(logging.WARNING, "oscmfh"):
        for _ in range(2):
            make_plot([LegendEntry("\U0001e4d0")], panel_count=1).render_files()
    assert [record.getMessage()[:23] for record in caplog.records] == ["No installed font has \U0001e4d0"]
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_long_panel_title_keeps_font_size(tmp_path):
    curves = make_plot(BASELINES[:1]).panels[0].curves
    panels = [
        CurvePanel(title, "bits", "mAP", curves)
        for title in ("Short", "MIRFlickr-SigLIP, 30% noise, 128 bits, I→T")
    ]
    (tmp_path / "figure.pdf").write_bytes(Plot("figure", "", "", panels).render_files()["figure.pdf"])
    heights = dict(extract_words(tmp_path / "figure.pdf"))
    assert heights["noise,"] > 0.9 * heights["Short"]
