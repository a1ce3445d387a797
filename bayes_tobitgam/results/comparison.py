"""`compare`, which ranks several results."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..diagnostics import comparison
from ..exceptions import TobitGAMError
from ..utils.resources import limit_blas_threads
from ..utils.validation import format_value, require_boolean
from .classes import Fit, Posterior, Result


def compare(
    results: Mapping[str, Fit | Posterior], *, group: Any = None, refit: bool = False
) -> pd.DataFrame:
    """Rank results for the same rows, best first, with the standard error of each difference.

    Posteriors are scored by PSIS-LOO. If any is a fit or has a sandwich, or if `group` is given,
    all are refitted on the same folds.

    Parameters
    ----------
    results : dict of str to Fit or Posterior
        Two or more, by name.
    group : str or array-like, optional
        A column's name, or a label for each row. Whole groups are held out, so the scores are for
        a new patient or site: one group at a time, or in 20 folds if there are more than 20.
    refit : bool, default False
        Use the scores of ``loo(refit=True)``, which samples again without each row whose Pareto k
        is too high. Scores on folds are already refitted, so it does not change them.

    Returns
    -------
    pandas.DataFrame
        By name: `score`, the summed held-out log-likelihood, and its `se`; `diff`, the gap to the
        best, and `se_diff`, the standard error of that gap; `weight`, the model's share of the
        mixture that predicts best (stacking); `edf`; and the `method` of scoring.

    Raises
    ------
    DataError
        If the results are for different rows.
    FitError
        If a model cannot be refitted on the folds, as when `group` is one of its factors.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> data = tg.load_dataset("labour")
    >>> age = tg.TobitGAM("hours ~ s(age)", data, lower=0).fit()
    >>> both = tg.TobitGAM("hours ~ s(age) + s(exper)", data, lower=0).fit()
    >>> tg.compare({"age": age, "both": both})[["diff", "se_diff"]].round()
          diff  se_diff
    name
    both   0.0      0.0
    age  -94.0     13.0
    """
    is_valid = isinstance(results, Mapping) and all(isinstance(r, Result) for r in results.values())
    if not is_valid or len(results) < 2:
        raise TobitGAMError(
            "compare takes a dict of two or more Fit or Posterior objects, as in "
            f'{{"a": fit, "b": other}}; got {format_value(results)}.'
        )
    refit = require_boolean("refit", refit)
    with limit_blas_threads():
        states = {name: result._state for name, result in results.items()}
        return comparison.compare_models(states, group, refit)
