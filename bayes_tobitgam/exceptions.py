"""The package's exceptions and warnings, and functions that emit and collect the warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parent)
_collected_warnings: ContextVar[list["TobitGAMWarning"] | None] = ContextVar(
    "warnings", default=None
)


class TobitGAMError(ValueError):
    """An argument is invalid. This is also the base class of the package's other errors."""


class FormulaError(TobitGAMError):
    """The formula cannot be parsed, or uses an unsupported feature."""


class DataError(TobitGAMError):
    """The data are incomplete, inconsistent or ambiguous."""


class FitError(TobitGAMError):
    """The data do not identify the model, or the fit did not converge."""


class TobitGAMWarning(UserWarning):
    """A result was computed, but needs the user's attention."""


class ExtrapolationWarning(TobitGAMWarning):
    """Some rows lie beyond the range of the covariates that the model was fitted to."""


class ApproximationWarning(TobitGAMWarning):
    """A fit's normal approximation is inaccurate, whereas sampling is not affected."""


def emit_warning(message: str, category: type[TobitGAMWarning] = TobitGAMWarning) -> None:
    """Emit a warning, attributed to the line of the user's code that called the package."""
    collected = _collected_warnings.get()
    if collected is not None:
        collected.append(category(message))
        return
    frame = inspect.currentframe()
    stack_level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)


@contextmanager
def collect_warnings() -> Iterator[list[TobitGAMWarning]]:
    """Yield a list that receives this thread's package warnings, instead of emitting them."""
    collected: list[TobitGAMWarning] = []
    token = _collected_warnings.set(collected)
    try:
        yield collected
    finally:
        _collected_warnings.reset(token)
