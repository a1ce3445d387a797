"""Small plots of a site's rows and trend, written directly as SVG.

Matplotlib takes about a tenth of a second for a panel, and a network can have hundreds.
"""

from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.ticker import MaxNLocator

from ..utils.typing import FloatArray
from .phrases import format_number
from .plot_data import ScatterData

_WIDTH = 240
_HEIGHT = 130
# The edges of the plotting area.
_LEFT = 48
_RIGHT = 228
_TOP = 6
_BOTTOM = 112
_MAX_TICKS = 5
_MAX_PANEL_ROWS = 400
_MIN_LOG_RANGE = 0.5  # In decades, so that a constant series does not look variable.
# Each censoring type's marker, as path commands that start at its center.
_MARKER_PATHS = {
    "exact": "h0",
    "interval": "m-2 0h4",
    "left": "m-3-2h6l-3 5z",
    "right": "m-3 2h6l-3-5z",
}


@dataclass(frozen=True)
class PanelAxis:
    """A linear map from `low` and `high` to the pixels `start` and `end`, with labeled ticks."""

    low: float
    high: float
    start: float
    end: float
    ticks: dict[float, str]

    def to_pixels(self, values: FloatArray | float) -> FloatArray:
        """Return the pixel coordinates of `values`, at most a few axis lengths beyond its ends."""
        fractions = np.clip((values - self.low) / (self.high - self.low), -5, 6)
        return np.asarray(self.start + fractions * (self.end - self.start))


def build_shared_x_axis(scatters: list[ScatterData]) -> PanelAxis:
    """Return an x axis that contains the rows of all `scatters`."""
    columns = [scatter.rows["x"] for scatter in scatters]
    values = np.concatenate([_to_numbers(column) for column in columns])
    padding = 0.04 * np.ptp(values) or 1.0
    low = values.min() - padding
    high = values.max() + padding
    if columns[0].dtype.kind == "M":
        ticks = _choose_date_ticks(low, high)
    else:
        ticks = {tick: f"{tick:.10g}" for tick in _choose_linear_ticks(low, high)}
    return PanelAxis(low, high, _LEFT, _RIGHT, ticks)


def render_panel(scatter: ScatterData, x_axis: PanelAxis, alt_text: str) -> str:
    """Return the SVG of the rows, and of any fitted curve with its band."""
    y_axis = _build_y_axis(scatter)
    elements = []

    def format_points(table: pd.DataFrame, column: str) -> list[str]:
        """Return the pixel coordinates of `column` against `x`."""
        x = x_axis.to_pixels(_to_numbers(table["x"]))
        y = y_axis.to_pixels(_to_axis_scale(table[column].to_numpy(), scatter.is_log))
        return [f"{first:.1f} {second:.1f}" for first, second in zip(x, y, strict=True)]

    if not scatter.band.empty:
        band = scatter.band.dropna()
        outline = format_points(band, "lower") + format_points(band, "upper")[::-1]
        elements.append(f'<polygon class="band" points="{" ".join(outline)}"/>')
        curve = format_points(band, "estimate")
        elements.append(f'<polyline class="curve" points="{" ".join(curve)}"/>')
    rows = scatter.sample_rows(_MAX_PANEL_ROWS)
    points = np.array(format_points(rows, "y"))
    kinds = rows["kind"].to_numpy()
    for kind, marker in _MARKER_PATHS.items():
        commands = [f"M{point}{marker}" for point in points[kinds == kind]]
        if commands and kind == "interval":
            intervals = rows[kinds == kind]
            ends = zip(format_points(intervals, "lo"), format_points(intervals, "hi"), strict=True)
            commands += [f"M{lower}L{upper}" for lower, upper in ends]
        if commands:
            elements.append(f'<path class="{kind}" d="{"".join(commands)}"/>')
    # The inner SVG has the same coordinates, and clips its content to the plotting area.
    height = _BOTTOM - _TOP
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(alt_text)}">'
        f"{_render_axes(x_axis, y_axis)}"
        f'<svg y="{_TOP}" height="{height}" viewBox="0 {_TOP} {_WIDTH} {height}">'
        f"{''.join(elements)}</svg></svg>"
    )


