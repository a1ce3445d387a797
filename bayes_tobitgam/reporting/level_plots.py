"""Plots of the data by level or group: overlaid curves, panels, and censored box plots."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..exceptions import TobitGAMError
from .figure import (
    BLUE,
    GRAY,
    LEVEL_COLORS,
    ORANGE,
    PlotSpec,
    build_figure,
    escape_legend_label,
    format_x_axis,
    set_category_ticks,
)
from .plot_data import MAX_SCATTER_ROWS, ScatterData
from .plots import build_data_plot, draw_rows, set_log_y_axis

_SERIES_COLORS = (BLUE, *LEVEL_COLORS)
_MAX_NAMED_CURVES = 20
_BOX_GROUP_WIDTH = 0.8  # Of all the boxes at one level, as a fraction of the levels' spacing.


def build_data_figure(
    scatters: list[ScatterData], band_label: str, panels: bool, share_y: bool
) -> Figure:
    """Return a figure with a panel for each of `scatters`, or with all of them in one."""
    levels = _list_levels(scatters)
    if not panels:
        return build_figure([_build_panel(scatters, levels, band_label)], 8.0, 3.8)
    plots = [_build_panel([scatter], levels, band_label) for scatter in scatters]
    figure = build_figure(plots, 3.6, 2.7)
    # A figure's legend is not among its axes, so these are the panels.
    x_limits = np.array([axis.get_xlim() for axis in figure.axes])
    y_limits = np.array([axis.get_ylim() for axis in figure.axes])
    for axis, scatter in zip(figure.axes, scatters, strict=True):
        axis.set_xlim(x_limits.min(), x_limits.max())
        if share_y:
            axis.set_ylim(y_limits.min(), y_limits.max())
            if scatter.is_log:
                set_log_y_axis(axis, pd.concat([other.rows["y"] for other in scatters]))
    return figure


def _list_levels(scatters: list[ScatterData]) -> pd.Index | None:
    """Return the levels on the x axis of any of `scatters`, or None if it is not a factor."""
    columns = [scatter.rows["x"] for scatter in scatters]
    if not isinstance(columns[0].dtype, pd.CategoricalDtype):
        return None
    # The longest list comes first, so that its order is kept.
    level_lists = sorted((column.cat.categories for column in columns), key=len, reverse=True)
    return pd.Index(dict.fromkeys(level for levels in level_lists for level in levels).keys())


def _build_panel(scatters: list[ScatterData], levels: pd.Index | None, band_label: str) -> PlotSpec:
    """Return one panel that shows all of `scatters`."""
    plot = build_data_plot(scatters[0], band_label)
    if len(scatters) > 1:
        is_sampled = any(
            len(scatter.rows) > _count_rows_per_series(scatters) for scatter in scatters
        )
        plot = replace(plot, title="Rows are sampled at random" if is_sampled else "")
    if levels is not None:
        if len(scatters) > len(_SERIES_COLORS):
            raise TobitGAMError(
                f"Each level would have {len(scatters):,} boxes, and at most "
                f"{len(_SERIES_COLORS)} can be distinguished. Pass panels=True."
            )
        interval_label = band_label.replace("band", "interval")
        draw = partial(_draw_box_plot, scatters=scatters, levels=levels, label=interval_label)
        return replace(plot, draw=draw)
    if len(scatters) > 1:
        return replace(plot, draw=partial(_draw_curves, scatters=scatters, band_label=band_label))
    return plot


def _count_rows_per_series(scatters: list[ScatterData]) -> int:
    """Return the greatest number of rows that each of `scatters` draws in a shared panel."""
    return MAX_SCATTER_ROWS // len(scatters)


def _choose_colors(count: int) -> list[str]:
    """Return a color for each of `count` series: distinct ones, unless they are too many."""
    if count <= len(_SERIES_COLORS):
        return list(_SERIES_COLORS[:count])
    if count > _MAX_NAMED_CURVES:
        return [BLUE] * count
    # The palette alternates dark and light shades. The dark ones are used first.
    indices = [*range(0, 20, 2), *range(1, 20, 2)]
    return [to_hex(colormaps["tab20"](index)) for index in indices[:count]]


def _draw_curves(axis: Axes, scatters: list[ScatterData], band_label: str) -> None:
    """Draw each level's rows and curve in its own color, with a band if the levels are few."""
    colors = _choose_colors(len(scatters))
    has_bands = len(scatters) <= len(_SERIES_COLORS)
    is_named = len(scatters) <= _MAX_NAMED_CURVES
    row_tables = [
        scatter.sample_rows(_count_rows_per_series(scatters)).assign(color=color)
        for scatter, color in zip(scatters, colors, strict=True)
    ]
    rows = pd.concat(row_tables, ignore_index=True)
    draw_rows(axis, rows, rows["color"] if is_named else None)
    no_x = rows["x"].iloc[:0]
    for scatter, color in zip(scatters, colors, strict=True):
        band = scatter.band
        x, y = (no_x, []) if band.empty else (band["x"], band["estimate"])
        if is_named:
            axis.plot(x, y, color=color, linewidth=1.8, label=escape_legend_label(scatter.title))
        else:
            axis.plot(x, y, color=color, linewidth=0.7, alpha=max(4 / len(scatters) ** 0.55, 0.1))
        if has_bands and not band.empty:
            axis.fill_between(x, band["lower"], band["upper"], color=color, alpha=0.15, linewidth=0)
    if has_bands:
        axis.plot(no_x, [], color=GRAY, alpha=0.25, linewidth=8, label=band_label)
    if not is_named:
        axis.plot(no_x, [], color=BLUE, linewidth=0.7, label=f"one of {len(scatters):,} groups")
    if scatters[0].is_log:
        set_log_y_axis(axis, rows["y"])
    format_x_axis(axis, rows["x"])


