"""`fit_many` on joblib's backends, including one that cannot stream its results."""

import joblib
import pandas as pd
import pytest

import bayes_tobitgam as tg


# Python 3.12 and later warn when a process with threads forks.
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("backend", "n_jobs"), [("multiprocessing", 2), ("multiprocessing", 1), ("sequential", 1)]
)
def test_results_do_not_depend_on_the_backend(backend, n_jobs):
    data = tg.load_dataset("labour")
    options = {"by": "city", "lower": 0, "progress": False}
    expected = tg.fit_many("hours ~ educ", data, **options)
    with joblib.parallel_config(backend=backend):
        actual = tg.fit_many("hours ~ educ", data, n_jobs=n_jobs, **options)
    pd.testing.assert_frame_equal(actual.coefficients(), expected.coefficients())
