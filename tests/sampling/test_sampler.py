"""The sampler's options, its interruption, and its fallback to nutpie's own compiler."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import nutpie
import pytest
from helpers import AMMONIUM_FORMULA, simulate_data

import bayes_tobitgam as tg
from bayes_tobitgam.sampling import compiled_model

pytestmark = pytest.mark.filterwarnings("ignore::bayes_tobitgam.TobitGAMWarning")


def sample_statistics(fit, **options):
    """Return the sampler's statistics for one short chain."""
    return fit.sample(100, chains=1, **options).to_arviz()["sample_stats"]


def test_options_and_their_aliases_take_effect(ammonium_fit):
    default_stats = sample_statistics(ammonium_fit, quiet=True)
    assert default_stats["depth"].max() > 1
    assert sample_statistics(ammonium_fit, max_treedepth=1, quiet=True)["depth"].max() == 1
    nested_stats = sample_statistics(ammonium_fit, nuts={"target_accept": 0.99}, progressbar=False)
    assert nested_stats["step_size"].mean() < 0.7 * default_stats["step_size"].mean()
    top_level_stats = sample_statistics(
        ammonium_fit, target_accept=0.99, nuts_sampler="nutpie", progress=False
    )
    assert top_level_stats["energy"].equals(nested_stats["energy"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callback": print}, "does not take 'callback'"),
        ({"init": "adapt_diag", "tunes": 5}, "does not take 'init', 'tunes'"),
        ({"nuts_sampler": "pymc"}, "does not take 'nuts_sampler'.*to_pymc"),
        ({"nuts": {"step_scale": 1}}, "does not take 'step_scale'"),
        ({"nuts": {"target_accept": 0.9}, "target_accept": 0.8}, "'target_accept' either alone"),
        ({"nuts": 0.9}, "nuts= must be a dict"),
        ({"cores": 0}, "cores must be"),
    ],
)
def test_invalid_options_raise_an_error_that_names_them(ammonium_fit, options, message):
    with pytest.raises(tg.TobitGAMError, match=message):
        ammonium_fit.sample(**options)


@pytest.mark.parametrize("is_batch", [False, True])
def test_ctrl_c_stops_sampling(is_batch, monkeypatch):
    data = simulate_data(600)
    start_sampler = nutpie.sample
    timers = []

    def start_then_interrupt(*arguments, **options):
        timers.append(threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]))
        timers[-1].start()
        return start_sampler(*arguments, **options)

    monkeypatch.setattr(nutpie, "sample", start_then_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    fit = tg.TobitGAM("y ~ z", data, lower=0).fit()
    fits = tg.fit_many("y ~ z", data, by="site", lower=0)
    try:
        with pytest.raises(KeyboardInterrupt):
            (fits if is_batch else fit).sample(1_000_000, chains=1, progress=False)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(timers) == 1


def test_pymc_can_be_used_with_no_writable_home(tmp_path):
    (tmp_path / "file").touch()  # Not even root can create a directory inside a file.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTENSOR", "XDG_"))
    }
    environment["HOME"] = str(tmp_path / "file" / "home")
    script = f"""
import bayes_tobitgam as tg
data = tg.load_dataset("ammonium")
fit = tg.TobitGAM({AMMONIUM_FORMULA!r}, data, censored="nondetect", transform="log").fit()
print(fit.to_pymc()["y"], fit.sample(progress=False).diagnostics().ok)
"""
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.stdout.split() == ["y", "True"], process.stderr


def replace_initial_point_func(monkeypatch, wrap):
    """Make the cached sampler use `wrap(initial_point_func)`."""
    build_model = compiled_model.build_nutpie_model

    def build_modified_model(preconditioner):
        model = build_model(preconditioner)
        return replace(model, initial_point_func=wrap(model.initial_point_func))

    monkeypatch.setattr(compiled_model, "build_nutpie_model", build_modified_model)


def test_the_cached_sampler_accepts_a_chain_id(ammonium_fit, ammonium_posterior, monkeypatch):
    # nutpie 0.17 calls initial_point_func(seed, chain_id).
    replace_initial_point_func(monkeypatch, lambda function: lambda seed, *_: function(seed, 0))
    monkeypatch.delattr(nutpie, "compile_pymc_model")
    assert ammonium_fit.sample(progress=False).sigma == ammonium_posterior.sigma


def test_sampling_falls_back_if_nutpies_private_api_changes(ammonium_fit, monkeypatch):
    expected = pytest.approx(ammonium_fit.sample(progress=False).sigma, rel=0.02)
    compile_model = nutpie.compile_pymc_model
    fallback_models = []

    def compile_once(model):
        fallback_models.append(fallback_models[0] if fallback_models else compile_model(model))
        return fallback_models[-1]

    monkeypatch.setattr(nutpie, "compile_pymc_model", compile_once)
    # A callback with the wrong signature fails inside nutpie, which raises RuntimeError.
    replace_initial_point_func(monkeypatch, lambda function: lambda: function(0))
    assert ammonium_fit.sample(progress=False).sigma == expected
    assert len(fallback_models) == 1
    # A renamed field fails earlier, with TypeError.
    monkeypatch.setattr(compiled_model, "fields", lambda _: [])
    assert ammonium_fit.sample(progress=False).sigma == expected
    assert len(fallback_models) == 2
