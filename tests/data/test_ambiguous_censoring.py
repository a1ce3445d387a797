"""Tables with ambiguous censoring are rejected, and similar valid tables are accepted."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

DETECTION_CODES = {"Y": "exact", "N": "left"}


@pytest.fixture
def table():
    """Return a table with `y` left-censored at `L`, and a slope of 1 on the log scale."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 400)
    limit = rng.uniform(0.5, 2, 400)
    latent = np.exp(-1 + x + rng.normal(size=400))
    columns = {"x": x, "L": limit, "latent": latent, "y": np.maximum(latent, limit)}
    return pd.DataFrame(columns | {"is_censored": latent <= limit, "well": np.arange(400) % 4})


@pytest.fixture
def qpcr_table():
    rng = np.random.default_rng(0)
    latent = rng.normal(36, 4, 200).round(2)
    text = np.where(latent >= 40, "ND", latent.astype(str))
    return pd.DataFrame({"y": np.minimum(latent, 40), "text": text, "is_censored": latent >= 40})


def fit_model(data, **options):
    return tg.TobitGAM("y ~ x", data, transform="log", **options).fit()


def assert_same_coefficients(fit, expected):
    pd.testing.assert_frame_equal(fit.coefficients(), expected.coefficients())


def fit_by_well(data, **options):
    return tg.fit_many("y ~ x", data, by="well", transform="log", progress=False, **options)


@pytest.mark.parametrize("missing_count", [3, 200, 400])
@pytest.mark.parametrize(("side", "sign"), [("lower", 1), ("upper", -1)])
def test_missing_limits_are_counted(table, missing_count, side, sign):
    data = table.assign(
        y=sign * table["y"], L=(sign * table["L"]).mask(np.arange(400) < missing_count)
    )
    with pytest.raises(tg.DataError, match=f"blank for {missing_count} value.*-inf"):
        tg.TobitGAM("y ~ x", data, **{side: "L"})


def test_missing_limits_are_accepted_if_censoring_is_unambiguous(table):
    expected = fit_model(table, lower="L")
    half_missing = table.assign(L=table["L"].mask(table.index % 2 == 0))
    text = table["y"].astype(str).mask(table["is_censored"], "<" + table["y"].astype(str))
    sparse_limits = table.assign(L=table["L"].where(table["is_censored"]), U=np.nan)
    assert_same_coefficients(fit_model(half_missing, lower="L", censored="is_censored"), expected)
    assert_same_coefficients(fit_model(half_missing.assign(y=text), lower="L"), expected)
    assert_same_coefficients(fit_model(sparse_limits, lower="L"), expected)
    assert_same_coefficients(fit_model(sparse_limits, lower="L", upper="U"), expected)
    assert_same_coefficients(fit_model(sparse_limits.fillna({"L": -np.inf}), lower="L"), expected)


def test_missing_limits_in_new_rows_follow_the_fitted_convention(table, tmp_path):
    new_data = table[~table["is_censored"]].head(3)
    fit_model(table, lower="L").save(tmp_path / "fit.nc")
    complete_fit = tg.load(tmp_path / "fit.nc")
    with pytest.raises(tg.DataError, match="blank for 3 values"):
        complete_fit.log_predictive(new_data.assign(L=np.nan))
    sparse_fit = fit_model(table.assign(L=table["L"].where(table["is_censored"])), lower="L")
    np.testing.assert_allclose(
        sparse_fit.log_predictive(new_data.assign(L=np.nan)), complete_fit.log_predictive(new_data)
    )


def test_missing_limits_in_a_group_follow_the_table_convention(table):
    with pytest.warns(tg.TobitGAMWarning, match="1 of 4 groups failed.*blank for 100 values"):
        fit_by_well(table.assign(L=table["L"].mask(table["well"] == 2)), lower="L")
    table = table[(table["well"] != 2) | ~table["is_censored"]]
    assert len(fit_by_well(table.assign(L=table["L"].where(table["is_censored"])), lower="L")) == 4


@pytest.mark.parametrize("flag_values", [("N", "Y"), (False, True), (0, 1)])
@pytest.mark.parametrize("lower", [None, "L"])
@pytest.mark.parametrize("decimals", [1, 2, 12])
def test_detection_flag_is_rejected_without_codes(table, flag_values, lower, decimals):
    data = table.round(decimals).assign(flag=np.where(table["is_censored"], *flag_values))
    with pytest.raises(tg.DataError, match=r'codes=\{"Y": "exact", "N": "left"\}'):
        fit_model(data, censored="flag", lower=lower)
    fit = fit_model(data, censored="flag", lower=lower, codes=DETECTION_CODES)
    assert_same_coefficients(fit, fit_model(data, censored="is_censored"))


