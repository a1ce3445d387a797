"""Time of every public call, for each term and error distribution, from 100 to 1,000,000 rows."""

import io
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from benchmarks.common import QUICK, measure_cpu_time

SMOOTH = {"prior": "smooth"}
# Name: the terms, the options, and the censored fraction.
MODELS = {
    "1 smooth": ("s(x1)", {}, 0.05),
    "4 smooths": ("s(x1) + s(x2) + s(x3) + s(x4)", {}, 0.3),
    "90% censored": ("s(x1) + s(x2) + x3", SMOOTH, 0.9),
    "20 smooths": (" + ".join(f"s(x{j})" for j in range(1, 21)), SMOOTH | {"kappa": 6}, 0.3),
    "season, text": ('s(date) + s(date, period="year") + lab', {"response": "text"}, 0.5),
    "intervals": ("s(x1) + s(x2)", {"response": "interval(lo, hi)"}, 0.3),
    "by=": ("s(x1, by=lab) + x2", SMOOTH, 0.3),
    "te()": ("te(x1, x2)", SMOOTH, 0.3),
    "re()": ("s(x1) + x2 + re(site)", SMOOTH, 0.3),
    "sigma=": ("s(x1) + s(x2)", SMOOTH | {"sigma": "s(x3)"}, 0.3),
    "Student-t": ("s(x1) + s(x2)", SMOOTH | {"errors": "student_t"}, 0.3),
    "mixture": ("s(x1) + s(x2)", SMOOTH | {"errors": "mixture"}, 0.3),
    "ti()": ("s(x1) + s(x2) + ti(x1, x2)", SMOOTH, 0.3),
    "ar()": ("s(x1) + s(x2) + ar(date)", SMOOTH, 0.3),
    "weights": ("s(x1) + s(x2)", {"weights": "w"}, 0.3),
}


def simulate_monitoring_data(rows, censored):
    """Simulate a log-normal response with skewed covariates, dates, laboratories and sites."""
    rng = np.random.default_rng(rows)
    data = pd.DataFrame({f"x{j}": rng.beta(2, 3, rows) for j in range(1, 21)})
    days = rng.integers(0, 3650, rows)
    sites = rng.integers(0, max(10, rows // 20), rows)
    mean = np.sin(5 * data["x1"]) + data["x2"] ** 2 + np.cos(days / 58.13) / 3 + np.sin(sites) / 3
    value = np.exp(rng.normal(mean, 0.8))
    limit = np.quantile(value, censored).round(2)
    is_censored = value <= limit
    value = value.round(2).clip(limit + 0.01)
    return data.assign(
        date=pd.Timestamp("2010-01-01") + pd.to_timedelta(days, "D"),
        lab=pd.Series(rng.choice(["north", "south", "east"], rows), dtype="str"),
        site=sites,
        w=rng.integers(1, 4, rows),
        y=np.where(is_censored, limit, value),
        text=pd.Series(value).astype(str).mask(is_censored, f"<{limit}"),
        lo=np.where(is_censored, 0, value - 0.005),
        hi=np.where(is_censored, limit, value + 0.005),
    ), limit


def build_result_calls(result, data, directory):
    """Return a function without arguments for each public call on `result`, by name."""
    name = "date" if "s(date" in result.formula else "x1"
    low, high = ({name: data[name].quantile(level)} for level in (0.2, 0.8))
    location_kind = "median" if result.df else "mean"  # Under a logarithm, Student's t has no mean.
    kinds = ["median", "p_detect"] if result.df else None
    calls = {
        "summary": lambda: str(result.summary()),
        "predict mean": lambda: result.predict(data, kind=location_kind),
        "predict p_detect": lambda: result.predict(data, kind="p_detect"),
        "predict observed": lambda: result.predict(data, kind="observed", upper=1e3),
        "predict new": lambda: result.predict(data, kind="new"),
        "log_predictive": lambda: result.log_predictive(data),
        "curves": lambda: result.curves(simultaneous=True),
        "average": lambda: result.average(kind=location_kind, by="lab"),
        "average, draws": lambda: result.average(kind=location_kind, by="lab", draws=True),
        "average, quantile": lambda: result.average(kind="quantile", q=0.9, by="lab"),
        "plot_average": lambda: result.plot_average(kind=location_kind, by="lab").savefig(
            io.BytesIO()
        ),
        "outliers": result.outliers,
        "contrast": lambda: result.contrast(low, high, kind=location_kind),
        "marginal_effects": lambda: result.marginal_effects(kinds=kinds),
        "impute": lambda: result.impute(5),
        "checks": result.checks,
        "plot": lambda: result.plot().savefig(io.BytesIO()),
        "plot_data": lambda: result.plot_data().savefig(io.BytesIO()),
        "plot_checks": lambda: result.plot_checks().savefig(io.BytesIO()),
        "report": lambda: result.report(directory / "report.html"),
        "to_arviz": lambda: result.to_arviz(random=len(data) < 10**6),
        "to_pymc": result.to_pymc,
        "save": lambda: result.save(directory / "result.nc"),
        "load": lambda: tg.load(directory / "result.nc"),
    }
    if isinstance(result, tg.Posterior):
        return calls | {"loo": result.loo}
    return calls | {"compare": lambda: tg.compare({"a": result, "b": result})}


def time_calls(model, rows, sampled):
    """Return the CPU seconds of each call on a fit of `model`, or on its posterior if `sampled`."""
    terms, options, censored = MODELS[model]
    data, limit = simulate_monitoring_data(rows, censored)
    options = {"lower": limit, "transform": "log"} | options
    times = {}
    formula = f"{options.pop('response', 'y')} ~ {terms}"

    def time_call(name, function):
        """Record the CPU time of `function` under `name`, and return its result."""
        times[name], value = measure_cpu_time(function, budget=0.1, min_repeats=0)
        return value

    unfitted_model = time_call("build", lambda: tg.TobitGAM(formula, data, **options))
    result = time_call("fit", unfitted_model.fit)
    if sampled:
        times.clear()
        result.sample(10, tune=1, chains=1, progress=False)  # Compiles, or loads compiled code.
        result = time_call("sample", lambda: result.sample(progress=False, cores=1))
    elif formula.startswith("y"):
        estimator = tg.TobitGAMRegressor(terms, kind="median", **options)
        covariates = data.drop(columns="y")
        time_call("estimator", lambda: estimator.fit(covariates, data["y"]).predict(covariates))
    with tempfile.TemporaryDirectory() as directory:
        for name, function in build_result_calls(result, data, Path(directory)).items():
            time_call(name, function)
    return times


if __name__ == "__main__":
    warnings.simplefilter("ignore", tg.TobitGAMWarning)
    time_calls("1 smooth", 100, sampled=True)  # Triggers the lazy imports.
    for model in ("re()", "ar()", "Student-t", "mixture"):  # Each compiles additional loops.
        time_calls(model, 100, sampled=False)
    main_models = ["4 smooths", "90% censored", "20 smooths", "re()"]
    cases = [(1_000, False, main_models[:1]), (1_000, True, main_models[:1])]
    if not QUICK:
        cases = [
            (100, False, main_models),
            (10_000, False, MODELS),
            (1_000_000, False, main_models),
        ]
        cases += [(1_000, True, MODELS), (10_000, True, main_models[:1])]
    for rows, sampled, models in cases:
        table = pd.DataFrame({model: time_calls(model, rows, sampled) for model in models}) * 1e3
        print(f"\nCPU milliseconds for a {'posterior' if sampled else 'fit'} of {rows:,} rows")
        print(table.to_string(float_format="{:,.0f}".format, na_rep=""))
        sys.stdout.flush()
