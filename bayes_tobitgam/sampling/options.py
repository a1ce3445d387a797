"""The options of `sample()`, validated before anything slow is imported or compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..exceptions import TobitGAMError
from ..utils.validation import format_value, format_values, require_integer

# The accepted NUTS options: each one's name in `pm.sample`, and its name in `nutpie.sample`.
NUTPIE_OPTION_NAMES = {
    "tune": "tune",
    "cores": "cores",
    "target_accept": "target_accept",
    "max_treedepth": "maxdepth",
}


@dataclass(frozen=True)
class SamplerOptions:
    """Validated sampler options. The keys of `nuts_options` are among `NUTPIE_OPTION_NAMES`."""

    draws: int
    chains: int
    seed: int
    progress: bool
    nuts_options: dict[str, Any]

    @classmethod
    def from_arguments(
        cls, draws: int, chains: int, seed: int, progress: bool, options: dict[str, Any]
    ) -> "SamplerOptions":
        """Return the validated arguments of `sample()`. `options` may use `pm.sample`'s names."""
        draws = require_integer("draws", draws, 10)
        chains = require_integer("chains", chains, 1)
        nuts_options = _flatten_options(options)
        seed = require_integer("seed", nuts_options.pop("random_seed", seed), 0)
        progress = bool(nuts_options.pop("progressbar", progress))
        if nuts_options.pop("quiet", False):
            progress = False
        if nuts_options.get("nuts_sampler") == "nutpie":
            del nuts_options["nuts_sampler"]
        return cls(draws, chains, seed, progress, _validate_nuts_options(nuts_options))


def _flatten_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are not None, merged with those inside `nuts=`."""
    top_level = {name: value for name, value in options.items() if value is not None}
    nested = top_level.pop("nuts", {})
    if not isinstance(nested, Mapping):
        raise TobitGAMError(
            f'nuts= must be a dict, such as {{"target_accept": 0.9}}; got {format_value(nested)}.'
        )
    duplicates = top_level.keys() & nested.keys()
    if duplicates:
        raise TobitGAMError(
            f"Pass {format_values(sorted(duplicates))} either alone or in nuts=, not both."
        )
    return top_level | dict(nested)


def _validate_nuts_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with its counts as integers, or raise on an invalid name or value."""
    unknown_names = [name for name in options if name not in NUTPIE_OPTION_NAMES]
    if unknown_names:
        raise TobitGAMError(
            f"sample() does not take {format_values(unknown_names)}. It runs nutpie, whose options "
            f"here are {format_values(NUTPIE_OPTION_NAMES)}. For any other option, call pm.sample "
            "on to_pymc()."
        )
    target_accept = options.get("target_accept", 0.8)
    if not isinstance(target_accept, float) or not 0 < target_accept < 1:
        raise TobitGAMError(
            "target_accept must lie between 0 and 1, such as 0.9; "
            f"got {format_value(target_accept)}."
        )
    validated = dict(options)
    for name in ("tune", "cores", "max_treedepth"):
        if name in options:
            validated[name] = require_integer(name, options[name], 1)
    return validated
