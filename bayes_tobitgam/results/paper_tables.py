"""A result's protocol for maketables, which formats tables for papers."""

from functools import cached_property
from typing import Any

import pandas as pd

from ..fitting.robust_covariance import CovarianceType
from ..postestimation.coefficients import compute_coefficient_table, compute_scale_table
from .base import ResultBase

_MAKETABLES_COLUMNS = {
    "estimate": "b",
    "se": "se",
    "z": "t",
    "p": "p",
    "lower": "ci95l",
    "upper": "ci95u",
}

_MAKETABLES_COVARIANCE_NAMES = {
    CovarianceType.ROBUST: "robust",
    CovarianceType.CLUSTERED: "cluster",
}


class PaperTableMethods(ResultBase):
    """A result's protocol for maketables, which formats tables for papers."""

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        """The coefficients for maketables. A posterior has no p-values, and so no stars."""
        table = compute_coefficient_table(self._state, 0.95).reindex(
            columns=list(_MAKETABLES_COLUMNS)
        )
        return table.rename(columns=_MAKETABLES_COLUMNS).rename_axis("Coefficient")

    def __maketables_stat__(self, key: str) -> Any:
        """Return a statistic for maketables, or None if `key` is unknown."""
        counts = self.counts
        state = self._state
        getters = {
            "N": lambda: self.nobs,
            "censored": lambda: counts["left"] + counts["right"] + counts["interval"],
            "sigma": lambda: self.sigma,
            "ll": lambda: self.log_likelihood,
            "aic": lambda: self.aic,
            "bic": lambda: self.bic,
            "edf": lambda: self.edf,
            "smooths": lambda: ", ".join(self.kappa) or None,
            "n_clusters": lambda: (
                state.covariance_spec.cluster_count if state.has_clusters else None
            ),
            "se_type": lambda: self.__maketables_vcov_info__["vcov_type"],
        }
        return getters[key]() if key in getters else self._random_effect_statistics.get(key)

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        keys = ["N", "censored", "sigma", *self._random_effect_statistics, "ll"]
        if self.kappa:
            keys.append("smooths")
        return keys

    @property
    def __maketables_stat_labels__(self) -> dict[str, str]:
        return {
            "censored": "Censored",
            "sigma": "Sigma",
            "ll": "Log-likelihood",
            "smooths": "Smooths",
        }

    @property
    def __maketables_depvar__(self) -> str:
        return self._state.model_frame.display_labels.transformed_response_label

    @property
    def __maketables_var_labels__(self) -> dict[str, str]:
        return dict(self._state.model_frame.labels)

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        default = "posterior" if self._state.draws else "model"
        name = _MAKETABLES_COVARIANCE_NAMES.get(self._state.covariance_spec.type, default)
        return {"vcov_type": name, "clustervar": None}

    @cached_property
    def _random_effect_statistics(self) -> dict[str, float]:
        """The random effects' SDs, correlations and group counts, by row label.

        The keys are labels too, since maketables reads labels from a table's first model alone.
        """
        design = self._state.design
        if not design.random_blocks:
            return {}
        estimates = compute_scale_table(self._state, 0.95)["estimate"]
        statistics = {
            f"sd({name})": estimates[name]
            for block in design.random_blocks
            for name in block.scale_names
        }
        statistics |= {name: estimates[name] for name in design.correlation_names}
        for block in design.random_blocks:
            group = block.group_variable
            statistics[f"Groups ({group.expression.label})"] = len(group.levels)
        return statistics
