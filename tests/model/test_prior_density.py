"""The prior's density and derivatives in NumPy, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from bayes_tobitgam.distributions.priors import HalfNormalPrior, HalfStudentTPrior, ScalePriorVector
from bayes_tobitgam.model.prior import Prior

MEANS = np.array([1.0, -2.0])
SDS = np.array([0.5, 3.0])
TAU_SCALE = np.array([0.7, 2.0])
TAU_DF = np.array([3.0, 30.0])
SIGMA_SCALE = 1.5
PRIOR = Prior(
    scale_indices=np.array([-1, -1, 0, 1]),
    precision_factor=np.diag(1 / SDS),
    whitened_mean=MEANS / SDS,
    tau=ScalePriorVector(tuple(map(HalfStudentTPrior, TAU_DF, TAU_SCALE)), {}),
    sigma=HalfNormalPrior(SIGMA_SCALE),
    response_center=0.0,
    response_scale=1.0,
    fully_penalized_scales=np.empty(0, np.intp),
)


def compute_finite_differences(compute_log_density, parameters, step=1e-4):
    """Return a separable sum's increase from zero, gradient and negative Hessian diagonal."""
    below, center, above = (compute_log_density(parameters + side * step) for side in (-1, 0, 1))
    increase = (center - compute_log_density(0 * parameters)).sum()
    return increase, (above - below) / (2 * step), (2 * center - above - below) / step**2


def test_coefficients_are_normal_and_sigma_is_half_normal():
    def compute_log_density(parameters):
        sigma_log_density = stats.halfnorm.logpdf(np.exp(parameters[-1]), 0, SIGMA_SCALE)
        return np.append(stats.norm.logpdf(parameters[:-1], MEANS, SDS), sigma_log_density)

    parameters = np.array([0.3, 1.1, 0.6])
    value, gradient, factor = PRIOR.evaluate_unpenalized(parameters)
    increase, expected_gradient, expected_curvature = compute_finite_differences(
        compute_log_density, parameters
    )
    assert value - PRIOR.evaluate_unpenalized(0 * parameters)[0] == pytest.approx(increase)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-6)
    np.testing.assert_allclose(factor.T @ factor, np.diag(expected_curvature), rtol=1e-5)


def test_each_tau_is_half_student_t():
    parameters = np.array([0.4, 1.3])
    value, gradient, curvature = PRIOR.evaluate_scales(parameters)
    increase, expected_gradient, expected_curvature = compute_finite_differences(
        lambda x: stats.t.logpdf(np.exp(x / 2), TAU_DF, 0, TAU_SCALE), parameters
    )
    assert value - PRIOR.evaluate_scales(0 * parameters)[0] == pytest.approx(increase)
    np.testing.assert_allclose(
        [gradient, curvature], [-expected_gradient, expected_curvature], rtol=1e-5
    )
