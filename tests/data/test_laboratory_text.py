import math
import random

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg

INF = math.inf
NAN = math.nan


def parse_bounds(values, **options):
    return tg.parse_results(values, **options).to_numpy()


def assert_bounds_equal(values, expected, **options):
    np.testing.assert_array_equal(parse_bounds(values, **options), expected)


def test_signs_and_qualifiers():
    cells = {
        "3.2": (3.2, 3.2),
        "<1": (-INF, 1),
        "< 2.00E+1": (-INF, 20),
        "<=5": (-INF, 5),
        "≤5": (-INF, 5),
        ">2,400.5": (2400.5, INF),
        "0.5 U": (-INF, 0.5),
        "0.7 J": (0.7, 0.7),
        "ND(0.5)": (-INF, 0.5),
        "ND (<0.5)": (-INF, 0.5),
        "BLQ<(1.00)": (-INF, 1),
        "<.01 UJ": (-INF, 0.01),
        "0.5U": (-INF, 0.5),
        "0.5 mg/L (U)": (-INF, 0.5),
        "<20 Detected": (-INF, 20),
        "\u00a0−0.25 ": (-0.25, -0.25),
        "1 200": (1200, 1200),
        "4 R": (NAN, NAN),
    }
    assert_bounds_equal(list(cells), list(cells.values()), limit=7)


@pytest.mark.parametrize(
    "word", ["ND", "n.d.", "BLQ", "<LLOQ", "<LOD", "< LOD", "Not Detected", "Target Not Detected"]
)
def test_non_detect_without_a_number_uses_the_row_limit(word):
    cells = [word, word.lower(), word.upper()]
    assert_bounds_equal(cells, [(-INF, 1), (-INF, 2), (-INF, 3)], limit=[1, 2, 3])
    with pytest.raises(tg.DataError, match="no limit in row 1"):
        parse_bounds(cells, limit=[1, None, 3])


def test_decimal_commas():
    assert_bounds_equal(["<0,004", "0,12", "1,500"], [(-INF, 0.004), (0.12, 0.12), (1.5, 1.5)])
    assert_bounds_equal(["1.234,5", 0.25], [(1234.5, 1234.5), (0.25, 0.25)])
    assert_bounds_equal([">2,400", "3.2"], [(2400, INF), (3.2, 3.2)])
    assert_bounds_equal(["1,000"], [(1, 1)], decimal=",")
    assert_bounds_equal(["1,000"], [(1000, 1000)], decimal=".")


@pytest.mark.parametrize("cells", [["1,000", "<2,500", "40"], ["0,5", "0.5"], ["0,5", "1.234"]])
def test_ambiguous_decimal_mark_is_rejected(cells):
    with pytest.raises(tg.DataError, match="decimal="):
        parse_bounds(cells)


@pytest.mark.parametrize(
    "cells",
    [["<20", "350", "1.200", "48.200"], ["<20", "1.200"], [350, "1.200"], ["40 U", "7.500 J"]],
)
def test_ambiguous_thousands_separator_is_rejected(cells):
    with pytest.raises(tg.DataError, match="decimal="):
        parse_bounds(cells)
    assert parse_bounds(cells, decimal=",")[-1, 0] == pytest.approx(
        1000 * parse_bounds(cells, decimal=".")[-1, 0]
    )


@pytest.mark.parametrize("other", ["<1", ">100", "0.350", "35.5", "<1.000"])
def test_three_decimals_are_read_where_nothing_suggests_thousands(other):
    assert parse_bounds(["1.200", "48.200", other])[:2, 0].tolist() == [1.2, 48.2]


@pytest.mark.parametrize("word", ["DL", "dl", "ML", "UL", "NM", "K g/L"])
def test_qualifier_is_not_a_unit(word):
    with pytest.raises(tg.DataError, match="codes="):
        parse_bounds([f"0.5 {word}", "2"])
    assert_bounds_equal([f"0.5 {word}"], [(-INF, 0.5)], codes={word: "left"})


@pytest.mark.parametrize("unit", ["mg/dL", "MG/DL", "mL", "µL", "nM", "ng", "MG"])
def test_units_that_resemble_qualifiers_are_read(unit):
    assert_bounds_equal([f"0.5 {unit}"], [(0.5, 0.5)])


