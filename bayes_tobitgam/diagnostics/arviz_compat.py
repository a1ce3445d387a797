"""Compatibility with ArviZ 0 and 1: result types, and the names of sampler statistics."""

from importlib.metadata import version
from typing import Any

# nutpie's name, and that of ArviZ's converter for NumPyro.
_TREEDEPTH_ALIASES = ("maxdepth_reached", "reached_max_tree_depth")


def _is_before_version_1() -> bool:
    """Return whether the installed ArviZ is version 0."""
    return version("arviz").startswith("0.")


def to_inference_data(tree: Any) -> Any:
    """Return `tree` as a DataTree for ArviZ 1, or else InferenceData. arviz_stats takes both."""
    if not _is_before_version_1():
        return tree
    import arviz

    return arviz.InferenceData.from_datatree(tree)


def to_elpd_data(estimate: Any) -> Any:
    """Return the ELPDData `estimate` of arviz_stats in the type that the installed ArviZ takes."""
    if not _is_before_version_1():
        return estimate
    from .elpd_series import ELPDSeries

    return ELPDSeries(estimate)


def add_arviz_stat_names(stats: dict[str, Any]) -> dict[str, Any]:
    """Return `stats` with `reached_max_treedepth`, if the sampler recorded it under any name."""
    for alias in _TREEDEPTH_ALIASES:
        if alias in stats:
            return stats | {"reached_max_treedepth": stats[alias].astype(bool)}
    return stats


def get_tree_depths(stats: dict[str, Any]) -> Any:
    """Return each transition's tree depth, under PyMC's name or nutpie's; None if it is absent."""
    return stats.get("tree_depth", stats.get("depth"))


def compute_uniformity_p_value(pit: Any) -> float:
    """Return the p-value that ArviZ prints on a plot of `pit`.

    Older versions print none, and the Kolmogorov-Smirnov test is then used.
    """
    from arviz_stats.base import array_stats
    from scipy.stats import kstest

    if hasattr(array_stats, "uniformity_test"):
        return float(array_stats.uniformity_test(pit)[0])
    return float(kstest(pit, "uniform").pvalue)
