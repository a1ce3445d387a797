import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


@pytest.fixture(scope="module")
def study():
    return tg.study.run(30, n=160, censoring=0.15)


def test_the_data_follow_the_papers_model():
    data = tg.study.simulate(20_000, 0.3, seed=1)
    assert (data["y"] == data["limit"]).mean() == pytest.approx(0.3, abs=1e-3)
    fit = tg.TobitGAM("y ~ x1 + I((x2 - 0.5)**2)", data, lower="limit").fit()
    np.testing.assert_allclose(fit.coefficients()["estimate"], [-0.5 - 1 / 12, 1, 1], atol=0.06)
    assert fit.sigma == pytest.approx(0.2, rel=0.02)


def test_the_table_agrees_with_the_paper_and_with_theory(study):
    table = study.table.droplevel(["n", "censoring"])
    paper = table.loc["kappa = 5"]
    assert paper["published"].tolist() == [13.3, 10.8]
    assert ((paper["imse"] - paper["published"]).abs() < 3 * paper["imse_se"]).all()
    # A linear fit explains none of the parabola, so its variance over the grid bounds the IMSE.
    minimum_imse = 1e4 * np.var((np.linspace(0, 1, 50) - 0.5) ** 2)
    assert minimum_imse < table.loc[("linear Tobit", "m2"), "imse"] < 1.15 * minimum_imse
    totals = study.totals["imse"]
    assert totals["smoothing prior"] < totals["kappa = 5"]
    assert totals["NP (reconstruction)"] < totals["linear Tobit"]
    assert table.loc["smoothing prior", "coverage"].mean() > 0.9


def test_results_do_not_depend_on_n_jobs(study):
    parallel = tg.study.run(3, n=160, censoring=0.15, n_jobs=2).replicates
    serial = study.replicates.query("replicate < 3").reset_index(drop=True)
    pd.testing.assert_frame_equal(parallel, serial)


def test_the_figure_has_a_panel_per_method(study):
    axes = study.plot("m2", n=160, censoring=0.15).axes
    assert [axis.get_title() for axis in axes] == list(study.totals.index)
    with pytest.raises(tg.TobitGAMError, match="no design with n=80"):
        study.plot()
