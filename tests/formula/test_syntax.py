import contextlib
import random

import formulaic
import numpy as np
import pytest

import bayes_tobitgam as tg
from bayes_tobitgam.formula.expressions import evaluate_expression
from bayes_tobitgam.formula.syntax import parse_formula_sides


@pytest.mark.parametrize(
    "terms",
    [
        "x + log(x) + I(z**2) + np.sqrt(x)",
        "C(site) + batch",
        "x * site",
        "x:site",
        "site:C(batch)",
        "site * batch * z",
        "site / z",
        "site + site:batch",
        "(x + z + site)**2 - x:z",
        "I(-x**2 + (z - 1) / 2 * x) + `odd name`",
    ],
)
def test_linear_terms_are_coded_and_named_as_in_formulaic(data, terms):
    data = data.assign(batch=np.tile(["p", "q"], 100), **{"odd name": data["z"] ** 3})
    table = tg.TobitGAM(f"latent ~ {terms}", data, lower=-np.inf).fit().coefficients()
    matrix = formulaic.model_matrix(terms, data)
    assert sorted(table.index) == sorted(matrix.columns)
    expected = np.linalg.lstsq(matrix.to_numpy(float), data["latent"])[0]
    np.testing.assert_allclose(table["estimate"][matrix.columns], expected, atol=1e-9)


def test_base_level_can_be_chosen(data):
    default = tg.TobitGAM("y ~ site", data, lower=0).fit().coefficients()["estimate"]
    chosen = tg.TobitGAM('y ~ C(site, base="B")', data, lower=0).fit().coefficients()["estimate"]
    assert chosen["C(site, base='B')[T.A]"] == pytest.approx(-default["site[T.B]"])
    indicator = tg.TobitGAM('y ~ I(site == "B") + I(site == "Weir")', data, lower=0).fit()
    np.testing.assert_allclose(indicator.coefficients()["estimate"], default)


@pytest.mark.parametrize("name", ["s", "C", "log", "I", "class", "µg.l", "`Flow (m³/s)`"])
def test_reserved_and_non_ascii_column_names_are_accepted(data, name):
    renamed = data.rename(columns={"x": name.strip("`")})
    for terms in ("s({})", "log({}) + C(site)", "{}:z"):
        expected = tg.TobitGAM("y ~ " + terms.format("x"), data, lower=0).fit()
        actual = tg.TobitGAM("y ~ " + terms.format(name), renamed, lower=0).fit()
        np.testing.assert_allclose(actual.predict(renamed), expected.predict())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("log(y) ~ x", 'transform="log"'),
        ("s(x)", "one ~"),
        ("y ~ s(x", "closing bracket"),
        ("y ~ x z", "character 7"),
        ("y ~ x - 1", "always has an intercept"),
        ("y ~ 0 + x", "always has an intercept"),
        ("y ~ x^2", r"I\(x \*\* 2\)"),
        ("y ~ s(x, df=5)", "kappa=6"),
        ("y ~ s(x, kappa=1)", "from 2"),
        ("y ~ s(x):z", "interaction"),
        ("y ~ s(x) + s(x, kappa=3)", "twice"),
        ("y ~ s(y)", "is the response"),
        ("y ~ I(-1 < z < 1)", "cannot be chained"),
        ("y ~ open(x)", "cannot be called"),
    ],
)
def test_invalid_formulas_are_rejected(data, formula, message):
    with pytest.raises(tg.FormulaError, match=message):
        tg.TobitGAM(formula, data, lower=0)


def test_undefined_value_is_an_error_and_not_a_dropped_row(data):
    with pytest.raises(tg.DataError, match=r"log\(z\) is infinite or undefined in rows"):
        tg.TobitGAM("y ~ s(log(z))", data, lower=0)


def generate_expression(rng, depth):
    if not depth:
        return rng.choice(["x", "z", "2", "0.5"])
    template = rng.choice(
        [
            "{} + {}",
            "{} - {}",
            "{} * {}",
            "({}) / (3 + abs({}))",
            "-{}",
            "({})",
            "sin({})",
            "cos({})**2",
        ]
    )
    return template.format(*(generate_expression(rng, rng.randrange(depth)) for _ in range(2)))


def test_random_expressions_and_their_labels_evaluate_as_in_python(data):
    rng = random.Random(0)
    namespace = {"x": data["x"], "z": data["z"], "sin": np.sin, "cos": np.cos, "I": np.positive}
    for _ in range(300):
        text = f"I(x**3 + {generate_expression(rng, 4)})"
        (node,) = parse_formula_sides(text)
        np.testing.assert_allclose(
            evaluate_expression(node, data), eval(text, namespace), atol=1e-12
        )
        np.testing.assert_allclose(eval(str(node), namespace), eval(text, namespace), atol=1e-12)
        assert parse_formula_sides(str(node)) == [node]


@pytest.mark.filterwarnings("ignore::bayes_tobitgam.TobitGAMWarning")
def test_random_formula_fits_or_raises_a_package_error(data):
    rng = random.Random(0)
    fit_count = 0
    tokens = [*"xxzz+++-*:/()),=~`'12. ", "site", "s(", "C(", "I(", "log(", "**", "==", "kappa="]
    tokens += ["s(x)", "C(site)", "__import__(", "'A'", "np.pi", "{", "\\", "\0"]
    for _ in range(6000):
        terms = "".join(rng.choices(tokens, k=rng.randint(1, 6)))
        with contextlib.suppress(tg.TobitGAMError):
            fit_count += np.isfinite(
                tg.TobitGAM(f"y ~ {terms}", data, lower=0, kappa=3).fit().sigma
            )
    assert fit_count > 100
