"""A result's plots of its parameters, and of its sampler's diagnostics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..diagnostics.loo_diagnostics import compute_loo_diagnostics
from ..diagnostics.sampler_trace import SamplerTrace
from ..exceptions import TobitGAMError
from ..postestimation.tables import require_probability
from ..reporting.parameter_selection import parse_parameter_names, select_parameter_draws
from ..utils.validation import require_choice, require_integer
from .base import ResultBase

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PARAMETERS = {"density": 24, "pairs": 6}
_DEFAULT_RANK_PLOT_COUNT = 5
_MAX_RANK_PLOTS = 20


class PosteriorPlotMethods(ResultBase):
    """A result's plots of its parameters, and of its sampler's diagnostics."""

    def plot_posterior(
        self,
        parameters: str | Sequence[str] | None = None,
        *,
        kind: str = "density",
        prob: float = 0.95,
    ) -> "Figure":
        """Plot the parameters' posterior densities, or their pairs, with ArviZ.

        A fit shows draws from its normal approximation. The draws are those of the stated model,
        without any auxiliary fit that the tables average over.

        Parameters
        ----------
        parameters : str or list of str, optional
            Rows of `coefficients`, `scales`, `error_parameters` or `autocorrelation`, or
            ``"sigma"``: up to 24 densities, or 6 for pairs. By default, as many as fit.
        kind : {"density", "pairs"}, default "density"
            ``"pairs"`` plots each parameter against each other, and marks any divergences.
        prob : float, default 0.95
            The probability of the equal-tailed interval under each density.

        Returns
        -------
        matplotlib.figure.Figure
            It is not shown: end a notebook cell with it, or call its `savefig`.
        """
        from ..reporting import figure, posterior_plots

        require_choice("kind", kind, _MAX_PARAMETERS)
        require_probability(prob)
        max_count = _MAX_PARAMETERS[kind]
        selected = select_parameter_draws(self._state, parse_parameter_names(parameters, max_count))
        shown = selected[:max_count]
        if kind == "pairs":
            if len(shown) < 2:
                raise TobitGAMError('kind="pairs" needs at least 2 parameters; got 1. Add another.')
            is_divergent = self._stats.get("diverging")
            result = posterior_plots.build_pair_figure(shown, is_divergent)
        else:
            plots = posterior_plots.build_density_plots(shown, prob)
            result = figure.build_figure(plots, 3.2, 2.2)
        notes = [] if self._state.draws else ["Normal approximation"]
        if len(shown) < len(selected):
            notes.append(f"{len(shown)} of {len(selected)} parameters: choose with parameters=")
        if notes:
            result.suptitle(". ".join(notes), fontsize="medium")
        return result

    def plot_diagnostics(
        self, parameters: str | Sequence[str] | None = None, *, seed: int = 0
    ) -> "Figure":
        """Plot a posterior's ranks by chain, energy, tree depth, LOO-PIT and Pareto k.

        The last two are omitted with `cluster` or `robust`, or with over 20,000 rows.

        Parameters
        ----------
        parameters : str or list of str, optional
            Up to 20 names for the rank plots, from `coefficients`, `scales` or
            ``diagnostics().table``. By default five, beginning with those that mix worst.
        seed : int, default 0
            The seed of the censored rows' PIT values, each of which is drawn between its bounds.

        Returns
        -------
        matplotlib.figure.Figure
            It is not shown: end a notebook cell with it, or call its `savefig`.

        Raises
        ------
        TobitGAMError
            For a fit, which has no chains.
        """
        if self._diagnostics is None:
            raise TobitGAMError(
                "plot_diagnostics() needs a posterior's chains, and this is a fit. Call it on "
                "sample(), or use plot_checks()."
            )
        from ..reporting import figure, posterior_plots

        require_integer("seed", seed, 0)
        trace = SamplerTrace(self._state, self._stats, self._diagnostics)
        names = parse_parameter_names(parameters, _MAX_RANK_PLOTS)
        if names is None:
            draws_by_name = trace.select_slowest(_DEFAULT_RANK_PLOT_COUNT)
        else:
            draws_by_name = trace.select_by_name(names)
        plots = posterior_plots.build_rank_plots(draws_by_name)
        plots += posterior_plots.build_transition_plots(self._stats)
        loo = compute_loo_diagnostics(self._state, seed)
        if loo is not None:
            plots += posterior_plots.build_loo_plots(loo)
        return figure.build_figure(plots, 3.8, 2.8)
