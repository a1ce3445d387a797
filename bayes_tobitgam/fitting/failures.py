"""Messages that explain why a model has no estimate, or a weakly identified one, and the fix."""

from dataclasses import dataclass

import numpy as np

from ..design.matrix import Design
from ..design.model_frame import ModelFrame
from ..design.terms.smooth import SmoothBlock
from ..design.variables import VariableValues
from ..exceptions import FitError
from ..model.linear_predictor import INTEGRATED_EFFECT, LinearPredictor
from ..model.predictors import HURDLE_PREDICTOR, MEAN_PREDICTOR
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_count
from .identification import describe_covariate_range, describe_unidentified_sigma, find_factor_cells
from .solvers.newton import OptimizationError
from .state import FitState

# The standard error of eta, in units of sigma, from which a curve is weakly identified. At an
# uncensored row it is below 1.
_WEAK_IDENTIFICATION_SE = 5.0
# The same ratio, above which prior="auto" replaces the MLE with the smoothing prior's fit.
_PRIOR_FALLBACK_SE = 2.0
_RELATIVE_TOLERANCE = 1e-6  # Smaller components of a direction, relative to its largest, are zero.
_MAX_LISTED_LEVELS = 3
_MAX_LISTED_COLUMNS = 8
_CENSORING_SIDES = (("left", "below"), ("right", "above"))
_NO_MLE_PREFIX = "No maximum-likelihood estimate exists: "
_MESSAGES_BY_REASON = {
    "zero_sigma": (
        "the model can fit every row perfectly, so sigma shrinks to zero. Use {simplification}, "
        "and check that the response varies and that no covariate is computed from it."
    ),
    "unidentified_sigma": (
        "every row is only known to lie above or below one limit, so the data do not identify "
        "sigma. Use a probit model for such data."
    ),
    "infinite_sigma": (
        "every row is censored, and the likelihood is highest at an infinite sigma. Check the "
        "flags and limits, or use a probit model."
    ),
}


def build_fit_error(
    failure: OptimizationError, model_frame: ModelFrame, design: Design, is_flat: bool
) -> FitError:
    """Return the error that explains a solver's `failure` to the user.

    `is_flat` says that the prior is flat, in which case the smoothing prior is a remedy.
    """
    if failure.reason == "separation":
        return FitError(_NO_MLE_PREFIX + _describe_hurdle_separation(model_frame, design))
    # With an uncensored row, the likelihood cannot be highest at an infinite sigma.
    has_sigma_diverged = (
        failure.reason == "infinite_sigma" and model_frame.bounds.is_uncensored.any()
    )
    if failure.reason in ("not_converged", "divergent_log_sigma") or has_sigma_diverged:
        return FitError(_describe_nonconvergence(model_frame, design, is_flat))
    if failure.direction is None:
        template = _NO_MLE_PREFIX + _MESSAGES_BY_REASON[failure.reason]
        return FitError(template.format(simplification=_suggest_simplification(design)))
    # The direction may come from a model with fewer columns, or with one for each of a few groups.
    direction = np.pad(failure.direction, (0, design.column_count))[: design.column_count]
    if failure.reason == "collinear":
        return FitError(_describe_collinearity(direction, design, len(model_frame), is_flat))
    return FitError(_NO_MLE_PREFIX + _describe_divergence(direction, model_frame, design))


