"""The scales and their covariance, against a linear mixed model's restricted likelihood."""

import warnings

import numpy as np
import pandas as pd
import pytest
from differences import assert_same_covariance, estimate_jacobian
from helpers import simulate_data
from scipy import optimize, stats

import bayes_tobitgam as tg

# A Student-t with df=9e5 is numerically normal, but is fitted with `GeneralObjective`.
parametrize_objective = pytest.mark.parametrize(
    "options", [{}, {"errors": "student_t", "df": 9e5}], ids=["normal", "general"]
)


class MixedModel:
    """An uncensored fit's mixed model. `hyperparameters` is each tau squared, then log sigma."""

    def __init__(self, state):
        censored_data = state.build_censored_data()
        self.prior = state.prior
        self.y = censored_data.bounds.lo
        self.x = censored_data.x

    def compute_coefficient_moments(self, hyperparameters):
        """Return the conditional mean and covariance of the coefficients."""
        penalty = np.diag(np.append(1 / hyperparameters[:-1], 0)[self.prior.scale_indices])
        precision = np.exp(-2 * hyperparameters[-1])
        covariance = np.linalg.inv(precision * self.x.T @ self.x + penalty)
        return precision * covariance @ (self.y @ self.x), covariance

    def compute_log_posterior(self, hyperparameters):
        mean, covariance = self.compute_coefficient_moments(hyperparameters)
        tau = np.sqrt(hyperparameters[:-1])
        is_penalized = self.prior.scale_indices >= 0
        return (
            stats.norm.logpdf(self.y, self.x @ mean, np.exp(hyperparameters[-1])).sum()
            + stats.norm.logpdf(
                mean[is_penalized], 0, tau[self.prior.scale_indices[is_penalized]]
            ).sum()
            + np.linalg.slogdet(covariance)[1] / 2
            + stats.t.logpdf(tau, 3, 0, self.prior.tau.scale).sum()
        )

    def optimize_hyperparameters(self):
        def to_hyperparameters(log_scales):
            return np.append(np.exp(log_scales[:-1]), log_scales[-1])

        start = np.full(self.prior.scale_count + 1, np.log(self.y.std()))
        result = optimize.minimize(
            lambda log_scales: -self.compute_log_posterior(to_hyperparameters(log_scales)),
            start,
            bounds=[(-3, 6)] * len(start),
        )
        return to_hyperparameters(result.x)

    def compute_fisher_information(self, hyperparameters):
        """Return tr(P dV P dV) / 2, where P y is the scaled residual (Harville, 1977)."""
        precision = np.exp(-2 * hyperparameters[-1])
        covariance = self.compute_coefficient_moments(hyperparameters)[1]
        p = precision * (np.eye(len(self.y)) - precision * self.x @ covariance @ self.x.T)
        blocks = (
            self.x[:, self.prior.scale_indices == scale]
            for scale in range(len(hyperparameters) - 1)
        )
        derivatives = [p @ block @ block.T for block in blocks] + [2 * p / precision]
        return np.array([[(a * b.T).sum() / 2 for a in derivatives] for b in derivatives])


def simulate_two_curves(row_count=700):
    data = simulate_data(row_count).assign(w=np.random.default_rng(2).uniform(size=row_count))
    return data.assign(y=20 + 7 * (data["latent"] + np.sin(9 * data["w"])))


@parametrize_objective
def test_scales_and_covariance_match_linear_mixed_model(options):
    formula = "y ~ s(x) + s(w) + z"
    options = options | {"prior": "smooth", "kappa": 12}
    state = tg.TobitGAM(formula, simulate_two_curves(), lower=-np.inf, **options).fit()._state
    model = MixedModel(state)
    approximation = state.approximation
    layout = state.design.layout
    hyperparameters = model.optimize_hyperparameters()
    hyperparameter_covariance = np.linalg.inv(model.compute_fisher_information(hyperparameters))
    mean, conditional_covariance = model.compute_coefficient_moments(hyperparameters)
    jacobian = estimate_jacobian(
        lambda values: model.compute_coefficient_moments(values)[0], hyperparameters
    )
    jacobian = np.vstack([jacobian, np.eye(len(hyperparameters))])
    expected = jacobian @ hyperparameter_covariance @ jacobian.T + np.pad(
        conditional_covariance, (0, len(hyperparameters))
    )

    standardized_error = (approximation.parameters - np.append(mean, hyperparameters)) / np.sqrt(
        expected.diagonal()
    )
    np.testing.assert_allclose(standardized_error[:-1], 0, atol=0.02)
    assert abs(standardized_error[-1]) < 0.15
    actual = approximation.covariance_factor @ approximation.covariance_factor.T
    indices = layout.coefficients
    assert_same_covariance(actual[indices, indices], expected[indices, indices], 0.01)
    # The fit treats sigma as known in the scales' information, an error of about 10% here.
    assert_same_covariance(actual, expected, 0.12)
    added_variance = np.square(
        approximation.covariance_factor[indices, approximation.conditional_column_count :]
    ).sum(axis=1)[layout.mean]
    expected_added_variance = (expected[indices, indices] - conditional_covariance).diagonal()[
        layout.mean
    ]
    np.testing.assert_allclose(added_variance, expected_added_variance, rtol=0.15, atol=1e-3)


