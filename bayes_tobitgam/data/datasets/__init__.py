"""Real censored data that come with the package. SOURCES.md has their credits and licenses."""

from importlib.resources import files

import pandas as pd

from ...utils.validation import require_choice

_DATE_COLUMNS = {"ammonium": ["date"], "labour": [], "rainfall": ["date"]}


def load_dataset(name: str) -> pd.DataFrame:
    """Load one of the bundled data sets. Nothing is downloaded.

    ``"ammonium"``
        Ammonium in rain at Olympic National Park, 2009-2011; `nondetect` flags `nh4` (mg/L).
    ``"labour"``
        Mroz's 753 married women in 1975; `hours` worked is censored at zero.
    ``"rainfall"``
        Seattle's daily weather, 2012-2015; `precipitation` (mm) is censored at zero.

    Parameters
    ----------
    name : {"ammonium", "labour", "rainfall"}
        The data set.

    Returns
    -------
    pandas.DataFrame
        A new copy of the data set.

    Examples
    --------
    >>> import bayes_tobitgam as tg
    >>> tg.load_dataset("ammonium").head(2)
         nh4  nondetect  week  day_of_year       date
    0  0.006       True     2            6 2009-01-06
    1  0.006       True     4           20 2009-01-20
    """
    require_choice("name", name, _DATE_COLUMNS)
    with files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, parse_dates=_DATE_COLUMNS[name])
