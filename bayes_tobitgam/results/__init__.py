"""`Fit` and `Posterior`, and the functions that take either.

Each method documents a public call, and delegates the work to a subpackage.
"""

from .classes import Fit, Posterior, Result
from .comparison import compare
from .loading import load

__all__ = ["Fit", "Posterior", "Result", "compare", "load"]
