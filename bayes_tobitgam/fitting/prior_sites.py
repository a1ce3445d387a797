"""Normal sites for the Student-t priors of coefficients and the prior of df.

The sites come from expectation propagation. A parameter's *cavity* is its normal approximation
divided by its site, and its *tilted* distribution is the cavity times the true prior. The site is
chosen so that the approximation has the tilted distribution's median, and the width of its central
95%. Those exist under any tails, and unlike a mode they cannot stay at the center of a narrow prior
that the data contradict.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from ..design.matrix import Design
from ..exceptions import collect_warnings
from ..model.coefficient_priors import CoefficientPrior, DegreesOfFreedomPrior
from ..model.likelihood import CensoredData
from ..model.normal_approximation import NormalApproximation
from ..model.prior import Prior
from ..utils.typing import FloatArray, IntArray
from ..utils.validation import format_value, format_values
from .ep.solver import EPSolver
from .solvers.penalized import build_solver

_MAX_FITS = 20  # Most priors need three or four.
_UNDAMPED_FITS = 4
_SWEEP_COUNT = 3  # Over the parameters, between two fits.
_TOLERANCE = 0.02  # In an estimate or its standard error, relative to that standard error.
_NODE_SCORES = np.linspace(-6, 6, 401)
_MATCHED_PROBABILITIES = np.array([0.025, 0.5, 0.975])
_MIN_RELATIVE_PRECISION = 0.01  # Of a site, if the tilted distribution is wider than the cavity.
_MAX_ASYMMETRY = 0.5
_MAX_DF_ASYMMETRY = 0.75  # With no data, an exponential prior on df already has 0.64.
# Two modes are distinct if the density between them falls below this fraction of the lower one,
_MAX_TROUGH_RATIO = 0.75
_MIN_MODE_PROBABILITY = 0.05  # and each has at least this probability.


def _match_normal(quantiles: FloatArray) -> tuple[float, float]:
    """Return the normal mean and SD with the same median and width, given three quantiles."""
    lower, median, upper = quantiles
    return median, (upper - lower) / (2 * ndtri(_MATCHED_PROBABILITIES[-1]))


def initialize_sites(prior: CoefficientPrior) -> CoefficientPrior:
    """Return `prior` with the sites that it has in the absence of data."""
    mean, sd = _match_normal(prior.compute_coordinate_quantiles(_MATCHED_PROBABILITIES))
    count = len(prior.indices)
    return replace(prior, site_means=np.full(count, mean), site_sds=np.full(count, sd))


def fit_prior_sites(prior: Prior, data: CensoredData) -> Prior:
    """Return `prior` with the sites that it has given `data`."""
    if all(user_prior.is_normal for user_prior in prior.coefficient_priors):
        return prior
    for iteration in range(_MAX_FITS):
        with collect_warnings():  # The final fit repeats those that still apply.
            solver = EPSolver(data, prior) if data.layout.is_mixed else build_solver(data, prior)
            approximation, _ = solver.compute_estimate()
        step_size = 1.0 if iteration < _UNDAMPED_FITS else 0.5
        prior, change = _update_sites(prior, approximation, step_size)
        if change < _TOLERANCE * step_size:
            break
    return prior


def describe_inaccurate_sites(
    design: Design, prior: Prior, approximation: NormalApproximation
) -> str | None:
    """Return a warning of each tilted distribution that is skewed or bimodal, or None."""
    owners = _list_site_owners(prior)
    if not owners:
        return None
    rows, means, loadings = _standardize_approximation(prior, approximation)
    columns = np.flatnonzero(prior.is_unpenalized)[rows]
    intervals = {}
    for index, (user_prior, element) in enumerate(owners):
        mean = means[index]
        gradient, curvature = _compute_cavity(mean, loadings[index] @ loadings[index], 1.0, 0.0)
        nodes, log_density, cdf = _tabulate_tilted(user_prior, element, mean, gradient, curvature)
        probabilities = cdf / cdf[-1]
        quantiles = np.interp(_MATCHED_PROBABILITIES, probabilities, nodes)
        is_df = isinstance(user_prior, DegreesOfFreedomPrior)
        max_asymmetry = _MAX_DF_ASYMMETRY if is_df else _MAX_ASYMMETRY
        if _compute_asymmetry(quantiles) > max_asymmetry or _is_bimodal(log_density, probabilities):
            name = "df" if is_df else design.column_names[columns[index]]
            intervals[name] = user_prior.to_values(quantiles[:, None])[[0, -1], element]
    if not intervals:
        return None
    name, (lower, upper) = next(iter(intervals.items()))
    return (
        f"The posterior of {format_values(intervals)} is skewed or bimodal under the given prior, "
        "so the fit's normal approximation gives inaccurate intervals and probabilities. The 95% "
        f"interval of {format_value(name)} is nearer to ({lower:.3g}, {upper:.3g}). Use sample()."
    )


def _compute_asymmetry(quantiles: FloatArray) -> float:
    """Return the distance from the median to the interval's center, in SDs, given 3 quantiles."""
    median, sd = _match_normal(quantiles)
    center = (quantiles[0] + quantiles[-1]) / 2
    return float(abs(center - median) / sd)


