"""The sampler's density under user priors and a parametric penalty, against SciPy."""

import numpy as np
from extensions import Cosines
from helpers import compute_pointwise_log_likelihood, simulate_data
from scipy import stats

import bayes_tobitgam as tg
from bayes_tobitgam.design.smooth_calls import SMOOTH_CLASSES
from bayes_tobitgam.sampling.preconditioning import Preconditioner
from bayes_tobitgam.sampling.whitened_model import build_whitened_model


def test_the_whitened_density_is_the_posterior_times_its_jacobian(monkeypatch):
    monkeypatch.setitem(SMOOTH_CLASSES, "cosines", Cosines)
    priors = tg.Priors(sigma=2, smooth=0.7, coefficients={"Intercept": (-1, 4), "z": (0.3, 0.1)})
    fit = tg.TobitGAM("y ~ z + cosines(x)", simulate_data(80), lower=0, prior=priors, kappa=5).fit()
    state = fit._state
    censored_data = fit._state.build_censored_data()
    preconditioner = Preconditioner(censored_data, state.prior, state.approximation)
    model = build_whitened_model(preconditioner)
    outputs = [model.logp(), *model.replace_rvs_by_values([model["sampled"]])]
    evaluate_model = model.compile_fn(outputs, mode="FAST_COMPILE")

    def compute_parameters(whitened):
        """Return the coefficients, followed by tau, the decay and sigma."""
        parameters = preconditioner.to_parameters(evaluate_model({"whitened": whitened})[1])
        return np.r_[parameters[:-3], np.sqrt(parameters[-3:-1]), np.exp(parameters[-1])]

    def compute_log_posterior(values):
        coefficients, (tau, decay, sigma) = np.split(values, [-3])
        linear = state.design.unscaling_matrix[:2] @ coefficients
        cosine_coefficients = coefficients[2:]
        return (
            compute_pointwise_log_likelihood(
                censored_data.bounds.lo,
                censored_data.bounds.hi,
                censored_data.x @ coefficients,
                sigma,
            ).sum()
            + stats.norm.logpdf(linear, [-1, 0.3], [4, 0.1]).sum()
            + stats.norm.logpdf(
                cosine_coefficients,
                0,
                tau * np.arange(1, len(cosine_coefficients) + 1) ** (-decay / 2),
            ).sum()
            + stats.halfnorm.logpdf([tau, sigma], 0, [0.7, 2]).sum()
            + stats.t.logpdf(decay, 3, 0, 3)
        )

    differences = []
    for whitened in np.random.default_rng(0).normal(size=(4, len(state.approximation.parameters))):
        values = compute_parameters(whitened)
        jacobian = [
            compute_parameters(whitened + step) - values for step in 1e-7 * np.eye(len(whitened))
        ]
        expected = compute_log_posterior(values) + np.linalg.slogdet(jacobian)[1]
        differences.append(evaluate_model({"whitened": whitened})[0] - expected)
    assert np.ptp(differences) < 1e-3
