"""`fit_many` marks the groups that have too few detections to support a trend."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


def build_wells():
    """Return 12 rows for each of two wells, with three and four values above the limit of 1."""
    values = np.ones((2, 12))
    values[:, [2, 5, 9]] = [1.4, 2.5, 1.9]
    values[1, 7] = 1.6
    wells = np.repeat(["three", "four"], 12)
    return pd.DataFrame({"well": wells, "year": np.tile(range(12), 2), "y": values.ravel()})


def test_a_group_with_under_four_detections_is_marked_in_every_table():
    with pytest.warns(tg.TobitGAMWarning, match="support a trend in 1 of 2 groups: 'three'"):
        fits = tg.fit_many("y ~ year", build_wells(), by="well", lower=1, progress=False)
    table = fits.table()
    assert table["status"].to_dict() == {"four": "ok", "three": "too few detections"}
    assert "3, where at least 4 are needed" in table.loc["three", "message"]
    assert "1 too few detections" in fits._repr_html_()
    for stacked in (fits.coefficients(), fits.contrast({"year": 0}, {"year": 11})):
        assert stacked["few_detections"].tolist() == (stacked["well"] == "three").tolist()


def test_frequency_weights_count_and_survey_weights_do_not():
    data = build_wells().assign(count=2)
    options = {"by": "well", "lower": 1, "weights": "count", "progress": False}
    assert (tg.fit_many("y ~ year", data, **options).table()["status"] == "ok").all()
    with pytest.warns(tg.TobitGAMWarning, match="support a trend in 1 of 2"):
        tg.fit_many("y ~ year", data, robust=True, **options)


def test_a_model_with_no_covariate_is_not_marked():
    fits = tg.fit_many("y ~ 1", build_wells(), by="well", lower=1, progress=False)
    assert (fits.table()["status"] == "ok").all()
