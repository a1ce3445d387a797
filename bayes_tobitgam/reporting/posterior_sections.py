"""The report's sections on a posterior: the sampler, leave-one-out checks, and the priors."""

from collections.abc import Iterator

import numpy as np

from ..diagnostics.comparison import describe_high_pareto_k
from ..diagnostics.loo_diagnostics import LOODiagnostics
from ..diagnostics.power_scaling import MAX_PRIOR_SENSITIVITY
from ..diagnostics.sampler_trace import SamplerTrace
from ..fitting.state import FitState
from ..postestimation.prior_summary import compute_prior_table
from ..utils.validation import format_count
from .html_elements import (
    render_caption,
    render_facts,
    render_figure,
    render_paragraph,
    render_plots,
    render_section,
    render_table,
)
from .posterior_plots import (
    build_loo_plots,
    build_pair_figure,
    build_rank_plots,
    build_trace_plots,
    build_transition_plots,
)
from .prior_plots import build_prior_plots
from .report_data import ReportData
from .verdict import PriorSensitivity

_RANK_PLOT_COUNT = 6
_DIVERGENCE_PARAMETER_COUNT = 3
_WORST_PARAMETER_COUNT = 5
_MAX_LISTED_ROWS = 10
_MAX_PRIOR_PLOTS = 9
_LOO_TITLE = "Leave-one-out cross-validation (LOO)"
_UNCONVERGED_NOTE = "The sampler did not converge, so these figures are unreliable too."


def render_sampler_section(trace: SamplerTrace) -> str:
    """Return the HTML of the convergence statistics and of their plots."""
    diagnostics = trace.diagnostics
    digest = (
        f"R-hat up to {diagnostics.r_hat:.3f}, ESS from {diagnostics.ess:,.0f}, "
        f"{format_count(diagnostics.divergences, 'divergence')}."
    )
    status = "ok" if diagnostics.ok else "problem"
    return render_section("The sampler's diagnostics", digest, _render_sampler(trace), status)


def render_loo_section(report: ReportData) -> str:
    """Return the HTML of the ELPD, LOO-PIT and Pareto k, or of why they were not computed."""
    loo = report.loo
    if loo is None:
        return render_section(_LOO_TITLE, "Not computed.", [render_paragraph(report.loo_omission)])
    estimate = loo.estimate
    calibration = "consistent with uniform" if loo.is_calibrated else "not uniform"
    digest = f"LOO-PIT is {calibration}; Pareto k is up to {float(estimate.pareto_k.max()):.2f}."
    status = "ok" if loo.is_calibrated and not estimate.warning else "caution"
    if not report.has_converged:
        digest = _UNCONVERGED_NOTE
        status = ""
    return render_section(_LOO_TITLE, digest, _render_loo(loo, report.has_converged), status)


def render_prior_section(report: ReportData) -> str:
    """Return the HTML of the priors, and of the posterior's sensitivity to each."""
    sensitivity = report.prior_sensitivity
    assert sensitivity is not None
    assert report.trace is not None
    digest = sensitivity.text
    status = ""
    if sensitivity.table is not None and not report.has_converged:
        digest = _UNCONVERGED_NOTE
    elif sensitivity.table is not None:
        status = "caution" if sensitivity.is_sensitive else "ok"
    fragments = [*_render_priors(report.trace.state), *_render_power_scaling(sensitivity)]
    return render_section("Priors", digest, fragments, status)


