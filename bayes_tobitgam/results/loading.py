"""`load`, which opens a saved result."""

import os

from .. import serialization
from .classes import Fit, Posterior


def load(path: str | os.PathLike[str]) -> Fit | Posterior:
    """Open a fit or a posterior that `save` wrote.

    Parameters
    ----------
    path : str or path-like
        The file. No code in it is run.

    Returns
    -------
    Fit or Posterior
        Whichever was saved.

    Raises
    ------
    DataError
        If the file is damaged, was not written by `save`, or has a newer format.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> data = tg.load_dataset("labour")
    >>> fit = tg.TobitGAM("hours ~ s(age) + educ", data, lower=0, kappa=4).fit()
    >>> fit.save("hours.nc")
    >>> tg.load("hours.nc").formula
    'hours ~ s(age) + educ'
    """
    spec, arrays = serialization.read_archive(path)
    try:
        state, stats = serialization.deserialize_fit_state(spec, arrays)
    except (KeyError, IndexError, TypeError, ValueError, OSError) as error:
        raise serialization.build_corrupt_file_error(path) from error
    return Fit(state, stats) if state.draws is None else Posterior(state, stats)
