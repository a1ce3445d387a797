"""Default folds do not depend on levels' names, covariates' signs and units, or row order."""

import numpy as np
import pandas as pd
import pytest

import bayes_tobitgam as tg


def simulate_panel(seed):
    """Return 24 patients at 6 visits, with continuous, skewed and exactly symmetric covariates."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(24), 6)
    data = pd.DataFrame(
        {
            "x": rng.uniform(size=144),
            "dose": rng.poisson(3, 144),
            "day": np.tile(np.arange(6), 24),
            "t": np.linspace(0, 1, 144),
            "treated": patient % 2,
            "patient": [f"P{index}" for index in patient],
            "site": np.array(list("ABCD"))[patient // 6],
            "lab": rng.choice(list("PQR"), 144),
            "count": rng.integers(1, 4, 144),
        }
    )
    # Rounding produces ties among the detected values too.
    return data.assign(y=rng.normal(0.5 + np.sin(6 * data["x"]) / 2).round(1).clip(0))


def reencode_table(data, seed):
    """Return `data` with shuffled rows, permuted level names and affinely mapped covariates."""
    rng = np.random.default_rng(seed)
    data = data.sample(frac=1, random_state=seed)
    for name in ("patient", "site", "lab"):
        levels = data[name].unique()
        data[name] = data[name].map(dict(zip(levels, rng.permutation(levels), strict=True)))
    for index, name in enumerate(("x", "dose", "day", "t", "treated")):
        sign = -1 if (seed + index) % 2 else 1
        data[name] = sign * 2.54 * data[name] + rng.normal(0, 10)
    return data


@pytest.mark.parametrize(
    ("terms", "options", "fit_options"),
    [
        ("s(x)", {}, {}),
        ("s(t)", {}, {}),
        ("s(dose) + site * lab", {}, {}),
        ("s(day) + treated + lab", {"weights": "count"}, {}),
        ("s(day) + patient", {}, {}),
        ("s(day) + treated", {}, {"cluster": "patient"}),
        ("s(x) + lab", {}, {"robust": True}),
    ],
)
def test_scores_are_invariant_to_encoding(terms, options, fit_options):
    for seed in range(4):
        data = simulate_panel(seed)
        expected, actual = (
            tg.TobitGAM(f"y ~ {terms}", table, lower=0, kappa=[3, 4], **options).fit(**fit_options)
            for table in (data, reencode_table(data, seed))
        )
        pd.testing.assert_frame_equal(actual.cv, expected.cv, rtol=1e-5)
        assert actual.kappa == expected.kappa


@pytest.mark.parametrize("terms", ["s(x) + site", "day + ar(t, by=patient) + (1 | lab)"])
def test_each_distinct_row_keeps_its_fold(terms):
    for seed in range(2):
        data = simulate_panel(seed)
        expected, actual = (
            tg.TobitGAM(f"y ~ {terms}", table, lower=0).fit().folds.sort_index()
            for table in (data, reencode_table(data, seed))
        )
        pd.testing.assert_series_equal(actual, expected)


def test_clusters_are_held_out_whole_in_balanced_seeded_folds():
    data = simulate_panel(0)
    model = tg.TobitGAM("y ~ s(x)", data, lower=0)
    folds = model.fit(cluster="patient").folds
    assert (folds.groupby(data["patient"]).nunique() == 1).all()
    assert sorted(folds.value_counts()) == [24, 30, 30, 30, 30]
    assert not folds.equals(model.fit(cluster="patient", seed=1).folds)