def test_named_limits_and_lists_of_qualifiers():
    cells = ["<BLQ", "<LLQ", "Trace", ">ULQ", "3 H;U", "3 EST", "3 J, H"]
    expected = [(-INF, 1)] * 3 + [(9, INF), (-INF, 3), (3, 3), (3, 3)]
    assert_bounds_equal(cells, expected, limit=1, upper=9)


@pytest.mark.parametrize("other", ["<", ">", "E"])
def test_r_among_usgs_remarks_needs_a_code(other):
    values = [1, 2, 3]
    flags = [other, "R", None]
    codes = {"E": "exact"}
    with pytest.raises(tg.DataError, match=r'radiochemical.*codes=\{"R"'):
        parse_bounds(values, flags=flags, codes=codes)
    assert parse_bounds(values, flags=flags, codes=codes | {"R": "left"})[1].tolist() == [-INF, 2]


def test_r_among_validation_qualifiers_marks_a_rejected_result():
    assert_bounds_equal([1, 2, 3], [(-INF, 1), (2, 2), (NAN, NAN)], flags=["U", "J", "R"])
    assert np.isnan(parse_bounds(range(1, 21), flags=["R"] + [""] * 19)).sum() == 2
    with pytest.raises(tg.DataError, match="radiochemical"):
        parse_bounds(range(1, 21), flags=["R", ""] * 10)


def test_one_column_can_contain_lower_and_upper_limits():
    data = pd.DataFrame(
        {
            "y": [None, None, 3, 4, 5],
            "flag": ["<", ">", "", "", ""],
            "limit": [1, 9, 1, None, 9],
        }
    )
    expected = [(-INF, 1), (9, INF), (3, 3), (4, 4), (5, 5)]
    assert_bounds_equal(
        data["y"], expected, flags=data["flag"], limit=data["limit"], upper=data["limit"]
    )
    limit_options = {"lower": "limit", "upper": "limit"}
    fit = tg.TobitGAM("y ~ 1", data, censored="flag", **limit_options).fit()
    bounds = pd.DataFrame(expected, columns=["lo", "hi"])
    assert fit.sigma == pytest.approx(tg.TobitGAM("interval(lo, hi) ~ 1", bounds).fit().sigma)
    assert np.isfinite(fit.log_predictive(data)).all()
    with pytest.raises(tg.DataError, match="either limit"):
        tg.TobitGAM("y ~ 1", data.assign(flag=data["flag"] != ""), censored="flag", **limit_options)
    with pytest.raises(tg.DataError, match="which side"):
        tg.TobitGAM("y ~ 1", data, **limit_options)


def test_single_unit_is_accepted_and_mixed_units_are_rejected():
    assert_bounds_equal(["< 0,001 mg/l", "0,02 mg/L"], [(-INF, 0.001), (0.02, 0.02)])
    assert_bounds_equal(["5 µg/l", "5ug/L", "5 μg/l U"], [(5, 5), (5, 5), (-INF, 5)])
    assert_bounds_equal(["5 U/L"], [(5, 5)])
    with pytest.raises(tg.DataError, match="'20 µg/l' in row 2, whose unit differs"):
        parse_bounds(["< 0,001 mg/l", "0,02 mg/l", "20 µg/l"])


@pytest.mark.parametrize(
    "cell",
    ["3>2", "<<1", "<", "1<x", "1-5", "5 K", "0.5 B", ">5 U", "1.2.3", "10²", "1 2", "-", "some",
     "5 E", "E5", "ND.5", "1/2", "inf", "1_000", "0x10", "5 mg/l 6", "J"],
)  # fmt: skip
def test_invalid_cell_error_names_the_row_and_text(cell):
    with pytest.raises(tg.DataError) as error:
        parse_bounds(pd.Series(["1", cell], index=["a", "b"]), limit=0.1)
    assert f"{cell!r} in row 'b'" in str(error.value)


def test_failed_results_are_missing_and_never_non_detects(data):
    failure_codes = ["Invalid", "Failed", "NOT DONE", "Not Reported", "", None]
    assert_bounds_equal(failure_codes, [(NAN, NAN)] * 6, limit=0.05)
    results = [*failure_codes, *(f"{value:.3f}" if value else "<0" for value in data["y"][6:])]
    with pytest.warns(tg.TobitGAMWarning, match=r"Dropped 6 rows .*\(y: 6\)"):
        assert tg.TobitGAM("y ~ z", data.assign(y=results), lower=0).counts["dropped"] == 6