@dataclass(frozen=True)
class IdentificationCheck:
    """The checks of a fit for weak identification, from the standard errors of its rows."""

    state: FitState

    def describe_weak_smooth(self) -> str | None:
        """Return a warning if a smooth is weakly identified where rows are censored, or None."""
        design = self.state.design
        if design.has_hurdle or not design.smooths:  # Rows at a hurdle do not depend on the mean.
            return None
        is_uncensored = self.state.model_frame.bounds.is_uncensored
        if is_uncensored.all():
            return None
        censored_rows = np.flatnonzero(~is_uncensored)
        values = self.state.model_frame.select_variable_values(censored_rows)
        relative_se = np.zeros(len(is_uncensored))
        relative_se[censored_rows] = self._compute_relative_se(
            values, len(censored_rows), include_random_effects=False
        )
        if relative_se.max() < _WEAK_IDENTIFICATION_SE:
            return None
        label, covariate_range = self._locate_weak_rows(relative_se, _WEAK_IDENTIFICATION_SE)
        return (
            f"Too few values are detected with {covariate_range} to identify {label}: its "
            f"standard error reaches {relative_se.max():.0f} times sigma. Do not rely on the curve "
            'there, or on the intercept. Use prior="smooth", or a smaller kappa.'
        )

    def describe_fallback_reason(self) -> str | None:
        """Return why prior="auto" rejects this fit of a model with smooths, or None if it does not.

        Sigma includes any random effects here. With few groups, the intercept's standard error can
        be many times the residual SD even if no row is censored.
        """
        model_frame = self.state.model_frame
        relative_se = self._compute_relative_se(
            model_frame.variable_values, len(model_frame), include_random_effects=True
        )
        if relative_se.max() <= _PRIOR_FALLBACK_SE:
            return None
        label, covariate_range = self._locate_weak_rows(relative_se, _PRIOR_FALLBACK_SE)
        return (
            f"The maximum-likelihood estimate is weakly identified for {label} with "
            f"{covariate_range}: a fitted row's standard error reaches {relative_se.max():,.2f} "
            f"times sigma (the threshold is {_PRIOR_FALLBACK_SE:g})."
        )

    def _compute_relative_se(
        self, values: VariableValues, row_count: int, include_random_effects: bool
    ) -> FloatArray:
        """Return each row's standard error of eta at zero random effects, over its sigma.

        If `include_random_effects`, sigma includes their variance.
        """
        design = self.state.design
        approximation = self.state.approximation
        x = design.build_matrix(values, row_count)
        random_design = None
        if include_random_effects:
            random_design = design.build_random_design(values)
        predictor = LinearPredictor(x, random_design, design.layout)
        predictor = predictor.replace_random_effects(INTEGRATED_EFFECT)
        mean_factor = approximation.covariance_factor[design.layout.mean]
        relative_se = np.empty(row_count)
        for rows, chunk in predictor.iter_chunks(mean_factor.shape[1]):
            loadings = chunk.x[:, design.layout.mean] @ mean_factor
            sigma = np.exp(chunk.compute_log_sigma(approximation.parameters))
            relative_se[rows] = np.sqrt(np.vecdot(loadings, loadings)) / sigma
        return relative_se

    def _locate_weak_rows(self, relative_se: FloatArray, threshold: float) -> tuple[str, str]:
        """Return the least identified smooth's label, and its range that reaches `threshold`."""
        model_frame = self.state.model_frame
        design = self.state.design
        covariance_factor = self.state.approximation.covariance_factor
        worst_values = model_frame.select_variable_values(relative_se.argmax(keepdims=True))
        (worst_row,) = design.compute_columns(worst_values, 1)

        def compute_term_se(block: SmoothBlock) -> float:
            """Return the standard error of one smooth at the row with the largest `relative_se`."""
            span = design.term_spans[block.label]
            return float(np.linalg.norm(worst_row[span] @ covariance_factor[span]))

        block = max(design.smooths, key=compute_term_se)
        return block.label, describe_covariate_range(block, model_frame, relative_se >= threshold)


def describe_weak_identification(state: FitState) -> str | None:
    """Return a warning if a smooth is weakly identified where rows are censored, or else None."""
    return IdentificationCheck(state).describe_weak_smooth()


def describe_censored_levels(
    model_frame: ModelFrame, design: Design, is_affected: BoolArray
) -> str | None:
    """Describe a term's levels, or interaction cells, whose rows are all censored on one side.

    The term is the first with such a level among the rows in `is_affected`. All its levels are
    counted, since one direction of recession may affect only some of them. Return None if there is
    no such term.
    """
    masks = model_frame.response.censoring_masks
    for block in design.get_linear_blocks(MEAN_PREDICTOR):
        cell_labels, cell_codes = find_factor_cells(block, model_frame)
        if not cell_labels:
            continue
        is_every_cell_bounded = all(
            np.bincount(cell_codes, ~(is_affected & masks[side])).all()
            for side, _ in _CENSORING_SIDES
        )
        if is_every_cell_bounded:
            continue
        clauses = {}
        level_count = 0
        for side, relation in _CENSORING_SIDES:
            is_unbounded = np.bincount(cell_codes, ~masks[side]) == 0
            if not is_unbounded.any():
                continue
            level_count += is_unbounded.sum()
            row_count = is_unbounded[cell_codes].sum()
            levels = _describe_levels(cell_labels, is_unbounded)
            if row_count == 1:
                clauses[relation] = f"the only row {levels} is {relation} its limit"
            else:
                clauses[relation] = f"all {row_count:,} rows {levels} are {relation} their limit"
        subject = "that level" if level_count == 1 else "those levels"
        direction = next(iter(clauses)) if len(clauses) == 1 else "that side"
        return f"{', and '.join(clauses.values())}, so nothing bounds {subject} from {direction}"
    return None


