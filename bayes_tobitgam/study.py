"""The paper's simulation study: its model (7), its published results, and their replication.

The paper only cites its nonparametric comparator, NP, so the one here is a reconstruction.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .exceptions import FitError, TobitGAMError, TobitGAMWarning
from .tobit_gam import TobitGAM
from .utils.typing import FloatArray
from .utils.validation import format_value, require_choice, require_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Study", "run", "simulate"]

EVALUATION_GRID = np.linspace(0, 1, 50)
COMPONENT_NAMES = ("m1", "m2")

# Table I: 1e4 times the IMSE of m1 and m2, for the Tobit additive model and then for NP.
PUBLISHED_IMSE = {
    (80, 0.05): (26.9, 26.0, 60.9, 41.9),
    (80, 0.15): (35.6, 27.5, 79.6, 42.2),
    (80, 0.30): (67.9, 31.9, 107.7, 44.3),
    (160, 0.05): (12.5, 10.5, 36.5, 18.4),
    (160, 0.15): (13.3, 10.8, 42.6, 19.1),
    (160, 0.30): (19.0, 11.9, 72.7, 20.9),
}


_NONPARAMETRIC_METHOD = "NP (reconstruction)"
# The options that each method passes to TobitGAM.
STUDY_METHODS: dict[str, dict[str, Any]] = {
    "linear Tobit": {"kappa": 2},
    "kappa = 5": {"kappa": 5},
    "cross-validated kappa": {"prior": "flat"},
    "smoothing prior": {"prior": "smooth"},
    _NONPARAMETRIC_METHOD: {"kappa": 5},  # The additive spline that its estimate is projected on.
}

_BANDWIDTHS = (0.1, 0.14, 0.2, 0.28, 0.4)  # For covariates on the unit square.
_MIN_DETECTION_PROBABILITY = 0.1  # Keeps 1 / q bounded where almost every row is censored.
_DESIGN_KEYS = ["method", "n", "censoring"]
_GRID_TABLE = pd.DataFrame({"x1": EVALUATION_GRID, "x2": EVALUATION_GRID})


def compute_true_curves(x1: FloatArray, x2: FloatArray) -> FloatArray:
    """Return the true components m1(x1) and m2(x2), one in each row."""
    return np.array([x1 - 0.5, (x2 - 0.5) ** 2 - 1 / 12])


_TRUE_CURVES = compute_true_curves(EVALUATION_GRID, EVALUATION_GRID)


def simulate(n: int, censoring: float, seed: int | list[int] = 0) -> pd.DataFrame:
    """Simulate one left-censored data set, with the columns `y`, `x1`, `x2` and `limit`.

    Parameters
    ----------
    n : int
        The number of rows, at least 20.
    censoring : float
        The proportion that is left-censored, such as 0.3.
    seed : int or list of int, default 0
        The random seed.

    Returns
    -------
    pandas.DataFrame
        A censored row's `y` equals `limit`, which is the same in every row.
    """
    n = require_integer("n", n, 20)
    if not isinstance(censoring, Real) or not 0 <= censoring < 1:
        raise TobitGAMError(
            "censoring must be a proportion in [0, 1), such as 0.3 for 30%; "
            f"got {format_value(censoring)}."
        )
    rng = np.random.default_rng(seed)
    x1, x2 = rng.uniform(size=(2, n))
    latent = rng.normal(compute_true_curves(x1, x2).sum(axis=0), 0.2)
    limit = np.quantile(latent, censoring) if censoring else -np.inf
    return pd.DataFrame({"y": np.maximum(latent, limit), "x1": x1, "x2": x2, "limit": limit})


@dataclass(frozen=True, repr=False)
class Study:
    """The result of `run`: each method's errors and estimated curves.

    Attributes
    ----------
    replicates : pandas.DataFrame
        A row for each method, design, component and replicate. Its `ise` is 1e4 times the mean
        squared error over the grid, and `coverage` the fraction of grid points in the 95% band.
        Both are NaN where there was no estimate.
    estimates : numpy.ndarray
        The curve of each row of `replicates`, centered over the grid.
    """

    replicates: pd.DataFrame
    estimates: FloatArray

    @property
    def table(self) -> pd.DataFrame:
        """Each cell's `imse` and `coverage` with Monte Carlo errors, and the published IMSE."""
        table = self.replicates.groupby([*_DESIGN_KEYS, "component"], sort=False).agg(
            imse=("ise", "mean"),
            imse_se=("ise", "sem"),
            coverage=("coverage", "mean"),
            coverage_se=("coverage", "sem"),
            failed=("ise", lambda errors: errors.isna().sum()),
        )
        published = [
            _get_published_imse(method, n, censoring, component)
            for method, n, censoring, component in table.index
        ]
        return table.assign(published=np.array(published, dtype=float))

    @property
    def totals(self) -> pd.DataFrame:
        """Each method's IMSE summed over the cells, with its Monte Carlo error."""
        replicate_ise = self.replicates.groupby([*_DESIGN_KEYS, "replicate"], sort=False)["ise"]
        design_se = replicate_ise.sum(min_count=1).groupby(_DESIGN_KEYS, sort=False).sem()
        cells = self.table[["imse", "failed", "published"]]
        totals = cells.groupby("method", sort=False).sum(min_count=1)
        totals["failed"] //= len(COMPONENT_NAMES)
        totals.insert(1, "imse_se", np.sqrt((design_se**2).groupby("method").sum(min_count=1)))
        return totals

    def curves(self, component: str, n: int = 80, censoring: float = 0.3) -> pd.DataFrame:
        """Return the true curve, and the median and central 95% of each method's estimates.

        Parameters
        ----------
        component : {"m1", "m2"}
            The line or the parabola.
        n : int, default 80
            A number of rows that the study ran.
        censoring : float, default 0.3
            A censored proportion that it ran.

        Returns
        -------
        pandas.DataFrame
            `method`, `x`, `truth`, `estimate`, `lower` and `upper`.
        """
        require_choice("component", component, COMPONENT_NAMES)
        condition = "component == @component and n == @n and censoring == @censoring"
        rows = self.replicates.query(condition)
        if rows.empty:
            raise TobitGAMError(
                f"The study has no design with n={n} and censoring={censoring}. Pass values that "
                "the study ran."
            )
        truth = _center_curves(_TRUE_CURVES)[COMPONENT_NAMES.index(component)]
        tables = []
        for method, fits in rows.groupby("method", sort=False):
            estimates = self.estimates[fits.index]
            lower, median, upper = np.nanquantile(estimates, [0.025, 0.5, 0.975], axis=0)
            columns = {"truth": truth, "estimate": median, "lower": lower, "upper": upper}
            tables.append(pd.DataFrame({"method": method, "x": EVALUATION_GRID} | columns))
        return pd.concat(tables, ignore_index=True)

    def plot(self, component: str = "m1", n: int = 80, censoring: float = 0.3) -> "Figure":
        """Plot the paper's Figure 1 (for "m1") or Figure 2 (for "m2"), with a panel per method.

        Parameters
        ----------
        component : {"m1", "m2"}, default "m1"
            The line or the parabola.
        n : int, default 80
            A number of rows that the study ran.
        censoring : float, default 0.3
            A censored proportion that it ran.

        Returns
        -------
        matplotlib.figure.Figure
            It is not shown: end a notebook cell with it, or call its `savefig`.
        """
        from .reporting.figure import build_figure
        from .reporting.plots import build_study_plots

        figure = build_figure(
            build_study_plots(self.curves(component, n, censoring), component), 3.4, 2.8
        )
        figure.suptitle(f"n = {n}, {censoring:.0%} censored", fontsize="medium")
        return figure

    def __repr__(self) -> str:
        return f"1e4 × IMSE, summed over the cells\n{self.totals.round(1)}"


