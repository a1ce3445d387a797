"""A result's export to PyMC, ArviZ and a file."""

import os
from typing import TYPE_CHECKING, Any

from .. import interop, serialization
from ..archive_groups import build_arviz_groups
from ..data.tables import Table
from ..utils.typing import FloatArray
from .base import ResultBase

if TYPE_CHECKING:
    import pymc as pm


class ExportMethods(ResultBase):
    """A result's export to PyMC, ArviZ and a file."""

    def to_pymc(self, *, name: str | None = None) -> "pm.Model":
        """Return a new PyMC model of the same data and priors, to read or extend.

        Parameters
        ----------
        name : str, optional
            Starts the name of each variable and dimension, as in ``"name::mu"``, so that several
            can be built within one ``with pm.Model():``.

        Returns
        -------
        pymc.Model
            Its parameters are on the transformed scale, and its data in the response's units.
        """
        return interop.export_pymc_model(self._state, name)

    def design(self, new: Table | None = None) -> FloatArray:
        """Return the matrix `x` of `to_pymc` for new rows, to pass to ``pm.set_data``.

        Parameters
        ----------
        new : table, optional
            The covariates. By default, the fitted rows.

        Returns
        -------
        numpy.ndarray
            The design matrix, with further columns for any offset, random effects and AR term.
        """
        return interop.export_design_matrix(self._state, new)

    def to_arviz(
        self,
        *,
        log_likelihood: bool = False,
        predictive: bool = False,
        log_prior: bool = False,
        random: bool = True,
    ) -> Any:
        """Return the draws for ArviZ, optionally with log-likelihoods and censored replicates.

        Parameters
        ----------
        log_likelihood : bool, default False
            Add the group `log_likelihood`.
        predictive : bool, default False
            Add the group `posterior_predictive`.
        log_prior : bool, default False
            Add the group `log_prior`, for ArviZ's power-scaling.
        random : bool, default True
            Include each group's own effects, and the free variables of `to_pymc`.

        Returns
        -------
        xarray.DataTree or arviz.InferenceData
            Whichever the installed ArviZ uses. A fit gives one chain from its normal approximation.
        """
        return interop.export_inference_data(
            self._state, self._stats, log_likelihood, predictive, log_prior, random
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, which `load` opens. It holds the fitted rows' data.

        ``arviz.from_netcdf`` also opens a posterior's file, with the groups `posterior` and
        `sample_stats`.

        Parameters
        ----------
        path : str or path-like
            The file to write or replace. If writing fails, an earlier file is left as it was.
        """
        spec, arrays = serialization.serialize_fit_state(self._state)
        groups = build_arviz_groups(self._state, self._stats)
        serialization.write_archive(path, spec, arrays, groups)