def _describe_hurdle_separation(model_frame: ModelFrame, design: Design) -> str:
    """Return the message for separation in the hurdle's probit, naming any levels that cause it."""
    cause = "its terms separate the rows above the hurdle from rows at it"
    is_at_hurdle = model_frame.response.censoring_masks["left"]
    for block in design.get_linear_blocks(HURDLE_PREDICTOR):
        cell_labels, cell_codes = find_factor_cells(block, model_frame)
        at_hurdle_counts = np.bincount(cell_codes, is_at_hurdle[: len(cell_codes)])
        separated_cells = {
            "no": at_hurdle_counts == np.bincount(cell_codes),
            "every": at_hurdle_counts == 0,
        }
        clauses = [
            f"{quantifier} row {_describe_levels(cell_labels, is_separated)} passes it"
            for quantifier, is_separated in separated_cells.items()
            if is_separated.any()
        ]
        if clauses:
            cause = ", and ".join(clauses)
    return (
        f"the hurdle's probit coefficients diverge, as {cause}. "
        'Use prior="smooth", or a simpler hurdle=.'
    )


def _describe_nonconvergence(model_frame: ModelFrame, design: Design, is_flat: bool) -> str:
    """Return the message for a fit that did not converge, with its most likely cause."""
    prefix = "The fit did not converge"
    prior_remedy = 'prior="smooth", or ' if is_flat else ""
    if is_flat and (cause := describe_unidentified_sigma(model_frame, design)):
        return (
            f"{prefix}: {cause}, so it diverges to zero or infinity. "
            f"Use {prior_remedy}a simpler formula for sigma, as by merging levels."
        )
    family_spec = design.family_spec
    is_outlier = model_frame.bounds.is_extreme
    if is_outlier.any() and is_outlier.mean() > family_spec.breakdown_point:
        outliers = model_frame.response.representative_values[is_outlier]
        example = model_frame.response_spec.transform.inverse_transform(outliers)[0]
        remedy = "Check for a placeholder or a wrong unit"
        if not family_spec.estimated_shapes:
            alternative = "a smaller df" if family_spec.breakdown_point else 'errors="student_t"'
            remedy += f", or use {alternative}"
        return (
            f"{prefix}, because {format_count(is_outlier.sum(), 'row')} far from the rest, as at "
            f"{example:.6g}, would dominate sigma. {remedy}."
        )
    if design.layout.is_truncated:
        return (
            f"{prefix}: the values have a longer tail beyond their limit than any truncated "
            'normal, or are too few to identify the model. Use transform="log", or '
            f"{prior_remedy}{_suggest_simplification(design)}."
        )
    if design.layout.log_sigma_count:
        return (
            f"{prefix}: sigma diverges to zero or infinity for some rows, as in a level with too "
            f"few detected values. Use {prior_remedy}a simpler formula for sigma."
        )
    return (
        f"{prefix}, because the data barely determine the model, or it fits most rows exactly. "
        f"Use {prior_remedy}{_suggest_simplification(design)}."
    )


