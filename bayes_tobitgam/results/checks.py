"""A result's residuals and model checks."""

from typing import Any

import pandas as pd

from ..diagnostics.model_checks import ModelDiagnostics
from ..diagnostics.predictive_checks import PredictiveReplicates, RowGrouping
from ..diagnostics.residuals import find_outliers
from ..postestimation import imputation
from ..utils.validation import require_integer
from .base import ResultBase


class CheckMethods(ResultBase):
    """A result's residuals and model checks."""

    def residuals(self, seed: int = 0) -> pd.Series:
        """Return randomized quantile residuals, which are standard normal if the model is right.

        With random effects or ar(), each is relative to the row's leave-one-out prediction.

        Parameters
        ----------
        seed : int, default 0
            The seed of each censored row's random residual within its bounds.

        Returns
        -------
        pandas.Series
            On the index of the fitted rows.
        """
        return imputation.compute_residual_series(self._state, seed)

    def outliers(self, count: int = 10) -> pd.DataFrame:
        """Return the rows that are least likely under the model, the most extreme first.

        Parameters
        ----------
        count : int, default 10
            The number of rows.

        Returns
        -------
        pandas.DataFrame
            On the data's index: the `value` or limit, its `kind`, the median `expected` from the
            other rows, the normal `score`, its two-sided `p`, and `p_adjusted` for the number of
            rows. Any data have a least likely row: look into those with `p_adjusted` below 0.05.
        """
        return find_outliers(self._state, require_integer("count", count, 1))

    def checks(
        self, *, time: Any = None, group: Any = None, multiply_by: Any = None, seed: int = 0
    ) -> pd.DataFrame:
        """Return a row for each check of the model: its `status`, `p`, `finding` and `remedy`.

        Parameters
        ----------
        time : str or array-like, optional
            A column's name, or a value for each row, that orders rows which may depend on each
            other.
        group : str or array-like, optional
            The same for groups within which they may.
        multiply_by : str or array-like, optional
            As in `average`: the fitted mean, weighted by it, is tested against the data's. By
            default the unweighted mean is, and the mean weighted by each positive column of the
            formula that varies widely.
        seed : int, default 0
            The seed of the residuals and replicates.

        Returns
        -------
        pandas.DataFrame
            The checks that apply. `status` is "ok", "caution", "problem" or "not tested".

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> fit = tg.TobitGAM("hours ~ s(age) + educ", data, lower=0, kappa=4).fit()
        >>> fit.checks().loc[["kappa", "concurvity"], "status"].to_dict()
        {'kappa': 'ok', 'concurvity': 'ok'}
        """
        return ModelDiagnostics(self._state, time, group, seed, multiply_by).run_checks()

    def censored_share(self, by: Any = None, *, seed: int = 0) -> pd.DataFrame:
        """Return the censored proportion, overall or by a column, beside that of replicated data.

        Parameters
        ----------
        by : str or array-like, optional
            A column's name, or a value for each row. Over 12 distinct numbers or dates are binned.
        seed : int, default 0
            The seed of the replicates.

        Returns
        -------
        pandas.DataFrame
            By group: its `rows`, the `observed` proportion, the replicates' median (`expected`) and
            central 95% (`lower`, `upper`), and `p`.
        """
        state = self._state.expand_weighted_rows()
        grouping = None if by is None else RowGrouping.from_by_argument(state, by)
        return PredictiveReplicates(state, seed).compare_censored_proportions(grouping)
