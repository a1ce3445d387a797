"""Wald-type tests of coefficients, including tests that allow for a data-driven smoothness."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import orth
from scipy.special import fdtrc

from ..fitting.robust_covariance import ClusterSandwich
from ..model.bounds import ResponseBounds
from ..model.layout import LOG_SIGMA_INDEX, ParameterLayout
from ..model.normal_approximation import NormalApproximation
from ..model.prior import Prior
from ..utils.lazy_matrix import compute_r_factor
from ..utils.typing import FloatArray, IntArray

# The numbers of penalized directions in the nested tests. They double, so that one of a few tests
# is close to the best for any effect.
_PENALIZED_DIRECTION_COUNTS = (0, 2, 4, 8, 16)
# With fewer denominator df, a cluster-robust test has no power, and dilutes the others.
_MIN_DENOMINATOR_DF = 2.0
# Censoring skews the scores, so an estimate and its estimated variance are low together. In
# simulation, that adds to 1 / df about this factor times the censored fraction, divided by the
# number of uncensored rows.
_SKEWNESS_FACTOR = 2.0


@dataclass(frozen=True)
class HypothesisTestResult:
    """A test's statistic, degrees of freedom and p-value."""

    statistic: float
    df: int
    p: float


def compute_wald_test(
    approximation: NormalApproximation, contrasts: FloatArray, targets: FloatArray | float = 0.0
) -> HypothesisTestResult:
    """Return the Wald test that `contrasts @ coefficients` equals `targets`."""
    df, column_count = contrasts.shape
    loadings = contrasts @ approximation.covariance_factor[:column_count]
    deviations = contrasts @ approximation.parameters[:column_count] - targets
    z = np.linalg.lstsq(loadings, deviations)[0]
    if approximation.cluster_leverage is None:
        return _compute_f_test(approximation, z, df)
    covariance_df = approximation.cluster_leverage.compute_joint_df(loadings)
    return _compute_hotelling_test(z, df, min(covariance_df, approximation.residual_df))


def compute_smooth_term_test(
    approximation: NormalApproximation,
    prior: Prior,
    layout: ParameterLayout,
    tested_indices: IntArray,
) -> HypothesisTestResult:
    """Return a test that the coefficients `tested_indices`, unpenalized ones first, are zero.

    It combines nested tests of the unpenalized coefficients plus the first 0, 2, 4, 8 and 16
    penalized directions. Each test uses the likelihood's information alone, with the tested
    coefficients' penalty removed.
    """
    score, information, tolerance = _compute_unpenalized_score(
        approximation, prior, layout, tested_indices
    )
    unpenalized_count = int(prior.is_unpenalized[tested_indices].sum())
    directions, counts = _build_nested_directions(information, unpenalized_count, tolerance)
    z = score @ directions
    return _combine_tests([_compute_f_test(approximation, z[:count], count) for count in counts])


def compute_trend_test(
    approximation: NormalApproximation,
    prior: Prior,
    layout: ParameterLayout,
    tested_indices: IntArray,
) -> HypothesisTestResult:
    """Return the form of `compute_smooth_term_test` for a trend that an AR term can imitate.

    That test fixes the AR parameters at their estimates, which are too small when noise resembles a
    trend. This one uses the posterior of the curve's components, which integrates over them. The
    components' tail probabilities are combined by a Bonferroni rule that favors the smoothest.
    """
    _, information, tolerance = _compute_unpenalized_score(
        approximation, prior, layout, tested_indices
    )
    unpenalized_count = int(prior.is_unpenalized[tested_indices].sum())
    directions, _ = _build_nested_directions(information, unpenalized_count, tolerance)
    contrasts = np.zeros((directions.shape[1], layout.dense_coefficients.stop))
    contrasts[:, tested_indices] = directions.T @ information
    blocks = np.split(contrasts, range(max(unpenalized_count, 1), len(contrasts)))
    tests = [compute_wald_test(approximation, block) for block in blocks]
    ranks = np.arange(1, len(tests) + 1)
    # The weights 1 / (rank * (rank + 1)) sum to less than one.
    adjusted = np.array([test.p for test in tests]) * ranks * (ranks + 1)
    return replace(tests[adjusted.argmin()], p=float(min(adjusted.min(), 1.0)))


