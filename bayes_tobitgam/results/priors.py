"""A result's table and plot of its priors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from ..exceptions import TobitGAMError
from ..postestimation.prior_summary import compute_prior_table
from ..reporting.parameter_selection import parse_parameter_names
from .base import ResultBase

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTS = 24


class PriorMethods(ResultBase):
    """A result's table and plot of its priors."""

    def summarize_priors(self) -> pd.DataFrame:
        """Return each parameter's prior, in the units in which the parameter is reported.

        For a posterior from `with_draws`, these are the priors before the model was extended.

        Returns
        -------
        pandas.DataFrame
            A row for sigma and for each estimated row of `coefficients`, `scales`,
            `error_parameters` and `autocorrelation`. The columns are `distribution`; `lower` and
            `upper`, its central 95%; and `source`, which is "default" or "user".

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> priors = tg.Priors(coefficients={"educ": (0, 20)})
        >>> fit = tg.TobitGAM("hours ~ s(age) + educ", data, lower=0, prior=priors).fit()
        >>> fit.summarize_priors().loc["educ", "distribution"]
        'Normal(mu=0, sigma=20)'
        """
        state = self._state
        return compute_prior_table(state.design, state.prior, state.priors)

    def plot_priors(self, parameters: str | Sequence[str] | None = None) -> "Figure":
        """Plot each parameter's prior against its posterior, with ArviZ.

        A fit shows draws from its normal approximation. A flat prior has no curve, and a much wider
        prior than the posterior is shown only near it.

        Parameters
        ----------
        parameters : str or list of str, optional
            Up to 24 rows of `summarize_priors`. By default, the priors that you gave come first.

        Returns
        -------
        matplotlib.figure.Figure
            It is not shown: end a notebook cell with it, or call its `savefig`.

        Raises
        ------
        TobitGAMError
            For a posterior from `with_draws`, whose extended model may have other priors.
        """
        if self._state.is_extended:
            raise TobitGAMError(
                "plot_priors() is not available for the draws of an extended model, whose prior is "
                "unknown. Use pm.sample_prior_predictive on that model, or plot_posterior()."
            )
        from ..reporting.figure import build_figure
        from ..reporting.prior_plots import build_prior_plots

        plots = build_prior_plots(self._state, parse_parameter_names(parameters, _MAX_PLOTS))
        figure = build_figure(plots[:_MAX_PLOTS], 3.4, 2.3)
        notes = [] if self._state.draws else ["Normal approximation"]
        if len(plots) > _MAX_PLOTS:
            notes.append(f"{_MAX_PLOTS} of {len(plots)} parameters: choose with parameters=")
        if notes:
            figure.suptitle(". ".join(notes), fontsize="medium")
        return figure