def test_substituted_values_in_flagged_rows_are_replaced_by_the_limit():
    substitutes = [0, None, 0.025, 0.05 / math.sqrt(2), "*Non-detect"]
    assert_bounds_equal(substitutes, [(-INF, 0.05)] * 5, flags=["Not Detected"] * 5, limit=0.05)
    with pytest.raises(tg.DataError, match="no limit"):
        parse_bounds([0], flags=["Not Detected"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            ["Not Detected", "Below Detection Limit", "Below Reporting Limit", "*Non-detect",
             "Present Below Quantification Limit", "<", "U", "UJ"],
            (-INF, 2),
        ),
        (["Y", 1.0], (-INF, 2)),
        (["Present Above Quantification Limit", ">"], (2, INF)),
        (["J", "N", "", " ", None, 0], (2, 2)),
        (["R"], (NAN, NAN)),
    ],
)  # fmt: skip
def test_agency_flags(flags, expected):
    assert_bounds_equal([2] * len(flags), [expected] * len(flags), flags=flags)


def test_ambiguous_flags_are_listed_and_can_be_mapped():
    flags = ["E", "M", "K", 2]
    with pytest.raises(tg.DataError, match=r"2, 'E', 'K', 'M'.*codes=\{"):
        parse_bounds([1] * 4, flags=flags)
    codes = {"E": "exact", "M": "missing", "K": "left", 2: "right"}
    assert_bounds_equal(
        [1] * 4, [(1, 1), (NAN, NAN), (-INF, 1), (1, INF)], flags=flags, codes=codes
    )
    assert_bounds_equal([2, 2], [(2, INF), (2, 2)], flags=[2, 0], codes=codes)
    assert_bounds_equal(["3 K", "k"], [(-INF, 3), (-INF, 1)], codes=codes, limit=1)


def test_code_can_be_a_numeric_sentinel():
    for cells in ([-999, 2.5], ["-999.00", "2.5"], ["-999,0", "2,5"], [-999.0, "2.5"]):
        for flags in (None, ["", "="]):
            assert_bounds_equal(
                cells, [(NAN, NAN), (2.5, 2.5)], flags=flags, codes={-999: "missing"}
            )


@pytest.mark.parametrize("flags", [[False, True], [0, 1], ["No", "Y"], ["0.0", "1.0"]])
def test_mapping_of_true_and_false_covers_their_synonyms(flags):
    assert_bounds_equal([1, 2], [(-INF, 1), (2, 2)], flags=flags, codes={0: "left", 1: "exact"})
    with pytest.raises(tg.DataError, match="unknown"):
        parse_bounds([1, 2], flags=flags, codes={"Y": "exact"})


def test_new_rows_use_the_fitted_decimal_mark_and_unit():
    data = pd.DataFrame({"y": ["<0,5 mg/l", "1,25 mg/l", "2,5 mg/l", "3,125 mg/l"] * 3})
    fit = tg.TobitGAM("y ~ 1", data).fit()
    assert fit.log_predictive(data.iloc[[3]])[3] == pytest.approx(fit.log_predictive(data)[3])
    with pytest.raises(tg.DataError, match="fitted in mg/l"):
        fit.log_predictive(pd.DataFrame({"y": ["1,25 µg/l"]}))


def test_unflagged_ties_at_a_limit_are_rejected():
    with pytest.raises(tg.DataError, match="2 values at or beyond upper="):
        tg.TobitGAM("y ~ 1", pd.DataFrame({"y": ["<1", "2", "100", "100"]}), upper=100)
    with pytest.warns(tg.TobitGAMWarning, match="2 values at or beyond upper=.*as measured"):
        tg.TobitGAM("y ~ 1", pd.DataFrame({"y": ["<1", "2", "3", "104", "130"]}), upper=100)


@pytest.mark.parametrize("flag", ["=", ">"])
def test_text_and_flag_must_not_contradict(flag):
    with pytest.raises(tg.DataError, match="contradict"):
        parse_bounds(["<1"], flags=[flag])


