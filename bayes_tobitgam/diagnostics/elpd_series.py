"""A LOO estimate that both ArviZ 0 and arviz_stats accept, though each requires its own type."""

from copy import deepcopy
from typing import Any

import arviz
from arviz_stats.utils import ELPDData


class ELPDSeries(arviz.ELPDData, ELPDData):
    """ArviZ 0's Series, with the attributes that the estimate has under ArviZ 1."""

    def __init__(self, estimate: ELPDData) -> None:
        # ArviZ 0 prints the first three by position.
        members = {"elpd_loo": estimate.elpd, "se": estimate.se, "p_loo": estimate.p}
        if estimate.elpd_i is not None:
            members["loo_i"] = estimate.elpd_i.rename("loo_i")
        members |= {name: value for name, value in vars(estimate).items() if value is not None}
        super().__init__(data=list(members.values()), index=list(members))
        self.__dict__.update(vars(estimate), _estimate=estimate)

    def copy(self, deep: bool = True) -> "ELPDSeries":
        """Return a copy of this type, where pandas would drop the estimate's attributes."""
        return ELPDSeries(deepcopy(self._estimate) if deep else self._estimate)

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the constructor and its argument, for pickle."""
        return ELPDSeries, (self._estimate,)
