"""The estimates and probabilities of inequalities in the parameters, for `test_hypothesis`."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..exceptions import TobitGAMError
from ..fitting.state import APPROXIMATE_DRAW_COUNT, FitState
from ..model.linear_predictor import LinearPredictor
from ..utils.typing import FloatArray
from ..utils.validation import format_value
from .component_tables import TableRequest
from .hypothesis_syntax import Hypothesis, parse_hypothesis
from .mixture_tables import compute_mixture_table
from .named_parameters import COEFFICIENT_TABLE, compute_named_parameters, list_parameter_names
from .tables import build_interval_table, replace_estimates


def parse_hypotheses(state: FitState, hypotheses: object) -> list[tuple[str, Hypothesis]]:
    """Return the label and parsed form of a hypothesis, or of each one in a list or dict."""
    labeled_texts = []
    if isinstance(hypotheses, str):
        labeled_texts = [(hypotheses, hypotheses)]
    elif isinstance(hypotheses, Mapping):
        labeled_texts = list(hypotheses.items())
    elif isinstance(hypotheses, list | tuple):
        labeled_texts = [(text, text) for text in hypotheses]
    if not labeled_texts or not all(isinstance(text, str) for _, text in labeled_texts):
        raise TobitGAMError(
            'test_hypothesis takes a hypothesis such as "b / a > 1.2", or a list or dict of them; '
            f"got {format_value(hypotheses)}."
        )
    names = list_parameter_names(state)
    return [(str(label), parse_hypothesis(text, names)) for label, text in labeled_texts]


def compute_hypothesis_table(
    state: FitState, hypotheses: Sequence[tuple[str, Hypothesis]], prob: float
) -> pd.DataFrame:
    """Return the interval table of each hypothesis's left side less its right, with `p_positive`.

    In a fit, a linear hypothesis has the interval of a coefficient. Any other is simulated.
    """
    tables = [
        compute_mixture_table(state, _build_request(state, hypothesis, prob))
        for _, hypothesis in hypotheses
    ]
    return pd.concat(tables).set_axis(
        pd.Index([label for label, _ in hypotheses], name="hypothesis")
    )


def _build_request(state: FitState, hypothesis: Hypothesis, prob: float) -> TableRequest:
    """Return the request for the one-row table of `hypothesis`."""

    def tabulate_component(fit: FitState) -> pd.DataFrame:
        """Return the row under one component."""
        if fit.draws is None and hypothesis.is_linear:
            summary, probability = _summarize_linear_hypothesis(fit, hypothesis, prob)
        else:
            summary, probability = _simulate_hypothesis(fit, hypothesis, prob)
        table = build_interval_table(summary)
        table.insert(4, "p_positive", probability)
        return table

    parameters = hypothesis.parameters.values()
    # A component that lacks some random effects also lacks their scales.
    scale_names = {*state.design.scale_names, *state.design.correlation_names}
    has_scale = any(parameter.name in scale_names for parameter in parameters)
    groups = state.model_frame.formula.group_variables if has_scale else ()
    return TableRequest(
        tabulate_component,
        prob,
        included_groups=frozenset(groups),
        is_stated_only=all(parameter.table != COEFFICIENT_TABLE for parameter in parameters),
    )


def _simulate_hypothesis(
    state: FitState, hypothesis: Hypothesis, prob: float
) -> tuple[FloatArray, FloatArray]:
    """Return the summary of a difference's draws, and its probability of being positive."""
    draws = state.get_draws(APPROXIMATE_DRAW_COUNT, include_random_effects=False)
    parameter_draws = compute_named_parameters(state, draws.pooled.T)
    differences = hypothesis.evaluate_difference(parameter_draws)[None]
    _require_finite(hypothesis, differences, prob)
    summary = draws.summarize_estimates(differences, prob)
    if state.draws is None:
        summary = _insert_point_estimate(state, hypothesis, summary)
    return summary, draws.compute_probability_positive(differences, "identity")


def _summarize_linear_hypothesis(
    state: FitState, hypothesis: Hypothesis, prob: float
) -> tuple[FloatArray, FloatArray]:
    """Return the summary of a linear difference in a fit, and its probability of being positive."""
    design = state.design
    coefficient_count = len(design.linear_indices)
    # The difference is evaluated at zero, and then at each unit vector.
    points = np.eye(coefficient_count, coefficient_count + 1, 1)
    names = list_parameter_names(state)[:coefficient_count]
    differences = hypothesis.evaluate_difference(dict(zip(names, points, strict=True)))
    _require_finite(hypothesis, differences, prob)
    constant = differences[0]
    contrast = (differences[1:] - constant) @ design.unscaling_matrix[design.linear_indices]
    approximation = state.approximation
    estimate = approximation.estimate_eta(LinearPredictor.from_matrix(contrast[None]))
    estimate = estimate.apply_chain_rule(estimate.value + constant, np.ones(1))
    return (
        approximation.summarize_estimates(estimate, prob, "identity"),
        approximation.compute_probability_positive(estimate, "identity"),
    )


def _insert_point_estimate(
    state: FitState, hypothesis: Hypothesis, summary: FloatArray
) -> FloatArray:
    """Return `summary` with the difference at the fit's estimate, in place of the draws' median."""
    estimates = compute_named_parameters(state, state.approximation.parameters[:, None])
    return replace_estimates(summary, hypothesis.evaluate_difference(estimates))


def _require_finite(hypothesis: Hypothesis, differences: FloatArray, prob: float) -> None:
    """Raise if so many `differences` are infinite or NaN that an end of the interval would be."""
    nonfinite_fraction = 1 - np.isfinite(differences).mean()
    if nonfinite_fraction >= (1 - prob) / 2:
        raise TobitGAMError(
            f"{format_value(hypothesis.text)} is infinite or undefined at {nonfinite_fraction:.0%} "
            "of the parameters' plausible values, as a logarithm or root of a negative number is. "
            "Rewrite it without that operation."
        )
