"""The covariance under each error distribution, against finite differences of a SciPy density."""

import numpy as np
import pytest
from differences import assert_same_covariance, estimate_hessian, estimate_jacobian
from extensions import TwoNormals
from helpers import add_bounds, compute_pointwise_log_likelihood, simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.distributions.families import ERROR_FAMILIES
from bayes_tobitgam.fitting.solvers.general_likelihood import GeneralObjective
from bayes_tobitgam.fitting.solvers.normal_likelihood import NormalObjective
from bayes_tobitgam.fitting.solvers.reparameterization import Reparameterization
from bayes_tobitgam.postestimation.coefficients import compute_shape_table, compute_sigma_table

OPTIONS = {
    "normal": {},
    "sigma": {"sigma": "z"},
    "fixed df": {"errors": "student_t", "df": 4},
    "estimated df": {"errors": "student_t"},
    "estimated df and sigma": {"errors": "student_t", "sigma": "z"},
}
parametrize_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def simulate_heavy_tails(row_count=260, group_count=65):
    """Return weighted rows with Student-t errors, every censoring type, and a scale of 7."""
    rng = np.random.default_rng(1)
    data = simulate_data(row_count)
    data = data.assign(id=data.index % group_count, w=1 + data.index % 3)
    noise = 0.5 * np.exp(0.2 * data["z"]) * rng.standard_t(5, row_count)
    mean = np.sin(3 * data["x"]) + 0.5 * data["z"] + rng.normal(0, 0.5, group_count)[data["id"]]
    data = add_bounds(data.assign(latent=mean + noise))
    return data.assign(lo=20 + 7 * data["lo"], hi=20 + 7 * data["hi"])


def fit_model(terms, options, **extra_options):
    return tg.TobitGAM(
        f"interval(lo, hi) ~ {terms}",
        simulate_heavy_tails(),
        weights="w",
        **options,
        **extra_options,
    ).fit()


def build_row_log_likelihood(censored_data):
    """Return a function from the parameters to each row's weighted log-likelihood."""
    layout = censored_data.layout
    x = np.asarray(censored_data.x)
    bounds = censored_data.bounds

    def compute_log_likelihood(parameters):
        mean = x[:, layout.mean] @ parameters[layout.mean]
        sigma = np.exp(parameters[-1] + x[:, layout.log_sigma] @ parameters[layout.log_sigma])
        unconstrained = parameters[layout.shapes]
        df = (
            1 + 8 * np.exp(unconstrained[0])
            if len(unconstrained)
            else layout.family_spec.fixed_shapes.get("df")
        )
        return bounds.row_weights * compute_pointwise_log_likelihood(
            bounds.lo, bounds.hi, mean, sigma, df
        )

    return compute_log_likelihood


def build_flat_log_posterior(censored_data):
    """Return the log posterior function, in which only the shape parameters have a prior."""
    compute_log_likelihood = build_row_log_likelihood(censored_data)
    shapes = censored_data.layout.shapes
    return lambda parameters: (
        compute_log_likelihood(parameters).sum()
        + stats.norm.logpdf(parameters[shapes], 0, 1.2).sum()
    )


@parametrize_options
def test_covariance_is_inverse_of_numerical_hessian(options):
    state = fit_model("x + z", options)._state
    approximation = state.approximation
    compute_log_posterior = build_flat_log_posterior(state.build_censored_data())
    expected = np.linalg.inv(-estimate_hessian(compute_log_posterior, approximation.parameters))
    assert_same_covariance(
        approximation.covariance_factor @ approximation.covariance_factor.T, expected, 1e-3
    )
    np.testing.assert_allclose(
        estimate_jacobian(compute_log_posterior, approximation.parameters)
        @ approximation.covariance_factor,
        0,
        atol=1e-3,
    )


def test_standard_error_of_df_matches_numerical_hessian():
    data = simulate_heavy_tails()
    fit = tg.TobitGAM("interval(lo, hi) ~ z", data, errors="student_t").fit()
    lo, hi, z = (data[name].to_numpy() for name in ("lo", "hi", "z"))

    def compute_log_posterior(parameters):
        intercept, slope, sigma, df = parameters
        prior = stats.norm.logpdf(np.log((df - 1) / 8), 0, 1.2)
        return (
            compute_pointwise_log_likelihood(lo, hi, intercept + slope * z, sigma, df).sum() + prior
        )

    estimates = np.r_[fit.coefficients()["estimate"], fit.sigma, fit.df]
    standard_errors = np.sqrt(
        np.linalg.inv(-estimate_hessian(compute_log_posterior, estimates)).diagonal()
    )
    tables = (
        fit.coefficients(),
        compute_sigma_table(fit._state, 0.95),
        compute_shape_table(fit._state, 0.95),
    )
    np.testing.assert_allclose(
        np.concatenate([part["se"] for part in tables]), standard_errors, rtol=2e-3
    )


