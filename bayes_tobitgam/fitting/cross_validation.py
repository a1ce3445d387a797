"""The assignment of fitted rows to cross-validation folds, at random or from the user's labels."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from ..data.tables import to_series
from ..design.model_frame import ModelFrame
from ..exceptions import DataError, FitError, TobitGAMError
from ..model.bounds import FoldAssignment
from ..model.likelihood import CensoredData
from ..model.predictors import MEAN_PREDICTOR
from ..utils.typing import BoolArray, FloatArray, IntArray
from ..utils.validation import require_integer
from .random_folds import assign_cluster_folds, assign_stratified_folds
from .robust_covariance import CovarianceSpec, CovarianceType
from .solvers.fold_assignment import TRAINING_ONLY_FOLD, mark_training_only_rows
from .solvers.newton import OptimizationError


@dataclass(frozen=True)
class CrossValidationSpec:
    """The folds of a model frame's rows.

    Attributes
    ----------
    fold_labels
        Each fold's label: the user's, or consecutive integers.
    seed
        The seed of the random assignment.
    assigned_codes
        Each row's index in `fold_labels`, or None if rows are to be assigned at random.
    clusters
        Each row's cluster, or None. A cluster's rows are held out together, and count as one
        independent unit in the standard error of a score.
    """

    model_frame: ModelFrame
    fold_labels: list[Any]
    seed: int
    assigned_codes: IntArray | None = None
    clusters: IntArray | None = None

    @classmethod
    def from_arguments(
        cls, model_frame: ModelFrame, folds: Any, seed: int, covariance_spec: CovarianceSpec
    ) -> "CrossValidationSpec":
        """Return the folds for `fit`'s `folds` and `seed`, keeping each cluster within one fold.

        The weights of the returned model frame are rescaled by `covariance_spec`.
        """
        cv_spec = cls._from_folds(covariance_spec.rescale_weights(model_frame), folds, seed)
        if covariance_spec.clusters is None or covariance_spec.type is CovarianceType.ROBUST:
            return replace(cv_spec, clusters=covariance_spec.clusters)
        return cv_spec._group_folds_by_cluster(covariance_spec.clusters)

    @classmethod
    def _from_folds(cls, model_frame: ModelFrame, folds: Any, seed: int) -> "CrossValidationSpec":
        """Return the specification for `folds`, which is a count or a label for each row."""
        if isinstance(folds, Number | str | None):
            fold_count = require_integer("folds (or an array of labels)", folds, 2)
            return cls(model_frame, list(range(min(fold_count, len(model_frame)))), seed)
        labels = _align_fold_labels(model_frame, folds)
        if labels.isna().any():
            raise DataError(
                f"folds= has missing values. Label every row; rows labeled {TRAINING_ONLY_FOLD} "
                "are never held out."
            )
        is_training_only = labels.isin([TRAINING_ONLY_FOLD])
        codes, fold_labels = pd.factorize(labels.astype(object).mask(is_training_only), sort=True)
        if len(fold_labels) + is_training_only.any() < 2:
            raise TobitGAMError("folds= has a single label. Pass at least two distinct labels.")
        return cls(model_frame, fold_labels.tolist(), seed, assigned_codes=codes)

    def _group_folds_by_cluster(self, clusters: IntArray) -> "CrossValidationSpec":
        """Return a copy in which each cluster lies in one fold.

        Raise `DataError` if user-supplied folds split a cluster.
        """
        cluster_count = int(clusters.max()) + 1
        if self.assigned_codes is None:
            fold_count = min(len(self.fold_labels), cluster_count)
            return replace(self, fold_labels=list(range(fold_count)), clusters=clusters)
        pairs = np.column_stack([clusters, self.assigned_codes])[self.assigned_codes >= 0]
        if len(np.unique(pairs, axis=0)) > cluster_count:
            raise DataError(
                "folds= splits a cluster. Assign all rows of each cluster to one fold, or omit "
                "folds=."
            )
        return replace(self, clusters=clusters)

    @cached_property
    def fold_codes(self) -> IntArray:
        """Each row's index in `fold_labels`, or `TRAINING_ONLY_FOLD` if it is never held out."""
        model_frame = self.model_frame
        codes = self.assigned_codes
        if codes is None:
            codes = self._assign_random_folds()
        linear_matrix = model_frame.linear_designs[MEAN_PREDICTOR].build_matrix(
            model_frame.variable_values, len(model_frame)
        )
        linear_data = CensoredData.from_design_matrix(linear_matrix, model_frame.bounds)
        with suppress(OptimizationError):  # The fit itself reports collinear terms.
            codes = mark_training_only_rows(linear_data, codes)
        return codes

    @property
    def _has_clustered_rows(self) -> bool:
        """Whether any cluster has more than one row."""
        return CovarianceSpec(self.clusters).type is CovarianceType.CLUSTERED

    def _assign_random_folds(self) -> IntArray:
        """Return random fold codes: by cluster, or else stratified by the model's factors."""
        fold_count = len(self.fold_labels)
        if self.clusters is not None and self._has_clustered_rows:
            return assign_cluster_folds(self.model_frame, self.clusters, fold_count, self.seed)
        return assign_stratified_folds(self.model_frame, fold_count, self.seed)

    @cached_property
    def is_scored(self) -> BoolArray:
        """Whether each row is held out in some fold."""
        return self.fold_codes != TRAINING_ONLY_FOLD

    @cached_property
    def folds(self) -> FoldAssignment:
        """The folds in the form that the solvers take."""
        return FoldAssignment(self.fold_codes, len(self.fold_labels), self.model_frame.bounds)

    def validate_folds(self) -> None:
        """Raise `FitError` if no row, or under half of the assigned rows, can be held out."""
        scored_count = self.is_scored.sum()
        if self.assigned_codes is not None:
            assigned_count = int((self.assigned_codes >= 0).sum())
        else:
            assigned_count = len(self.model_frame) if self._has_clustered_rows else 0
        if not scored_count or 2 * scored_count < assigned_count:
            raise FitError(
                "Most rows cannot be held out, because their fold contains all the rows of their "
                "factor level. Use folds that each contain several levels, drop the factor, or fix "
                "kappa."
            )

    def compute_total_score_se(self, weighted_scores: FloatArray) -> float:
        """Return the standard error of the sum of the held-out rows' `weighted_scores`."""
        weights = self.model_frame.row_weights[self.is_scored]
        if self.clusters is None:
            return compute_se_of_sum(weighted_scores, weights)
        expected_scores = weights * weighted_scores.sum() / weights.sum()
        deviations = np.bincount(self.clusters[self.is_scored], weighted_scores - expected_scores)
        return compute_se_of_sum(deviations, np.ones(len(deviations)))

    def to_series(self) -> pd.Series:
        """Return each fitted row's fold label, indexed like the data."""
        labels = pd.Series([*self.fold_labels, TRAINING_ONLY_FOLD]).to_numpy()
        return pd.Series(labels[self.fold_codes], index=self.model_frame.data.index, name="fold")