def run(
    replicates: int = 50,
    *,
    n: Sequence[int] | int = (80, 160),
    censoring: Sequence[float] | float = (0.05, 0.15, 0.3),
    methods: Iterable[str] = tuple(STUDY_METHODS),
    seed: int = 0,
    n_jobs: int | None = None,
) -> Study:
    """Fit every method to the same simulated data sets. No result depends on joblib's `n_jobs`.

    Parameters
    ----------
    replicates : int, default 50
        The number of data sets for each design.
    n : int or sequence of int, default (80, 160)
        The numbers of rows.
    censoring : float or sequence of float, default (0.05, 0.15, 0.3)
        The censored proportions. Each is run with each `n`.
    methods : iterable of str, optional
        Any of "linear Tobit", "kappa = 5", "cross-validated kappa", "smoothing prior" and
        "NP (reconstruction)". By default, all.
    seed : int, default 0
        The random seed for the data sets.
    n_jobs : int, optional
        The number of worker processes, or -1 for one on each core.

    Returns
    -------
    Study
        With the paper's Table I in `table`, and its figures from `plot`.
    """
    from joblib import Parallel, delayed

    replicate_count = require_integer("replicates", replicates, 1)
    seed = require_integer("seed", seed, 0)
    methods = [methods] if isinstance(methods, str) else list(methods)
    # An empty list is validated as "", so that the error lists the choices.
    for method in methods or [""]:
        require_choice("Each method", method, STUDY_METHODS)
    sizes = np.unique(n).tolist()
    proportions = np.unique(censoring).tolist()
    if not sizes or not proportions:
        raise TobitGAMError("n and censoring each need at least one value.")
    designs = [(size, proportion) for size in sizes for proportion in proportions]
    for size, proportion in designs:
        simulate(size, proportion)  # An invalid design raises here, rather than in a worker.
    results = Parallel(n_jobs)(
        delayed(_run_replicate)(size, proportion, replicate_index, seed, methods)
        for size, proportion in designs
        for replicate_index in range(replicate_count)
    )
    index = pd.MultiIndex.from_product(
        [methods, sizes, proportions, range(replicate_count), COMPONENT_NAMES]
    )
    values = np.swapaxes(results, 0, 1).reshape(len(index), -1)
    table = index.to_frame(index=False, name=[*_DESIGN_KEYS, "replicate", "component"])
    return Study(table.assign(ise=values[:, 0], coverage=values[:, 1]), values[:, 2:])


