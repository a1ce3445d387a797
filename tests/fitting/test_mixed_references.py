"""The fit against nlme, exact quadrature and dense matrix algebra."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from differences import assert_same_covariance, estimate_jacobian
from extensions import TwoNormals
from helpers import add_bounds, compute_pointwise_log_likelihood
from scipy import integrate, special, stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.normal import NORMAL_FAMILY
from bayes_tobitgam.distributions.student_t import StudentTFamily
from bayes_tobitgam.fitting.ep import propagation
from bayes_tobitgam.fitting.ep.propagation import compute_tilted_derivatives
from bayes_tobitgam.fitting.ep.solver import EPSolver
from bayes_tobitgam.model.bounds import ResponseBounds
from simulations.dependent_rows import simulate_series, simulate_visits
from simulations.quadrature import compare_with_quadrature


def fit_uncensored(formula, data, latent, **options):
    return tg.TobitGAM(formula, data.assign(y=latent), lower=-np.inf, **options).fit()


def compute_log_likelihood_at(fit, beta, hyperparameters):
    state = fit._state
    parameters = fit._state.approximation.parameters.copy()
    layout = state.design.layout
    parameters[layout.mean] = np.linalg.solve(state.design.unscaling_matrix, beta)
    parameters[layout.hyperparameters] = hyperparameters
    return replace(
        state, approximation=replace(state.approximation, parameters=parameters)
    ).log_likelihood


def test_random_slopes_match_lme():
    """Compare with the ML likelihood and REML fit of lme(y ~ t + arm, random = ~ 1 + t | g)."""
    data, latent = simulate_visits(0)
    fit = fit_uncensored("y ~ t + arm + (1 + t | g)", data, latent)
    # lme gives the intercept's variance at t = 0, and the parameter vector at the mean of t.
    sds = np.sqrt([0.7794125052, 0.1796842287])
    shift = np.array([[1, data["t"].mean()], [0, 1]]) * sds
    covariance = shift @ np.array([[1, 0.32469974], [0.32469974, 1]]) @ shift.T
    correlation = covariance[0, 1] / np.sqrt(covariance.diagonal().prod())
    hyperparameters = [*covariance.diagonal(), np.arctanh(correlation), np.log(0.5991744854)]
    beta = [-0.07732620463, 0.62107617059, 0.05267907743]
    assert compute_log_likelihood_at(fit, beta, hyperparameters) == pytest.approx(
        -594.8596524, abs=1e-5
    )
    np.testing.assert_allclose(fit.coefficients()["estimate"], [-0.0773, 0.6213, 0.0526], atol=0.01)
    np.testing.assert_allclose(fit.coefficients()["se"], [0.1450, 0.0552, 0.2013], rtol=0.03)
    np.testing.assert_allclose(fit.scales()["estimate"], [0.8947, 0.4273, 0.3223], atol=0.02)
    assert list(fit.scales().index) == ["1|g", "t|g", "cor(1, t|g)"]
    assert fit.aic == pytest.approx(2 * 7 - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(np.log(fit.nobs) * 7 - 2 * fit.log_likelihood)


def test_ar_term_matches_gls():
    """Compare with nlme's gls(y ~ year, correlation = corExp(form = ~ year, nugget = TRUE))."""
    data, latent = simulate_series(0, "line", 90)
    fit = fit_uncensored("y ~ year + ar(year)", data, latent)
    hyperparameters = [
        special.logit((1 - 0.08930767229) / 0.99),
        *np.log([0.19630131182, 0.7377517241]),
    ]
    actual = compute_log_likelihood_at(fit, [-0.1814564499, 0.0354611340], hyperparameters)
    assert actual == pytest.approx(-181.2797961, abs=1e-5)
    np.testing.assert_allclose(fit.coefficients()["se"], [0.2153, 0.01855], rtol=0.04)
    np.testing.assert_allclose(fit.autocorrelation()["estimate"], [0.9139, 0.2099], rtol=0.02)
    assert fit.aic == pytest.approx(2 * 5 - 2 * fit.log_likelihood)
    in_days = fit_uncensored("y ~ year + ar(date)", data, latent).autocorrelation()
    np.testing.assert_allclose(in_days, fit.autocorrelation().mul([1, 365.2425], axis=0), rtol=1e-3)


