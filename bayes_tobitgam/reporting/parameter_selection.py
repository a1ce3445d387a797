"""The selection of parameters to plot, by the names in their tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..postestimation.named_parameters import compute_named_parameters
from ..utils.typing import FloatArray
from ..utils.validation import format_value, format_values


def parse_parameter_names(parameters: object, max_count: int) -> list[str] | None:
    """Return the argument `parameters` as a list of distinct names, or None if it is None."""
    if parameters is None:
        return None
    names: list[Any] = [parameters]
    if isinstance(parameters, Iterable) and not isinstance(parameters, str):
        names = list(parameters)
    if not names or not all(isinstance(name, str) for name in names):
        raise TobitGAMError(
            'parameters= must be a name or a list of names, such as ["Intercept", "sigma"]; got '
            f"{format_value(parameters)}."
        )
    if len(names) > max_count:
        raise TobitGAMError(
            f"parameters= has {len(names):,} names; the limit for this plot is {max_count}. Plot "
            "them in several calls."
        )
    return list(dict.fromkeys(names))


def select_parameter_draws(
    state: FitState, names: list[str] | None
) -> list[tuple[str, FloatArray]]:
    """Return the name and the draws by chain of each parameter in `names`, or else of every one.

    A fixed parameter has no distribution, and is omitted.
    """
    if state.draws is None:
        draws = state.sample_approximation(include_random_effects=False)
    else:
        draws = state.draws.values
    values_by_parameter = compute_named_parameters(state, draws.reshape(-1, draws.shape[-1]).T)
    available = [
        (parameter.name, values.reshape(draws.shape[:2]))
        for parameter, values in values_by_parameter.items()
        if np.ptp(values)
    ]
    if names is None:
        return available
    known_names = [name for name, _ in available]
    for name in names:
        if name not in known_names:
            raise TobitGAMError(
                f"parameters= has {format_value(name)}, which is not an estimated parameter. Use "
                f"{format_values(known_names)}."
            )
    return [entry for name in names for entry in available if entry[0] == name]
