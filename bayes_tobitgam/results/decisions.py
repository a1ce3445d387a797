"""A result's answers to decisions: limits, crossing times, rates and comparisons of levels."""

from typing import Any

import pandas as pd

from ..data.tables import Table
from ..diagnostics.mean_checks import warn_if_means_are_excessive
from ..postestimation.averages import ContrastOptions
from ..postestimation.compliance_limits import LimitOptions, compute_limit_table
from ..postestimation.crossings import CrossingOptions, compute_crossing_table
from ..postestimation.level_comparisons import compute_level_comparisons
from ..postestimation.rates import compute_rate_table
from ..postestimation.requests import read_rows
from ..postestimation.trajectories import Trajectory
from .estimates import EstimateMethods


class DecisionMethods(EstimateMethods):
    """A result's answers to decisions: limits, crossing times, rates and comparisons of levels."""

    def compute_limit(
        self,
        new: Table | None = None,
        *,
        kind: str,
        side: str = "upper",
        prob: float = 0.95,
        coverage: float = 0.95,
        future_count: int = 1,
    ) -> pd.DataFrame:
        """Return a one-sided confidence, tolerance or prediction limit for each row.

        Parameters
        ----------
        new : table, optional
            The covariates. By default, the fitted rows; or one row, if there is no covariate.
        kind : {"mean", "tolerance", "prediction"}
            What the limit bounds: the mean (a UCL); the `coverage` quantile; or all of
            `future_count` new values.
        side : {"upper", "lower"}, default "upper"
            The side of the limit. A lower tolerance limit bounds the ``1 - coverage`` quantile.
        prob : float, default 0.95
            The probability that the limit holds.
        coverage : float, default 0.95
            For ``"tolerance"``: the proportion of all values that the limit bounds.
        future_count : int, default 1
            For ``"prediction"``: the number of new values at each row's covariates. The limit is
            exact if they share only the parameters, and conservative if they are autocorrelated.

        Returns
        -------
        pandas.DataFrame
            `estimate` and `limit`, in the response's units. For ``"prediction"``, `estimate` is
            the median of the largest new value, or of the smallest for a lower limit.

        Raises
        ------
        FitError
            If the priors are flat, and there are fewer than three distinct detected values.

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = {"chrysene": [19.7, 39.2, 7.8, 12.8, 10.2, 7.2, 16.1, 5.7]}
        >>> fit = tg.TobitGAM("chrysene ~ 1", data, lower=1, transform="log").fit()
        >>> fit.compute_limit(kind="tolerance").round()
        tolerance  estimate  limit
        upper          32.0   91.0
        """
        options = LimitOptions(kind, side, prob, coverage, future_count)
        rows = read_rows(self._state, new, "new")
        table = compute_limit_table(self._state, rows, options)
        if kind == "mean":
            warn_if_means_are_excessive(self._state, rows)
        return table

    def find_crossing(
        self,
        variable: str,
        threshold: float,
        *,
        start: Any,
        end: Any,
        direction: str | None = None,
        over: Table | None = None,
        by: Any = None,
        kind: str = "median",
        given: Table | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Return where the prediction over the rows is first below or above `threshold`.

        The cycles in `variable`, such as a season, are averaged out.

        Parameters
        ----------
        variable : str
            The number or date along which to search.
        threshold : float
            In the response's units.
        start, end : float or date
            The range to search. A draw that is already past the threshold counts as `start`, and
            one that does not cross by `end` lies beyond it.
        direction : {"below", "above"}, optional
            The side to reach. By default, the side opposite the estimate at `start`.
        over : table, optional
            The other covariates. By default, the rows of `given`, or else the fitted rows.
        by : str, array-like or list, optional
            Gives a crossing in each of these groups of the rows.
        kind : {"median", "mean", "geometric_mean"}, default "median"
            The summary of the rows pooled, as in `average`.
        given : table, optional
            As in `average`: the history of a patient or site, fitted or not.
        prob : float, default 0.95
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            `estimate`, `lower` and `upper`, as numbers or dates, each missing if it lies beyond
            `end`; `p_crossed`, the probability of crossing by `end`; and `direction`.

        Warns
        -----
        TobitGAMWarning
            If `start` or the interval lies beyond the fitted range.

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> fit = tg.TobitGAM("hours ~ exper", data, lower=0).fit(time=False)
        >>> fit.find_crossing("exper", 1000, start=0, end=40).round()
        median    estimate  lower  upper  p_crossed direction
        crossing      20.0   18.0   22.0        1.0     above
        """
        options = CrossingOptions(threshold, start, end, direction, kind, prob)
        trajectory = Trajectory.from_arguments(self._state, variable, over, by, given)
        return compute_crossing_table(self._state, trajectory, options)

    def estimate_rate(
        self,
        variable: str,
        *,
        at: Any,
        per: str | None = None,
        over: Table | None = None,
        by: Any = None,
        given: Table | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Return the trend's slope at a point: under a log transform, as a percent change.

        It is that of the additive predictor averaged over the rows, and over the cycles in
        `variable`. With a hurdle or a square root, it is that of the mean.

        Parameters
        ----------
        variable : str
            The number or date along which the trend runs.
        at : float, date or list
            The point, or several.
        per : {"day", "week", "year"}, optional
            For a date, the unit of time: by default a year. A number's rate is per unit.
        over : table, optional
            The other covariates. By default, the rows of `given`, or else the fitted rows.
        by : str, array-like or list, optional
            Gives a rate in each of these groups of the rows.
        given : table, optional
            As in `average`: the history of a patient or site, fitted or not. An ar() term is no
            part of the trend.
        prob : float, default 0.95
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            `estimate`, `se`, `lower`, `upper` and `p_positive`, the probability of a rise. Under
            a log transform they are the percent change over one unit at this rate, and
            `doubling_time` is in that unit: negative for a half-life.

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> fit = tg.TobitGAM("hours ~ s(age) + educ", data, lower=0, kappa=4).fit()
        >>> fit.estimate_rate("age", at=[35, 55])[["estimate", "se"]].round()
        change per age  estimate    se
        age
        35.0                35.0  19.0
        55.0               -37.0  34.0
        """
        trajectory = Trajectory.from_arguments(self._state, variable, over, by, given)
        return compute_rate_table(self._state, trajectory, at, per, prob)

    def compare_levels(
        self,
        factor: str,
        *,
        pairs: str = "reference",
        kind: str = "mean",
        scale: str = "difference",
        by: Any = None,
        over: Table | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Return the contrasts between the levels of `factor`, with intervals that hold jointly.

        Each is a `contrast`: every row is set to one level, and then to the other.

        Parameters
        ----------
        factor : str
            The column whose levels are compared.
        pairs : {"reference", "all"}, default "reference"
            Each level against the base level, as in Dunnett's test; or every pair, as in Tukey's.
        kind : str, default "mean"
            As in `average`, except those that need `threshold` or `q`, and ``"sigma"``.
        scale : {"difference", "ratio", "percent"}, default "difference"
            How each change is expressed.
        by : str, array-like or list, optional
            Compares the levels in each of these groups of the rows.
        over : table, optional
            The rows to which each level is applied. By default, the fitted rows.
        prob : float, default 0.95
            The probability that all the intervals of the table hold.

        Returns
        -------
        pandas.DataFrame
            By `comparison`, such as ``"B - A"`` or ``"B / A"``: `estimate`, `se`, `lower`, `upper`
            and `p_positive`, which is for that comparison alone.

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> data["school"] = data["educ"].clip(11, 13)
        >>> fit = tg.TobitGAM("hours ~ age + C(school)", data, lower=0).fit()
        >>> fit.compare_levels("school", kind="observed").iloc[:, :4].round(-1)
        observed    estimate    se  lower  upper
        comparison
        12 - 11        130.0  80.0  -40.0  300.0
        13 - 11        310.0  90.0  110.0  510.0
        """
        rows = read_rows(self._state, over, "over")
        contrast = ContrastOptions(kind, scale, prob)
        table = compute_level_comparisons(self._state, factor, pairs, rows, by, contrast)
        if kind == "mean" and scale == "difference":
            warn_if_means_are_excessive(self._state)
        return table
