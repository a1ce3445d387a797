"""Transitions that stop at `max_treedepth`."""

import numpy as np
import pytest

import bayes_tobitgam as tg


def test_saturation_is_reported_before_and_after_saving(ammonium_fit, tmp_path):
    with pytest.warns(tg.TobitGAMWarning, match="maximum tree depth.*larger max_treedepth"):
        posterior = ammonium_fit.sample(200, chains=2, max_treedepth=2, progress=False)
    posterior.save(tmp_path / "posterior.nc")
    for result in (posterior, tg.load(tmp_path / "posterior.nc")):
        stats = result.to_arviz()["sample_stats"]
        is_saturated = stats["reached_max_treedepth"].to_numpy()
        assert is_saturated.mean() > 0.5
        assert (stats["depth"].to_numpy()[is_saturated] == 2).all()
        diagnostics = result.diagnostics()
        np.testing.assert_allclose(diagnostics.treedepth_saturation, is_saturated.mean(axis=1))
        assert not diagnostics.ok
        assert "Tree depth" in diagnostics.facts


def test_the_default_depth_is_not_saturated(ammonium_posterior):
    assert not ammonium_posterior.diagnostics().treedepth_saturation.any()