def compute_cluster_robust_test(
    sandwich: ClusterSandwich, prior: Prior, tested_indices: IntArray, bounds: ResponseBounds
) -> HypothesisTestResult:
    """Return the cluster-robust form of `compute_smooth_term_test`.

    Each nested test has a sandwich covariance from the residuals of its own submodel, in which the
    clusters have little leverage.
    """
    tested_count = len(tested_indices)
    identity = np.eye(len(sandwich.covariance_factor))
    tested_basis = identity[:, tested_indices]
    untested_basis = np.delete(identity, tested_indices, axis=1)
    penalized_indices = tested_indices[~prior.is_unpenalized[tested_indices]]
    removed_rows = np.flatnonzero(np.isin(np.flatnonzero(~prior.is_unpenalized), penalized_indices))
    kept_penalty = np.delete(sandwich.penalty_factor, removed_rows, axis=0)
    removed_penalty = sandwich.penalty_factor[removed_rows]
    precision_factor = np.vstack([sandwich.information_factor, kept_penalty])
    estimate = tested_basis @ sandwich.mode.parameters[tested_indices]
    r_factor = compute_r_factor(precision_factor @ np.hstack([untested_basis, tested_basis]))
    tested_factor = r_factor[-tested_count:, -tested_count:]
    directions, counts = _build_nested_directions(
        tested_factor.T @ tested_factor,
        unpenalized_count=tested_count - len(penalized_indices),
        tolerance=0.0,
    )
    # The score where the tested coefficients are zero, with their penalty removed.
    score = removed_penalty.T @ (removed_penalty @ estimate)
    score = score + precision_factor.T @ (precision_factor @ estimate)
    censored_fraction = 1 - bounds.uncensored_weight / bounds.sum_weights()
    skewness_correction = _SKEWNESS_FACTOR * censored_fraction / bounds.uncensored_weight
    tests: list[HypothesisTestResult] = []
    for count in counts:
        submodel_basis = np.hstack([untested_basis, tested_basis @ directions[:, :count]])
        basis = sandwich.compute_whitened_basis(submodel_basis, kept_penalty)
        meat_factor, leverage = sandwich.compute_cr2_factor(
            basis, kept_penalty, basis @ (score @ basis) - estimate
        )
        # Whitened in this order, the last coordinates are the tested ones given the others.
        joint_df = leverage.compute_joint_df(np.eye(basis.shape[1])[-count:])
        df = 1 / (1 / joint_df + skewness_correction)
        if tests and df - count + 1 < _MIN_DENOMINATOR_DF:
            break
        z = np.linalg.lstsq(meat_factor[:, -count:].T, (score @ basis)[-count:])[0]
        tests.append(_compute_hotelling_test(z, count, min(df, sandwich.mode.residual_df)))
    return _combine_tests(tests)


def _compute_unpenalized_score(
    approximation: NormalApproximation,
    prior: Prior,
    layout: ParameterLayout,
    tested_indices: IntArray,
) -> tuple[FloatArray, FloatArray, float]:
    """Return the tested coefficients' score at zero and their information, without their penalty.

    The last result is the rounding error of that information.
    """
    # Condition on the scales, sigma and the shapes, whose correlations with a null term are noise.
    factor = approximation.covariance_factor[:, : approximation.conditional_column_count]
    if not factor[tested_indices].any(axis=1).all():
        # In a mixed model, the coefficients of log sigma are among the hyperparameters.
        factor = approximation.covariance_factor
    nuisance_basis = orth(factor[np.r_[layout.shapes, LOG_SIGMA_INDEX]].T)
    loadings = factor[tested_indices] - factor[tested_indices] @ nuisance_basis @ nuisance_basis.T
    inverse_r_factor = np.linalg.inv(np.linalg.qr(loadings.T, mode="r"))
    precision = inverse_r_factor @ inverse_r_factor.T
    penalty = prior.compute_precisions(approximation.parameters[layout.variances])[tested_indices]
    information = precision - np.diag(penalty)
    score = precision @ approximation.parameters[tested_indices]
    return score, information, 1e-12 * penalty.max()


def _build_nested_directions(
    information: FloatArray, unpenalized_count: int, tolerance: float
) -> tuple[FloatArray, list[int]]:
    """Return directions that whiten `information`, and the number that each nested test uses.

    The first `unpenalized_count` coefficients come first, and then the penalized directions in
    decreasing order of information. Those with an eigenvalue up to `tolerance` are dropped.
    """
    k = unpenalized_count
    unpenalized = np.linalg.inv(np.linalg.cholesky(information[:k, :k])).T
    cross_information = unpenalized.T @ information[:k, k:]
    eigenvalues, eigenvectors = np.linalg.eigh(
        information[k:, k:] - cross_information.T @ cross_information
    )
    # A direction with almost no information is dominated by rounding error.
    is_identified = eigenvalues > max(1e-9 * eigenvalues.max(initial=0), tolerance)
    penalized = (eigenvectors[:, is_identified] / np.sqrt(eigenvalues[is_identified]))[:, ::-1]
    directions = np.block(
        [
            [unpenalized, -unpenalized @ cross_information @ penalized],
            [np.zeros((len(penalized), k)), penalized],
        ]
    )
    counts = {k + min(count, penalized.shape[1]) for count in _PENALIZED_DIRECTION_COUNTS} - {0}
    return directions, sorted(counts)


def _combine_tests(tests: list[HypothesisTestResult]) -> HypothesisTestResult:
    """Return the Cauchy combination p-value, with the most significant test's statistic and df.

    The combination (Liu and Xie, 2020) is valid however the tests are correlated.
    """
    most_significant = min(tests, key=lambda test: test.p)
    p_values = np.clip([test.p for test in tests], 1e-300, 0.99)
    p = np.arctan2(1, np.mean(1 / np.tan(np.pi * p_values))) / np.pi
    return HypothesisTestResult(most_significant.statistic, most_significant.df, float(p))


def _compute_f_test(
    approximation: NormalApproximation, z: FloatArray, df: int
) -> HypothesisTestResult:
    """Return the F test of the whitened estimates `z`, on the fit's residual df."""
    statistic = float(z @ z)
    p = fdtrc(df, approximation.residual_df, statistic / df / approximation.se_inflation**2)
    return HypothesisTestResult(statistic, df, float(p))


def _compute_hotelling_test(z: FloatArray, df: int, covariance_df: float) -> HypothesisTestResult:
    """Return Hotelling's test of `z`, whitened by a covariance estimated on `covariance_df` df."""
    denominator_df = covariance_df - df + 1
    if denominator_df <= 0:
        return HypothesisTestResult(np.nan, df, np.nan)
    p = fdtrc(df, denominator_df, z @ z * denominator_df / (covariance_df * df))
    return HypothesisTestResult(float(z @ z), df, float(p))
