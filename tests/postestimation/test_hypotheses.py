import numpy as np
import pytest
from helpers import fit_reference_tobit

import bayes_tobitgam as tg
from simulations.averages import detect_false_positives
from simulations.common import compute_mean_rates


def fit_model(terms, data, **options):
    return tg.TobitGAM(f"y ~ {terms}", data, lower=0, **options).fit()


def test_an_equation_matches_a_coefficient_of_the_reparameterized_model(data):
    data = data.assign(x=data["x"].round(), z=data["z"].round())
    expected = fit_model("I(x + z) + z + site", data).coefficients().loc["z", "p"]
    model = fit_model("x + z + site", data)
    for text in ("x = z", "2 * x - z = x", "(x - z) / 3 == 0"):
        assert model.test(text)["p"] == pytest.approx(expected, rel=1e-4)
    assert model.test("site[T.B] = site[T.Weir] = 0")["p"] == pytest.approx(model.test("site")["p"])
    offset_p_value = fit_model("x + z + site + offset(0.5 * z)", data).coefficients().loc["z", "p"]
    assert model.test("z = 0.5")["p"] == pytest.approx(offset_p_value, rel=1e-4)


@pytest.mark.parametrize("text", ["x * z = 1", "w = 0", "1 = 1", "x = open('f')"])
def test_an_invalid_linear_equation_is_rejected(data, text):
    with pytest.raises(tg.TobitGAMError, match="linear equation"):
        fit_model("x + z", data).test(text)


def test_the_likelihood_ratio_matches_reference_fits(data):
    x = np.column_stack([np.ones(200), data["z"], data["x"]])
    lo = data["y"].mask(data["y"] == 0)
    full_log_likelihood, reduced_log_likelihood = (
        fit_reference_tobit(matrix, lo, data["y"])[2] for matrix in (x, x[:, :2])
    )
    actual = fit_model("z + x", data).test(against=fit_model("z", data))
    assert (actual["statistic"], actual["df"]) == (
        pytest.approx(2 * (full_log_likelihood - reduced_log_likelihood)),
        1,
    )
    assert fit_model("z + s(x)", data, kappa=6).test(against=fit_model("z + x", data))["df"] == 4


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("x + site", {}, "nested"),
        ("1", {}, "on the larger model"),
        ("z + s(x)", {"prior": "smooth"}, "penalized"),
        ("z + x + (1 | site)", {}, "random effects"),
        ("z + x", {"errors": "student_t"}, "errors"),
    ],
)
def test_an_invalid_likelihood_ratio_test_is_rejected(data, terms, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        fit_model(terms, data, **options).test(against=fit_model("z", data))


def test_an_injected_outlier_is_ranked_first(data):
    data = data.set_axis([f"s{row}" for row in data.index])
    data.loc["s7", "y"] += 5
    actual = fit_model("s(x) + z + site", data).outliers(3)
    assert actual.index[0] == "s7"
    assert (actual["p_adjusted"] < 0.05).tolist() == [True, False, False]


def test_type_one_error_rate_is_bounded():
    assert compute_mean_rates(detect_false_positives, 100, censored=0.7).max() < 0.13
