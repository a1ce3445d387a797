"""Per-row predictions in closed form, and checks that a predicted mean exists and is identified.

Each quantity is a `RowQuantity`: a function of eta, log sigma, the standardized error distribution
and the selection of rows that these belong to.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from ..design.model_frame import ModelFrame
from ..distributions.base import ErrorDistribution
from ..distributions.censored_normal import compute_censored_normal_moments
from ..distributions.normal import NormalFamily
from ..distributions.transforms import ResponseTransform
from ..exceptions import FitError, TobitGAMError, emit_warning
from ..fitting.state import FitState
from ..model.bounds import MIN_UNCENSORED_COUNT
from ..model.layout import LOG_SIGMA_INDEX
from ..model.linear_predictor import RowQuantity
from ..utils.typing import FloatArray
from ..utils.validation import format_count

LIMIT_DEPENDENT_KINDS = ("observed", "detected", "p_detect")
MEAN_KINDS = frozenset({"mean", "observed", "detected"})
PROBABILITY_KINDS = frozenset({"p_detect", "p_exceed"})
QUANTILE_KINDS = frozenset({"median", "quantile"})

_MIN_COMPILED_SIZE = 2_000  # Smaller arrays do not justify compiling the normal fast path.
# A mean is not determined if its 95% interval ends above both of these multiples: of its estimate,
# and of the largest observed value.
_MAX_RATIO_TO_ESTIMATE = 5.0
_MAX_RATIO_TO_LARGEST = 20.0
_UNDETERMINED_MEAN_REMEDY = (
    'Use kind="median" (in marginal_effects, kinds=["median"]), which depends less on the '
    'unobserved tail, or kind="p_exceed" with a threshold within the range of the data.'
)


def compute_sigma(
    eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
) -> FloatArray:
    """Return sigma, broadcast to the shape of `eta`."""
    return np.exp(log_sigma) + 0 * eta


@dataclass(frozen=True)
class UncensoredResponse:
    """Summaries of the latent (uncensored) response, in its original units."""

    transform: ResponseTransform

    def compute_median(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's median."""
        return self.transform.inverse_transform(
            eta + np.exp(log_sigma) * distribution.compute_median()
        )

    def compute_mean(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's mean, for a transform that is a logarithm or has a floor.

        For any other, the mean is eta.
        """
        if self.transform.has_floor:
            lower = np.full(eta.shape[-1], self.transform.transformed_floor)
            upper = np.full(eta.shape[-1], np.inf)
            response = CensoredResponse(self.transform, lower, upper)
            return response.compute_observed(eta, log_sigma, distribution, slice(None))
        log_of_base = self.transform.log_of_base
        log_mgf = distribution.compute_log_mgf(log_of_base * np.exp(log_sigma))
        return self.transform.inverse_transform(eta + log_mgf / log_of_base)


@dataclass(frozen=True)
class ResponseQuantile:
    """The `q` quantile of the latent response."""

    transform: ResponseTransform
    q: float

    def __call__(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's quantile."""
        z = distribution.from_normal_score(ndtri([self.q]))
        return self.transform.inverse_transform(eta + np.exp(log_sigma) * z)


@dataclass(frozen=True)
class GeometricMean:
    """The back-transformed mean of the log-transformed latent response."""

    transform: ResponseTransform

    def __call__(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's geometric mean."""
        log_mean = self.compute_log_mean(eta, log_sigma, distribution, rows)
        return self.transform.inverse_transform(log_mean)

    def compute_log_mean(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return the mean on the transformed scale, which is eta unless there is a hurdle."""
        if not self.transform.has_floor:
            return eta
        identity = ResponseTransform(None, min_value=self.transform.transformed_floor)
        return UncensoredResponse(identity).compute_mean(eta, log_sigma, distribution, rows)


@dataclass(frozen=True)
class ExceedanceProbability:
    """The probability that the latent response exceeds each row's transformed `threshold`."""

    threshold: FloatArray

    def __call__(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's exceedance probability."""
        z = (self.threshold[rows] - eta) * np.exp(-log_sigma)
        return np.exp(distribution.compute_log_sf(z))


@dataclass(frozen=True)
class _NormalMoments:
    """P(detected), E[y; detected] and the mean of the censored response, under normal errors."""

    p_detect: FloatArray
    partial_mean: FloatArray
    observed_mean: FloatArray


@dataclass
class _MomentCache:
    """The most recent normal moments (None if imprecise), and the arrays that they came from."""

    eta: FloatArray | None = None
    log_sigma: FloatArray | None = None
    moments: _NormalMoments | None = None


@dataclass(frozen=True)
class CensoredResponse:
    """Summaries of the response, censored at each row's transformed `lower` and `upper` limits.

    A value beyond a limit is recorded as that limit. If rounding has shifted the limits, it is
    recorded as the unshifted one in `nominal_limits`, which has a row for each side.
    """

    transform: ResponseTransform
    lower: FloatArray
    upper: FloatArray
    nominal_limits: FloatArray | None = None
    _cache: _MomentCache = field(default_factory=_MomentCache, init=False)

    def compute_p_detect(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's probability of lying between its limits."""
        moments = self._get_normal_moments(eta, log_sigma, distribution, rows)
        if moments is not None:
            return moments.p_detect
        z_lower, z_upper = self._standardize_limits(eta, log_sigma, rows)
        return np.exp(distribution.compute_log_probability(z_lower, z_upper))

    def compute_detected(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's mean, given that it lies between its limits."""
        moments = self._get_normal_moments(eta, log_sigma, distribution, rows)
        if moments is not None:
            return moments.partial_mean / moments.p_detect
        z_lower, z_upper = self._standardize_limits(eta, log_sigma, rows)
        log_probability = distribution.compute_log_probability(z_lower, z_upper)
        return self.transform.compute_interval_mean(
            eta, np.exp(log_sigma), distribution, z_lower, z_upper, log_probability
        )

    def compute_observed(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> FloatArray:
        """Return each row's mean, with censored values counted at their limits."""
        moments = self._get_normal_moments(eta, log_sigma, distribution, rows)
        if moments is not None:
            return moments.observed_mean
        z_lower, z_upper = self._standardize_limits(eta, log_sigma, rows)
        log_probability = distribution.compute_log_probability(z_lower, z_upper)
        mean = np.exp(log_probability) * self.transform.compute_interval_mean(
            eta, np.exp(log_sigma), distribution, z_lower, z_upper, log_probability
        )
        lower_values, upper_values = self._censored_values[:, rows]
        if lower_values.any():
            mean += lower_values * np.exp(distribution.compute_log_cdf(z_lower))
        if upper_values.any():
            mean += upper_values * np.exp(distribution.compute_log_sf(z_upper))
        return mean

    @cached_property
    def _censored_values(self) -> FloatArray:
        """The value recorded beyond each limit, by side and row; zero where there is no limit."""
        limits = self.nominal_limits
        if limits is None:
            limits = np.array([self.lower, self.upper])
        return np.where(np.isinf(limits), 0.0, self.transform.inverse_transform(limits))

    def _get_normal_moments(
        self, eta: FloatArray, log_sigma: FloatArray, distribution: ErrorDistribution, rows: slice
    ) -> _NormalMoments | None:
        """Return the moments from the compiled fast path, or None where it does not apply.

        Consecutive calls with the same arrays, as for several kinds, reuse one computation.
        """
        if (
            not isinstance(distribution, NormalFamily)
            or self.transform.name == "sqrt"
            or eta.size < _MIN_COMPILED_SIZE
        ):
            return None
        cache = self._cache
        if cache.eta is not eta or cache.log_sigma is not log_sigma:
            cache.moments = self._compute_normal_moments(eta, log_sigma, rows)
            cache.eta = eta
            cache.log_sigma = log_sigma
        return cache.moments

    def _compute_normal_moments(
        self, eta: FloatArray, log_sigma: FloatArray, rows: slice
    ) -> _NormalMoments | None:
        """Return the moments under normal errors, or None if they would be imprecise."""
        log_of_base = self.transform.log_of_base
        limits = np.vstack([self.lower[rows], self.upper[rows], self._censored_values[:, rows]])
        location = np.ascontiguousarray(np.atleast_2d(eta), np.float64)
        sigma = np.ascontiguousarray(np.atleast_2d(np.exp(log_sigma)), np.float64)
        moments = compute_censored_normal_moments(location, sigma, limits, log_of_base)
        p_detect, partial_mean, observed_mean = moments.reshape(3, *eta.shape)
        # A difference of two tail probabilities cancels where little probability lies between.
        has_upper_limit = np.isfinite(limits[1]).any()
        is_precise = (
            p_detect.min() > (1e-4 if has_upper_limit else 1e-250)
            and log_of_base * sigma.max() < (3 if has_upper_limit else 10)
            and log_of_base * location.max() < 600
        )
        return _NormalMoments(p_detect, partial_mean, observed_mean) if is_precise else None

    def _standardize_limits(
        self, eta: FloatArray, log_sigma: FloatArray, rows: slice
    ) -> tuple[FloatArray, FloatArray]:
        """Return (limit - eta) / sigma for the lower and the upper limits."""
        inverse_sigma = np.exp(-log_sigma)
        return (self.lower[rows] - eta) * inverse_sigma, (self.upper[rows] - eta) * inverse_sigma


def select_central_statistic(state: FitState) -> tuple[str, RowQuantity]:
    """Return the name and function of the statistic that plots and findings show.

    It is the median, except in a hurdle model, whose median is often the hurdle itself.
    """
    response = UncensoredResponse(state.transform)
    if state.design.has_hurdle:
        return "mean", response.compute_mean
    return "median", response.compute_median


def require_geometric_mean(state: FitState) -> None:
    """Raise unless the response is log-transformed and positive, and its logarithm has a mean."""
    if not state.transform.is_log:
        raise TobitGAMError(
            'kind="geometric_mean" needs a log transform. Fit with transform="log", or use '
            'kind="mean" or "median".'
        )
    if state.transform.min_value == 0:
        raise TobitGAMError(
            'kind="geometric_mean" is zero for a response with a hurdle at zero. Use kind="mean", '
            'or kind="detected" for the mean of the positive values.'
        )
    require_finite_mean(state, has_upper_limit=True)


def require_finite_mean(state: FitState, has_upper_limit: bool) -> None:
    """Raise unless the mean exists throughout the 95% intervals of sigma and the shapes.

    `has_upper_limit` is true if the averaged value is bounded above.
    """
    layout = state.design.layout
    transform = state.transform
    approximation = state.approximation
    # The tail is heaviest at the shapes' lower bounds and sigma's upper bound.
    worst_case = approximation.parameters.copy()
    for indices, sign in ((layout.shapes, -1), ([LOG_SIGMA_INDEX], 1)):
        standard_errors = np.linalg.norm(approximation.covariance_factor[indices], axis=1)
        worst_case[indices] += sign * ndtri(0.975) * standard_errors
    distribution = layout.family_spec.build_distribution(worst_case[layout.shapes])
    has_mean = distribution.has_mean()
    mgf_bound = distribution.mgf_bound
    if transform.is_log and not has_upper_limit and mgf_bound < np.inf:
        has_mean = False
        if mgf_bound > 0:
            predictor = state.build_censored_data().linear_predictor
            max_log_scale = predictor.compute_log_noise_scale(worst_case).max()
            has_mean = max_log_scale < np.log(mgf_bound / transform.log_of_base)
    if transform.name == "sqrt" and not has_upper_limit:
        has_mean = np.isfinite(distribution.compute_variance())
    if has_mean:
        return
    scale = ""
    if transform.name:
        scale = " on a log scale" if transform.is_log else " on a square-root scale"
    is_uncertain = mgf_bound or (transform.name == "sqrt" and layout.family_spec.estimated_shapes)
    verb = "may be" if is_uncertain else "is"
    raise TobitGAMError(
        f'With errors="{layout.family_spec.name}"{scale}, the tail {verb} so heavy that no mean '
        'exists. Use kind="median" (in marginal_effects, kinds=["median"]; in impute, draws=), '
        'or fit with errors="mixture", which has one.'
    )


def check_means_identified(
    model_frame: ModelFrame, values: FloatArray, prob: float, unit: str | None = None
) -> None:
    """Warn if a mean is weakly identified, and raise if one overflows.

    Under a log transform a mean grows as exp(sigma**2 / 2), so it can take any size if sigma or a
    curve depends on few uncensored rows. `values` has the columns estimate, se, lower and upper at
    coverage `prob`, and a row for each `unit`, such as "row" or "group".
    """
    transform = model_frame.response_spec.transform
    if not transform.is_log:
        return
    estimate = values[:, 0]
    upper = values[:, 3]
    median, largest = transform.inverse_transform(
        np.quantile(model_frame.response.representative_values, [0.5, 1])
    )
    with np.errstate(all="ignore"):
        # The ratio of the upper bound to the estimate, converted to 95% coverage.
        upper_ratio = (upper / estimate) ** (ndtri(0.975) / ndtri(0.5 + prob / 2))
        is_weak = upper_ratio > _MAX_RATIO_TO_ESTIMATE
        is_weak &= upper_ratio * estimate > _MAX_RATIO_TO_LARGEST * largest
    is_weak &= estimate > median  # A mean among the non-detects is at least known to be small.
    min_uncensored_count = min(MIN_UNCENSORED_COUNT, model_frame.row_counts["right"])
    if model_frame.bounds.uncensored_weight < min_uncensored_count:
        is_weak |= estimate > largest
    is_overflow = np.isnan(values[:, :4]).any(axis=1) | np.isinf(estimate)
    count = (is_weak | is_overflow).sum()
    if not count:
        return
    location = f" in {format_count(count, unit)}" if unit else ""
    message = f"The mean is not determined{location}: too few values are uncensored to estimate it"
    if is_overflow.any():
        raise FitError(f"{message}, and it overflows. {_UNDETERMINED_MEAN_REMEDY}")
    emit_warning(
        f"{message}, and its interval reaches {upper[is_weak].max():.3g}, where the data end at "
        f"{largest:.3g}. {_UNDETERMINED_MEAN_REMEDY}"
    )