def _is_bimodal(log_density: FloatArray, probabilities: FloatArray) -> bool:
    """Return whether a distribution has two distinct modes, given its CDF as `probabilities`."""
    left_peaks = np.maximum.accumulate(log_density)
    right_peaks = np.maximum.accumulate(log_density[::-1])[::-1]
    is_trough = log_density < np.minimum(left_peaks, right_peaks) + np.log(_MAX_TROUGH_RATIO)
    is_central = np.minimum(probabilities, 1 - probabilities) > _MIN_MODE_PROBABILITY
    return bool((is_trough & is_central).any())


def _list_site_owners(prior: Prior) -> list[tuple[CoefficientPrior, int]]:
    """Return the prior of each fitted site, and the site's index in that prior."""
    return [
        (user_prior, element)
        for user_prior in prior.coefficient_priors
        if not user_prior.is_normal
        for element in range(len(user_prior.indices))
    ]


def _standardize_approximation(
    prior: Prior, approximation: NormalApproximation
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return each fitted site's row, and the mean and covariance factor of the standard scores."""
    owners = _list_site_owners(prior)
    rows = np.array([user_prior.indices[element] for user_prior, element in owners])
    unpenalized = np.flatnonzero(prior.is_unpenalized)
    factor = prior.precision_factor[rows]
    mean = factor @ approximation.parameters[unpenalized] - prior.whitened_mean[rows]
    return rows, mean, factor @ approximation.covariance_factor[unpenalized]


def _compute_cavity(
    mean: float, variance: float, site_precision: float, site_information: float
) -> tuple[float, float]:
    """Return the gradient of the cavity's log density at `mean`, and its curvature."""
    gradient = site_precision * mean - site_information
    curvature = 1 / variance - site_precision
    if curvature <= 1e-9 / variance:
        curvature = gradient**2 + 1e-9 / variance
    return gradient, curvature


def _update_sites(
    prior: Prior, approximation: NormalApproximation, step_size: float
) -> tuple[Prior, float]:
    """Return the prior with updated sites, and the largest relative change that they predict.

    The computation is in standard scores under the current sites, which are then standard normal.
    """
    owners = _list_site_owners(prior)
    rows, initial_mean, loadings = _standardize_approximation(prior, approximation)
    initial_sd = np.linalg.norm(loadings, axis=1)

    mean = initial_mean.copy()
    covariance = loadings @ loadings.T
    site_precisions = np.ones(len(rows))
    site_information = np.zeros(len(rows))  # Each site's precision times its mean.
    log_normalizers = np.zeros(len(rows))
    for index in np.tile(np.arange(len(rows)), _SWEEP_COUNT):
        variance = covariance[index, index]
        gradient, curvature = _compute_cavity(
            mean[index], variance, site_precisions[index], site_information[index]
        )
        user_prior, element = owners[index]
        precision, information, log_normalizers[index] = _compute_site(
            user_prior, element, mean[index], gradient, curvature
        )

        precision_change = step_size * (precision - site_precisions[index])
        information_change = step_size * (information - site_information[index])
        site_precisions[index] += precision_change
        site_information[index] += information_change
        gain = covariance[index] / max(1 + precision_change * variance, 1e-12)
        mean += gain * (information_change - precision_change * mean[index])
        covariance -= precision_change * np.outer(gain, covariance[index])

    sd_ratios = np.sqrt(covariance.diagonal()) / initial_sd
    change = np.abs([(mean - initial_mean) / initial_sd, np.log(sd_ratios)]).max()
    updated = prior.move_sites(rows, site_information / site_precisions, site_precisions**-0.5)
    return replace(updated, site_log_normalizer=log_normalizers.sum()), float(change)


def _tabulate_tilted(
    prior: CoefficientPrior, element: int, mean: float, gradient: float, curvature: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return nodes in standard scores, and the tilted distribution's log density and CDF at them.

    Neither is normalized: the CDF is twice the integral of the density relative to its maximum.
    The cavity's log density has `gradient` and minus `curvature` as its derivatives at `mean`.
    """
    origin = prior.site_means[element]
    unit = prior.site_sds[element]
    prior_nodes = (prior.compute_coordinate_quantiles(ndtr(_NODE_SCORES)) - origin) / unit
    cavity_nodes = mean + gradient / curvature + _NODE_SCORES / np.sqrt(curvature)
    nodes = np.concatenate([prior_nodes, cavity_nodes])
    max_step = prior.max_coordinate_step / unit
    nodes = np.unique(nodes[np.isfinite(nodes)].clip(mean - max_step, mean + max_step))

    def integrate_density(nodes: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log density and the CDF at `nodes`."""
        deviations = nodes - mean
        log_density = prior.compute_coordinate_log_density(origin + unit * nodes)
        log_density += deviations * (gradient - curvature * deviations / 2)
        density = np.exp(log_density - log_density.max())
        return log_density, np.append(0, np.cumsum((density[1:] + density[:-1]) * np.diff(nodes)))

    # The second pass has more nodes where the first found the probability.
    _, cdf = integrate_density(nodes)
    median, sd = _match_normal(np.interp(_MATCHED_PROBABILITIES, cdf / cdf[-1], nodes))
    nodes = np.union1d(nodes, (median + sd * _NODE_SCORES).clip(nodes[0], nodes[-1]))
    return nodes, *integrate_density(nodes)


def _compute_site(
    prior: CoefficientPrior, element: int, mean: float, gradient: float, curvature: float
) -> tuple[float, float, float]:
    """Return a site's precision and its precision times its mean, in standard scores, and log Z.

    Z is the cavity's integral against the prior, over its integral against the unnormalized site.
    The arguments are those of `_tabulate_tilted`.
    """
    origin = prior.site_means[element]
    unit = prior.site_sds[element]
    nodes, log_density, cdf = _tabulate_tilted(prior, element, mean, gradient, curvature)
    median, sd = _match_normal(np.interp(_MATCHED_PROBABILITIES, cdf / cdf[-1], nodes))

    prior_median, prior_sd = _match_normal(
        prior.compute_coordinate_quantiles(_MATCHED_PROBABILITIES)
    )
    squared_distance = (prior_sd**2 + (origin + unit * median - prior_median) ** 2) / unit**2
    min_precision = min(_MIN_RELATIVE_PRECISION * curvature, 1 / squared_distance)
    precision = max(1 / sd**2 - curvature, min_precision)
    information = precision * median + curvature * (median - mean) - gradient

    log_prior_integral = log_density.max() + np.log(cdf[-1] / 2)
    offset = median - mean
    log_peak = offset * (gradient - curvature * offset / 2)
    log_peak -= precision * (median - information / precision) ** 2 / 2
    log_site_integral = log_peak + np.log(2 * np.pi / (precision + curvature)) / 2
    return precision, information, log_prior_integral - log_site_integral
