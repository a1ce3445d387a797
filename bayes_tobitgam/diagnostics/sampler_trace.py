"""A posterior's draws and sampler statistics, and the choice of parameters for diagnostic plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..exceptions import TobitGAMError
from ..fitting.state import FitState
from ..utils.typing import BoolArray, FloatArray
from ..utils.validation import format_value, format_values
from .convergence import Diagnostics
from .reported_draws import compute_reported_draws, list_summary_indices

_MIN_PLOTTED_COEFFICIENTS = 2


@dataclass(frozen=True)
class SamplerTrace:
    """The posterior in `state`, with its sampler's `stats` and their `diagnostics`."""

    state: FitState
    stats: dict[str, Any]
    diagnostics: Diagnostics

    @property
    def is_divergent(self) -> BoolArray | None:
        """Whether each transition diverged, by chain and draw; None if none did."""
        return self.stats["diverging"].astype(bool) if self.diagnostics.divergences else None

    def select_by_name(self, names: Sequence[str]) -> dict[str, FloatArray]:
        """Return the draws of rows of the diagnostics' table. A scale needs no "tau[...]"."""
        indices = []
        for name in names:
            matches = np.flatnonzero(self._names.isin([name, f"tau[{name}]"]))
            if not len(matches):
                known_names = self._names[list_summary_indices(self.state)]
                raise TobitGAMError(
                    f"parameters= has the unknown name {format_value(name)}. Use "
                    f"{format_values(known_names)}, or another row of diagnostics().table."
                )
            indices += matches.tolist()
        return self._select(indices)

    def select_slowest(self, count: int) -> dict[str, FloatArray]:
        """Return the draws of `count` parameters, beginning with the worst R-hat and the worst ESS.

        Linear coefficients follow, and then the other parameters of the summary, by increasing ESS.
        """
        table = self.diagnostics.table
        ess = table[["ess_bulk", "ess_tail"]].fillna(0).min(axis=1).to_numpy()
        worst = [int(table["r_hat"].fillna(np.inf).argmax()), int(ess.argmin())]
        coefficients = sorted(self.state.design.linear_indices.tolist(), key=ess.__getitem__)
        others = sorted(list_summary_indices(self.state), key=ess.__getitem__)
        indices = dict.fromkeys(worst + coefficients[:_MIN_PLOTTED_COEFFICIENTS] + others)
        return self._select(list(indices)[:count])

    def select_near_divergences(self, count: int) -> dict[str, FloatArray]:
        """Return the draws of the `count` parameters in whose ranks divergences are most displaced.

        A scale is returned as its logarithm, which shows the neck of a funnel.
        """
        indices = np.array(list_summary_indices(self.state))
        draws = self._reported_draws[..., indices].reshape(-1, len(indices))
        ranks = (draws.argsort(axis=0).argsort(axis=0) + 0.5) / len(draws)
        displacements = np.abs(ranks[np.ravel(self.stats["diverging"]) > 0].mean(axis=0) - 0.5)
        layout = self.state.design.layout
        scale_indices = {*range(layout.variances.start, layout.variances.stop), layout.size - 1}
        selected = {}
        for index in indices[np.argsort(-displacements)[:count]]:
            if index in scale_indices:
                selected[f"log10 {self._names[index]}"] = np.log10(self._reported_draws[..., index])
            else:
                selected[self._names[index]] = self._reported_draws[..., index]
        return selected

    @property
    def _names(self) -> Any:
        """The pandas Index of every parameter's name."""
        return self.diagnostics.table.index

    @cached_property
    def _reported_draws(self) -> FloatArray:
        """The draws in their reported units, by chain, draw and parameter."""
        assert self.state.draws is not None
        return compute_reported_draws(self.state, self.state.draws.values)

    def _select(self, indices: Sequence[int]) -> dict[str, FloatArray]:
        """Return the draws of the parameters at `indices`, by name."""
        return {self._names[index]: self._reported_draws[..., index] for index in indices}