def test_all_response_encodings_give_the_same_fit(data):
    value = np.exp(data["latent"]).round(3)
    data = data.assign(limit=np.where(data.index % 2, 0.5, 1.0))
    is_left = value <= data["limit"]
    is_right = value >= 6
    y = value.clip(data["limit"], 6)
    sign = np.select([is_left, is_right], ["<", ">"], "")
    data = data.assign(
        y=y,
        sign=sign,
        half=y.mask(is_left, y / 2),
        text=sign + y.astype(str),
        german=lambda table: table["text"].str.replace(".", ",") + " mg/l",
        excel=lambda table: table["text"].astype(object).mask(sign == "", y).mask(is_left, "ND"),
        plain_text=y.astype(str),
    )
    options_by_response = {
        "y": {"lower": "limit", "upper": 6},
        "plain_text": {"lower": "limit", "upper": 6},
        "half": {"censored": "sign", "lower": "limit"},
        "text": {},
        "german": {},
        "excel": {"lower": "limit"},
        "interval(lo, hi)": {},
    }
    data = data.join(tg.parse_results(data["text"]))
    expected, *other_fits = (
        tg.TobitGAM(f"{response} ~ s(x) + z", data, transform="log", **options).fit()
        for response, options in options_by_response.items()
    )
    assert min(expected.counts["left"], expected.counts["right"]) > 5
    detected = data[sign == ""]
    for fit in other_fits:
        pd.testing.assert_frame_equal(fit.predict(), expected.predict())
        pd.testing.assert_frame_equal(fit.cv, expected.cv)
        pd.testing.assert_series_equal(
            fit.log_predictive(detected), expected.log_predictive(detected)
        )


def test_ties_at_the_minimum_warn_and_remain_exact(data):
    with pytest.warns(tg.TobitGAMWarning, match="substituted limits"):
        assert tg.TobitGAM("y ~ z", data, lower=-INF).counts["exact"] == 200


def test_rounded_values_at_a_flagged_limit_do_not_warn():
    detected_cells = ["0.01"] * 42 + ["0.011", "0.012", "0.014"] + ["0.02"] * 33 + ["0.05"] * 9
    model = tg.TobitGAM("y ~ 1", pd.DataFrame({"y": ["<0.01"] * 100 + detected_cells}))
    assert model.counts["exact"] == len(detected_cells)
    with pytest.warns(tg.TobitGAMWarning, match="substituted limits"):
        tg.TobitGAM("y ~ 1", pd.DataFrame({"y": ["<0.01"] * 5 + ["0.005"] * 150 + detected_cells}))


@pytest.mark.parametrize("seed", range(10))
def test_formatted_results_round_trip(seed):
    rng = random.Random(seed)
    separator_table = rng.choice([str.maketrans("", ""), str.maketrans(",.", ".,")])
    unit = rng.choice(["", " mg/l", "µg/m³", " cfu/100 mL"])
    cells = []
    expected = []
    for _ in range(200):
        digits = format(rng.lognormvariate(0, 5), rng.choice([".2f", ",.1f", ".3E", ".0f", ".5f"]))
        value = float(digits.replace(",", ""))
        side = rng.choice("<=>")
        template = rng.choice(
            {"<": ["<{}", "< {}", "≤{}"], "=": ["{}", " {} J"], ">": [">={}"]}[side]
        )
        cells.append(template.format(digits.translate(separator_table) + unit))
        expected.append((-INF if side == "<" else value, INF if side == ">" else value))
    assert_bounds_equal(cells, expected)


def test_random_text_parses_to_its_number_or_raises_data_error():
    rng = random.Random(0)
    parsed_count = 0
    tokens = [*"0159<>=.,- ()eUJ/x²", "ND", "mg/l", "12"]
    for _ in range(4000):
        cell = "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        try:
            ((lo, hi),) = parse_bounds([cell], limit=777, decimal=".")
        except tg.DataError:
            continue
        if (
            digits := cell.replace("mg/l", "")
            .strip(" <>=()UJND,")
            .replace(",", "")
            .replace(" ", "")
        ):
            if not any(character.isdigit() for character in digits) or hi == 777:
                continue
            parsed_count += 1
            number = float(digits.replace("J-", "").rstrip("(.UJND-"))
            assert (lo if ">" in cell else hi) == number, cell
            assert (lo == -INF) == any(mark in cell.replace("J", "") for mark in "<UN"), cell
    assert parsed_count > 300