@pytest.mark.parametrize("fill", [0, np.nan])
def test_detection_flag_is_rejected_with_zero_or_missing_values(table, fill):
    with pytest.raises(tg.DataError, match="codes="):
        tg.parse_results(table["y"].mask(table["is_censored"], fill), flags=~table["is_censored"])


@pytest.mark.parametrize("limit_variation", [0, 0.1])
def test_decreasing_limit_is_not_treated_as_an_inverted_flag(table, limit_variation):
    limit = np.where(table.index < 250, 6, 0.15) * (1 + limit_variation * table["L"])
    data = table.assign(y=np.maximum(table["latent"], limit), is_censored=table["latent"] < limit)
    assert data.groupby("is_censored")["y"].median().is_monotonic_increasing
    assert fit_model(data, censored="is_censored").counts["left"] == data["is_censored"].sum()


def test_flags_are_validated_on_the_whole_table_only(table):
    inverted = table.assign(is_censored=~table["is_censored"])
    with pytest.raises(tg.DataError, match="codes="):
        fit_by_well(inverted, censored="is_censored")
    assert np.isfinite(fit_model(table, censored="is_censored").log_predictive(inverted)).all()
    assert (
        len(fit_by_well(pd.concat([table, inverted[:40].assign(well=9)]), censored="is_censored"))
        == 5
    )
    fit = fit_model(inverted, censored="is_censored", codes={True: "left", False: "exact"})
    signs = inverted.assign(is_censored=np.where(inverted["is_censored"], "<", ""))
    assert_same_coefficients(fit_model(signs, censored="is_censored"), fit)


def test_boolean_flags_at_an_upper_limit_are_not_read_as_left_censored(qpcr_table):
    low_values = qpcr_table["y"].mask(qpcr_table["is_censored"], np.linspace(30, 39, 200))
    for values, flags, upper in [
        (qpcr_table["y"], qpcr_table["is_censored"], None),
        (qpcr_table["y"], ~qpcr_table["is_censored"], None),
        (qpcr_table["y"], ~qpcr_table["is_censored"], 40),
        (low_values, qpcr_table["is_censored"], 40),
    ]:
        with pytest.raises(tg.DataError, match=r'codes=.*"right"'):
            tg.parse_results(values, flags=flags, upper=upper)
    bounds = tg.parse_results(
        qpcr_table["y"].clip(32),
        flags=qpcr_table["is_censored"] | (qpcr_table["y"] <= 32),
        upper=40,
    )
    assert np.isinf(bounds).sum().tolist() == [
        (qpcr_table["y"] <= 32).sum(),
        qpcr_table["is_censored"].sum(),
    ]


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize("columns", [("text", None), ("y", "flag"), ("masked", "flag")])
def test_non_detect_above_the_last_cycle_requires_a_code(qpcr_table, side, columns):
    data = qpcr_table.assign(
        flag=np.where(qpcr_table["is_censored"], "ND", ""),
        masked=qpcr_table["y"].mask(qpcr_table["is_censored"]),
    )
    formula = f"{columns[0]} ~ 1"
    flags = columns[1]
    with pytest.raises(tg.DataError, match=r'codes=\{"ND": "right"\}'):
        tg.TobitGAM(formula, data, censored=flags, **{side: 40})
    model = tg.TobitGAM(formula, data, censored=flags, upper=40, codes={"ND": "right"})
    assert model.counts["right"] == qpcr_table["is_censored"].sum()


@pytest.mark.parametrize(("flag", "codes"), [("J", None), ("E", {"E": "exact"})])
def test_estimates_do_not_contradict_their_limit(flag, codes):
    values = [1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 2, 3]
    with pytest.raises(tg.DataError, match="6 of its 8 measured values below"):
        tg.parse_results(values, flags=["U"] + [""] * 8, limit=1)
    flags = ["U"] + [flag] * 6 + [""] * 2
    text = [f"{value} {qualifier}" for value, qualifier in zip(values, flags, strict=True)]
    assert tg.parse_results(values, flags=flags, limit=1, codes=codes)["hi"].tolist() == values
    assert tg.parse_results(text, limit=1, codes=codes)["hi"].tolist() == values


@pytest.mark.parametrize("sentinel", [-999, -9999, -99.9, -9, -1, -12345, 9999])
@pytest.mark.parametrize("flag_values", [(True, False), ("<", "")])
def test_sentinel_is_rejected_as_a_limit(table, sentinel, flag_values):
    data = table.assign(
        y=table["y"].mask(table["is_censored"], sentinel),
        flag=np.where(table["is_censored"], *flag_values),
    )
    with pytest.raises(tg.DataError, match="placeholder is not a limit"):
        tg.TobitGAM("y ~ x", data, censored="flag")
    fit = fit_model(data, censored="flag", lower="L", codes={sentinel: "left"})
    assert_same_coefficients(fit, fit_model(table, lower="L"))


