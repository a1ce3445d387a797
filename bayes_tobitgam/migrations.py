"""Migrations that upgrade a saved result from each file format to the next.

Each migration edits the file's JSON `spec` and named `arrays` in place. Every string key in this
module belongs to a released format, and must not change.
"""

import ast
import re
from typing import Any

import numpy as np

from .design.model_formula import parse_formula
from .model.covariance import compute_lkj_shapes


def migrate_format_1_to_2(spec: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Add date orders, local times, weights, ar() and the sparse covariance factor, in place."""
    for variable in spec["variables"]:
        # Format 1 read only ISO dates, and had no local times: its cycles are in UTC.
        variable |= {"order": None, "clock": False}
    spec["response"]["full_limits"] = []
    # It had no ar(), and estimated random intercepts at the joint mode, each with one variance.
    spec |= {"weights": None, "joint_mode": True}
    arrays["prior_log_range"] = np.array(0.0)
    variances = arrays.pop("independent")
    intercept_indices = np.flatnonzero(variances)
    if intercept_indices.size:
        arrays["separate"] = np.sqrt(variances[intercept_indices])
        arrays["separate_at"] = np.array([intercept_indices, intercept_indices])
    precision_factor = arrays["prior_weights"]
    if spec["errors"] == {"name": "student_t", "df": None} and not len(precision_factor):
        # Under flat priors it omitted the prior of df, which is the last unpenalized coefficient.
        column_count = precision_factor.shape[1]
        arrays["prior_weights"] = np.eye(1, column_count, column_count - 1) / 1.2
        arrays["prior_targets"] = np.zeros(1)


def migrate_format_2_to_3(spec: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Add labels, extended models, rounding, truncation and the hurdle, in place."""
    spec |= {"labels": {}, "extended": False, "hurdle": None}
    spec["response"] |= {"resolution": None, "is_truncated": False, "has_hurdle": False}
    spec["response"]["limit_steps"] = []


def migrate_format_3_to_4(spec: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Add random effects, units, prior families, named predictors and the time, in place."""
    spec["random_effects"] = _describe_random_effects(spec, arrays)
    spec["response"] |= {"conversion": None, "detected_units": {}, "dilution": None}
    spec["prior_fallback"] = None
    spec["time"] = None
    spec["model_averaging"] = True
    _add_prior_families(spec, arrays)
    _group_by_predictor(spec, arrays)
    for name in [name for name in arrays if name.startswith("stat_")]:
        arrays[f"sample_stats/{name.removeprefix('stat_')}"] = arrays.pop(name)
    # Format 3 recorded these two only in the text that the report shows.
    settings = spec["settings"]
    is_flat = spec["block_priors"]["sigma"]["family"] == "Flat"
    spec["user_priors"] = None if is_flat else _parse_user_priors(settings.get("Model", ""))
    match = re.search(r"target_accept\W+(?:np\.float\d+\()?([\d.]+)", settings.get("Sampler", ""))
    spec["target_accept"] = float(match[1]) if match else None


# The migration at index i upgrades format i + 1.
MIGRATIONS = (migrate_format_1_to_2, migrate_format_2_to_3, migrate_format_3_to_4)


def _group_by_predictor(spec: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Store each predictor's terms and column scaling under the predictor's name."""
    spec["predictors"] = {"sigma": spec.pop("sigma"), "hurdle": spec.pop("hurdle")}
    for prefix, name in {"linear": "mean", "spread": "sigma", "gate": "hurdle"}.items():
        for key in ("centre", "scale"):
            if f"{prefix}_{key}" in arrays:
                arrays[f"{name}_columns_{key}"] = arrays.pop(f"{prefix}_{key}")


def _add_prior_families(spec: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Store each prior by family and parameters. In format 3, the families were fixed."""
    lkj_shapes = compute_lkj_shapes(map(len, spec["random_effects"]))
    sigma_scale = float(arrays.pop("prior_sigma_scale"))
    sigma = {"family": "HalfNormal", "sigma": sigma_scale}
    # It stored a half-normal as a half-Student-t with 1e9 degrees of freedom.
    tau = [
        {"family": "HalfNormal", "sigma": scale}
        if df > 1e6
        else {"family": "HalfStudentT", "nu": df, "sigma": scale}
        for scale, df in zip(arrays.pop("prior_tau_scale"), arrays.pop("prior_tau_df"), strict=True)
    ]
    spec["block_priors"] = {
        "sigma": {"family": "Flat"} if np.isinf(sigma_scale) else sigma,
        "tau": tau,
        "correlation": {"family": "Beta", "alpha": lkj_shapes, "beta": lkj_shapes},
        "share": {"family": "Beta", "alpha": 0.5, "beta": 1.0},
        "range": {"family": "Normal", "mu": float(arrays.pop("prior_log_range")), "sigma": 1.2},
    }


def _parse_user_priors(model_arguments: str) -> dict[str, Any]:
    """Return the arguments of Priors(...) in the text of a model's arguments, which is not run."""
    if not model_arguments.startswith("prior=Priors("):
        return {}
    call: Any = ast.parse(f"TobitGAM({model_arguments})", mode="eval").body
    keywords = call.keywords[0].value.keywords
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
    return arguments | {"coefficients": {"by_name": arguments.get("coefficients", {})}}


def _describe_random_effects(spec: dict[str, Any], arrays: dict[str, Any]) -> list[list[Any]]:
    """Return the sets of correlated effects that format 3 implied by its formula.

    It centered no column, and omitted each factor's base level unless that factor was a main
    effect and the first in brackets without an intercept.
    """
    variables = spec["variables"]
    indices = {variable["expression"]: index for index, variable in enumerate(variables)}
    effect_sets = []
    for term in parse_formula(spec["formula"]).random_terms:
        intercept: dict[str, Any] = {"group": indices[str(term.group)], "is_call": term.is_re_call}
        intercept |= {"slope": None, "column": 0, "origins": [], "centering": []}
        effects = [intercept] if term.has_intercept else []
        for product in term.slopes:
            first_level = int(bool(effects) or len(product) > 1)
            product_indices = [indices[str(node)] for node in product]
            coding = []
            origins = []
            column_count = 1
            for index in product_indices:
                if variables[index]["kind"] == "factor":
                    coding.append([index, first_level])
                    column_count *= len(variables[index]["levels"]) - first_level
                elif variables[index]["kind"] == "time":
                    dates = arrays[f"variable{index}"]
                    origins.append([index, (dates.min() + dates.max()) / 2])
            slope = {"variables": product_indices, "codings": [coding]}
            for column in range(column_count):
                effects.append(intercept | {"slope": slope, "column": column, "origins": origins})
        effect_sets += [effects] if term.is_correlated else [[effect] for effect in effects]
    return effect_sets