def _describe_collinearity(
    direction: FloatArray, design: Design, row_count: int, is_flat: bool
) -> str:
    """Return the message for a rank-deficient design matrix with `direction` in its null space."""
    unpenalized_count = (design.build_penalties()[0] < 0).sum()
    if row_count < unpenalized_count:
        prior_remedy = ', or prior="smooth"' if is_flat and design.smooths else ""
        return (
            f"The model has {design.column_count} coefficients but only "
            f"{format_count(row_count, 'row')}. "
            f"Use {_suggest_simplification(design)}{prior_remedy}."
        )
    names = design.column_names
    for block in design.smooths:
        names[design.term_spans[block.label]] = [block.label] * block.coefficient_count
    columns = np.flatnonzero(np.abs(direction) > _RELATIVE_TOLERANCE * np.abs(direction).max())
    *earlier_names, last_name = dict.fromkeys(names[column] for column in columns)
    intercept_names = (names[0], HURDLE_PREDICTOR.format_label("Intercept"))
    earlier_names = [name for name in earlier_names if name not in intercept_names]
    if earlier_names:
        listed = ", ".join(earlier_names[:_MAX_LISTED_COLUMNS])
        return (
            f"{last_name} duplicates, or is a combination of, {listed}, so their effects are not "
            "separately identified. Remove one of them. (A smooth includes its straight line.)"
        )
    if columns[-1] in design.smooth_indices:
        knots_remedy = ', or knots="quantile"' if _has_even_knots(design, last_name) else ""
        return (
            f"The data leave gaps under the B-splines of {last_name}, so it is not determined. "
            f"Use a smaller kappa{knots_remedy}."
        )
    scope = " among the rows above the hurdle" if design.has_hurdle else ""
    return (
        f"The column {last_name} is constant{scope}, as when a combination of levels has no rows. "
        "Remove the term, or merge levels."
    )


def _describe_divergence(direction: FloatArray, model_frame: ModelFrame, design: Design) -> str:
    """Return the message for a likelihood that keeps increasing along `direction`."""
    x = model_frame.build_censored_data(design).x
    for side, relation in _CENSORING_SIDES:
        if model_frame.response.censoring_masks[side].all():
            return (
                f"all {len(model_frame):,} rows are {relation} their limit, so nothing bounds the "
                f"response from {relation}. Check the limits and flags."
            )
    eta_change = np.abs(x @ direction)
    is_affected = eta_change > _RELATIVE_TOLERANCE * eta_change.max()
    if cause := describe_censored_levels(model_frame, design, is_affected):
        return f'{cause}. Use prior="smooth", or merge or drop each such level.'
    term_changes = {
        label: float(np.ptp(x[:, span] @ direction[span]))
        for label, span in design.term_spans.items()
    }
    diverging_terms = [
        label
        for label, change in term_changes.items()
        if change > _RELATIVE_TOLERANCE * max(term_changes.values())
    ]
    remedy = f'Use prior="smooth", or {_suggest_simplification(design)}.'
    for block in design.smooths:
        if diverging_terms == [block.label]:
            return (
                f"{block.label} diverges, as too few values are detected with "
                f"{describe_covariate_range(block, model_frame, is_affected)}. {remedy}"
            )
    return (
        f"too few values are detected to identify {', '.join(diverging_terms)}, whose coefficients "
        f"can diverge while affecting only {format_count(is_affected.sum(), 'censored row')}. "
        f"{remedy}"
    )


def _suggest_simplification(design: Design) -> str:
    """Return the ways to simplify the model, as a phrase to follow "Use"."""
    if any(block.kappa > 2 for block in design.smooths):
        return "a smaller kappa or fewer terms"
    return "fewer terms"


def _has_even_knots(design: Design, label: str) -> bool:
    """Return whether the smooth called `label` has equally spaced knots in every margin."""
    spacings = [
        np.diff(knots) for block in design.smooths if block.label == label for knots in block.knots
    ]
    return all(np.allclose(spacing, spacing[0]) for spacing in spacings)


def _describe_levels(cell_labels: list[str], is_selected: BoolArray) -> str:
    """Return a phrase to follow "rows", which counts the selected levels and names a few."""
    selected = [cell_labels[index] for index in np.flatnonzero(is_selected)]
    if len(selected) == 1:
        return f"with {selected[0]}"
    listed = "; ".join(selected[:_MAX_LISTED_LEVELS])
    if len(selected) > _MAX_LISTED_LEVELS:
        listed += f"; and {len(selected) - _MAX_LISTED_LEVELS:,} more"
    return f"in {len(selected):,} levels ({listed})"
