"""A result's functions of its parameters: hypotheses and R²."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..postestimation.component_tables import TableRequest
from ..postestimation.explained_variance import compute_r2_table
from ..postestimation.hypotheses import compute_hypothesis_table, parse_hypotheses
from .estimates import EstimateMethods


class HypothesisMethods(EstimateMethods):
    """A result's functions of its parameters: hypotheses and R²."""

    def test_hypothesis(
        self,
        hypotheses: str | Sequence[str] | Mapping[str, str],
        *,
        prob: float = 0.95,
        draws: bool = False,
    ) -> Any:
        """Return the probability of each inequality in the parameters, and its size.

        Parameters
        ----------
        hypotheses : str, list of str, or dict of str to str
            Such as ``"b / a > 1.2"``; a dict gives each a label. With no ``>`` or ``<``, ``> 0`` is
            understood. The names are ``sigma`` and the rows of `coefficients`, `scales`,
            `autocorrelation` and `error_parameters`. They may be combined with numbers,
            ``+ - * / **``, and functions such as ``exp``, ``log``, ``sqrt`` and ``abs``.
        prob : float, default 0.95
            The probability of each interval, which is two-sided.
        draws : bool, default False
            Return the draws of the left side less the right, instead of the table.

        Returns
        -------
        pandas.DataFrame
            By hypothesis: `estimate`, `se`, `lower` and `upper` of the left side less the right,
            and the `probability` that the inequality holds. A fit's is from its approximation to
            the posterior.
            With `draws`, an xarray.DataArray on `chain`, `draw` and `row`. A fit has one chain.

        Examples
        --------
        >>> import bayes_tobitgam as tg
        >>> data = tg.load_dataset("labour")
        >>> fit = tg.TobitGAM("hours ~ educ + exper", data, lower=0).fit()
        >>> fit.test_hypothesis("educ / exper > 1")[["estimate", "probability"]].round(1)
                          estimate  probability
        hypothesis
        educ / exper > 1       0.1          0.6
        """
        parsed = parse_hypotheses(self._state, hypotheses)
        table = self._tabulate(lambda state: compute_hypothesis_table(state, parsed, prob), draws)
        if draws:
            return table
        p_positive = table.pop("p_positive")
        is_less_than = [hypothesis.is_less_than for _, hypothesis in parsed]
        return table.assign(probability=p_positive.mask(is_less_than, 1 - p_positive.to_numpy()))

    def compute_r2(self, prob: float = 0.95, *, draws: bool = False) -> Any:
        """Return the Bayesian R²: the fraction of the latent response's variance that is explained.

        It is on the transformed scale, over the fitted rows. An ar() term counts as unexplained.

        Parameters
        ----------
        prob : float, default 0.95
            The probability of each interval.
        draws : bool, default False
            Return the draws instead of the table.

        Returns
        -------
        pandas.DataFrame
            `estimate`, `se`, `lower` and `upper` for `r2`. With random effects, `r2` counts them as
            explained, and a second row, `marginal_r2`, does not.
            With `draws`, an xarray.DataArray on `chain`, `draw` and `row`. A fit has one chain.

        Raises
        ------
        TobitGAMError
            With a hurdle, or with errors that have no finite variance.
        """
        request = TableRequest(lambda fit: compute_r2_table(fit, prob), prob, is_stated_only=True)
        return self._compute_table(request, draws)
