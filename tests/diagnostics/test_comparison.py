import arviz_stats
import numpy as np
import pytest
from helpers import AMMONIUM_FORMULA, simulate_data

import bayes_tobitgam as tg


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_chunked_loo_matches_arviz(ammonium_posterior, monkeypatch):
    monkeypatch.setattr("bayes_tobitgam.utils.lazy_matrix.MAX_CHUNK_ELEMENTS", 100_000)
    actual = ammonium_posterior.loo()
    expected = arviz_stats.loo(ammonium_posterior.to_arviz(log_likelihood=True), pointwise=True)
    np.testing.assert_allclose(actual.elpd_i, expected.elpd_i, atol=0.03)
    np.testing.assert_allclose(
        [actual.elpd, actual.se, actual.p], [expected.elpd, expected.se, expected.p], atol=0.1
    )


# Among 30 rows, the most influential has a Pareto k near the limit.
@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.filterwarnings("ignore:Extrapolating")
def test_loo_agrees_with_exact_refits():
    data = simulate_data(30)

    def sample_posterior(rows):
        return tg.TobitGAM("y ~ z", rows, lower=0).fit().sample(2000, progress=False)

    exact = [
        sample_posterior(data.drop(row)).log_predictive(data.loc[[row]])[row] for row in data.index
    ]
    np.testing.assert_allclose(sample_posterior(data).loo().elpd_i, exact, rtol=0.03, atol=0.01)


def test_fits_are_ranked_by_held_out_score_on_common_folds(data):
    fits = {
        terms: tg.TobitGAM(f"y ~ {terms}", data, lower=0).fit()
        for terms in ("s(x)", "z", "s(x) + z")
    }
    table = tg.compare(fits)
    assert list(table.index) == ["s(x) + z", "s(x)", "z"]
    assert table["score"]["s(x)"] == pytest.approx(fits["s(x)"].cv["score"].max())
    best = tg.TobitGAM("y ~ s(x) + z", data, lower=0, kappa=[fits["s(x) + z"].kappa["s(x)"]])
    assert table["score"].iloc[0] == pytest.approx(
        best.fit(folds=fits["s(x)"].folds).cv["score"].max()
    )
    assert (table["diff"].iloc[1:] < -3 * table["se_diff"].iloc[1:]).all()


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_posteriors_are_ranked_by_loo_across_transforms(ammonium_posterior):
    raw = tg.TobitGAM(
        AMMONIUM_FORMULA, tg.load_dataset("ammonium"), censored="nondetect", kappa=5
    ).fit()
    table = tg.compare({"raw": raw.sample(progress=False), "log": ammonium_posterior})
    assert list(table.index) == ["log", "raw"]
    assert table["score"]["log"] == pytest.approx(ammonium_posterior.loo().elpd)


def test_results_for_different_rows_are_rejected(data):
    tables = {"all": data, "fewer": data.iloc[1:], "other": simulate_data(seed=1)}
    fits = {name: tg.TobitGAM("y ~ z", table, lower=0).fit() for name, table in tables.items()}
    for name, message in (("fewer", "200 and 199 rows"), ("other", "different rows")):
        with pytest.raises(tg.DataError, match=message):
            tg.compare({"all": fits["all"], name: fits[name]})
