"""Overlaps between terms: each main effect and interaction must enter the model exactly once."""

from dataclasses import replace

from ..exceptions import FormulaError
from ..formula.algebra import TermProduct
from ..formula.syntax import FormulaNode
from .smooth_calls import validate_linear_term
from .terms.linear import find_main_effects
from .terms.mixed import RandomEffectTerm
from .terms.pooled import PooledSmoothTerm
from .terms.smooth import AnovaComponent, BoundSmooth, SmoothPeriod, SmoothTerm
from .variables import Variable, build_group_node, find_variable_columns, get_variable_expression

# Relative. Periods of 365 and 366 days count as equal, and those of two tides do not.
_PERIOD_TOLERANCE = 0.005


def assign_smooth_components(terms: list[SmoothTerm]) -> tuple[SmoothTerm, ...]:
    """Return the terms, with each shared ANOVA component excluded from all but its owner.

    The owner is the term with the fewest components. A tie goes to the first in the formula.
    """
    owners: dict[object, SmoothTerm] = {}
    assigned_terms = list(terms)
    for index in sorted(range(len(terms)), key=lambda index: len(terms[index].components)):
        term = terms[index]
        excluded: dict[AnovaComponent, str] = {}
        for component in term.components:
            owner = owners.setdefault((term.by, _build_component_key(term, component)), term)
            if owner is not term:
                excluded[component] = owner.label
        # The constant is the empty component, and does not count as a contribution.
        if not any(component for component in term.components if component not in excluded):
            owner_labels = (label for component, label in excluded.items() if component)
            owner_text = " and ".join(dict.fromkeys(owner_labels))
            raise FormulaError(f"{term.label} adds nothing to {owner_text}. Remove it.")
        assigned_terms[index] = replace(term, excluded_components=tuple(excluded.items()))
    return tuple(assigned_terms)


def find_missing_shared_smooths(
    pooled_terms: list[PooledSmoothTerm], smooths: list[SmoothTerm], linear_terms: list[TermProduct]
) -> list[SmoothTerm]:
    """Return a shared smooth for each pooled term whose covariate has no main effect."""
    main_effects = {
        (term.covariates[component[0]], term.periods[component[0]])
        for term in smooths
        for component in term.components
        if len(component) == 1
    }
    main_effects |= {(node, None) for node in find_main_effects(linear_terms)}
    missing_smooths = []
    for pooled_term in pooled_terms:
        smooth = replace(pooled_term.smooth_term, kappas=(None,))
        covariate = smooth.covariates[0]
        period = smooth.periods[0]
        if (covariate, period) in main_effects:
            continue
        if not period and any(node == covariate for node, _ in main_effects):
            raise FormulaError(
                f"The pooled curves in {covariate} have no period, but the shared curve has one. "
                f"Use the same period in both; or for a trend, add {smooth.label}."
            )
        missing_smooths.append(smooth)
    return list(dict.fromkeys(missing_smooths))


def drop_duplicate_pooled_effects(
    pooled_terms: list[PooledSmoothTerm],
    random_terms: list[RandomEffectTerm],
    linear_terms: list[TermProduct],
) -> tuple[PooledSmoothTerm, ...]:
    """Return the pooled terms, without the group intercepts and slopes that other terms have."""
    # Each entry is a grouping and a product. The empty product is the intercept.
    group_effects = {(term.group, slope) for term in random_terms for slope in term.slopes}
    group_effects |= {(term.group, ()) for term in random_terms if term.has_intercept}
    for node in find_main_effects(linear_terms):
        group_effects.add((build_group_node(get_variable_expression(node)), ()))
    reduced_terms = []
    for term in pooled_terms:
        has_intercept = (term.group, ()) not in group_effects
        has_slope = (term.group, term.smooth_term.covariates) not in group_effects
        reduced_terms.append(replace(term, has_intercept=has_intercept, has_slope=has_slope))
        group_effects.add((term.group, ()))
    return tuple(reduced_terms)


def check_duplicate_random_effects(
    random_terms: list[RandomEffectTerm], linear_terms: list[TermProduct]
) -> None:
    """Raise FormulaError if a random effect is repeated, or duplicates a fixed effect."""
    fixed_effects = [get_variable_expression(node) for node in find_main_effects(linear_terms)]
    seen_effects = set()
    for term in random_terms:
        group = term.group.arguments[0]
        if term.has_intercept and group in fixed_effects:
            subject = term.group if term.is_re_call else f"The group in (1 | {group})"
            raise FormulaError(
                f"{subject} is also a linear term, so its random intercepts are not identified. "
                "Keep one."
            )
        products = [validate_linear_term(slope) for slope in term.slopes]
        if term.has_intercept:
            products.insert(0, ())
        for product in products:
            effect = (frozenset(find_variable_columns(term.group)), frozenset(product))
            if effect in seen_effects:
                effect_name = ":".join(map(str, product)) if product else "1"
                raise FormulaError(
                    f"The groups of {group} have the effect {effect_name} twice. Keep one; a "
                    f"slope with no intercept is written (0 + x | {group})."
                )
            seen_effects.add(effect)


