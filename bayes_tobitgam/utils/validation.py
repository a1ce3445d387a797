"""Validation of arguments, and formatting of values for error messages."""

from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral
from typing import SupportsInt

import numpy as np

from ..exceptions import TobitGAMError

_MAX_VALUE_LENGTH = 80
_RNG_STREAM_ID = 1958


def format_value(value: object) -> str:
    """Return `value` as a user would type it, truncated if it is long."""
    text = repr(str(value)) if isinstance(value, str) else str(value)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - 3] + "..."


def format_values(values: Collection[object], max_count: int = 8) -> str:
    """Return the first `max_count` values separated by commas, and the number of any others."""
    text = ", ".join(format_value(value) for value in islice(values, max_count))
    if len(values) > max_count:
        text += f" and {len(values) - max_count} more"
    return text


def format_count(count: SupportsInt, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in "1,200 rows"."""
    suffix = "" if int(count) == 1 else "s"
    return f"{int(count):,} {noun}{suffix}"


def require_choice(name: str, value: object, choices: Iterable[str | None]) -> None:
    """Raise `TobitGAMError` unless `value`, the argument called `name`, is one of `choices`."""
    choices = list(choices)
    if not isinstance(value, str | None) or value not in choices:
        raise TobitGAMError(
            f"{name} must be one of {format_values(choices, 20)}; got {format_value(value)}."
        )


def require_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise `TobitGAMError` unless it is an integer within bounds."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise TobitGAMError(f"{name} must be a whole number {bounds}; got {format_value(value)}.")


def create_rng(seed: int) -> np.random.Generator:
    """Return a generator for residuals and replicates, after validating `seed`.

    Its stream differs from that of ``default_rng(seed)``, which may have simulated the user's data.
    """
    return np.random.default_rng([_RNG_STREAM_ID, require_integer("seed", seed, 0)])


def require_boolean(name: str, value: object) -> bool:
    """Return `value`, the argument called `name`, as a bool. Raise if it is of any other type."""
    if not isinstance(value, bool | np.bool_):
        raise TobitGAMError(f"{name}= must be True or False; got {format_value(value)}.")
    return bool(value)