@pytest.mark.parametrize(("rows", "censored", "slope"), [(2, 0.7, 0), (6, 0.3, 0), (4, 0.5, 1)])
def test_censored_groups_are_close_to_exact_quadrature(rows, censored, slope):
    discrepancies = compare_with_quadrature(0, rows, censored, slope)
    assert discrepancies["coefficients"] < 0.25
    assert abs(discrepancies["log-likelihood"]) < 0.005
    assert (
        np.nanmax(
            np.abs(
                np.array(
                    [
                        discrepancies["sigma"],
                        discrepancies["intercept SD"],
                        discrepancies["slope SD"],
                    ]
                )
                - 1
            )
        )
        < 0.05
    )


def simulate_crossed_groups():
    """Return patients nested in sites and crossed with laboratories, with some tied times."""
    rng = np.random.default_rng(0)
    data, latent = simulate_visits(1, patients=24, length=0.7)
    data = data.assign(
        site=data["g"] // 4, lab=rng.integers(4, size=len(data)), t=data["t"].round(1)
    )
    latent += rng.normal(size=6)[data["site"]] + rng.normal(0, 0.5, 4)[data["lab"]]
    return data.assign(latent=latent, y=20 + 7 * latent).sample(frac=1, random_state=0)


ALL_TERMS = "t + arm + (1 + t | g) + (1 | site) + (1 + t | lab) + ar(t, by=g)"


def compute_covariance_components(fit, data):
    """Return each random term's covariance and the error covariance, from the estimates."""
    scales = fit.scales()["estimate"]
    t = data["t"].to_numpy()
    is_same_level = {
        name: data[name].to_numpy()[:, None] == data[name].to_numpy()
        for name in ("g", "site", "lab")
    }
    components = {"site": is_same_level["site"] * scales["1|site"] ** 2}
    for name in ("g", "lab"):
        a, b, r = scales[[f"1|{name}", f"t|{name}", f"cor(1, t|{name})"]]
        components[name] = is_same_level[name] * (
            a * a + r * a * b * (t[:, None] + t) + b * b * np.outer(t, t)
        )
    ar_fraction, ar_range = fit.autocorrelation()["estimate"]
    ar_correlation = ar_fraction * is_same_level["g"] * np.exp(-np.abs(t[:, None] - t) / ar_range)
    return components, fit.sigma**2 * (ar_correlation + (1 - ar_fraction) * np.eye(len(t)))


@pytest.fixture(scope="module")
def uncensored_case():
    data = simulate_crossed_groups()
    fit = tg.TobitGAM(f"y ~ {ALL_TERMS}", data, lower=-np.inf).fit()
    components, errors = compute_covariance_components(fit, data)
    x = np.column_stack([np.ones(len(data)), data[["t", "arm"]]])
    return data, fit, x, sum(components.values()) + errors, components