def test_sentinel_is_rejected_as_a_result(table):
    data = table.assign(y=table["y"].mask(table.index == table["y"].idxmax(), -999))
    with pytest.raises(tg.DataError, match="-999 in 1 row"):
        tg.TobitGAM("y ~ x", data, censored="is_censored")


@pytest.mark.parametrize("limit", [0, -0.01, -9, -99])
def test_true_limit_may_be_negative(data, limit):
    bounds = tg.parse_results(data["y"] + limit, flags=data["y"] == 0)
    assert (bounds["hi"][data["y"] == 0] == limit).all()


def test_thousands_separator_is_validated_on_the_whole_table_only():
    cells = ["<20", "350", "1.200", "48.200", "75"]
    data = pd.DataFrame({"y": cells * 2, "well": [0] * 5 + [1] * 5})
    with pytest.raises(tg.DataError, match="decimal="):
        tg.fit_many("y ~ 1", data, by="well", progress=False)
    data.loc[1, "y"] = "350.5"
    fits = tg.fit_many("y ~ 1", data, by="well", progress=False)
    assert fits[1].sigma == tg.TobitGAM("y ~ 1", data[5:], decimal=".").fit().sigma


@pytest.mark.parametrize(
    ("flag", "codes"), [("Y", DETECTION_CODES), (1, DETECTION_CODES), ("Detected", {})]
)
@pytest.mark.parametrize("has_values", [True, False])
def test_missing_detection_flags_require_a_code(table, flag, codes, has_values):
    data = table.assign(flag=np.where(table["is_censored"], None, flag))
    data["y"] = data["y"].where(~data["is_censored"] | has_values)
    for fit_function in (fit_model, fit_by_well):
        with pytest.raises(tg.DataError, match=r'\{"": "left"\}'):
            fit_function(data, censored="flag", lower="L", codes=codes)
    fit = fit_model(data, censored="flag", lower="L", codes=codes | {"": "left"})
    assert_same_coefficients(fit, fit_model(table, lower="L"))


@pytest.mark.parametrize("lower", [0, 10])
def test_non_detect_requires_a_code_if_values_approach_the_upper_limit(qpcr_table, lower):
    limits = {"lower": lower, "upper": 40}
    censored_count = qpcr_table["is_censored"].sum()
    with pytest.raises(tg.DataError, match=r'codes=\{"ND": "right"\}'):
        tg.TobitGAM("text ~ 1", qpcr_table, **limits)
    for side in ("left", "right"):
        assert (
            tg.TobitGAM("text ~ 1", qpcr_table, codes={"ND": side}, **limits).counts[side]
            == censored_count
        )
    explicit = qpcr_table.replace("ND", "<LOD")
    mirrored = qpcr_table.assign(
        text=(40 + lower - qpcr_table["y"]).astype(str).mask(qpcr_table["is_censored"], "ND")
    )
    for data in (explicit, mirrored):
        assert tg.TobitGAM("text ~ 1", data, **limits).counts["left"] == censored_count


def test_sentinel_is_detected_among_multiple_sentinels(table):
    data = table.assign(y=table["y"].mask(table["x"] > 1.8, -999).mask(table["x"] > 1.9, -888))
    with pytest.raises(tg.DataError, match="-999 in"):
        tg.TobitGAM(
            "y ~ x",
            data.assign(is_censored=data["is_censored"] & (data["y"] > 0)),
            censored="is_censored",
        )


@pytest.mark.parametrize("bound_columns", [["hi"], ["lo", "hi"]])
def test_sentinel_is_rejected_as_an_interval_bound(table, bound_columns):
    valid = table.assign(lo=table["y"].mask(table["is_censored"]), hi=table["y"])
    data = valid.copy()
    formula = "interval(lo, hi) ~ x"
    data.loc[data["is_censored"], bound_columns] = -999
    with pytest.raises(tg.DataError, match=r"-999 in.*both ends blank"):
        tg.TobitGAM(formula, data)
    with pytest.raises(tg.DataError, match="-999 in"):
        tg.fit_many(formula, data, by="well", progress=False)
    assert len(tg.TobitGAM(formula, valid).fit().log_predictive(data)) == len(data)


def test_sentinel_in_the_limit_column_is_treated_like_a_missing_limit(table):
    with pytest.raises(tg.DataError, match=r"-999 for 200 values.*-inf"):
        fit_model(table.assign(L=table["L"].mask(table.index < 200, -999)), lower="L")
    sparse_limits = table.assign(L=table["L"].where(table["is_censored"], -999))
    assert_same_coefficients(fit_model(sparse_limits, lower="L"), fit_model(table, lower="L"))
