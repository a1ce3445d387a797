"""ArviZ's plots of a posterior and its sampler, drawn on this package's figures.

ArviZ would create each figure through pyplot and parse its labels as mathtext. So it is given one
axis at a time, and data under a fixed name; titles and labels are set here.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import arviz_plots
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..diagnostics.arviz_compat import get_tree_depths
from ..diagnostics.loo_diagnostics import LOODiagnostics
from ..utils.typing import BoolArray, FloatArray
from .figure import BLUE, GRAY, LEVEL_COLORS, ORANGE, NotebookFigure, PlotSpec, wrap_label

_SAMPLE_DIMENSIONS = ("chain", "draw")
_CHAIN_COLORS = (BLUE, *LEVEL_COLORS)
_MAX_RANKED_DRAWS = 250  # For each chain.
_PAIR_PANEL_INCHES = 2.1
# Before version 1, ArviZ simulates an ECDF's envelope, which takes seconds at its default count.
_ENVELOPE_OPTIONS = {"ecdf_pit": {"n_simulations": 200}}


def build_density_plots(named_draws: list[tuple[str, FloatArray]], prob: float) -> list[PlotSpec]:
    """Return the density of each parameter's draws, with their median and central interval."""
    return [
        PlotSpec(
            partial(_draw_density, draws=draws, prob=prob),
            name,
            "",
            "",
            f"The posterior density of {name}.",
        )
        for name, draws in named_draws
    ]


def build_rank_plots(draws_by_name: Mapping[str, FloatArray]) -> list[PlotSpec]:
    """Return a rank plot of each parameter, given its draws by chain."""
    return [
        PlotSpec(
            partial(_draw_ranks, draws=draws),
            name,
            "Fractional rank",
            "ECDF minus uniform",
            f"Each chain's distribution of the ranks of {name}, relative to uniform.",
        )
        for name, draws in draws_by_name.items()
    ]


def build_trace_plots(draws_by_name: Mapping[str, FloatArray]) -> list[PlotSpec]:
    """Return a trace plot of each parameter, given its draws by chain."""
    return [
        PlotSpec(partial(_draw_trace, draws=draws), name, "Draw", "", f"The chains of {name}.")
        for name, draws in draws_by_name.items()
    ]


def build_transition_plots(stats: dict[str, Any]) -> list[PlotSpec]:
    """Return the plots of energy and of tree depth, for those that the sampler recorded."""
    plots = []
    if "energy" in stats:
        draw = partial(_draw_energy, energy=stats["energy"])
        alt_text = "The distributions of the energy and of its change in one transition."
        plots.append(PlotSpec(draw, "Energy", "Energy, centered", "", alt_text))
    depths = get_tree_depths(stats)
    if depths is not None:
        draw = partial(_draw_tree_depths, depths=depths)
        alt_text = f"The proportion of transitions at each tree depth, up to {depths.max()}."
        plots.append(PlotSpec(draw, "Tree depth", "Depth", "Transitions", alt_text))
    return plots


def build_loo_plots(loo: LOODiagnostics) -> list[PlotSpec]:
    """Return the plots of LOO-PIT and of Pareto k."""
    return [
        PlotSpec(
            partial(_draw_pit, pit=loo.pit),
            "LOO-PIT",
            "PIT, randomized for censored rows",
            "ECDF minus uniform",
            "The distribution of the leave-one-out PIT values, relative to uniform.",
        ),
        PlotSpec(
            partial(_draw_pareto_k, estimate=loo.estimate),
            "Pareto k",
            "Observation",
            "k",
            "Each observation's Pareto k, with the threshold above which LOO is unreliable.",
        ),
    ]