def _draw_box_plot(axis: Axes, scatters: list[ScatterData], levels: pd.Index, label: str) -> None:
    """Draw the rows, a box and the fitted value at each level, side by side for each scatter."""
    width = _BOX_GROUP_WIDTH / len(scatters)
    rng = np.random.default_rng(0)
    row_tables = []
    for index, (scatter, color) in enumerate(
        zip(scatters, _choose_colors(len(scatters)), strict=True)
    ):
        shift = (index + 0.5) * width - _BOX_GROUP_WIDTH / 2
        for level, level_rows in scatter.rows.groupby("x", observed=True):
            _draw_box(axis, level_rows, levels.get_loc(level) + shift, 0.85 * width, color)
        sampled_rows = scatter.sample_rows(_count_rows_per_series(scatters))
        jitter = width * rng.uniform(-0.35, 0.1, len(sampled_rows))
        positions = levels.get_indexer(sampled_rows["x"].astype(str)) + shift + jitter
        row_tables.append(sampled_rows.assign(x=positions, color=color))
        band = scatter.band
        if not band.empty:
            x = levels.get_indexer(band["x"]) + shift + 0.27 * width
            axis.vlines(x, band["lower"], band["upper"], "black", linewidth=1.2, zorder=3)
            fitted_label = f"fitted {scatter.statistic_name}, with its {label}"
            axis.plot(x, band["estimate"], "D", color="black", markersize=4, label=fitted_label)
        if len(scatters) > 1:
            series_label = escape_legend_label(scatter.title)
            axis.plot([], [], color=color, alpha=0.5, linewidth=8, label=series_label)
    rows = pd.concat(row_tables, ignore_index=True)
    draw_rows(axis, rows, rows["color"] if len(scatters) > 1 else None)
    if scatters[0].is_log:
        set_log_y_axis(axis, rows["y"])
    set_category_ticks(axis, levels.tolist())


def _draw_box(axis: Axes, rows: pd.DataFrame, x: float, width: float, color: str) -> None:
    """Draw the quartiles of `rows`, as far as they lie between the innermost censoring limits.

    There they do not depend on the values of the censored rows.
    """
    lower_limits = rows.loc[rows["kind"] == "left", "y"].to_numpy()
    upper_limits = rows.loc[rows["kind"] == "right", "y"].to_numpy()
    floor = lower_limits.max(initial=-np.inf)
    ceiling = upper_limits.min(initial=np.inf)
    left = x - width / 2
    right = x + width / 2
    # This quantile is an observed value, so it never interpolates from a censored one.
    first, median, third = np.quantile(rows["y"], [0.25, 0.5, 0.75], method="inverted_cdf")
    bottom = max(first, floor)
    top = min(third, ceiling)
    if bottom < top:
        axis.fill_between([left, right], bottom, top, color=color, alpha=0.2, linewidth=0)
    if floor < median < ceiling:
        axis.plot([left, right], [median, median], color=color, linewidth=2)
    for limit, label in ((floor, "highest lower limit"), (ceiling, "lowest upper limit")):
        if np.isfinite(limit):
            axis.plot([left, right], [limit, limit], "--", color=ORANGE, linewidth=1.2, label=label)
