"""Tick positions and labels for small panels."""

import math
import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullLocator

from oscmfh.utils.escaping import replace_control_characters


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make the "x" or "y" axis logarithmic, spanning at least one decade so that it has three ticks."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    low, high = axis.get_view_interval()
    if high < 10 * low:
        factor = math.sqrt(10 * low / high)
        low, high = low / factor, high * factor
        axes.set(**{f"{axis_name}lim": (low, high)})
    candidates = LogLocator(subs=(1,) if high > 40 * low else (1, 2, 5), numticks=6).tick_values(low, high)
    positions = [float(f"{position:.3g}") for position in candidates if low <= position <= high]
    axis.set_minor_locator(NullLocator())
    _set_ticks(axis, positions, positions)


def count_max_ticks(values: Sequence[object], inches: float) -> int:
    """Return how many labels of `values` fit on an axis that is `inches` long."""
    max_length = max(len(re.sub(r"[$^{}]|\\cdot", "", _format_tick(value))) for value in values)
    return max(1, int(inches / (0.045 * (max_length + 0.7))))


def set_categorical_ticks(axis: Axis, values: Sequence[object], max_ticks: int) -> None:
    step = math.ceil(len(values) / max_ticks)
    _set_ticks(axis, range(0, len(values), step), values[::step])


def format_with_si_prefix(value: float) -> str:
    """Format 12500 as "12.5k", so that a large tick fits the margin."""
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= factor:
            return f"{value / factor:.4g}{prefix}"
    return f"{value:g}"


def _set_ticks(axis: Axis, positions: Sequence[float], values: Sequence[object]) -> None:
    axis.set_ticks(positions, list(map(_format_tick, values)))
    for tick, value in zip(axis.get_major_ticks(), values, strict=True):
        tick.label1.set_parse_math(isinstance(value, float))  # User text is never parsed as mathtext.


def _format_tick(value: object) -> str:
    if not isinstance(value, float):
        return replace_control_characters(str(value))
    if value == 0 or 0.002 <= abs(value) < 10_000 or not math.isfinite(value):
        return f"{value:g}"
    mantissa, exponent = np.format_float_scientific(value, 2, trim="-").split("e")
    factor = "" if mantissa == "1" else f"{mantissa}{{\\cdot}}"
    return f"${factor}10^{{{int(exponent)}}}$"
