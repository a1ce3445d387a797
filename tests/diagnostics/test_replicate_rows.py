"""The remedy for autocorrelation when each visit has replicate rows."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


@pytest.fixture(scope="module", params=["sorted", "shuffled"])
def duplicate_swab_fit(request):
    """Return a fit to 60 patients with 8 visits each, and two swabs that share each error."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(60), 8)
    day = np.tile(np.arange(8), 60) + rng.uniform(0, 0.5, len(patient))
    intercepts, slopes = rng.normal(size=(2, 60))[:, patient]
    viral_load = 5 + intercepts + (0.1 * slopes - 0.5) * day + rng.normal(size=len(patient))
    arm = np.where(patient % 2 == 0, "drug", "placebo")
    visits = pd.DataFrame({"patient": patient, "day": day, "arm": arm, "y": viral_load})
    swabs = visits.loc[visits.index.repeat(2)].reset_index(drop=True)
    swabs["y"] = (swabs["y"] + rng.normal(0, 0.4, len(swabs))).clip(lower=1)
    if request.param == "shuffled":
        swabs = swabs.sample(frac=1, random_state=0)
    return tg.TobitGAM("y ~ arm*day + (1 + day | patient)", swabs, lower=1).fit()


@pytest.mark.parametrize("options", [{}, {"time": "day"}, {"time": "day", "group": "patient"}])
def test_duplicate_swabs_get_ar_by_patient(duplicate_swab_fit, options):
    remedy = duplicate_swab_fit.checks(**options).loc["independence", "remedy"]
    assert "ar(day, by=patient)" in remedy
