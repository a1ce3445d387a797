"""Parsing a million laboratory results, against the time pandas takes to read them."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_tobitgam as tg
from benchmarks.common import measure_cpu_time, print_table


def compare_with_read_csv(digits, rows=1_000_000):
    """Time parse_results and read_csv on results with `digits` significant digits."""
    rng = np.random.default_rng(1)
    values = rng.lognormal(-2, 1.5, rows)
    limits = rng.choice([0.02, 0.05, 0.1], rows)
    text = [
        f"<{limit}" if value < limit else f"{value:.{digits}g}"
        for value, limit in zip(values, limits, strict=True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "results.csv"
        path.write_text("\n".join(["result", *text]))
        read_seconds, table = measure_cpu_time(lambda: pd.read_csv(path))
    parse_seconds, bounds = measure_cpu_time(lambda: tg.parse_results(table["result"]))
    np.testing.assert_allclose(bounds["hi"], np.maximum(values, limits), rtol=10.0 ** (1 - digits))
    return {
        "digits": digits,
        "distinct": len(set(text)),
        "parse_results": parse_seconds,
        "read_csv": read_seconds,
        "ratio": parse_seconds / read_seconds,
    }


if __name__ == "__main__":
    print_table(
        "CPU seconds for a million results", [compare_with_read_csv(digits) for digits in (2, 3, 4)]
    )
