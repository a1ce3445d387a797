"""A model for sigma, Student-t errors, weights and clusters."""

import numpy as np
import pandas as pd
import pytest
from helpers import add_bounds, simulate_data
from scipy import integrate, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.families import FamilySpec
from bayes_tobitgam.distributions.student_t import StudentTFamily
from bayes_tobitgam.model.bounds import ResponseBounds
from bayes_tobitgam.model.layout import ParameterLayout
from bayes_tobitgam.model.likelihood import CensoredData
from bayes_tobitgam.model.prior import Prior
from bayes_tobitgam.sampling import reference_model
from bayes_tobitgam.sampling.free_variables import to_free_variables

parametrize_prior = pytest.mark.parametrize("prior", ["flat", "smooth"])


@pytest.mark.parametrize(
    ("options", "cluster", "estimates", "standard_errors", "log_likelihood"),
    [
        (
            {"errors": "student_t", "df": 4},
            None,
            [-1411.337465831, 79.804868109, 74.824212995],
            [282.12862894, 21.48045380, 5.88300974],
            -3896.949268,
        ),
        (
            {"sigma": "C(city)"},
            None,
            [-1397.998808116, 78.767835307, 70.093003405],
            [285.25849453, 21.65780761, 6.10743157],
            -3882.180153,
        ),
        (
            {"weights": "w"},
            None,
            [-1132.605551481, 60.207401867, 71.729777063],
            # survreg was run with half these weights.
            np.array([216.04706351, 16.73265072, 4.99550013]) / 2**0.5,
            2 * -6492.149142,
        ),
        (
            {},
            "age",
            [-1363.550500946, 76.443243694, 69.810202940],
            [238.79944945, 18.19324729, 5.93772869],
            -3882.736811,
        ),
    ],
    ids=["t", "strata", "weights", "cluster"],
)
def test_each_option_matches_survreg(options, cluster, estimates, standard_errors, log_likelihood):
    data = tg.load_dataset("labour").assign(w=lambda table: 2 + table["kidsge6"])
    fit = tg.TobitGAM("hours ~ educ + exper", data, lower=0, **options).fit(cluster=cluster)
    table = fit.coefficients()
    np.testing.assert_allclose(table["estimate"].iloc[:3], estimates, rtol=1e-6)
    if cluster is None:
        np.testing.assert_allclose(table["se"].iloc[:3], standard_errors, rtol=1e-4)
    else:  # survreg has no small-sample correction.
        uncorrected = fit._state.approximation.covariance_factor[:3]
        loadings = fit._state.design.unscaling_matrix @ uncorrected
        np.testing.assert_allclose(np.linalg.norm(loadings, axis=1), standard_errors, rtol=1e-4)
        np.testing.assert_allclose(table["se"] / standard_errors, 1.05, atol=0.05)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-5)
    if "sigma" in options:
        sigmas = fit.predict(data.groupby("city", as_index=False).first(), kind="sigma")
        np.testing.assert_allclose(np.log(sigmas["estimate"]), [7.160751020, 7.085331207])


@parametrize_prior
@pytest.mark.parametrize(
    "options", [{}, {"sigma": "z", "errors": "student_t"}], ids=["default", "general"]
)
def test_integer_weights_equal_repeated_rows(prior, options):
    data = add_bounds(simulate_data()).assign(w=np.arange(200) % 4, id=np.arange(200) // 10)
    formula = "interval(lo, hi) ~ s(x) + z + re(id)"
    options = options | {"prior": prior, "kappa": 5}
    weighted = tg.TobitGAM(formula, data, weights="w", **options).fit(time=False)
    copies = data.loc[data.index.repeat(data["w"])]
    repeated = tg.TobitGAM(formula, copies, **options).fit(time=False)
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=0.02)
    for compute_table in (lambda f: f.curves(), lambda f: f.average(), lambda f: f.coefficients()):
        pair = [compute_table(fit)[["estimate", "lower"]] for fit in (weighted, repeated)]
        np.testing.assert_allclose(*pair, atol=1e-3)
    assert weighted.censored_share()["observed"].equals(repeated.censored_share()["observed"])


