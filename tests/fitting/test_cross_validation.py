import numpy as np
import pandas as pd
import pytest
from helpers import add_bounds, compute_pointwise_log_likelihood, fit_reference_tobit, simulate_data

import bayes_tobitgam as tg


def build_truncated_power_basis(x, kappa):
    """Return a truncated power basis for the same spline space, with knots from all rows."""
    degree = min(3, kappa - 1)
    knots = np.quantile(np.unique(x), np.linspace(0, 1, kappa - degree + 1))[1:-1]
    columns = [x**power for power in range(degree + 1)]
    return np.column_stack(columns + [np.maximum(x - knot, 0) ** 3 for knot in knots])


def test_scores_match_explicit_loop_over_folds():
    data = add_bounds(simulate_data(120))
    fit = tg.TobitGAM("interval(lo, hi) ~ s(x) + z", data, kappa=[2, 3, 6]).fit()
    lo = data["lo"].to_numpy()
    hi = data["hi"].to_numpy()
    folds = fit.folds.to_numpy()
    for kappa, row in fit.cv.iterrows():
        x = np.column_stack([build_truncated_power_basis(data["x"].to_numpy(), kappa), data["z"]])
        x = np.linalg.qr(x)[0] * np.sqrt(len(x))
        scores = np.empty(len(x))
        for is_held_out in (folds == fold for fold in range(5)):
            beta, sigma, _ = fit_reference_tobit(
                x[~is_held_out], lo[~is_held_out], hi[~is_held_out]
            )
            scores[is_held_out] = compute_pointwise_log_likelihood(
                lo[is_held_out], hi[is_held_out], x[is_held_out] @ beta, sigma
            )
        assert row["score"] == pytest.approx(scores.sum(), abs=1e-4)
        assert row["se"] == pytest.approx(scores.std(ddof=1) * np.sqrt(len(x)), rel=1e-4)
    assert fit.kappa == {"s(x)": fit.cv["score"].idxmax()}


def test_folds_are_balanced_reproducible_and_seeded(data):
    model = tg.TobitGAM("y ~ s(x) + C(site)", data, lower=0)
    folds = model.fit().folds
    counts = pd.crosstab([data["y"] == 0, data["site"]], folds)
    assert (counts.max(axis=1) - counts.min(axis=1) <= 1).all()
    assert folds.equals(model.fit().folds)
    assert not folds.equals(model.fit(seed=1).folds)
    assert model.fit(folds=folds.iloc[::-1]).cv.equals(model.fit().cv)


def test_user_fold_labels_stay_aligned_after_dropping_rows(data):
    labels = np.tile(list("abcd"), 50)
    data.loc[3, "x"] = np.nan
    with pytest.warns(tg.TobitGAMWarning, match="Dropped 1 row"):
        model = tg.TobitGAM("y ~ s(x)", data, lower=0)
    assert model.fit(folds=labels).folds.tolist() == np.delete(labels, 3).tolist()
    with pytest.raises(tg.DataError, match="7 labels"):
        model.fit(folds=labels[:7])


@pytest.mark.parametrize("censored_rows", [0, 6])
def test_only_detected_row_of_a_level_is_never_held_out(data, censored_rows):
    detected_index = data.index[data["y"] > 0][0]
    data.loc[[detected_index, *data.index[data["y"] == 0][:censored_rows]], "site"] = "Rare"
    fit = tg.TobitGAM("y ~ s(x) + C(site)", data, lower=0).fit()
    assert fit.folds.index[fit.folds == -1].tolist() == [detected_index]
    assert fit.cv.loc[4, "status"] == "ok"
    assert fit.kappa["s(x)"] > 3


def test_folds_that_coincide_with_a_factor_are_rejected(data):
    with pytest.raises(tg.FitError, match="each contain several levels"):
        tg.TobitGAM("latent ~ s(x) + site", data, lower=-9).fit(folds=data["site"])


def test_a_kappa_without_an_estimate_is_skipped(data):
    data.loc[data["x"] > 0.6, "y"] = 0.0
    fit = tg.TobitGAM("y ~ s(x)", data, lower=0, kappa=[3, 12]).fit()
    assert fit.kappa == {"s(x)": 3}
    assert np.isnan(fit.cv.loc[12, "score"])
    assert fit.cv.loc[12, "status"].startswith("no MLE")


def test_selection_falls_back_to_linear_terms(data):
    data["x"] = np.arange(len(data)) % 3
    data.loc[data["x"] == 2, "y"] = 0.0
    with pytest.warns(tg.TobitGAMWarning, match="straight line"):
        assert tg.TobitGAM("y ~ s(x)", data, lower=0).fit().kappa == {"s(x)": 2}


def test_kappa_is_capped_or_fixed_per_term(data):
    data["dose"] = np.arange(len(data)) % 3
    fit = tg.TobitGAM("y ~ s(x) + s(dose) + s(z, kappa=4)", data, lower=0, kappa=[7, 8]).fit()
    assert fit.kappa == {"s(x)": fit.cv["score"].idxmax(), "s(dose)": 3, "s(z)": 4}
