"""Subclasses of the estimator whose constructors take other arguments."""

import numpy as np
import pytest
from sklearn.base import clone

import bayes_tobitgam as tg


class FewerArguments(tg.TobitGAMRegressor):
    def __init__(self, kappa=3):
        super().__init__(lower=0, kappa=kappa)


class ExtraArgument(tg.TobitGAMRegressor):
    def __init__(self, kappa=3, note="", **options):
        super().__init__(lower=0, kappa=kappa, **options)
        self.note = note


class NoParentConstructor(tg.TobitGAMRegressor):
    lower = 0

    def __init__(self, kappa=3):
        self.kappa = kappa


@pytest.mark.parametrize("subclass", [FewerArguments, ExtraArgument, NoParentConstructor])
def test_a_subclass_fits_as_its_parent_does(subclass):
    data = tg.load_dataset("labour")
    X = data[["age", "exper"]]
    y = data["hours"]
    actual = clone(subclass()).set_params(kappa=4).fit(X, y)
    expected = tg.TobitGAMRegressor(lower=0, kappa=4).fit(X, y)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))
    assert actual.score(X, y) == pytest.approx(expected.score(X, y))
    assert repr(actual) == f"{subclass.__name__}(kappa=4)"
