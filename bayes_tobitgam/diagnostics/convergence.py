"""Convergence diagnostics for NUTS, computed with ArviZ."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..fitting.state import FitState
from ..model.layout import LOG_SIGMA_INDEX
from ..utils.html_view import render_html_view
from ..utils.typing import FloatArray
from ..utils.validation import format_count
from .arviz_compat import add_arviz_stat_names
from .remedies import RemedyAdvisor
from .reported_draws import compute_reported_draws, list_parameter_names

MAX_R_HAT = 1.01
MIN_ESS = 400
MIN_BFMI = 0.3
MAX_SATURATED_FRACTION = 0.05  # Of a chain's transitions. PyMC warns at the same fraction.
# Among more than this many parameters, one exceeds 1.01 by chance even when the chains have mixed.
# With four mixed chains, R-hat - 1 is about 4 / ESS times a chi-squared(7) / 7. At an ESS of 1,000
# it exceeds 0.01 for up to one parameter in a hundred.
_LARGE_PARAMETER_COUNT = 100
_MAX_R_HAT_OF_LARGE_MODEL = 1.02


def get_r_hat_limit(parameter_count: int) -> float:
    """Return the largest acceptable R-hat among `parameter_count` parameters."""
    return _MAX_R_HAT_OF_LARGE_MODEL if parameter_count > _LARGE_PARAMETER_COUNT else MAX_R_HAT


@dataclass(frozen=True)
class _SamplerRemedies:
    """The remedy to suggest for each kind of sampler failure, should it occur."""

    divergences: str
    poor_mixing: str
    low_bfmi: str


@dataclass(frozen=True, repr=False)
class Diagnostics:
    """Whether a posterior's draws can be trusted. `Posterior.diagnostics` returns one.

    Attributes
    ----------
    table : pandas.DataFrame
        Each parameter's `r_hat`, `ess_bulk` and `ess_tail`.
    divergences : int
        The number of divergent transitions, over all chains.
    bfmi : numpy.ndarray
        Each chain's Bayesian fraction of missing information.
    treedepth_saturation : numpy.ndarray
        The fraction of each chain's transitions that stopped at `max_treedepth`; NaN if the
        sampler did not record it.
    traces : dict of str to numpy.ndarray
        The draws of sigma and of the parameter that is slowest to mix, by chain and draw.
    """

    table: pd.DataFrame
    divergences: int
    bfmi: FloatArray
    treedepth_saturation: FloatArray
    traces: dict[str, FloatArray] = field(compare=False)
    _remedies: _SamplerRemedies

    @property
    def r_hat(self) -> float:
        """The largest R-hat of any parameter."""
        return float(self._r_hat_by_parameter.max())

    @property
    def ess(self) -> float:
        """The smallest effective sample size of any parameter, in the bulk or the tails."""
        return float(self._ess_by_parameter.min())

    @property
    def ok(self) -> bool:
        """Whether no transition diverged, and R-hat, ESS, BFMI and tree depth are within limits."""
        return not self._failures

    @property
    def verdict(self) -> str:
        """A description of each failure, or a statement that the chains have converged."""
        return " ".join(message for message, _ in self._failures) or "The chains have converged."

    @property
    def remedy(self) -> str:
        """The remedy for each failure; empty if there is no failure."""
        return " ".join(dict.fromkeys(remedy for _, remedy in self._failures))

    @property
    def problems(self) -> list[str]:
        """Each failure, followed by its remedy. Failures with the same remedy are joined."""
        messages_by_remedy: dict[str, list[str]] = {}
        for message, remedy in self._failures:
            messages_by_remedy.setdefault(remedy, []).append(message)
        return [" ".join([*messages, remedy]) for remedy, messages in messages_by_remedy.items()]

    @property
    def facts(self) -> dict[str, str]:
        """The statistics behind the verdict, as text by name."""
        facts = {
            "Largest R-hat": f"{self.r_hat:.3f} (at most {self._r_hat_limit} is good)",
            "Smallest ESS": f"{self.ess:,.0f} (at least {MIN_ESS} is good)",
            "Divergences": f"{self.divergences:,}",
            "Smallest BFMI": f"{self.bfmi.min():.2f} (at least {MIN_BFMI} is good)",
        }
        saturation = self.treedepth_saturation.max()
        if saturation > 0:
            facts["Tree depth"] = (
                f"{saturation:.1%} of a chain at max_treedepth "
                f"(at most {MAX_SATURATED_FRACTION:.0%} is good)"
            )
        return facts

    def __repr__(self) -> str:
        """Return the verdict or the problems, followed by the statistics."""
        lines = [f"{name:<14} {value}" for name, value in self.facts.items()]
        return "\n".join([*(self.problems or [self.verdict]), *lines])

    def _repr_html_(self) -> str:
        """Return the verdict, the statistics and any remedy as HTML, for a notebook."""
        title = "The chains have converged" if self.ok else "The chains have not converged"
        failures = {} if self.ok else {"Problems": self.verdict, "Remedy": self.remedy}
        footer = "Each parameter is in .table. The posterior's plot_diagnostics() draws the chains."
        return render_html_view(title, failures | self.facts, footer=footer)

    @property
    def _r_hat_by_parameter(self) -> pd.Series:
        """Each parameter's R-hat, which is infinite if it is undefined."""
        return self.table["r_hat"].fillna(np.inf)

    @property
    def _ess_by_parameter(self) -> pd.Series:
        """The smaller of each parameter's bulk and tail ESS, which is zero if it is undefined."""
        return self.table[["ess_bulk", "ess_tail"]].fillna(0).min(axis=1)

    @property
    def _r_hat_limit(self) -> float:
        """The largest acceptable R-hat."""
        return get_r_hat_limit(len(self.table))

    @property
    def _failures(self) -> list[tuple[str, str]]:
        """Each failure's message and remedy."""
        failures = []
        if self.divergences:
            transitions = format_count(self.divergences, "transition")
            message = f"{transitions} diverged, so the draws may be biased."
            failures.append((message, self._remedies.divergences))
        if self.r_hat > self._r_hat_limit:
            name = self._r_hat_by_parameter.idxmax()
            message = f"R-hat is {self.r_hat:.3f} for {name}, so the chains have not mixed."
            failures.append((message, self._remedies.poor_mixing))
        if self.ess < MIN_ESS:
            message = (
                f"The effective sample size (ESS) is {self.ess:.0f} for "
                f"{self._ess_by_parameter.idxmin()}, below {MIN_ESS}, so intervals are imprecise."
            )
            failures.append((message, self._remedies.poor_mixing))
        if self.bfmi.min() < MIN_BFMI:
            message = f"BFMI is {self.bfmi.min():.2f}, so the chains may have missed the tails."
            failures.append((message, self._remedies.low_bfmi))
        saturation = self.treedepth_saturation.max()
        if saturation > MAX_SATURATED_FRACTION:
            message = (
                f"{saturation:.0%} of a chain's transitions stopped at the maximum tree depth, so "
                "the chains explore slowly."
            )
            remedy = "Sample again with a larger max_treedepth (the default is 10)."
            failures.append((message, remedy))
        return failures


