import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayes_tobitgam as tg

pytestmark = pytest.mark.filterwarnings("ignore:Extrapolating")


def test_the_estimator_matches_the_model_and_scores_by_censored_likelihood(data):
    x = data[["x", "z", "site"]]
    estimator = clone(tg.TobitGAMRegressor(lower=0, kappa=5)).fit(x, data["y"])
    fit = tg.TobitGAM("y ~ s(x) + s(z) + site", data, lower=0, kappa=5).fit()
    np.testing.assert_allclose(estimator.predict(x), fit.predict()["estimate"])
    assert estimator.score(x, data["y"]) == pytest.approx(fit.log_predictive(data).mean())
    with pytest.raises(NotFittedError):
        clone(estimator).predict(x)


def test_a_grid_search_over_a_pipeline_selects_the_nonlinear_model(data):
    pipeline = make_pipeline(StandardScaler(), tg.TobitGAMRegressor(lower=0, prior="smooth"))
    search = GridSearchCV(pipeline, {"tobitgamregressor__kappa": [2, 5]}, error_score="raise")
    search.fit(data[["x", "z"]].to_numpy(), data["y"].to_numpy())
    assert search.best_params_ == {"tobitgamregressor__kappa": 5}


def test_all_response_formats_give_the_same_fit(data):
    x = data[["x"]].rename(columns={"x": "y"})
    text = data["y"].astype(str).replace("0.0", "<0")
    bounds = np.column_stack([data["y"].replace(0, -np.inf), data["y"]])
    expected = tg.TobitGAMRegressor(lower="limit").fit(x.assign(limit=0), data["y"]).predict(x)
    for y in (text, bounds):
        np.testing.assert_allclose(tg.TobitGAMRegressor().fit(x, y).predict(x), expected)


def test_the_estimator_is_not_treated_as_a_transformer(data):
    x = data[["x", "z"]]
    y = np.exp(data["y"])
    estimator = tg.TobitGAMRegressor(lower=1, transform="log10", kappa=4)
    pipeline = clone(make_pipeline(StandardScaler(), estimator).set_output(transform="pandas"))
    assert not hasattr(pipeline, "transform")
    assert "transform='log10'" in repr(pipeline[-1])
    pipeline.set_params(tobitgamregressor__transform="log").fit(x, y)
    assert list(pipeline[-1].feature_names_in_) == ["x", "z"]
    fit = tg.TobitGAM("y ~ s(x) + s(z)", x.assign(y=y), lower=1, transform="log", kappa=4).fit()
    np.testing.assert_allclose(pipeline.predict(x), fit.predict()["estimate"], rtol=1e-5)
    assert pipeline[-1].fit_.sigma == pytest.approx(fit.sigma)


def test_a_refit_on_an_array_clears_the_feature_names(data):
    x = data[["x", "z"]]
    estimator = tg.TobitGAMRegressor(lower=0, kappa=4).fit(x, data["y"])
    expected = estimator.predict(x)
    assert not hasattr(estimator.fit(x.to_numpy(), data["y"]), "feature_names_in_")
    np.testing.assert_allclose(estimator.predict(x), expected)


def test_integer_sample_weights_are_frequency_weights(data):
    x = data[["x", "z"]]
    counts = np.arange(len(data)) % 3
    repeated = data.loc[data.index.repeat(counts)]
    estimator = tg.TobitGAMRegressor("x + z", lower=0)
    expected = clone(estimator).fit(repeated[["x", "z"]], repeated["y"]).fit_.coefficients()
    estimator.fit(x, data["y"], sample_weight=counts)
    columns = ["estimate", "se"]  # Only repeated rows can take an auxiliary ar() term.
    np.testing.assert_allclose(estimator.fit_.coefficients()[columns], expected[columns], rtol=1e-6)
    assert np.isfinite(estimator.score(x, data["y"], sample_weight=counts))
    with pytest.raises(tg.DataError, match="not both"):
        estimator.set_params(weights="x").fit(x, data["y"], sample_weight=counts)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_non_integer_sample_weights_are_survey_weights(data, scale):
    x = data[["z"]]
    weights = np.random.default_rng(0).uniform(0.5, 3, len(data))
    model = tg.TobitGAM("y ~ z", data.assign(w=weights), lower=0, weights="w")
    estimator = tg.TobitGAMRegressor("z", lower=0).fit(x, data["y"], sample_weight=scale * weights)
    expected = model.fit(robust=True).coefficients()
    np.testing.assert_allclose(estimator.fit_.coefficients(), expected, rtol=1e-6, atol=1e-9)


def test_column_options_are_case_insensitive_and_accept_a_dict(data):
    weights = np.random.default_rng(0).uniform(0.5, 3, len(data))
    x = data[["z"]].assign(limit=np.where(data["y"] > 0, -weights, 0), weight=weights)
    expected = tg.TobitGAMRegressor(lower="limit", weights="weight").fit(x, data["y"])
    for table in (x.rename(columns={"limit": "LIMIT", "weight": "WEIGHT"}), x.to_dict("list")):
        estimator = clone(expected).fit(table, data["y"])
        assert estimator.score(table, data["y"]) == expected.score(x, data["y"])


def test_a_scalar_sample_weight_is_rejected(data):
    with pytest.raises(tg.DataError, match="a value for each row"):
        tg.TobitGAMRegressor(lower=0).fit(data[["z"]], data["y"], sample_weight=2.0)


EXPECTED_FAILED_CHECKS = {
    "check_complex_data": "The input is rejected, with a different message.",
    "check_fit2d_1sample": "The input is rejected, with a different message.",
    "check_estimators_empty_data_messages": "With no columns, the model is an intercept alone.",
    "check_supervised_y_2d": "y may have one or two columns, so one emits no warning.",
    "check_regressors_no_decision_function": "Its y is a column of X, so sigma would be zero.",
    "check_sample_weights_shape": "Its y is a function of X, so sigma would be zero.",
    "check_sample_weights_not_overwritten": "Its y is a function of X, so sigma would be zero.",
    "check_sample_weight_equivalence_on_dense_data": "It has more columns than rows.",
}


@pytest.mark.filterwarnings("ignore::bayes_tobitgam.TobitGAMWarning")
def test_scikit_learn_estimator_checks_pass():
    estimator = tg.TobitGAMRegressor(lower=-np.inf, prior="smooth", kappa=4)
    results = check_estimator(
        estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_skip=None
    )
    passed = [result["check_name"] for result in results if result["status"] == "passed"]
    assert not EXPECTED_FAILED_CHECKS.keys() & passed
    assert len(passed) > 40
