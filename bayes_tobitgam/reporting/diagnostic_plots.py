"""Plots of the model checks."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ..diagnostics.residuals import CheckPlotData
from .figure import (
    BLUE,
    GRAY,
    ORANGE,
    PlotSpec,
    draw_interval_band,
    draw_interval_bars,
    draw_reference_line,
    format_x_axis,
    set_category_ticks,
)

_BAND_LABEL = "95% range if the model is right"


def build_check_plots(tables: CheckPlotData) -> list[PlotSpec]:
    """Return the plots of the residuals, and of the data against replicates."""
    plots = [
        PlotSpec(
            partial(_draw_quantiles, table=tables.normal_qq),
            "Does the error distribution fit?",
            "Normal quantile",
            "Quantile residual",
            "Quantile residuals against normal quantiles, with the range expected by chance.",
        ),
        PlotSpec(
            partial(_draw_residuals, table=tables.residuals_vs_fitted),
            "Is the residual SD constant?",
            f"Fitted {tables.scale_label}",
            "Quantile residual",
            "Quantile residuals against fitted values, for detected and censored rows.",
        ),
    ]
    if len(tables.quantile_table):
        plots.append(
            PlotSpec(
                partial(_draw_quantiles, table=tables.quantile_table),
                "Do the detected values fit?",
                f"Replicated quantile of {tables.scale_label}",
                "Observed quantile",
                "Quantiles of the detected values against those of replicated data.",
            )
        )
    table = tables.autocorrelation
    if table is not None:
        plots.append(
            PlotSpec(
                partial(_draw_autocorrelation, table=table),
                "Are the rows independent?",
                f"Lag, in {table.index.name}",
                "Residual autocorrelation",
                f"Residual autocorrelation by lag; {table['observed'].iloc[0]:.2f} at lag one.",
            )
        )
    title = "Censored proportion"
    for proportions in tables.censored_proportion_tables:
        name = str(proportions.index.name)
        text = f"The censored proportion by {name}, with the range in replicated data."
        plots.append(
            PlotSpec(
                partial(_draw_censored_proportions, table=proportions),
                title,
                name,
                "Censored",
                text,
            )
        )
    return plots


def _draw_observed_points(axis: Axes, x: object, table: pd.DataFrame) -> None:
    """Draw the `observed` column of `table` as black points along `x`."""
    y = table["observed"]
    size = 4 if len(table) < 60 else 2
    axis.plot(np.asarray(x), y, "o", color="black", markersize=size, label="observed")


def _draw_quantiles(axis: Axes, table: pd.DataFrame) -> None:
    """Draw observed against expected quantiles, with their 95% range."""
    draw_interval_band(axis, table["expected"], table, _BAND_LABEL)
    axis.plot(table["expected"], table["expected"], color=BLUE, linewidth=1)
    _draw_observed_points(axis, table["expected"], table)


def _draw_residuals(axis: Axes, table: pd.DataFrame) -> None:
    """Draw the residuals against the fitted values, colored by censoring."""
    size = 12 if len(table) < 300 else 4
    styles = ((True, GRAY, "detected rows"), (False, ORANGE, "censored rows"))
    for is_detected, color, label in styles:
        rows = table[table["detected"] == is_detected]
        if len(rows):
            axis.scatter(
                rows["fitted"], rows["residual"], size, color, alpha=0.6, linewidths=0, label=label
            )
    draw_reference_line(axis)


def _draw_autocorrelation(axis: Axes, table: pd.DataFrame) -> None:
    """Draw the autocorrelation by lag, with its 95% range under independence."""
    band = pd.DataFrame({"lower": [-table["limit"].max()] * 2, "upper": table["limit"].max()})
    draw_interval_band(axis, [0.5, len(table) + 0.5], band, _BAND_LABEL)
    axis.vlines(table.index, 0, table["observed"], "black", linewidth=1)
    _draw_observed_points(axis, table.index, table)
    axis.locator_params(axis="x", integer=True)
    draw_reference_line(axis)


def _draw_censored_proportions(axis: Axes, table: pd.DataFrame) -> None:
    """Draw each bin's or level's censored proportion, with its range in the replicates."""
    x: object = table.index
    if table.index.dtype.kind in "fM":
        draw_interval_band(axis, x, table, _BAND_LABEL)
        format_x_axis(axis, table.index)
    else:
        x = np.arange(len(table))
        draw_interval_bars(axis, table, _BAND_LABEL)
        set_category_ticks(axis, table.index.tolist())
    _draw_observed_points(axis, x, table)
    axis.set_ylim(-0.03, min(1.03, 1.25 * table[["observed", "upper"]].max(axis=None) + 0.03))
    axis.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