def compute_sampler_diagnostics(
    state: FitState, draws: FloatArray, stats: dict[str, Any]
) -> Diagnostics:
    """Return the diagnostics of `draws` (by chain, draw and parameter) and their `stats`."""
    from arviz_stats.base import array_stats  # ArviZ takes seconds to import.

    values = np.ascontiguousarray(compute_reported_draws(state, draws).transpose(2, 0, 1))
    names = list_parameter_names(state)
    chains = values
    if values.shape[1] == 1:  # R-hat needs two chains, so a single one is split in half.
        half_length = values.shape[-1] // 2
        chains = values[..., : 2 * half_length].reshape(-1, 2, half_length)
    with np.errstate(divide="ignore", invalid="ignore"):  # A constant chain gives NaN, and fails.
        r_hat = array_stats.rhat(chains)
    ess_bulk = array_stats.ess(values, method="bulk")
    ess_tail = array_stats.ess(values, method="tail", prob=(0.05, 0.95))
    table = pd.DataFrame({"r_hat": r_hat, "ess_bulk": ess_bulk, "ess_tail": ess_tail}, index=names)
    slowest_index = int(np.nan_to_num(ess_bulk).argmin())
    traces = {
        "sigma": values[LOG_SIGMA_INDEX].copy(),
        f"{names[slowest_index]} (slowest to mix)": values[slowest_index].copy(),
    }
    bfmi = np.atleast_1d(array_stats.bfmi(stats["energy"]) if "energy" in stats else np.nan)
    advisor = RemedyAdvisor(state)
    remedies = _SamplerRemedies(
        divergences=advisor.suggest_for_divergences(),
        poor_mixing=advisor.suggest_for_poor_mixing(draws.shape[1]),
        low_bfmi=advisor.suggest_for_low_bfmi(),
    )
    divergences = int(np.sum(stats.get("diverging", 0)))
    is_saturated = add_arviz_stat_names(stats).get("reached_max_treedepth")
    saturation = np.full(len(draws), np.nan) if is_saturated is None else is_saturated.mean(axis=1)
    return Diagnostics(table, divergences, bfmi, saturation, traces, remedies)
