"""An independent implementation of the exact marginal likelihood of a censored mixed model."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_ndtr, logsumexp

from simulations.common import fit_censored


def simulate_groups(seed, groups, rows, slope):
    """Simulate `arm` between groups and `x` within them, with intercept SD 1.2 and sigma 0.7."""
    rng = np.random.default_rng([4, seed])
    g = np.repeat(np.arange(groups), rows)
    data = pd.DataFrame({"g": g, "arm": g % 2 * 1.0, "x": rng.normal(size=len(g))})
    first, second = rng.normal(size=(2, groups))
    effects = 1.2 * first[g] + slope * 0.6 * (0.3 * first + 0.91**0.5 * second)[g] * data["x"]
    return data, 0.8 * data["arm"] + 0.5 * data["x"] + effects + rng.normal(0, 0.7, len(g))


def compute_exact_log_likelihood(data, limit, beta, factor, sigma):
    """Integrate the uncensored rows analytically, and the censored rows by quadrature."""
    effect_count = len(factor)
    group_count = data["g"].nunique()
    x, arm, y = (data[name].to_numpy().reshape(group_count, -1) for name in ("x", "arm", "y"))
    z = np.stack([np.ones_like(x), x], axis=-1)[..., :effect_count] @ factor / sigma
    residuals = (y - beta[0] - beta[1] * arm - beta[2] * x) / sigma
    is_uncensored = y > limit
    uncensored_z = z * is_uncensored[..., None]
    covariance = np.linalg.inv(
        np.eye(effect_count) + uncensored_z.transpose(0, 2, 1) @ uncensored_z
    )
    information_vector = np.einsum("gri,gr->gi", uncensored_z, residuals)
    mean = np.einsum("gij,gj->gi", covariance, information_vector)
    total = np.linalg.slogdet(covariance)[1].sum() + np.vdot(information_vector, mean)
    total = (total - (residuals[is_uncensored] ** 2 + np.log(2 * np.pi * sigma**2)).sum()) / 2
    nodes, weights = np.polynomial.hermite_e.hermegauss(60 if effect_count == 1 else 24)
    grid = np.array(list(product(nodes, repeat=effect_count))).T
    weights = np.prod(list(product(weights / weights.sum(), repeat=effect_count)), axis=1)
    effects = mean[..., None] + np.linalg.cholesky(covariance) @ grid
    log_tail_probabilities = np.zeros((*x.shape, len(weights)))
    log_tail_probabilities[~is_uncensored] = log_ndtr(
        (residuals[..., None] - z @ effects)[~is_uncensored]
    )
    return total + logsumexp(log_tail_probabilities.sum(axis=1), b=weights, axis=1).sum()


def compare_with_quadrature(seed, rows, censored, slope, groups=300):
    """Return differences from the exact MLE: in standard errors, as ratios, and per row."""
    data, latent = simulate_groups(seed, groups, rows, slope)
    fit = fit_censored(data, latent, censored, f"arm + x + ({'1 + x' if slope else 1} | g)")
    limit = np.quantile(latent, censored)
    data["y"] = np.maximum(latent, limit)

    def compute_log_likelihood(parameters):
        """Return the exact log-likelihood at the unconstrained `parameters`."""
        scales = np.exp(parameters[4 : 5 + slope])
        correlation = np.tanh(parameters[-1])
        factor = (
            scales[:, None]
            * np.array([[1, 0], [correlation, (1 - correlation**2) ** 0.5]])[
                : 1 + slope, : 1 + slope
            ]
        )
        return compute_exact_log_likelihood(
            data, limit, parameters[:3], factor, np.exp(parameters[3])
        )

    table = fit.coefficients()
    scales = fit.scales()["estimate"].to_numpy()
    estimates = np.r_[
        table["estimate"], np.log([fit.sigma, *scales[: 1 + slope]]), np.arctanh(scales[2:])
    ]
    exact = minimize(
        lambda parameters: -compute_log_likelihood(parameters), estimates, options={"gtol": 0.02}
    ).x
    ratios = np.exp(estimates - exact)
    return {
        "coefficients": np.abs((estimates - exact)[:3] / table["se"]).max(),
        "sigma": ratios[3],
        "intercept SD": ratios[4],
        "slope SD": ratios[5] if slope else np.nan,
        "log-likelihood": (fit.log_likelihood - compute_log_likelihood(estimates)) / len(data),
    }
