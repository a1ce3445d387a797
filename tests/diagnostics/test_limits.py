import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.diagnostics.predictive_checks import ReplicateLimits
from simulations.averages import evaluate_changing_limits
from simulations.common import compute_mean_rates


def test_stepped_limits_are_tested_without_false_positives():
    rates = compute_mean_rates(evaluate_changing_limits, 20, censored=0.5, steps=3)
    assert (rates["tested"], rates["alarm"]) == (1, 0)


def test_a_wrong_error_distribution_is_detected_with_stepped_limits():
    assert (
        compute_mean_rates(evaluate_changing_limits, 10, censored=0.3, steps=3, skewed=True)[
            "alarm"
        ]
        > 0.7
    )


def test_limits_that_vary_by_row_are_tested_without_false_positives():
    rates = compute_mean_rates(evaluate_changing_limits, 10, censored=0.5, steps=None)
    assert (rates["tested"], rates["alarm"]) == (1, 0)


def test_a_wrong_error_distribution_is_detected_with_limits_that_vary_by_row():
    rates = compute_mean_rates(evaluate_changing_limits, 6, censored=0.3, steps=None, skewed=True)
    assert rates["alarm"] > 0.5


@pytest.mark.parametrize("sign", [1, -1])
def test_the_scenarios_bracket_the_true_limits(sign):
    rng = np.random.default_rng(0)
    limits = rng.choice([4.5, 5.0, 5.8], 300)
    latent = rng.normal(5, 1, 300)
    data = pd.DataFrame({"y": sign * np.maximum(latent, limits), "flag": latent <= limits})
    codes = {True: "left" if sign > 0 else "right", False: "exact"}
    fit = tg.TobitGAM("y ~ 1", data, censored="flag", codes=codes).fit()
    scenarios = ReplicateLimits.from_model_frame(fit._state.model_frame).scenarios
    lowest, highest = (sign * scenario[0 if sign > 0 else 1] for scenario in scenarios)
    np.testing.assert_array_equal(lowest, np.where(data["flag"], limits, 4.5))
    np.testing.assert_array_equal(highest, np.minimum(sign * data["y"], 5.8))
    assert ((lowest <= limits) & (limits <= highest)).all()