def _render_sampler(trace: SamplerTrace) -> Iterator[str]:
    """Yield the HTML of the statistics, of any failure's evidence, and of the standard plots."""
    diagnostics = trace.diagnostics
    assert trace.state.draws is not None
    chain_count, draw_count, _ = trace.state.draws.values.shape
    draws = f"{format_count(chain_count, 'chain')} of {draw_count:,}"
    yield render_facts({"Draws": draws} | diagnostics.facts)
    if trace.is_divergent is not None:
        yield "<h3>Divergences</h3>"
        parameters = trace.select_near_divergences(_DIVERGENCE_PARAMETER_COUNT)
        figure = build_pair_figure(list(parameters.items()), trace.is_divergent)
        yield render_figure(figure, "Pairs of parameters, with the divergent transitions marked.")
        yield render_caption(
            "These are the parameters in which the divergences are most concentrated. A cluster "
            "marks a region that the sampler cannot explore, often a scale near zero. Scattered "
            "divergences usually mean only that the step size is too large."
        )
    if not diagnostics.ok:
        yield "<h3>The parameters with the highest R-hat</h3>"
        table = diagnostics.table.sort_values("r_hat", ascending=False, na_position="first")
        yield render_table(table.head(_WORST_PARAMETER_COUNT))
        yield render_plots(build_trace_plots(trace.select_slowest(2)), is_wide=True)
    yield "<h3>Ranks</h3>"
    yield render_plots(build_rank_plots(trace.select_slowest(_RANK_PLOT_COUNT)))
    yield render_caption(
        "If the chains have mixed, each one's ranks among all the draws are uniform, and its line "
        "stays near zero. Any black points mark where a test of uniformity fails. The parameters "
        "with the worst R-hat and ESS come first, and long chains are thinned."
    )
    transition_plots = build_transition_plots(trace.stats)
    if transition_plots:
        yield "<h3>Energy and tree depth</h3>"
        yield render_plots(transition_plots, is_wide=True)
        yield render_caption(
            "A transition energy that is much narrower than the marginal energy (a low BFMI) "
            "means that the chains reach the tails slowly. Each level of depth doubles the cost "
            "of a draw."
        )


def _render_loo(loo: LOODiagnostics, has_converged: bool) -> Iterator[str]:
    """Yield the HTML of the leave-one-out statistics and plots, and of the influential rows."""
    estimate = loo.estimate
    conclusion = "so the estimate is reliable" if has_converged else "but the draws are unreliable"
    low_k_text = f"At most {float(estimate.pareto_k.max()):.2f}, {conclusion}."
    elpd_text = f"{estimate.elpd:,.1f} (standard error {estimate.se:,.1f})"
    yield render_facts(
        {
            "Expected log predictive density": elpd_text,
            "Effective parameters": f"{estimate.p:.1f}",
            "Pareto k": describe_high_pareto_k(estimate) or low_k_text,
            "LOO-PIT": f"{loo.p_value_text} in a test of uniformity",
        }
    )
    yield render_plots(build_loo_plots(loo), is_wide=True)
    yield render_caption(
        "A row's PIT is the probability of a smaller value, as predicted from the other rows. A "
        "censored row's is drawn at random from the range that its bounds allow. Under the true "
        "model the line stays near zero. Above zero and then below, the predictions are too "
        "narrow; below and then above, too wide."
    )
    if estimate.warning:
        pareto_k = estimate.pareto_k.drop_duplicates("row").to_series()
        highest = pareto_k[pareto_k > estimate.good_k].nlargest(_MAX_LISTED_ROWS)
        yield "<h3>The most influential rows</h3>"
        yield render_table(highest.rename("row {}".format).rename_axis(None).to_frame("Pareto k"))


def _render_priors(state: FitState) -> Iterator[str]:
    """Yield the HTML of the priors' table, and of the proper priors against their posteriors."""
    table = compute_prior_table(state.design, state.prior, state.priors)
    yield f'<div class="priors">{render_table(table)}</div>'
    if state.is_extended:
        yield render_caption("These are the priors before the model was extended.")
        return
    yield render_caption("Each prior has 95% of its probability between lower and upper.")
    proper = table[np.isfinite(table["upper"])]
    names = proper.sort_values("source", ascending=False, kind="stable").index.unique().tolist()
    if names:
        yield "<h3>Prior and posterior</h3>"
        yield render_plots(build_prior_plots(state, names[:_MAX_PRIOR_PLOTS]))
    if len(names) > _MAX_PRIOR_PLOTS:
        yield render_caption(f"These are {_MAX_PRIOR_PLOTS} of {len(names):,}. See plot_priors().")


def _render_power_scaling(sensitivity: PriorSensitivity) -> Iterator[str]:
    """Yield the HTML of the sensitivity to each prior, if it was computed."""
    if sensitivity.table is None:
        return
    yield "<h3>Power-scaling</h3>"
    yield render_table(sensitivity.table)
    yield render_caption(
        "Each prior is raised to a power near 1, and the table gives the largest resulting change "
        f"in a posterior distribution. Above {MAX_PRIOR_SENSITIVITY}, that prior is informative or "
        "conflicts with the data. This is common for a scale that few groups or basis functions "
        "inform, so the verdict counts only the findings and sigma."
    )