def simulate_balanced_groups(group_count, group_size):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(group_count), group_size)
    return pd.DataFrame({"id": ids, "y": rng.normal(rng.normal(20, 9, group_count)[ids], 7)})


@parametrize_objective
def test_large_groups_give_the_covariance_of_the_mean_squares(options):
    priors = tg.Priors(random=1e3)
    fit = tg.TobitGAM(
        "y ~ re(id)", simulate_balanced_groups(30, 40), lower=-np.inf, prior=priors, **options
    ).fit()
    variance, log_sigma = fit._state.approximation.parameters[-2:]
    factor = fit._state.approximation.covariance_factor[-2:]
    within = np.exp(2 * log_sigma) / 40
    # Each mean square is a multiple of a chi-squared, and the two are independent. The mode
    # in log tau removes one degree of freedom from the first.
    jacobian = np.array([[variance + within, -within], [0, 0.5]]) * np.sqrt(
        2 / np.array([28, 1170])
    )
    assert_same_covariance(factor @ factor.T, jacobian @ jacobian.T, 0.04)


@parametrize_objective
def test_sigma_accounts_for_estimated_coefficients(options):
    """`NormalObjective` maximizes the density of 1 / sigma, which removes two more df."""
    data = simulate_data(20)
    priors = tg.Priors(sigma=100)
    fit = tg.TobitGAM("latent ~ x + z", data, lower=-np.inf, prior=priors, **options).fit()
    residual_ss = np.linalg.lstsq(data[["x", "z"]].assign(one=1), data["latent"])[1].item()
    assert fit.sigma**2 == pytest.approx(residual_ss / (17 if options else 15), rel=0.01)


def test_each_sigma_accounts_for_the_leverage_of_its_rows():
    """The rows of small groups have more leverage, and here a separate sigma."""
    rng = np.random.default_rng(0)
    group_count = 70
    ids = np.repeat(np.arange(group_count), np.where(np.arange(group_count) % 2, 2, 8))
    data = pd.DataFrame({"id": ids, "odd": ids % 2})
    data["y"] = rng.normal(rng.normal(0, 3, group_count)[ids], 1 + 0.5 * data["odd"])
    fit = tg.TobitGAM("y ~ re(id)", data, lower=-np.inf, sigma="odd").fit()
    is_same_group = ids[:, None] == ids

    def compute_loss(log_scales):
        tau, *sigmas = np.exp(log_scales)
        covariance = tau**2 * is_same_group + np.diag(np.square(sigmas)[ids % 2])
        a, b = np.linalg.solve(covariance, np.column_stack([np.ones(len(ids)), data["y"]])).T
        residual_ss = b @ data["y"] - b.sum() ** 2 / a.sum()
        # The mode is that of log sigma, whose log Jacobian is averaged over the rows.
        jacobian = 2 * np.log(sigmas)[ids % 2].mean()
        return residual_ss + np.linalg.slogdet(covariance)[1] + np.log(a.sum()) - jacobian

    expected = np.exp(optimize.minimize(compute_loss, [1, 0, 0], tol=1e-3).x[1:])
    actual = fit.predict(pd.DataFrame({"id": [0, 1], "odd": [0, 1]}), kind="sigma")["estimate"]
    np.testing.assert_allclose(actual, expected, rtol=0.005)


@parametrize_objective
def test_held_out_score_includes_random_effect_uncertainty(options):
    data = simulate_balanced_groups(70, 4)
    folds = data.index % 2
    data["x"] = np.random.default_rng(1).uniform(size=len(data))
    model = tg.TobitGAM("y ~ s(x) + re(id)", data, lower=-np.inf, kappa=[2], **options)
    expected = 0.0
    for fold in (0, 1):
        training = data[folds != fold]
        test = data[folds == fold]
        fit = tg.TobitGAM("y ~ x + re(id)", training, lower=-np.inf, **options).fit()
        with warnings.catch_warnings(action="ignore", category=tg.TobitGAMWarning):
            mean = fit.predict(test, kind="latent")
        expected += stats.norm.logpdf(
            test["y"], mean["estimate"], np.hypot(fit.sigma, mean["se"])
        ).sum()
    assert model.fit(folds=folds).cv["score"].item() == pytest.approx(expected, abs=0.5)
