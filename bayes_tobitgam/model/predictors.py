"""The predictors: the parameters of the response's distribution that can have terms."""

from dataclasses import dataclass, field
from enum import Enum, auto


class LinkFunction(Enum):
    """The scale on which a predictor's terms add up."""

    IDENTITY = auto()
    LOG = auto()
    PROBIT = auto()


@dataclass(frozen=True)
class Predictor:
    """A parameter of the response's distribution, which `link` makes a sum of terms.

    Attributes
    ----------
    name
        The argument of `TobitGAM` that holds its terms, and its key in saved files.
    link
        The link function.
    description
        The sum of its terms, as messages and plots name it.
    absent_terms
        The value of that argument for which the model lacks this predictor.
    has_intercept_column
        Whether its intercept is a column of the design matrix. If so, its linear columns come
        before its smooths; if not, after them.
    coefficient_prior_sd, smooth_prior_scale
        The default priors' scales. None scales them to the response.
    """

    name: str
    link: LinkFunction = field(compare=False)
    description: str = field(compare=False)
    absent_terms: str | None = field(compare=False, default=None)
    has_intercept_column: bool = field(compare=False, default=True)
    coefficient_prior_sd: float | None = field(compare=False, default=None)
    smooth_prior_scale: float | None = field(compare=False, default=None)

    @property
    def is_mean(self) -> bool:
        """Whether this is the predictor of the model's main formula."""
        return self == MEAN_PREDICTOR

    def format_label(self, label: str) -> str:
        """Return the label of one of its terms or coefficients, as tables show it."""
        return label if self.is_mean else f"{self.name}: {label}"


MEAN_PREDICTOR = Predictor("mean", LinkFunction.IDENTITY, "the mean")
SIGMA_PREDICTOR = Predictor(
    "sigma",
    LinkFunction.LOG,
    "log(sigma)",
    absent_terms="1",
    has_intercept_column=False,  # Every model has that parameter, at LOG_SIGMA_INDEX.
    coefficient_prior_sd=1.0,
    smooth_prior_scale=0.5,
)
HURDLE_PREDICTOR = Predictor(
    "hurdle",
    LinkFunction.PROBIT,
    "the probit of passing the hurdle",
    coefficient_prior_sd=2.5,
    smooth_prior_scale=1.0,
)
# In the order of their columns in the design matrix.
PREDICTORS = (MEAN_PREDICTOR, SIGMA_PREDICTOR, HURDLE_PREDICTOR)