def test_clusters_stay_in_one_fold(data):
    model = tg.TobitGAM("y ~ s(x) + z", data.assign(id=data.index // 7), lower=0)
    fit = model.fit(cluster="id")
    assert fit.folds.groupby(data.index // 7).nunique().max() == 1
    assert fit.test("s(x)")["p"] < 1e-6
    with pytest.raises(tg.DataError, match="splits a cluster"):
        model.fit(cluster="id", folds=data.index % 5)


def test_few_clusters_warn_and_still_give_a_test(data):
    with pytest.warns(tg.TobitGAMWarning, match="6 clusters"):
        fit = tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=8).fit(cluster=data.index % 6)
    assert fit.test("s(x)")["p"] < 0.05


def test_compare_keeps_clusters_whole_and_counts_weights_as_rows(data):
    model = tg.TobitGAM("y ~ z", data, lower=0)
    groups = data.index // 5
    fits = {"default": model.fit(), "clustered": model.fit(cluster=groups)}
    pd.testing.assert_series_equal(
        tg.compare(fits)["score"],
        tg.compare(dict(reversed(fits.items())))["score"],
        check_index=False,
    )
    folds = data.index % 5
    doubled = tg.TobitGAM("y ~ s(x)", data.assign(w=2), lower=0, weights="w", kappa=[4]).fit(
        folds=folds
    )
    repeated = tg.TobitGAM("y ~ s(x)", pd.concat([data] * 2), lower=0, kappa=[4]).fit(
        folds=[*folds] * 2
    )
    pd.testing.assert_frame_equal(doubled.cv, repeated.cv)


def test_student_t_extreme_tails_are_accurate_in_numpy_and_pymc():
    lo = np.array([1e9, -np.inf])
    hi = np.array([np.inf, -1e9])
    layout = ParameterLayout((1,), family_spec=FamilySpec("student_t", {"df": 4.0}))
    censored_data = CensoredData(np.ones((2, 1)), ResponseBounds(lo, hi), None, layout)
    np.testing.assert_allclose(
        censored_data.compute_row_log_likelihood(np.zeros(2)), -81.794, atol=1e-3
    )
    model = reference_model.build_reference_model(censored_data, Prior.build_flat(layout))
    compute_log_likelihood = model.compile_fn(
        model.logp(model["y"], sum=False)[0], mode="FAST_COMPILE"
    )
    actual = compute_log_likelihood(
        {"standard_coefficients": np.zeros(1), "standard_log_sigma": 0.0}
    )
    np.testing.assert_allclose(actual, -81.794, atol=1e-3)
    assert -1e4 < StudentTFamily(200.0).compute_log_cdf(np.array([-1e9]))[0] < -3000


def test_the_numpy_and_pymc_densities_agree():
    data = add_bounds(simulate_data(120)).assign(w=1 + np.arange(120) % 3)
    options = {"sigma": "s(x, kappa=3) + z", "errors": "student_t", "weights": "w", "kappa": 4}
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x) + z", data, **options).fit()
    model = fit.to_pymc()
    state = fit._state
    compute_log_density = model.compile_fn(model.logp(), mode="FAST_COMPILE")
    for parameters in state.approximation.sample_parameters(3, np.random.default_rng(0)):
        shape_prior = -0.5 * (parameters[-2] / 1.2) ** 2
        expected = (
            state.build_censored_data().compute_row_log_likelihood(parameters) @ data["w"]
            + shape_prior
        )
        assert compute_log_density(
            to_free_variables(state.design.layout, state.prior, parameters)
        ) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("transform", [None, "log"])
def test_predictions_under_t_match_numerical_integration(data, transform):
    data["y"] = np.exp(data["y"])
    fit = tg.TobitGAM("y ~ 1", data, lower=1, transform=transform, errors="student_t", df=3).fit()
    distribution = stats.t(3, fit.coefficients()["estimate"].item(), fit.sigma)
    forward, inverse = (np.log, np.exp) if transform else (float, float)
    a = forward(0.5)
    b = forward(4)
    partial_mean = distribution.expect(inverse, lb=a, ub=b)
    expected = {
        "p_detect": distribution.cdf(b) - distribution.cdf(a),
        "detected": partial_mean / (distribution.cdf(b) - distribution.cdf(a)),
        "observed": 0.5 * distribution.cdf(a) + partial_mean + 4 * distribution.sf(b),
    }
    for kind, value in expected.items():
        assert fit.predict(kind=kind, lower=0.5, upper=4)["estimate"][0] == pytest.approx(value)
    censored_mean = distribution.expect(inverse, ub=forward(1), conditional=True)
    assert fit.impute()[data["y"] == 1].iloc[0] == pytest.approx(censored_mean, rel=1e-5)
    if transform:
        with pytest.raises(tg.TobitGAMError, match='kind="median"'):
            fit.predict()


def test_t_plus_a_random_intercept_is_their_convolution():
    distribution = StudentTFamily(3.0).convolve_with_normal(np.array([0.6]))
    z = np.array([-30.0, -2.0, 0.5])

    def compute_cdf(value):
        return integrate.quad(
            lambda u: stats.t.cdf((value - 0.6**0.5 * u) / 0.4**0.5, 3) * stats.norm.pdf(u), -9, 9
        )[0]

    np.testing.assert_allclose(
        np.exp(distribution.compute_log_cdf(z)), [compute_cdf(value) for value in z], rtol=1e-3
    )
    np.testing.assert_allclose(
        distribution.from_normal_score(distribution.to_normal_score(z)), z, rtol=1e-6
    )


def simulate_misspecified(violation, row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(size=row_count), "z": rng.normal(size=row_count)})
    noise = (
        0.5 * rng.standard_t(3, row_count)
        if violation == "heavy_tails"
        else rng.normal(0, 0.2 * np.exp(2 * data["x"]))
    )
    latent = np.sin(5 * data["x"]) + 0.5 * data["z"] + noise
    return data.assign(latent=latent, y=latent.clip(0))