def build_pair_figure(
    named_draws: list[tuple[str, FloatArray]], is_divergent: BoolArray | None
) -> Figure:
    """Return a scatter plot of each pair of parameters, with their densities on the diagonal."""
    count = len(named_draws)
    size = _PAIR_PANEL_INCHES * count + 0.6
    figure = NotebookFigure(figsize=(size, size), dpi=120, layout="constrained")
    column_axes: dict[int, Axes] = {}
    for row, (y_name, y) in enumerate(named_draws):
        for column, (x_name, x) in enumerate(named_draws[: row + 1]):
            position = row * count + column + 1
            axis = figure.add_subplot(count, count, position, sharex=column_axes.get(column))
            axis.spines[["top", "right"]].set_visible(False)
            if row == column:
                column_axes[column] = axis
                _draw_density(axis, x, prob=None)
            else:
                _draw_pair(axis, x, y, is_divergent)
            has_x_label = row == count - 1
            has_y_label = column == 0 and row > 0
            axis.set_xlabel(wrap_label(x_name, 22) if has_x_label else "", parse_math=False)
            axis.set_ylabel(wrap_label(y_name, 22) if has_y_label else "", parse_math=False)
            axis.tick_params(labelbottom=has_x_label, labelleft=has_y_label, labelsize="small")
            axis.locator_params(nbins=4)
    if is_divergent is not None and is_divergent.any():
        marker = column_axes[0].scatter([], [], color=ORANGE, label="divergent transition")
        figure.legend(handles=[marker], loc="upper right", frameon=False)
    return figure