class TestWithoutCensoring:
    def test_likelihood_and_coefficients_match_generalized_least_squares(self, uncensored_case):
        data, fit, x, covariance, _ = uncensored_case
        weighted = np.linalg.solve(covariance, x)
        beta = np.linalg.solve(x.T @ weighted, weighted.T @ data["y"])
        np.testing.assert_allclose(fit.coefficients()["estimate"], beta, rtol=1e-8)
        expected = stats.multivariate_normal.logpdf(data["y"], x @ beta, covariance)
        assert fit.log_likelihood == pytest.approx(expected)

    def test_fitted_effects_match_conditional_mean_and_covariance(self, uncensored_case):
        data, fit, x, covariance, components = uncensored_case
        approximation = fit._state.approximation
        predictor = fit._state.build_censored_data().linear_predictor
        effects = sum(components.values())
        # A flat prior is the limit of a wide one.
        prior = effects + 1e7 * x @ x.T
        gain = np.linalg.solve(covariance - effects + prior, prior).T
        np.testing.assert_allclose(
            fit.predict(kind="latent")["estimate"], gain @ data["y"], atol=1e-3
        )
        sparse_loadings = (
            predictor.random_design.to_sparse_matrix(len(approximation.parameters))
            @ approximation.sparse_factor
        ).toarray()
        factor = np.hstack(
            [
                predictor.compute_eta(
                    approximation.covariance_factor[:, : approximation.conditional_column_count]
                ),
                sparse_loadings,
            ]
        )
        assert_same_covariance(factor @ factor.T, prior - gain @ prior, 1e-4)

    def test_loo_and_residuals_leave_each_row_out(self, uncensored_case):
        data, fit, x, covariance, _ = uncensored_case
        precision = np.linalg.inv(covariance + 1e7 * x @ x.T)
        sd = precision.diagonal() ** -0.5
        z = precision @ data["y"] * sd
        np.testing.assert_allclose(fit.residuals(), z, atol=1e-4)
        assert fit.loo().elpd_i.sum() == pytest.approx(
            (stats.norm.logpdf(z) - np.log(sd)).sum(), abs=1e-3
        )

    def test_given_matches_conditional_normal_distribution(self, uncensored_case):
        data, fit, x, covariance, _ = uncensored_case
        # Relabel the levels, so that no fitted random effect applies.
        data = data.assign(**{name: data[name] + 100 for name in ("g", "site", "lab")})
        is_given = np.arange(len(data)) % 3 > 0
        is_given[data["g"] == 100] = False
        gain = np.linalg.solve(
            covariance[np.ix_(is_given, is_given)], covariance[np.ix_(is_given, ~is_given)]
        ).T
        mean = x @ fit.coefficients()["estimate"]
        mean = mean[~is_given] + gain @ (data["y"] - mean)[is_given]
        variance = (
            covariance[np.ix_(~is_given, ~is_given)]
            - gain @ covariance[np.ix_(is_given, ~is_given)]
        ).diagonal()
        new = data[~is_given]
        given = data[is_given]
        actual = fit.predict(new, given=given, kind="latent")
        np.testing.assert_allclose(actual["estimate"], mean, rtol=1e-8)
        np.testing.assert_allclose(
            fit.predict(new, given=given, kind="sigma")["estimate"] ** 2, variance, rtol=1e-6
        )
        assert fit.average(new, given=given)["estimate"].item() == pytest.approx(mean.mean())
        loadings = x[~is_given] - gain @ x[is_given]
        coefficient_se = np.sqrt(np.vecdot(loadings @ fit.covariance().to_numpy(), loadings))
        # A quantile integrates over the latent terms, so its se is that of the parameters alone.
        parameter_se = fit.predict(new, given=given, kind="quantile", q=0.5)["se"]
        assert (parameter_se > 0.9 * coefficient_se).all()
        expected = stats.norm.logpdf(new["y"], mean, np.sqrt(variance + parameter_se**2))
        np.testing.assert_allclose(fit.log_predictive(new, given=given), expected, atol=0.1)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        (ALL_TERMS, {}),
        ("s(t) + (1 + t + I(t**2) | g) + ar(t)", {"prior": "smooth", "kappa": 6, "sigma": "s(t)"}),
        ("t + (1 | site/g)", {"errors": "student_t", "weights": "w"}),
    ],
)
def test_gradient_matches_finite_differences(terms, options, monkeypatch):
    data = add_bounds(simulate_crossed_groups()).assign(w=lambda rows: 1 + rows.index % 2)
    state = tg.TobitGAM(f"interval(lo, hi) ~ {terms}", data, **options).fit()._state
    solver = EPSolver(state.build_censored_data(), state.prior)
    monkeypatch.setattr(propagation, "EP_TOLERANCE", 1e-9)
    # With a large sigma, no Student-t site has a negative precision.
    unconstrained = solver.mode.unconstrained + np.append(
        np.full(len(solver.mode.unconstrained) - 1, 0.2), 1.5
    )
    evaluated = solver.hyperparameter_posterior.evaluate_state(unconstrained, solver.mode.cavities)
    numerical = estimate_jacobian(
        lambda values: (
            solver.hyperparameter_posterior.evaluate_state(values, evaluated.cavities).log_density
        ),
        unconstrained,
        1e-4,
    )
    np.testing.assert_allclose(evaluated.gradient, numerical, atol=1e-4)


