"""The wording and rounding of a finding's estimates."""

from decimal import Decimal

import numpy as np
import pandas as pd

from .captions import format_display_value
from .effect_curves import EffectContrast

_SIGNIFICANT_DIGITS = 3
_MAX_SIGNIFICANT_DIGITS = 12
_MAX_RATIO_WITH_PERCENT = 2.0
_MAX_LISTED_LEVELS = 12


def describe_change(contrast: EffectContrast, labels: list[str], statistic_name: str) -> str:
    """Return a sentence for a change between two of the values that `labels` names."""
    verb = "rises" if contrast.after > contrast.before else "falls"
    endpoints = f"From {labels[contrast.first_index]} to {labels[contrast.second_index]}"
    if contrast.is_beyond_limits:
        return (
            f"{endpoints}, the {statistic_name} {verb}, by an amount that cannot be estimated: "
            "one end is fitted far beyond every censoring limit."
        )
    before, after = _format_values(contrast)
    return (
        f"{endpoints}, the {statistic_name} {verb} "
        f"from {before} to {after}: {_format_change(contrast)}."
    )


def describe_levels(contrasts: list[EffectContrast], labels: list[str], statistic_name: str) -> str:
    """Return a sentence for each level that clearly differs from the base, and name the others."""
    clear = [contrast for contrast in contrasts if contrast.is_significant]
    unclear = [contrast for contrast in contrasts if not contrast.is_significant]
    if len(clear) > _MAX_LISTED_LEVELS:
        clear.sort(key=lambda contrast: (contrast.is_beyond_limits, -contrast.magnitude))
    sentences = [
        describe_change(contrast, labels, statistic_name) for contrast in clear[:_MAX_LISTED_LEVELS]
    ]
    for unlisted, relation in (
        (clear[_MAX_LISTED_LEVELS:], "Other clear differences"),
        (unclear, "No clear difference"),
    ):
        if unlisted:
            names = [labels[contrast.second_index] for contrast in unlisted]
            sentences.append(f"{relation} from {labels[0]}: {join_names(names)}.")
    return " ".join(sentences)


def format_number(value: float, digit_count: int = _SIGNIFICANT_DIGITS) -> str:
    """Return `value` to `digit_count` significant digits, with a typographic minus sign."""
    text = f"{value:.{digit_count}g}"
    if 1e-7 <= abs(value) < 1e12:
        text = f"{Decimal(text):,f}"
    return text.replace("-", "−", 1) if value < 0 else text


def format_value_labels(values: pd.Index) -> list[str]:
    """Return labels that resolve a hundredth of the range, so calendar years keep all digits."""
    if values.dtype.kind != "f":
        return list(map(format_display_value, values))
    value_range = np.ptp(values) or 1.0
    # A value that is zero but for floating-point error prints as zero.
    values = values.where(np.abs(values) > 1e-12 * value_range, 0.0)
    texts = [format_number(x, _count_digits(x, value_range, _SIGNIFICANT_DIGITS)) for x in values]
    return [text.replace(",", "") for text in texts]


def join_names(names: list[str]) -> str:
    """Return the first few names, with a count of the others."""
    text = ", ".join(names[:_MAX_LISTED_LEVELS])
    if len(names) > _MAX_LISTED_LEVELS:
        return f"{text} and {len(names) - _MAX_LISTED_LEVELS:,} more"
    return text


def _count_digits(value: float, difference: float, resolved_digit_count: int) -> int:
    """Return how many significant digits of `value` resolve that many digits of `difference`."""
    with np.errstate(divide="ignore"):
        extra_count = np.floor(np.log10(abs(value))) - np.floor(np.log10(abs(difference)))
    digit_count = resolved_digit_count + extra_count
    return int(np.clip(digit_count, _SIGNIFICANT_DIGITS, _MAX_SIGNIFICANT_DIGITS))


def _format_values(contrast: EffectContrast) -> list[str]:
    """Return both values, with enough digits to recompute the change."""
    difference = contrast.after - contrast.before
    return [
        format_number(value, _count_digits(value, difference, _SIGNIFICANT_DIGITS))
        for value in (contrast.before, contrast.after)
    ]


def _format_change(contrast: EffectContrast) -> str:
    """Return the difference or ratio with its interval, and a percent for a moderate ratio."""
    figures = (contrast.estimate, contrast.lower, contrast.upper)
    if not contrast.is_ratio:
        estimate, lower, upper = map(_format_signed, figures)
        return f"a difference of {estimate} ({lower} to {upper})"
    # A ratio near 1 needs more digits, or its interval would appear to include 1.
    estimate, lower, upper = (format_number(x, _count_digits(x, x - 1, 2)) for x in figures)
    text = f"a ratio of {estimate} ({lower} to {upper})"
    percent = _format_signed(100 * (contrast.estimate - 1))
    if contrast.estimate < _MAX_RATIO_WITH_PERCENT and percent != "−100":
        return f"{text}, or {percent}%"
    return text


def _format_signed(value: float) -> str:
    """Return `value` with an explicit sign."""
    return f"+{format_number(value)}" if value > 0 else format_number(value)