def _run_replicate(
    n: int, censoring: float, replicate_index: int, seed: int, methods: list[str]
) -> FloatArray:
    """Fit each method to one data set, and return an array indexed by method and component.

    The last axis holds the integrated squared error, the coverage, and then the centered curve.
    """
    data = simulate(n, censoring, [seed, n, round(1e6 * censoring), replicate_index])
    x = data[["x1", "x2"]].to_numpy()
    # A band is for the curve centered over the fitted rows; the paper's IMSE centers over the grid.
    target = _TRUE_CURVES - compute_true_curves(*x.T).mean(axis=1, keepdims=True)
    results = np.full((len(methods), 2, 2 + len(EVALUATION_GRID)), np.nan)
    for result, method in zip(results, methods, strict=True):
        table = data
        if method == _NONPARAMETRIC_METHOD and censoring:
            excess = (data["y"] - data["limit"]).to_numpy()
            table = data.assign(y=estimate_nonparametric_mean(x, excess), limit=-math.inf)
        with warnings.catch_warnings():
            # The grid extends slightly beyond the range of the covariates.
            warnings.simplefilter("ignore", TobitGAMWarning)
            try:
                fit = TobitGAM(
                    "y ~ s(x1) + s(x2)", table, lower="limit", **STUDY_METHODS[method]
                ).fit()
            except FitError:
                continue
            columns = fit.curves(at=_GRID_TABLE)[["estimate", "lower", "upper"]].to_numpy()
        estimate, lower, upper = columns.T.reshape(3, 2, -1)
        result[:, 0] = 1e4 * (_center_curves(estimate - _TRUE_CURVES) ** 2).mean(axis=1)
        if method != _NONPARAMETRIC_METHOD:
            result[:, 1] = ((lower <= target) & (target <= upper)).mean(axis=1)
        result[:, 2:] = _center_curves(estimate)
    return results


def estimate_nonparametric_mean(x: FloatArray, excess: FloatArray) -> FloatArray:
    """Return the NP estimate of the mean function at each row, up to a constant.

    `excess` is the response Y minus its limit c. The estimate follows Lewbel and Linton's identity,
    which does not assume normal errors: with r(x) = E[Y - c | x] and q(r) = P(Y > c | r), the mean
    function is a constant plus the integral of 1 / q up to r(x).
    """
    smoothers = [_build_local_linear_smoother(x, bandwidth) for bandwidth in _BANDWIDTHS]

    def compute_loo_error(smoother: FloatArray) -> float:
        """Return the leave-one-out mean squared error of a smoother matrix."""
        return float(np.mean(((excess - smoother @ excess) / (1 - smoother.diagonal())) ** 2))

    r = min(smoothers, key=compute_loo_error) @ excess
    grid = np.linspace(r.min(), r.max(), 200)
    bandwidth = 1.06 * r.std() * len(r) ** -0.2  # Silverman's rule of thumb.
    kernel = np.exp(-0.5 * ((grid[:, None] - r) / bandwidth) ** 2) + 1e-300
    q = (kernel @ (excess > 0) / kernel.sum(axis=1)).clip(_MIN_DETECTION_PROBABILITY)
    integral = np.cumsum(np.diff(grid) * (1 / q[1:] + 1 / q[:-1]) / 2)
    mean: FloatArray = np.interp(r, grid, np.append(0.0, integral))
    return mean


def _build_local_linear_smoother(x: FloatArray, bandwidth: float) -> FloatArray:
    """Return the smoother matrix of local linear regression on `x`, with a Gaussian kernel."""
    offsets = x[None] - x[:, None]
    design = np.concatenate([np.ones((len(x), len(x), 1)), offsets], axis=2)
    weighted = (design * np.exp(-0.5 * (offsets**2).sum(axis=2, keepdims=True) / bandwidth**2)).mT
    smoother: FloatArray = (np.linalg.pinv(weighted @ design)[:, :1] @ weighted)[:, 0]
    return smoother


def _get_published_imse(method: str, n: int, censoring: float, component: str) -> float:
    """Return the entry of the paper's Table I, or NaN if it has none."""
    if method not in ("kappa = 5", _NONPARAMETRIC_METHOD) or (n, censoring) not in PUBLISHED_IMSE:
        return math.nan
    offset = 2 if method == _NONPARAMETRIC_METHOD else 0
    return PUBLISHED_IMSE[n, censoring][offset + COMPONENT_NAMES.index(component)]


def _center_curves(curves: FloatArray) -> FloatArray:
    """Return `curves` minus their means over the grid."""
    return curves - curves.mean(axis=-1, keepdims=True)
