"""Means and sigmas are flagged if too few rows are uncensored to identify them."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.fitting.identification import describe_unidentified_sigma

ROW_COUNT = 197
CALLS = {
    "predict": lambda fit: fit.predict(),
    "average": lambda fit: fit.average(),
    "observed": lambda fit: fit.average(kind="observed", upper=np.inf),
    "contrast": lambda fit: fit.contrast({"x": 0.5}, {"x": 1.5}),
    "marginal_effects": lambda fit: fit.marginal_effects(),
    "impute": lambda fit: fit.impute(),
    "draws": lambda fit: fit.impute(3),
}


def simulate_lognormal(seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.uniform(0, 2, ROW_COUNT), "g": np.resize(["a", "b", "c"], ROW_COUNT)}
    )
    return data.assign(y=np.exp(rng.normal(data["x"] - 1)))


def fit_right_censored(data, limit, terms="x", **options):
    data = data.assign(y=np.minimum(data["y"], limit), limit=limit)
    return tg.TobitGAM(f"y ~ {terms}", data, upper="limit", transform="log", **options).fit()


def capture_message(call, fit):
    """Return the warnings or the FitError of `call(fit)` as text, and assert it has no NaN."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tg.TobitGAMWarning)
        try:
            assert not np.isnan(call(fit)).any(axis=None)
        except tg.FitError as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_a_mean_from_four_uncensored_rows_is_flagged(prior):
    for seed in range(8):
        data = simulate_lognormal(seed)
        fit = fit_right_censored(data, np.sort(data["y"])[4], prior=prior)
        for call in CALLS.values():
            assert 'kind="median"' in capture_message(call, fit)
        assert not capture_message(lambda fit: fit.average(kind="median"), fit)


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_a_posterior_mean_from_five_uncensored_rows_is_flagged(prior):
    data = simulate_lognormal()
    fit = fit_right_censored(data, np.sort(data["y"])[5], prior=prior)
    with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
        posterior = fit.sample(300, chains=2, progress=False)
    for call in CALLS.values():
        assert "The mean is not determined" in capture_message(call, posterior)


@pytest.mark.parametrize(("terms", "sigma"), [("s(x, by=g)", "1"), ("x + g", "g")])
def test_a_level_with_almost_no_uncensored_rows_is_flagged(terms, sigma):
    data = simulate_lognormal()
    is_sparse_level = data["g"] == "c"
    level_limit = 0.01 if sigma == "1" else np.sort(data["y"][is_sparse_level])[2]
    limit = np.where(is_sparse_level, level_limit, 20)
    fit = fit_right_censored(data, limit, terms, sigma=sigma, prior="smooth")
    assert "not determined in 1 group" in capture_message(lambda fit: fit.average(by="g"), fit)
    assert not capture_message(lambda fit: fit.predict(data[~is_sparse_level]), fit)


@pytest.mark.parametrize("prior", ["flat", "smooth"])
def test_identified_means_are_not_flagged(prior):
    for seed in range(5):
        data = simulate_lognormal(seed)
        limit = data["y"].quantile(0.9)
        left_censored_data = data.assign(y=data["y"].clip(limit))
        left_censored_fit = tg.TobitGAM(
            "y ~ x + g", left_censored_data, lower=limit, transform="log", prior=prior
        ).fit()
        for fit in (left_censored_fit, fit_right_censored(data, data["y"].median(), prior=prior)):
            assert not any(capture_message(call, fit) for call in CALLS.values())


def test_a_mean_that_overflows_is_rejected():
    fit = fit_right_censored(simulate_lognormal(), 5.0)
    assert "overflows" in capture_message(lambda fit: fit.average(pd.DataFrame({"x": [1e4]})), fit)


def simulate_rare_level(uncensored_count, censored_count=0):
    data = simulate_lognormal().assign(y=lambda table: np.log(table["y"]), limit=-9.0)
    data.loc[: uncensored_count + censored_count - 1, "g"] = "rare"
    data.loc[uncensored_count : uncensored_count + censored_count - 1, ["y", "limit"]] = 0.0
    return data


@pytest.mark.parametrize(
    ("terms", "uncensored_count", "censored_count"),
    [("x", 1, 0), ("x", 2, 0), ("x", 1, 6), ("x + g", 2, 6), ("x * g", 3, 6)],
)
def test_a_level_with_unidentified_sigma_is_rejected(terms, uncensored_count, censored_count):
    model = tg.TobitGAM(
        f"y ~ {terms}",
        simulate_rare_level(uncensored_count, censored_count),
        lower="limit",
        sigma="g",
    )
    with pytest.raises(
        tg.FitError,
        match=r"sigma is not identified for the rows with g == 'rare'.*prior=\"smooth\"",
    ):
        model.fit().sample(progress=False)


def test_only_unidentified_sigmas_are_described():
    def describe_sigma(data, terms, sigma):
        model = tg.TobitGAM(
            f"y ~ {terms}", data, lower="limit", sigma=sigma, prior="smooth", kappa=6
        )
        state = model.fit()._state
        return describe_unidentified_sigma(state.model_frame, state.design)

    assert describe_sigma(simulate_rare_level(3), "x + g", "g") is None
    assert describe_sigma(simulate_rare_level(8), "x", "g + s(x)") is None
    assert "'rare'" in describe_sigma(simulate_rare_level(3), "x + I(x**2)", "g")
    data = simulate_rare_level(8)
    data.loc[data["x"] < 0.75, ["y", "limit"]] = 0.0
    assert "x between" in describe_sigma(data, "x", "s(x)")