def _render_axes(x_axis: PanelAxis, y_axis: PanelAxis) -> str:
    """Return the grid lines and the tick labels."""
    lines = [f"M{_LEFT} {_BOTTOM}H{_RIGHT}"]
    labels = []
    for value, label in x_axis.ticks.items():
        x = x_axis.to_pixels(value)
        lines.append(f"M{x:.1f} {_BOTTOM}v4")
        labels.append(f'<text x="{x:.1f}" y="{_HEIGHT - 4}">{label}</text>')
    for value, label in y_axis.ticks.items():
        y = y_axis.to_pixels(value)
        lines.append(f"M{_LEFT} {y:.1f}H{_RIGHT}")
        labels.append(f'<text class="y" x="{_LEFT - 4}" y="{y + 3:.1f}">{label}</text>')
    return f'<path class="grid" d="{"".join(lines)}"/>{"".join(labels)}'


def _build_y_axis(scatter: ScatterData) -> PanelAxis:
    """Return a y axis that contains the rows. A band can be far wider, and is clipped."""
    values = _to_axis_scale(scatter.rows["y"].to_numpy(), scatter.is_log)
    min_range = _MIN_LOG_RANGE if scatter.is_log else 0.1 * np.abs(values).max() or 1.0
    center = (values.min() + values.max()) / 2
    half_range = 0.65 * max(np.ptp(values), min_range)
    low = center - half_range
    high = center + half_range
    if scatter.is_log:
        ticks = {np.log10(tick): _format_tick(tick) for tick in _choose_log_ticks(low, high)}
    else:
        ticks = {tick: _format_tick(tick) for tick in _choose_linear_ticks(low, high)}
    return PanelAxis(low, high, _BOTTOM, _TOP, ticks)


def _choose_linear_ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers between `low` and `high`."""
    ticks = MaxNLocator(_MAX_TICKS - 1, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [float(tick) for tick in ticks if low <= tick <= high]


def _choose_log_ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers whose base-10 logarithms are between `low` and `high`."""
    powers = 10.0 ** np.arange(np.floor(low), high)
    for multiples in ([1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]):
        ticks = [float(tick) for tick in np.outer(powers, multiples).flat]
        ticks = [tick for tick in ticks if low <= np.log10(tick) <= high]
        if len(ticks) <= _MAX_TICKS:
            return ticks
    return ticks[:: int(np.ceil(len(ticks) / _MAX_TICKS))]


def _choose_date_ticks(low: float, high: float) -> dict[float, str]:
    """Return a few labeled dates between the Matplotlib date numbers `low` and `high`."""
    locator = dates.AutoDateLocator(minticks=2, maxticks=_MAX_TICKS)
    all_ticks = locator.tick_values(dates.num2date(low), dates.num2date(high))
    ticks = [float(tick) for tick in all_ticks if low <= tick <= high]
    times = pd.DatetimeIndex(dates.num2date(ticks))
    if not times.is_normalized:
        date_format = "%d %b %H:%M"
    elif times.is_year_start.all():
        date_format = "%Y"
    else:
        date_format = "%b %Y" if times.is_month_start.all() else "%d %b"
    labeled_ticks = list(zip(ticks, times.strftime(date_format), strict=True))
    has_long_labels = date_format != "%Y" and len(ticks) > 3
    return dict(labeled_ticks[::2] if has_long_labels else labeled_ticks)


def _format_tick(value: float) -> str:
    """Return a label that fits the margin of a panel."""
    is_extreme = abs(value) >= 1e6 or 0 < abs(value) < 1e-4
    return f"{value:.3g}" if is_extreme else format_number(value, 6)


def _to_axis_scale(values: FloatArray, is_log: bool) -> FloatArray:
    """Return `values`, or their base-10 logarithms."""
    return np.log10(values.clip(1e-300)) if is_log else values


def _to_numbers(x: pd.Series) -> FloatArray:
    """Return numbers as they are, and local dates as Matplotlib's date numbers."""
    if x.dtype.kind != "M":
        return x.to_numpy(float)
    return np.asarray(dates.date2num(pd.DatetimeIndex(x).tz_localize(None).to_numpy()))
