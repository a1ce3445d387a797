"""The report's verdict: whether to rely on the findings, given each failed check's effect."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..diagnostics.convergence import Diagnostics
from ..diagnostics.loo_diagnostics import LOODiagnostics
from ..diagnostics.model_checks import ModelDiagnostics
from ..diagnostics.power_scaling import (
    MAX_PRIOR_SENSITIVITY,
    compute_log_priors,
    compute_sensitivities,
)
from ..diagnostics.remedies import RemedyAdvisor
from ..fitting.state import FitState
from ..model.bounds import MIN_UNCENSORED_COUNT
from ..model.layout import LOG_SIGMA_INDEX
from .findings import FINDING_ALPHA, Finding
from .parameter_selection import select_parameter_draws

# These concern the error distribution, which biases a change only through the censored rows.
_DISTRIBUTION_CHECKS = ("censored share", "detected values", "error shape", "constant spread")
_MAX_CENSORED_FRACTION = 0.2
_MAX_SE_RATIO = 1.2  # A 95% interval then covers 90%.
_ALL_PRIORS = "all priors together"
_MAX_SCALED_PARAMETERS = 40  # The last ones, which include the scales.


@dataclass(frozen=True)
class Verdict:
    """The report's overall assessment.

    `status` is "ok", "caution" or "problem". `text` counts the checks that passed, and `issues`
    lists each problem and then each caution, with its remedy.
    """

    status: str
    headline: str
    text: str
    issues: list[str]


@dataclass(frozen=True)
class InfluenceSummary:
    """The worst case over the reported changes and the mean of all rows.

    `censored_fraction` is the censored rows' fraction of the squared influence on an estimate.
    `se_ratio` is its heteroscedasticity-consistent standard error over the model's.
    """

    censored_fraction: float
    se_ratio: float


@dataclass(frozen=True)
class PriorSensitivity:
    """A sentence on prior sensitivity, and whether a finding or sigma exceeds the threshold.

    `table` has a row of text for each prior, or is None if no prior could be power-scaled.
    """

    text: str
    is_sensitive: bool = False
    table: pd.DataFrame | None = None


def build_verdict(
    state: FitState,
    checks: pd.DataFrame,
    cautions: list[str],
    diagnostics: Diagnostics | None,
    influence: InfluenceSummary,
    sensitivity: PriorSensitivity | None,
    loo: LOODiagnostics | None = None,
) -> Verdict:
    """Return a "problem" for a failure that undermines the findings, and a "caution" for others."""
    problems, check_cautions = _classify_failed_checks(state, checks, influence)
    if diagnostics:
        problems = diagnostics.problems + problems
    cautions = check_cautions + cautions
    # Importance sampling is unreliable if the draws are.
    if diagnostics is None or diagnostics.ok:
        if sensitivity is not None and sensitivity.is_sensitive:
            cautions.append(sensitivity.text)
        cautions += _list_loo_cautions(state, checks, loo)
    tested = checks[checks["status"] != "not tested"]
    passed = tested[tested["status"] == "ok"]
    inconclusive = passed[passed["p"] < FINDING_ALPHA]
    has_few_uncensored = state.model_frame.bounds.uncensored_weight < MIN_UNCENSORED_COUNT
    if problems:
        status = "problem"
        headline = "do not rely on this model yet"
    elif has_few_uncensored or "error shape" not in tested.index:
        status = "caution"
        headline = "there are too few data to check this model"
    elif cautions:
        status = "caution"
        headline = "use the findings with caution"
    else:
        status = "ok"
        headline = "no clear problem was found" if len(inconclusive) else "no problem was found"
    clauses = [f"{len(passed) - len(inconclusive)} of {len(tested)} checks passed"]
    if len(inconclusive):
        names = ", ".join(f"{name} (p = {p:.2g})" for name, p in inconclusive["p"].items())
        clauses.append(f"{len(inconclusive)} gave weak evidence of a problem: {names}")
    if len(tested) < len(checks):
        clauses.append(f"{len(checks) - len(tested)} could not be run")
    if diagnostics is not None and diagnostics.ok:
        clauses.append("the sampler converged")
    elif diagnostics is not None:
        clauses[0] = f"The sampler did not converge. On these unreliable draws, {clauses[0]}"
    return Verdict(status, headline, f"{'; '.join(clauses)}.", problems + cautions)


def _list_loo_cautions(
    state: FitState, checks: pd.DataFrame, loo: LOODiagnostics | None
) -> list[str]:
    """Return a caution if LOO-PIT is not uniform, unless a failed check already gives the cause."""
    statuses = checks["status"][checks.index.isin(_DISTRIBUTION_CHECKS)]
    if loo is None or loo.is_calibrated or (statuses == "problem").any():
        return []
    return [
        f"LOO-PIT is not uniform ({loo.p_value_text}), so the predictive distribution is "
        f"miscalibrated. {RemedyAdvisor(state).suggest_for_error_shape()}"
    ]


def _classify_failed_checks(
    state: FitState, checks: pd.DataFrame, influence: InfluenceSummary
) -> tuple[list[str], list[str]]:
    """Return the messages of the failed checks that undermine the findings, and of the others."""
    problems = []
    cautions = []
    low_impact_messages = []
    for name, check in checks[checks["status"].isin(["problem", "caution"])].iterrows():
        message = f"{check['finding']} {check['remedy']}"
        if check["status"] == "caution":
            cautions.append(message)
        elif _has_low_impact(state, str(name), influence):
            low_impact_messages.append(message)
        else:
            problems.append(message)
    if low_impact_messages:
        cautions.append(
            f"{' '.join(low_impact_messages)} This has little effect on the findings, since "
            f"censored rows carry at most {influence.censored_fraction:.0%} of the weight in any "
            "of them. It still affects fitted medians, means, exceedance probabilities and "
            "prediction intervals."
        )
    return problems, cautions


def _has_low_impact(state: FitState, check_name: str, influence: InfluenceSummary) -> bool:
    """Return whether the reported changes and their intervals are robust to this failed check."""
    if check_name not in _DISTRIBUTION_CHECKS:
        return False
    # Under a hurdle or truncation, every row's likelihood depends on the distribution's tail.
    if state.design.has_hurdle or state.design.is_truncated:
        return False
    if influence.censored_fraction > _MAX_CENSORED_FRACTION:
        return False
    if check_name == "constant spread" and not state.has_sandwich_covariance:
        return influence.se_ratio <= _MAX_SE_RATIO
    return True


def measure_influence(diagnostics: ModelDiagnostics, findings: list[Finding]) -> InfluenceSummary:
    """Return how far the changes depend on censored rows, and on a constant residual SD.

    Each row is weighted by its squared first-order influence on the change.
    """
    state = diagnostics.state
    predictor = state.build_censored_data().linear_predictor
    masks = state.model_frame.response.censoring_masks
    is_censored = masks["left"] | masks["right"]
    squared_residuals = np.mean(np.square(diagnostics.residuals), axis=0)
    squared_residuals /= squared_residuals.mean()
    sigma = np.exp(predictor.compute_log_noise_scale(state.approximation.parameters))
    censored_fractions = [is_censored.mean()]
    variance_ratios = [1.0]
    for finding in findings:
        for contrast in finding.contrasts:
            direction = state.approximation.covariance_factor @ contrast.loadings
            weights = np.square(predictor.compute_eta(direction) / sigma)
            if weights.any():
                censored_fractions.append(np.average(is_censored, weights=weights))
                variance_ratios.append(np.average(squared_residuals, weights=weights))
    return InfluenceSummary(float(max(censored_fractions)), float(np.sqrt(max(variance_ratios))))


def compute_prior_sensitivity(state: FitState, findings: list[Finding]) -> PriorSensitivity | None:
    """Return the prior sensitivity of the findings and sigma, or None if there are no draws.

    Each prior is power-scaled on its own, and then all together. A finding's sensitivity is the
    largest among its changes.
    """
    if state.draws is None:
        return None
    if state.is_extended:
        return PriorSensitivity(
            "Prior sensitivity was not tested, because the draws are those of an extended model."
        )
    log_priors = compute_log_priors(state)
    if not log_priors:
        return PriorSensitivity("Prior sensitivity does not apply, because the priors are flat.")
    quantities = [
        (finding.subject, contrast.draws)
        for finding in findings
        for contrast in finding.contrasts
        if contrast.draws is not None and np.ptp(contrast.draws)
    ]
    quantities.append(("sigma", state.draws.values[..., LOG_SIGMA_INDEX]))
    scaled_priors = log_priors | {_ALL_PRIORS: np.sum(list(log_priors.values()), axis=0)}
    sensitivities = compute_sensitivities(scaled_priors, quantities)
    parameters = select_parameter_draws(state, None)[-_MAX_SCALED_PARAMETERS:]
    table = pd.DataFrame(
        {
            "findings and sigma": _describe_largest(sensitivities),
            "parameters": _describe_largest(compute_sensitivities(scaled_priors, parameters)),
        }
    )
    sensitive_subjects = []
    for subject, column in sensitivities.items():
        if column.max() > MAX_PRIOR_SENSITIVITY:
            cause = f"mostly to the prior on {column.drop(_ALL_PRIORS).idxmax()}"
            sensitive_subjects.append(f"{subject} ({column.max():.3f}, {cause})")
    if not sensitive_subjects:
        largest = sensitivities.max(axis=None)
        return PriorSensitivity(
            f"Prior sensitivity is low for every finding: at most {largest:.3f} by power-scaling, "
            f"against a threshold of {MAX_PRIOR_SENSITIVITY}.",
            table=table,
        )
    return PriorSensitivity(
        f"Prior sensitivity (by power-scaling) is above {MAX_PRIOR_SENSITIVITY} for: "
        f"{'; '.join(sensitive_subjects)}. Refit with other Priors, and compare the results.",
        is_sensitive=True,
        table=table,
    )


def _describe_largest(sensitivities: pd.DataFrame) -> dict[str, str]:
    """Return each prior's largest sensitivity, with its quantity if it exceeds the threshold."""
    descriptions = {}
    for prior_name, row in sensitivities.iterrows():
        prefix = f"{row.idxmax()}: " if row.max() > MAX_PRIOR_SENSITIVITY else ""
        descriptions[prior_name] = f"{prefix}{row.max():.3f}"
    return descriptions