def compute_se_of_sum(totals: FloatArray, counts: FloatArray) -> float:
    """Return the standard error of `totals.sum()`.

    `totals[i]` is one observation's value times its frequency weight `counts[i]`. The observations
    are independent.
    """
    sample_size = counts.sum()
    sum_of_squares = counts @ (totals / counts - totals.sum() / sample_size) ** 2
    return float(np.sqrt(sum_of_squares * sample_size / max(sample_size - 1, 1)))


def _align_fold_labels(model_frame: ModelFrame, folds: Any) -> pd.Series:
    """Return the fitted rows' labels. A Series is matched by its index, an array by position."""
    index = model_frame.data.index
    if np.ndim(folds) != 1:
        raise TobitGAMError(
            f"folds= must be a number, or one label for each row; got a {type(folds).__name__} "
            f"with {np.ndim(folds)} dimensions."
        )
    labels = to_series(folds)
    has_unique_index = isinstance(folds, pd.Series) and labels.index.is_unique and index.is_unique
    if has_unique_index and index.isin(labels.index).all():
        return labels.loc[index]
    if len(labels) == len(model_frame.is_kept):
        return labels[model_frame.is_kept]
    if len(labels) == len(model_frame):
        return labels
    raise DataError(
        f"folds= has {len(labels):,} labels, but the data have {len(model_frame.is_kept):,} rows. "
        "Pass one label for each row."
    )
