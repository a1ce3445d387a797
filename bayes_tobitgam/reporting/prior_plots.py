"""Plots of each parameter's prior against its posterior, with ArviZ's densities."""

from functools import partial

import arviz_plots
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..postestimation.prior_summary import (
    CENTERING_NOTE,
    MarginalPrior,
    compute_values_on_prior_scale,
    list_marginal_priors,
)
from ..utils.typing import FloatArray
from ..utils.validation import format_value, format_values
from .figure import BLUE, ORANGE, PlotSpec
from .posterior_plots import build_dataset, run_arviz_plot

_NODE_COUNT = 2_000
_NODE_PROBABILITIES = (np.arange(_NODE_COUNT) + 0.5) / _NODE_COUNT
_PRIOR_BANDWIDTH_FACTOR = 0.35  # Quantiles need less smoothing than random draws.
# A wider prior is cut off this many posterior ranges away, or the posterior would be a spike.
_MAX_MARGIN = 1.5


def build_prior_plots(state: FitState, names: list[str] | None = None) -> list[PlotSpec]:
    """Return a plot for each parameter in `names`, or else for all with the user's priors first.

    A fit's posterior is its normal approximation.
    """
    marginals = list_marginal_priors(state.design, state.prior, state.priors)
    if names is None:
        selected = sorted(marginals, key=lambda marginal: not marginal.is_user_specified)
    else:
        known_names = [marginal.parameter.name for marginal in marginals]
        if unknown_names := [name for name in names if name not in known_names]:
            raise TobitGAMError(
                f"parameters= has {format_value(unknown_names[0])}, which is not a row of "
                f"summarize_priors(). Use {format_values(known_names)}."
            )
        selected = [
            marginal for name in names for marginal in marginals if marginal.parameter.name == name
        ]
    if state.draws is None:
        draws = state.sample_approximation(include_random_effects=False)
    else:
        draws = state.draws.values
    values = compute_values_on_prior_scale(state, draws.reshape(-1, draws.shape[-1]).T)
    return [_build_prior_plot(marginal, values[marginal.parameter]) for marginal in selected]


def _build_prior_plot(prior: MarginalPrior, posterior_draws: FloatArray) -> PlotSpec:
    """Return one parameter's plot, whose x label is its prior."""
    name = prior.parameter.name
    return PlotSpec(
        partial(_draw_prior_and_posterior, prior=prior, posterior_draws=posterior_draws),
        f"{name}, {CENTERING_NOTE}" if prior.is_centered else name,
        prior.description,
        "",
        f"The prior and posterior densities of {name}.",
    )


def _draw_prior_and_posterior(
    axis: Axes, prior: MarginalPrior, posterior_draws: FloatArray
) -> None:
    """Draw both densities on one scale. An improper prior has none to draw."""
    lower, median, upper = np.quantile(posterior_draws, [0.005, 0.5, 0.995])
    is_shown = (lower <= posterior_draws) & (posterior_draws <= upper)
    _draw_density(axis, posterior_draws[is_shown], is_shown.mean(), BLUE, "posterior")
    axis.locator_params(axis="x", nbins=4)
    axis.xaxis.label.set_fontsize("small")
    prior_lower, prior_upper = prior.compute_quantiles(np.array([0.005, 0.995]))
    if np.isinf(prior_upper):
        return
    start = min(lower, prior_lower)
    stop = max(upper, prior_upper)
    if prior_lower < median < prior_upper:  # Otherwise they conflict, and both are shown whole.
        start = max(start, lower - _MAX_MARGIN * (upper - lower))
        stop = min(stop, upper + _MAX_MARGIN * (upper - lower))
    # Evenly spaced quantiles of the visible part stand in for draws, with no Monte Carlo error.
    quantiles = prior.compute_quantiles(_NODE_PROBABILITIES)
    first, last = np.interp([start, stop], quantiles, _NODE_PROBABILITIES)
    visible = prior.compute_quantiles(first + (last - first) * _NODE_PROBABILITIES)
    _draw_density(axis, visible, last - first, ORANGE, "prior", _PRIOR_BANDWIDTH_FACTOR)
    axis.relim()
    axis.autoscale_view()
    axis.set_ylim(bottom=0)


def _draw_density(
    axis: Axes,
    draws: FloatArray,
    area: float,
    color: str,
    label: str,
    bandwidth_factor: float = 1.0,
) -> None:
    """Draw ArviZ's kernel density estimate of `draws`, scaled to integrate to `area`."""
    dataset = build_dataset(x=draws[None])
    hidden = ("title", "credible_interval", "point_estimate", "point_estimate_text")
    run_arviz_plot(
        arviz_plots.plot_dist,
        axis,
        xr.DataTree.from_dict({"posterior": dataset}),
        dataset,
        kind="kde",
        stats={"dist": {"bw_fct": bandwidth_factor}},
        visuals={"dist": {"color": color}} | dict.fromkeys(hidden, False),
    )
    line = axis.lines[-1]
    line.set(ydata=area * np.asarray(line.get_ydata()), label=label)
