import pytest
from helpers import AMMONIUM_FORMULA, simulate_data

import bayes_tobitgam as tg


@pytest.fixture
def data():
    return simulate_data()


@pytest.fixture(scope="session")
def ammonium_fit():
    data = tg.load_dataset("ammonium")
    return tg.TobitGAM(AMMONIUM_FORMULA, data, censored="nondetect", transform="log").fit()


@pytest.fixture(scope="session")
def ammonium_posterior(ammonium_fit):
    return ammonium_fit.sample(progress=False)


@pytest.fixture(params=["ammonium_fit", "ammonium_posterior"])
def result(request):
    return request.getfixturevalue(request.param)
