"""A result's HTML report."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..diagnostics.sampler_trace import SamplerTrace
from ..reporting.notebook_report import Report, write_report
from ..reporting.report_data import build_report_data
from .summaries import SummaryMethods


class ReportMethods(SummaryMethods):
    """A result's HTML report."""

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        title: str | None = None,
        time: Any = None,
        group: Any = None,
        seed: int = 0,
        extra: Mapping[str, Any] | None = None,
    ) -> Path | Report:
        """Report the findings, verdict, data, curves and checks as one self-contained HTML page.

        A posterior adds the sampler's diagnostics, leave-one-out checks, and the priors.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write or replace. Without it, the page is returned for a notebook to
            display. Its plots show individual rows.
        title : str, optional
            The heading. By default it names the response.
        time, group : str or array-like, optional
            As in `checks`.
        seed : int, default 0
            The seed of the residuals and replicates.
        extra : dict, optional
            Your own sections, to follow the verdict. Each heading is mapped to a pandas table, a
            Matplotlib figure, text, or a list of those.

        Returns
        -------
        pathlib.Path or Report
            `path`; or without one, an object that a notebook displays, with the page as `html`.
        """
        from ..reporting.html_report import render_extra_sections, render_report

        extra_sections = render_extra_sections(extra)

        def render_page() -> str:
            """Return the report's HTML."""
            trace = None
            if self._diagnostics is not None:
                trace = SamplerTrace(self._state, self._stats, self._diagnostics)
            summary_data = self._build_summary_data(0.95)
            data = build_report_data(self._state, summary_data, trace, time, group, seed)
            return render_report(data, self._format_band_label(0.95), title, extra_sections)

        return write_report(path, render_page)