def run_arviz_plot(
    plot: Callable[..., Any],
    axis: Axes,
    data: Any,
    facet_data: xr.Dataset,
    aesthetics: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Draw ArviZ's `plot` of `data` on `axis`.

    `aesthetics` are the arguments of PlotCollection that map dimensions of `facet_data` to styles.
    """
    targets = {"figure": axis.figure, "plot": axis}
    dataset = xr.Dataset({name: np.array(target, dtype=object) for name, target in targets.items()})
    collection = arviz_plots.PlotCollection(
        facet_data, xr.DataTree(dataset), backend="matplotlib", **(aesthetics or {})
    )
    # ArviZ warns of a low ESS or a constant chain, which the diagnostics report with a remedy.
    with warnings.catch_warnings(action="ignore"):
        plot(data, plot_collection=collection, backend="matplotlib", **options)


def build_dataset(**draws_by_name: Any) -> xr.Dataset:
    """Return a Dataset of arrays that are indexed by chain and draw."""
    variables = {name: (_SAMPLE_DIMENSIONS, draws) for name, draws in draws_by_name.items()}
    dataset = xr.Dataset(variables)
    return dataset.assign_coords({name: np.arange(size) for name, size in dataset.sizes.items()})


def _draw_density(axis: Axes, draws: FloatArray, prob: float | None) -> None:
    """Draw the density of `draws` and, unless `prob` is None, their median and interval."""
    posterior = build_dataset(x=draws)
    visuals: dict[str, Any] = {
        "dist": {"color": BLUE},
        "title": False,
        "point_estimate_text": False,
    }
    if prob is None:
        visuals |= {"credible_interval": False, "point_estimate": False}
    run_arviz_plot(
        arviz_plots.plot_dist,
        axis,
        xr.DataTree.from_dict({"posterior": posterior}),
        posterior,
        kind="kde",
        point_estimate="median",
        stats={"point_estimate": {"round_to": "none"}},  # Older ArviZ would plot two digits.
        ci_kind="eti",
        ci_prob=prob,
        visuals=visuals,
    )
    axis.locator_params(axis="x", nbins=4)
    if prob is not None:
        axis.plot([], [], "o-", color=GRAY, label=f"median and {100 * prob:g}% interval")


def _draw_pair(axis: Axes, x: FloatArray, y: FloatArray, is_divergent: BoolArray | None) -> None:
    """Draw the draws of `y` against those of `x`, and mark any divergent transitions."""
    groups = {"posterior": build_dataset(x=x, y=y)}
    if is_divergent is not None:
        groups["sample_stats"] = build_dataset(diverging=is_divergent.astype(bool))
    run_arviz_plot(
        arviz_plots.plot_pair_focus,
        axis,
        xr.DataTree.from_dict(groups),
        groups["posterior"][["x"]],
        {"aes": {"overlay": ["chain"]}},
        focus_var="y",
        var_names=["x"],
        visuals={
            "scatter": {"color": BLUE, "size": 5, "alpha": 0.25},
            "divergence": {"color": ORANGE, "size": 12, "alpha": 0.9},
        },
    )


def _draw_ranks(axis: Axes, draws: FloatArray) -> None:
    """Draw each chain's ECDF of ranks. A single chain's halves are compared instead."""
    label = "chain"
    if len(draws) == 1:
        draws = draws[:, : draws.shape[1] // 2 * 2].reshape(2, -1)
        label = "half"
    # Thinning removes most of the autocorrelation, for which older ArviZ's envelope does not allow.
    posterior = build_dataset(x=draws[:, :: max(1, draws.shape[1] // _MAX_RANKED_DRAWS)])
    colors = [_CHAIN_COLORS[index % len(_CHAIN_COLORS)] for index in range(len(draws))]
    run_arviz_plot(
        arviz_plots.plot_rank,
        axis,
        xr.DataTree.from_dict({"posterior": posterior}),
        posterior,
        {"aes": {"color": ["chain"], "overlay": ["chain"]}, "color": colors},
        visuals={"title": False, "remove_axis": False},
        stats=_ENVELOPE_OPTIONS,
    )
    _separate_annotation(axis)
    if len(draws) <= len(_CHAIN_COLORS):
        for index, color in enumerate(colors):
            axis.plot([], [], color=color, label=f"{label} {index}")


def _draw_trace(axis: Axes, draws: FloatArray) -> None:
    """Draw each chain's draws in order, in the colors of the rank plots."""
    axis.set_prop_cycle(color=_CHAIN_COLORS)
    axis.plot(draws.T, linewidth=0.6, alpha=0.8)


def _separate_annotation(axis: Axes) -> None:
    """Move ArviZ's p-value, if it printed one, into an empty margin above the lines."""
    for text in axis.texts:
        bottom, top = axis.get_ylim()
        axis.set_ylim(1.05 * bottom, 1.3 * top)
        text.set(position=(0.0, 1.17 * top), fontsize="small")


def _draw_energy(axis: Axes, energy: FloatArray) -> None:
    """Draw the densities of the energy, and of its change in one transition."""
    colors = {"marginal": GRAY, "transition": LEVEL_COLORS[2]}
    run_arviz_plot(
        arviz_plots.plot_energy,
        axis,
        xr.DataTree.from_dict({"sample_stats": build_dataset(energy=energy)}),
        xr.Dataset({"Energy": ("energy", np.zeros(2))}, {"energy": list(colors)}),
        {"aes": {"color": ["energy"]}, "color": list(colors.values())},
        visuals=dict.fromkeys(("legend", "bfmi_points", "ref_line", "title", "ylabel"), False),
    )
    for name, color in colors.items():
        axis.fill([], [], color=color, alpha=0.5, label=f"{name} energy")


def _draw_tree_depths(axis: Axes, depths: Any) -> None:
    """Draw the proportion of transitions at each tree depth."""
    distinct_depths, counts = np.unique(depths, return_counts=True)
    axis.bar(distinct_depths, counts / depths.size, color=BLUE)
    axis.set_xticks(range(int(depths.max()) + 3))
    axis.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_pit(axis: Axes, pit: FloatArray) -> None:
    """Draw the ECDF of `pit`, minus that of the uniform distribution."""
    dataset = xr.Dataset({"x": ("observation", pit)})
    run_arviz_plot(
        arviz_plots.plot_ecdf_pit,
        axis,
        xr.DataTree.from_dict({"loo_pit": dataset}),
        dataset,
        group="loo_pit",
        sample_dims=["observation"],
        visuals={"ecdf_lines": {"color": BLUE}, "title": False, "remove_axis": False},
        stats=_ENVELOPE_OPTIONS,
    )
    _separate_annotation(axis)


def _draw_pareto_k(axis: Axes, estimate: Any) -> None:
    """Draw each observation's Pareto k, and the threshold."""
    run_arviz_plot(
        arviz_plots.plot_khat,
        axis,
        estimate,
        estimate.pareto_k.to_dataset(name="pareto_k"),
        visuals={"khat": {"color": BLUE, "size": 10}, "hlines": False},
    )
    threshold = estimate.good_k
    axis.axhline(threshold, color=ORANGE, linestyle="--", label=f"threshold, k = {threshold:.2f}")
