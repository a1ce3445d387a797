"""Flags whose meaning depends on the agency, and values tied at a limit."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

EXACT = (2, 2)
LEFT = (-np.inf, 2)
MISSING = (np.nan, np.nan)


def parse_flags(flags, codes=None):
    return tg.parse_results([2] * len(flags), flags=flags, codes=codes).to_numpy()


@pytest.mark.parametrize("other_flags", [[""], ["<", ""], ["U", "J"], ["Not Detected", "EST"]])
@pytest.mark.parametrize("flag", ["D", "Q", "d", "D;Q", "J, Q", "LQ", "n.n.", "LOB", "UDL", "LE"])
def test_flag_that_censors_at_some_agency_needs_a_code(flag, other_flags):
    with pytest.raises(tg.DataError, match=r"differs between agencies.*codes=\{"):
        parse_flags([flag, *other_flags])


def test_codes_resolve_ices_flags():
    bounds = parse_flags(["<", "D", "Q", "D;Q", "d", ""], {"D": "left", "Q": "left"})
    np.testing.assert_array_equal(bounds, [LEFT] * 5 + [EXACT])


@pytest.mark.parametrize("evidence", ["HMSR", "H2", "J;FDL", "Value Decensored"])
def test_portal_flags_identify_the_convention(evidence):
    np.testing.assert_array_equal(parse_flags(["D", "Q", "LQ", "N", evidence]), [EXACT] * 5)
    with pytest.raises(tg.DataError, match=r"'n\.n\.'"):
        parse_flags(["n.n.", evidence])


def test_ambiguous_code_in_a_censored_list_needs_no_code():
    np.testing.assert_array_equal(parse_flags(["D;U", ""]), [LEFT, EXACT])


def test_ambiguous_list_in_the_result_text_needs_a_code():
    with pytest.raises(tg.DataError, match="codes="):
        tg.parse_results(["2 D;Q"])
    bounds = tg.parse_results(["2 D;Q"], codes={"D": "left", "Q": "left"})
    np.testing.assert_array_equal(bounds, [LEFT])


def test_convention_is_identified_on_the_whole_table():
    data = pd.DataFrame({"y": np.tile(np.arange(1.0, 9), 2), "site": np.repeat(["a", "b"], 8)})
    data["flag"] = ["U", "HMSR", *[""] * 6, "U", "D", *[""] * 6]
    fits = tg.fit_many("y ~ 1", data, by="site", censored="flag", progress=False)
    assert list(fits) == ["a", "b"]
    with pytest.raises(tg.DataError, match="differs between agencies"):
        tg.fit_many("y ~ 1", data.replace("HMSR", ""), by="site", censored="flag", progress=False)


@pytest.mark.parametrize("flags", [["Y", "U", "J"], ["Y", "HMSR"], ["y", "<"], ["Y", "R"]])
def test_y_among_qualifiers_needs_a_code(flags):
    with pytest.raises(tg.DataError, match=r"codes=\{'[Yy]'"):
        parse_flags(flags)


def test_y_mapped_to_exact_applies_within_lists():
    bounds = parse_flags(["Y", "U", "J;Y", "U;Y"], {"Y": "exact"})
    np.testing.assert_array_equal(bounds, [EXACT, LEFT, EXACT, LEFT])


def test_n_outside_boolean_and_validation_flags_needs_a_code():
    with pytest.raises(tg.DataError, match=r"codes=\{'N'"):
        parse_flags(["N", "L", ""], {"L": "left"})


@pytest.mark.parametrize("flags", [["Y", "N", "N/A"], [1, 0, None], ["yes", "no", ""]])
def test_boolean_flags_need_no_code(flags):
    np.testing.assert_array_equal(parse_flags(flags), [LEFT, EXACT, EXACT])


def test_boolean_flags_may_have_a_code_for_missing():
    np.testing.assert_array_equal(parse_flags([1, 0, 9], {9: "missing"}), [LEFT, EXACT, MISSING])


def test_unused_categories_are_ignored():
    flags = pd.Series(["Y", "N"], dtype=pd.CategoricalDtype(["Y", "N", "U", "K"]))
    np.testing.assert_array_equal(parse_flags(flags), [LEFT, EXACT])


@pytest.mark.parametrize("flags", [[1, 10], [1.0, 10.0], ["1", "10"]])
def test_one_among_numeric_codes_needs_a_code(flags):
    with pytest.raises(tg.DataError, match=r"codes=\{1: "):
        parse_flags(flags, {10: "left"})
    with pytest.raises(tg.DataError, match=r"10'?, 1 "):
        parse_flags(flags)
    np.testing.assert_array_equal(parse_flags(flags, {1: "exact", 10: "left"}), [EXACT, LEFT])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["TR", "H4;TR"], LEFT),
        (["DEE", "EC"], MISSING),
        (["H4", "HTI", "ISPT", "K5", "F1", "%", "#", "V1;J", "=="], EXACT),
    ],
)
def test_newer_portal_codes_and_double_equals(flags, expected):
    np.testing.assert_array_equal(parse_flags(flags), [expected] * len(flags))


def make_tied_table(tie_flag):
    values = [*[500] * 30, *np.geomspace(510, 90_000, 70).round()]
    flags = ["Not Detected"] * 20 + [tie_flag] * 10 + ["Detected"] * 70
    return pd.DataFrame({"y": values, "flag": flags})


@pytest.mark.parametrize("tie_flag", ["Detected", "", "="])
def test_ties_at_a_limit_are_rejected_if_other_rows_are_flagged(tie_flag):
    data = make_tied_table(tie_flag)
    with pytest.raises(tg.DataError, match="10 values at or beyond lower="):
        tg.TobitGAM("y ~ 1", data, censored="flag", lower=500)
    with pytest.raises(tg.DataError, match="10 values at or beyond lower="):
        tg.parse_results(data["y"], flags=data["flag"], limit=500)


def test_ties_at_an_upper_limit_are_rejected():
    with pytest.raises(tg.DataError, match="10 values at or beyond upper="):
        tg.parse_results([">100"] * 5 + [100] * 10 + list(range(40, 100)), upper=100)


def test_ties_flagged_as_estimates_are_exact():
    data = make_tied_table("J")
    bounds = tg.parse_results(data["y"], flags=data["flag"], limit=500)
    assert (bounds["lo"] == 500).sum() == 10


@pytest.mark.parametrize("log_median", [-2, 0, 2])
@pytest.mark.parametrize("log_sd", [0.5, 1, 2])
def test_ties_from_rounding_to_the_limit_are_accepted(log_median, log_sd):
    values = np.random.default_rng(0).lognormal(log_median, log_sd, 2000).round()
    flags = np.where(values < 1, "<", "")
    bounds = tg.parse_results(np.maximum(values, 1), flags=flags, limit=1)
    assert (bounds["lo"] == 1).sum() == (values == 1).sum()
