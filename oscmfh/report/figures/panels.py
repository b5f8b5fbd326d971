"""The data of one panel of a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from oscmfh.report.figures.styles import LegendEntry

_MAX_CURVES_WITH_BANDS = 4

# A categorical axis spaces its values equally, which suits doubling code lengths and parameter sweeps.
type Scale = Literal["categorical", "linear", "log"]


@dataclass(frozen=True, eq=False)
class Curve:
    """The mean and the standard deviation over seeds at each `x`."""

    entry: LegendEntry
    x: list[Any]
    mean: np.ndarray
    std: np.ndarray


@dataclass(frozen=True)
class CurvePanel:
    title: str
    x_label: str
    y_label: str
    curves: list[Curve]
    x_scale: Scale = "categorical"
    y_scale: Scale = "linear"

    @property
    def curves_with_bands(self) -> list[Curve]:
        """The curves whose `std` is drawn. With many curves, the bands would overlap the markers."""
        if self.y_scale == "log":
            return []
        has_few_curves = len(self.curves) <= _MAX_CURVES_WITH_BANDS
        return [
            curve
            for curve in self.curves
            if curve.std.any() and (has_few_curves or curve.entry.is_highlighted)
        ]


@dataclass(frozen=True)
class HeatMapPanel:
    """A heat map, where `values` has the shape (len(y), len(x))."""

    title: str
    x_label: str
    y_label: str
    x: list[Any]
    y: list[Any]
    values: np.ndarray


type Panel = CurvePanel | HeatMapPanel


def list_legend_entries(panels: Sequence[Panel]) -> list[LegendEntry]:
    curves = [curve for panel in panels if isinstance(panel, CurvePanel) for curve in panel.curves]
    return list(dict.fromkeys(curve.entry for curve in curves))
