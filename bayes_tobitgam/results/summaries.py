"""A result's printed summary."""

from ..reporting import summary
from ..reporting.notebook_views import render_result_view
from ..reporting.summary import Summary, SummaryData
from .base import ResultBase


class SummaryMethods(ResultBase):
    """A result's printed summary."""

    def summary(self, prob: float = 0.95) -> Summary:
        """Return a summary of the data, coefficients, smooths and sigma, as text or HTML.

        Parameters
        ----------
        prob : float, default 0.95
            The probability of each interval.

        Returns
        -------
        Summary
            Print it, or end a notebook cell with it. Its `tables` has the numbers.
        """
        summary_data = self._build_summary_data(prob)
        if self._diagnostics:
            summary_data.cautions.extend(self._diagnostics.problems)
        return Summary(summary_data)

    def _repr_html_(self) -> str:
        """Return a compact view of the model and its estimates, for a notebook."""
        return render_result_view(self._state, self._diagnostics)

    def _build_summary_data(self, prob: float) -> SummaryData:
        """Return the facts and tables that the summary and the report show."""
        return summary.build_summary_data(self._state, prob, self._diagnostics)