def check_by_factor_overlap(
    terms: tuple[SmoothTerm, ...], variables: dict[FormulaNode, Variable]
) -> None:
    """Raise FormulaError if a smooth with a factor as `by` shares a component with another.

    The curves of a factor's levels span the shared curve, so the two would be collinear.
    """
    owners: dict[object, SmoothTerm] = {}
    for term in terms:
        if term.by is not None and variables[term.by].kind != "factor":
            continue
        for component in filter(None, term.components):
            owner = owners.setdefault((term.predictor, _build_component_key(term, component)), term)
            if owner is term:
                continue
            by_term = term if term.by is not None else owner
            shared_term = owner if term.by is not None else term
            remedy = "Remove one"
            if len(by_term.covariates) == 1 and term.predictor.is_mean:
                remedy += "; or add pool=True to it, for departures from a shared curve"
            raise FormulaError(
                f"{by_term.label} gives each level a whole curve, so it duplicates "
                f"{shared_term.label}, and the two would cancel. {remedy}."
            )


def check_near_duplicate_periods(smooths: list[BoundSmooth]) -> None:
    """Raise FormulaError if the mean's smooths write one period in two ways, as 365 and "year".

    The two would count as different cycles, and their curves would be nearly collinear.
    """
    # By covariate: each period in the covariate's units, the period as declared, and its term.
    seen_periods: dict[str, list[tuple[float, SmoothPeriod, str]]] = {}
    for smooth in smooths:
        if not smooth.term.predictor.is_mean:
            continue
        margins = zip(smooth.variables, smooth.periods, smooth.term.periods, strict=True)
        for variable, period, declared in margins:
            if not period:
                continue
            earlier_periods = seen_periods.setdefault(variable.label, [])
            for other_period, other_declared, other_label in earlier_periods:
                is_close = abs(period / other_period - 1) < _PERIOD_TOLERANCE
                if is_close and other_declared != declared:
                    raise FormulaError(
                        f"{other_label} and {smooth.term.label} have nearly the same period, so "
                        "their curves would cancel. Write it the same way in both."
                    )
            earlier_periods.append((period, declared, smooth.term.label))


def validate_pooled_term(
    term: PooledSmoothTerm,
    smooths: tuple[SmoothTerm, ...],
    variables: dict[FormulaNode, Variable],
    row_count: int,
) -> None:
    """Raise FormulaError if a pooled term is not identified, or has no shared curve."""
    group = variables[term.group]
    if len(group.levels) == row_count:
        raise FormulaError(
            f"Every group of {term.label} has one row. Pooling needs a column of groups as by=."
        )
    key = _build_component_key(term.smooth_term, (0,))
    # The `by` variable, or None, of each smooth that has the same main effect.
    by_variables = [
        None if smooth.by is None else variables[smooth.by]
        for smooth in smooths
        if smooth.predictor.is_mean
        and any(_build_component_key(smooth, component) == key for component in smooth.components)
    ]
    if any(by and by.kind == "factor" and by.expression == group.expression for by in by_variables):
        raise FormulaError(
            f"{term.label} duplicates the curves that the levels of {group.expression} already "
            "have, and the two would cancel. Keep one."
        )
    if by_variables and all(by and by.kind != "factor" for by in by_variables):
        raise FormulaError(
            f"{term.label} has no shared curve to depart from. Add {term.smooth_term.label}."
        )


def describe_excluded_components(terms: tuple[SmoothTerm, ...]) -> list[str]:
    """Return a sentence for each main effect or interaction that was assigned to another term."""
    return [
        f"{_describe_component(term, component)} belongs to {owner_label}, and is excluded from "
        f"{term.label}."
        for term in terms
        for component, owner_label in term.excluded_components
        if component
    ]


def _describe_component(term: SmoothTerm, component: AnovaComponent) -> str:
    """Return a phrase such as "The main effect of x"."""
    names = [term.covariates[margin].label for margin in component]
    if len(names) > 1:
        return f"The interaction of {' and '.join(names)}"
    return f"The main effect of {names[0]}"


def _build_component_key(term: SmoothTerm, component: AnovaComponent) -> frozenset[object]:
    """Return the covariates and periods that identify a component across terms."""
    return frozenset((term.covariates[margin], term.periods[margin]) for margin in component)