@pytest.mark.parametrize("name", ["sigma", "estimated df and sigma"])
def test_conditional_covariance_matches_penalized_likelihood(name):
    state = fit_model("s(x)", OPTIONS[name], prior="smooth", kappa=5)._state
    approximation = state.approximation
    prior = state.prior
    layout = state.design.layout
    compute_log_likelihood = build_row_log_likelihood(state.build_censored_data())
    indices = np.r_[layout.coefficients, -1]
    tau = np.sqrt(approximation.parameters[layout.variances].item())

    def compute_log_posterior(parameters):
        coefficients = parameters[:-1]
        return (
            compute_log_likelihood(parameters).sum()
            + stats.norm.logpdf(coefficients[~prior.is_unpenalized], 0, tau).sum()
            + stats.norm.logpdf(
                prior.precision_factor @ coefficients[prior.is_unpenalized], prior.whitened_mean
            ).sum()
            + stats.halfnorm.logpdf(np.exp(parameters[-1]), 0, prior.sigma.scale)
        )

    factor = approximation.covariance_factor[indices, : approximation.conditional_column_count]
    assert_same_covariance(
        factor @ factor.T,
        np.linalg.inv(-estimate_hessian(compute_log_posterior, approximation.parameters[indices])),
        3e-3,
    )


@parametrize_options
def test_sandwich_matches_numerical_scores(options):
    model = tg.TobitGAM("interval(lo, hi) ~ z", simulate_heavy_tails(), **options)
    state = model.fit(cluster="id")._state
    bread_factor = model.fit()._state.approximation.covariance_factor
    censored_data = state.build_censored_data()
    approximation = state.approximation
    bread = bread_factor @ bread_factor.T
    row_gradients = estimate_jacobian(
        build_row_log_likelihood(censored_data), approximation.parameters
    )
    totals = (state.cv_spec.clusters == np.arange(65)[:, None]) @ row_gradients
    meat = totals.T @ totals
    shapes = censored_data.layout.shapes
    meat[shapes, shapes] += 1 / 1.2**2
    assert_same_covariance(
        approximation.covariance_factor @ approximation.covariance_factor.T,
        bread @ meat @ bread,
        1e-3,
    )


@parametrize_options
def test_objective_derivatives_match_finite_differences(options):
    state = fit_model("s(x) + site", options, kappa=5)._state
    censored_data = state.build_censored_data()
    reparameterization = Reparameterization.from_data(censored_data, state.prior)
    likelihood = (GeneralObjective if options else NormalObjective)(reparameterization)
    evaluate_objective = likelihood.build_objective(None)
    parameters, variances = reparameterization.to_internal(state.approximation.parameters)
    parameters += np.random.default_rng(0).normal(0, 0.05, len(parameters))
    parameters[-1] = 0.5

    def compute_expected_value(values):
        return build_row_log_likelihood(censored_data)(
            reparameterization.to_original(likelihood.to_natural(values), variances)
        ).sum()

    def compute_value_and_gradient(values):
        actual = evaluate_objective(values)
        return np.append(actual.value, actual.gradient)

    actual = evaluate_objective(parameters)
    numerical = estimate_jacobian(compute_value_and_gradient, parameters, 1e-4)
    np.testing.assert_allclose(actual.gradient, numerical[0], atol=1e-3)
    np.testing.assert_allclose(actual.information, -numerical[1:], atol=1e-3, rtol=1e-5)
    change = evaluate_objective(1.1 * parameters).value - actual.value
    assert change == pytest.approx(
        compute_expected_value(1.1 * parameters) - compute_expected_value(parameters)
    )


def test_covariance_includes_both_shapes_of_skewed_distribution(monkeypatch):
    monkeypatch.setitem(ERROR_FAMILIES, "two_normals", TwoNormals)
    rng = np.random.default_rng(0)
    data = simulate_data(400)
    noise = np.where(rng.random(400) < 0.25, rng.normal(3, 1.5, 400), rng.normal(-1, 1, 400))
    data["y"] = (data["z"] + 0.5 * noise).clip(-1.5)
    state = tg.TobitGAM("y ~ z", data, lower=-1.5, errors="two_normals").fit()._state
    censored_data = state.build_censored_data()
    approximation = state.approximation
    x = np.asarray(censored_data.x)
    y = censored_data.bounds.hi
    is_exact = censored_data.bounds.is_exact

    def compute_log_posterior(parameters):
        mean = x @ parameters[:2]
        sigma = np.exp(parameters[-1])
        shift = 2 + parameters[2]
        width = 2 ** parameters[3]
        components = (0.75, -shift / 4, 1), (0.25, 3 * shift / 4, width)
        distributions = [
            (weight, stats.norm(mean + sigma * offset, sigma * sd))
            for weight, offset, sd in components
        ]
        likelihoods = sum(
            weight * np.where(is_exact, distribution.pdf(y), distribution.cdf(y))
            for weight, distribution in distributions
        )
        return np.log(likelihoods).sum() + stats.norm.logpdf(parameters[2:4], 0, [1, 0.7]).sum()

    expected = np.linalg.inv(-estimate_hessian(compute_log_posterior, approximation.parameters))
    assert_same_covariance(
        approximation.covariance_factor @ approximation.covariance_factor.T, expected, 1e-3
    )


def test_student_t_with_large_df_matches_least_squares_intervals():
    data = simulate_data(15)
    fit = tg.TobitGAM("latent ~ z", data, lower=-np.inf, errors="student_t", df=9e5).fit()
    line = stats.linregress(data["z"], data["latent"])
    row = fit.coefficients().loc["z"]
    half_width = stats.t.ppf(0.975, 13) * line.stderr
    assert row["upper"] - row["estimate"] == pytest.approx(half_width, rel=1e-3)