@pytest.mark.parametrize(
    "distribution", [NORMAL_FAMILY, StudentTFamily(4.0), TwoNormals(2.0, 1.5)], ids=repr
)
@pytest.mark.parametrize("variance", [0.2, 1.5])
def test_tilted_derivatives_match_quadrature(distribution, variance):
    bounds = ResponseBounds(np.array([0.7, -np.inf, 1.0, -1.0]), np.array([0.7, -0.5, np.inf, 0.2]))

    def compute_log_marginal(values):
        mean = values[0]
        noise = np.exp(values[1])

        def compute_integrand(value):
            a = (bounds.lo - value) / noise
            b = (bounds.hi - value) / noise
            probability = np.exp(distribution.compute_log_cdf(b)) - np.exp(
                distribution.compute_log_cdf(a)
            )
            likelihood = np.where(
                bounds.is_exact, np.exp(distribution.compute_log_density(b)) / noise, probability
            )
            return likelihood * stats.norm.pdf(value, mean, variance**0.5)

        return np.log(integrate.quad_vec(compute_integrand, -12, 12, epsrel=1e-12)[0])

    values = np.array([0.3, np.log(0.8)])
    step = np.array([0.01, 0])
    second_derivative = (
        compute_log_marginal(values + step)
        - 2 * compute_log_marginal(values)
        + compute_log_marginal(values - step)
    ) / 1e-4
    mean_gradient, log_noise_gradient = estimate_jacobian(compute_log_marginal, values, 1e-3).T
    actual = compute_tilted_derivatives(
        distribution, bounds, *np.full((4, 3), [0.3, variance, 0.8]).T.copy()
    )
    np.testing.assert_allclose(
        actual,
        [compute_log_marginal(values), mean_gradient, second_derivative, log_noise_gradient],
        atol=2e-3,
    )


def test_frequency_weights_match_repeated_rows():
    data = add_bounds(simulate_crossed_groups()).assign(w=lambda rows: 1 + rows.index % 3)
    formula = "interval(lo, hi) ~ t + (1 + t | g)"
    repeated = data.loc[data.index.repeat(data["w"])]
    weighted = tg.TobitGAM(formula, data, weights="w").fit(time=False)
    expanded = tg.TobitGAM(formula, repeated).fit(time=False)
    for table in ("coefficients", "scales"):
        np.testing.assert_allclose(
            *(getattr(x, table)().iloc[:, :4] for x in (weighted, expanded)), atol=0.01
        )
    assert weighted.log_likelihood == pytest.approx(expanded.log_likelihood, abs=0.05)
    assert weighted.nobs == expanded.nobs
    predictions = weighted.predict(data, given=data), expanded.predict(data, given=repeated)
    np.testing.assert_allclose(*predictions, atol=0.01)


def test_prediction_conditions_on_censored_history():
    data, latent = simulate_visits(2)
    fit = tg.TobitGAM("y ~ t + (1 | g)", data.assign(y=latent.clip(0)), lower=0).fit()
    level, slope = fit.coefficients()["estimate"]
    sd = fit.scales()["estimate"].item()
    history = pd.DataFrame({"g": -1, "t": [0.0, 1.0, 1.5], "y": 0.0})
    grid = np.linspace(-8, 8, 2001)
    log_likelihood = compute_pointwise_log_likelihood(
        -np.inf, 0.0, level + slope * history["t"].to_numpy() + grid[:, None], fit.sigma
    )
    weights = special.softmax(log_likelihood.sum(axis=1) + stats.norm.logpdf(grid, 0, sd))
    actual = fit.predict(history.head(1), given=history)["estimate"].item()
    assert actual == pytest.approx(level + weights @ grid, abs=0.01)


def test_fit_is_invariant_to_units_sign_and_row_order():
    data = simulate_crossed_groups().assign(y=lambda rows: rows["latent"].clip(0))
    fit = tg.TobitGAM(f"y ~ {ALL_TERMS}", data, lower=0).fit()
    other = data.assign(y=1e9 - 1e5 * data["y"], t=1e3 * data["t"]).sort_index()
    mirrored = tg.TobitGAM(f"y ~ {ALL_TERMS}", other, upper=1e9).fit()
    expected = fit.predict().sort_index()
    actual = mirrored.predict()
    np.testing.assert_allclose((1e9 - actual["estimate"]) / 1e5, expected["estimate"], atol=2e-3)
    np.testing.assert_allclose(actual["se"] / 1e5, expected["se"], rtol=0.01)