@parametrize_prior
@pytest.mark.parametrize(
    ("violation", "options", "remedy"),
    [
        ("heteroscedasticity", {"sigma": "s(x)"}, "sigma='s(x)'"),
        ("heavy_tails", {"errors": "student_t"}, "student_t"),
    ],
)
@pytest.mark.filterwarnings("ignore:Too few values")
def test_correct_option_is_suggested_preferred_and_passes_checks(violation, options, remedy, prior):
    data = simulate_misspecified(violation, 3000)
    default, correct = (
        tg.TobitGAM("y ~ s(x) + z", data, lower=0, prior=prior, **model_options).fit()
        for model_options in ({}, options)
    )
    assert remedy in " ".join(default.checks()["remedy"])
    assert "problem" not in correct.checks()["status"].tolist()
    table = tg.compare({"default": default, "correct": correct})
    assert table["diff"]["default"] < -2 * table["se_diff"]["default"]
    assert correct.coefficients()["estimate"]["z"] == pytest.approx(0.5, abs=0.04)
    assert correct.df is None or 2.3 < correct.df < 4


def test_diverging_sigma_is_reported(data):
    data.loc[data.index[data["y"] > 0][0], "site"] = "Lone"
    with pytest.raises(tg.FitError, match=r"sigma.* diverges to zero or infinity"):
        tg.TobitGAM("y ~ z + site", data, lower=0, sigma="site").fit()


@pytest.mark.slow
def test_all_options_together_sample_report_and_save(tmp_path):
    data = add_bounds(simulate_misspecified("heavy_tails", 300))
    data = data.assign(w=1 + data.index % 2, id=data.index % 8)
    options = {
        "sigma": "s(x)",
        "errors": "student_t",
        "weights": "w",
        "prior": "smooth",
        "kappa": 6,
    }
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x) + z + re(id)", data, **options).fit()
    posterior = fit.sample(progress=False)
    for kind in ("latent", "sigma"):
        approximate = fit.predict(kind=kind)
        sampled = posterior.predict(kind=kind)
        assert ((approximate - sampled)["estimate"] / sampled["se"]).abs().mean() < 0.5
    new = data.head(3).assign(id=99)
    np.testing.assert_allclose(fit.log_predictive(new), posterior.log_predictive(new), atol=0.15)
    np.testing.assert_allclose(
        fit.predict(new, kind="new")["upper"],
        posterior.predict(new, kind="new")["upper"],
        atol=0.15,
    )
    assert posterior.to_arviz(log_likelihood=True, predictive=True)["posterior"][
        "df"
    ].median() == pytest.approx(posterior.df, rel=1e-3)
    for result in (fit, posterior):
        result.save(tmp_path / "result.nc")
        loaded = tg.load(tmp_path / "result.nc")
        assert str(loaded.summary()) == str(result.summary())
        assert "sigma: s(x)" in loaded.report(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"df": 4}, "student_t"),
        ({"errors": "cauchy"}, "errors must be"),
        ({"sigma": "y ~ x"}, r"terms of log\(sigma\)"),
        ({"sigma": "re(site)"}, "cannot have"),
        ({"weights": "z"}, "negative"),
    ],
)
def test_invalid_options_are_rejected(data, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        tg.TobitGAM("y ~ x", data, lower=0, **options)
