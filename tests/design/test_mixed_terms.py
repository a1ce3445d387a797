"""Random effects in lme4's notation, `ar()` terms, and their validation."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg
from simulations.dependent_rows import simulate_visits


@pytest.fixture(scope="module")
def table():
    data, latent = simulate_visits(0, patients=30)
    data = data.assign(
        y=latent.clip(0), site=data["g"] // 5, bed=data["g"] % 5, w=2, row=data.index
    )
    date = pd.Timestamp("2020-01-01") + pd.to_timedelta(365.2425 * data["t"], "D")
    return data.assign(date=date, year=2020 + data["t"], shift=np.tile(["am", "pm"], 90))


def fit_model(terms, data, **options):
    return tg.TobitGAM(f"y ~ t + {terms}", data, lower=0, **options).fit()


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("re(g)", ["re(g)"]),
        ("(t | g)", ["1|g", "t|g", "cor(1, t|g)"]),
        ("(1 + t || g)", ["1|g", "t|g"]),
        ("(0 + t | g)", ["t|g"]),
        ("(t - 1 | g)", ["t|g"]),
        ("(1 | site/bed)", ["1|site", "1|site:bed"]),
        ("(shift || g)", ["1|g", "shift[T.pm]|g"]),
        ("(0 + shift || g)", ["shift[am]|g", "shift[pm]|g"]),
    ],
)
def test_scale_names(table, terms, names):
    assert list(fit_model(terms, table).scales().index) == names


@pytest.mark.parametrize(
    ("terms", "equivalent_terms"),
    [
        ("re(g)", "(1 | g)"),
        ("(1 | g)", "(1 | site:bed)"),
        ("(1 + t || g)", "(1 | g) + (0 + t | g)"),
        ("(1 | site/bed)", "(1 | site) + (1 | g)"),
        ("ar(t, by=g)", "ar(year, by=site:bed)"),
        ("(1 + date | g)", "(1 + I(t - middle) | g)"),
    ],
)
def test_equivalent_formulas_give_the_same_fit(table, terms, equivalent_terms):
    table = table.assign(middle=(table["t"].min() + table["t"].max()) / 2)
    actual = fit_model(terms, table)
    expected = fit_model(equivalent_terms, table)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)
    np.testing.assert_allclose(actual.scales(), expected.scales(), atol=2e-3)
    np.testing.assert_allclose(actual.predict(table), expected.predict(table), atol=2e-3)


def test_group_labels_with_colons_do_not_collide(table):
    pairs = table.assign(a=np.where(table["arm"], "x:y", "x"), b=np.where(table["arm"], "z", "y:z"))
    assert len(fit_model("(1 | a:b)", pairs).curves()) == 2


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("1 | g", {}, "in brackets"),
        ("(0 | g)", {}, "no effect in it"),
        ("(1 | C(g))", {}, "must be a column"),
        ("(s(t) | g)", {}, "of a random effect"),
        ("arm:(1 | g)", {}, "on its own"),
        ("re(g) + (t | g)", {}, "twice"),
        ("C(g) + (1 | g)", {}, "also a linear term"),
        ("(1 | row)", {}, "has one row"),
        ("(1 + t + I(2 * t) | g)", {}, "collinear"),
        ("(1 + arm | g)", {}, "does not change within"),
        ("(1 + year || g)", {}, r"I\(year - 2020\)"),
        ("(1 + C(bed) + C(site) | arm)", {}, r"\(1 \| g/f\)"),
        ("ar(1)", {}, "takes no order"),
        ("ar(t) + ar(date)", {}, "one ar"),
        ("ar(shift)", {}, "numbers or dates"),
        ("ar(arm, by=g)", {}, "two different times"),
        ("ar(t)", {"weights": "w"}, "weights="),
        ("arm", {"sigma": "(1 | g)"}, "sigma cannot"),
    ],
)
def test_invalid_terms_are_rejected(table, terms, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        fit_model(terms, table, **options)


@pytest.mark.parametrize("option", [{"cluster": "site"}, {"robust": True}, {"optimizer": "pymc"}])
@pytest.mark.parametrize("terms", ["(1 | g)", "ar(t)"])
def test_the_error_names_the_incompatible_option(table, terms, option):
    with pytest.raises(tg.TobitGAMError, match=f"{next(iter(option))}=.* cannot be combined"):
        tg.TobitGAM(f"y ~ t + {terms}", table, lower=0).fit(**option)


def test_duplicate_rows_are_rejected_and_replicates_are_accepted(table):
    with pytest.raises(tg.DataError, match="copies"):
        fit_model("ar(t, by=g)", pd.concat([table, table]))
    replicates = table.assign(y=table["y"] * np.random.default_rng(0).lognormal(0, 0.2, len(table)))
    assert (
        fit_model("ar(t, by=g)", pd.concat([table, replicates])).autocorrelation()["estimate"][
            "share"
        ]
        > 0.9
    )


def test_given_and_loo_require_a_mixed_model(table):
    fit = fit_model("arm", table)
    for method in (fit.loo, fit.autocorrelation, lambda: fit.predict(given=table)):
        with pytest.raises(tg.TobitGAMError, match=r"ar\(\)"):
            method()


def test_a_few_duplicate_rows_are_dropped(table):
    with pytest.warns(tg.TobitGAMWarning, match="Dropped 9 rows with the time and value"):
        fit = fit_model("ar(t, by=g)", pd.concat([table, table[table["y"] > 0].head(9)]))
    pd.testing.assert_frame_equal(
        fit.autocorrelation(), fit_model("ar(t, by=g)", table).autocorrelation()
    )


def test_a_random_effect_for_each_visit_is_rejected(table):
    with pytest.raises(tg.DataError, match="for each of their rows"):
        fit_model("(C(visit) | g)", table.assign(visit=table.index % 6))
