"""Parsing and evaluation of a hypothesis such as "b / a > 1.2". The text is never executed."""

import ast
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..exceptions import TobitGAMError
from ..formula.expressions import EXPRESSION_FUNCTIONS
from ..utils.typing import FloatArray
from ..utils.validation import format_value, format_values
from .named_parameters import COEFFICIENT_TABLE, ParameterName

_MAX_TEXT_LENGTH = 10_000
_MAX_NODE_COUNT = 500  # This keeps the recursion within Python's limit.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}


@dataclass(frozen=True)
class Hypothesis:
    """An inequality between two expressions in the parameters.

    Attributes
    ----------
    text
        The hypothesis as it was written.
    difference
        The syntax tree of the left side less the right.
    parameters
        The parameter that each identifier in the tree stands for.
    is_less_than
        Whether the hypothesis is that the difference is negative.
    """

    text: str
    difference: ast.expr
    parameters: dict[str, ParameterName]
    is_less_than: bool

    @property
    def is_linear(self) -> bool:
        """Whether the difference is a linear function of the linear coefficients alone."""
        tables = {parameter.table for parameter in self.parameters.values()}
        return tables == {COEFFICIENT_TABLE} and _compute_degree(self.difference) == 1

    def evaluate_difference(self, values: Mapping[ParameterName, FloatArray]) -> FloatArray:
        """Return the left side less the right, at each entry of the parameters' `values`."""
        variables = {identifier: values[name] for identifier, name in self.parameters.items()}
        with np.errstate(all="ignore"):
            differences: FloatArray = _evaluate_node(self.difference, variables)
        return differences


def parse_hypothesis(text: str, names: Sequence[ParameterName]) -> Hypothesis:
    """Return the hypothesis in `text`, whose right side is "> 0" if it has none."""
    length_error = TobitGAMError(
        f"A hypothesis may have at most {_MAX_TEXT_LENGTH:,} characters, and {_MAX_NODE_COUNT} "
        "names, numbers and operators. Compute a longer one from to_arviz()."
    )
    if len(text) > _MAX_TEXT_LENGTH:
        raise length_error
    source, parameters = _replace_names(text, names)
    if re.search(r"(?<![<>])=", source):
        raise TobitGAMError(
            f"{format_value(text)} is not an inequality in the parameters. Write > or <, or test "
            f"an equation with test(). {_describe_names(names)}"
        )
    syntax_error = TobitGAMError(
        f'Cannot read the hypothesis {format_value(text)}. Write one inequality such as "b / a > '
        f'1.2", with numbers, + - * / ** and {", ".join(list(EXPRESSION_FUNCTIONS)[1:])}. '
        f"{_describe_names(names)}"
    )
    try:
        tree = ast.parse(" ".join(source.replace("^", "**").split()), mode="eval").body
    except (SyntaxError, ValueError):
        raise syntax_error from None
    except (RecursionError, MemoryError):
        raise length_error from None
    if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > _MAX_NODE_COUNT:
        raise length_error
    is_less_than = False
    match tree:
        case ast.Compare(left, [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() as relation], [right]):
            is_less_than = isinstance(relation, ast.Lt | ast.LtE)
            tree = ast.BinOp(left, ast.Sub(), right)
    try:
        with np.errstate(all="ignore"):
            _evaluate_node(tree, dict.fromkeys(parameters, np.ones(1)))
    except (ValueError, OverflowError):
        raise syntax_error from None
    if not parameters:
        raise TobitGAMError(f"{format_value(text)} names no parameter. {_describe_names(names)}")
    return Hypothesis(text, tree, parameters, is_less_than)


def _replace_names(
    text: str, names: Sequence[ParameterName]
) -> tuple[str, dict[str, ParameterName]]:
    """Return `text` with an identifier for each parameter's name, and the identifiers' parameters.

    Names such as arm[T.b]:day are not identifiers, so the longest name that matches is taken. A
    name may be in backticks, or follow its table's name and a dot.
    """
    name_counts = Counter(parameter.name for parameter in names)
    by_spelling = {parameter.name: parameter for parameter in names}
    by_spelling |= {f"{parameter.table}.{parameter.name}": parameter for parameter in names}
    alternatives = "|".join(map(re.escape, sorted(by_spelling, key=len, reverse=True)))
    parameters: dict[str, ParameterName] = {}

    def replace_match(match: re.Match[str]) -> str:
        """Return a new identifier for the matched name."""
        spelling = match[1] or match[2]
        if name_counts[spelling] > 1:
            choices = [f"{table}.{name}" for table, name in names if name == spelling]
            raise TobitGAMError(
                f"Several parameters are named {format_value(spelling)}. "
                f"Write {' or '.join(choices)}."
            )
        identifier = f"_parameter_{len(parameters)}"
        parameters[identifier] = by_spelling[spelling]
        return identifier

    pattern = rf"(?<![\w.])(?:({alternatives})|`({alternatives})`)(?![\w.\[(])"
    return re.sub(pattern, replace_match, text), parameters


def _describe_names(names: Sequence[ParameterName]) -> str:
    """Return a sentence that lists the parameters' names."""
    return f"The parameters are {format_values([parameter.name for parameter in names], 30)}."


def _evaluate_node(node: ast.expr, variables: Mapping[str, FloatArray]) -> Any:
    """Return the value of `node`. Raise `ValueError` unless it is arithmetic on `variables`."""
    match node:
        case ast.Name(identifier) if identifier in variables:
            return variables[identifier]
        case ast.Constant(int(number) | float(number)) if not isinstance(number, bool):
            return np.float64(number)
        case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)](_evaluate_node(operand, variables))
        case ast.BinOp(left, binary_operator, right) if type(binary_operator) in _OPERATORS:
            operands = (_evaluate_node(left, variables), _evaluate_node(right, variables))
            return _OPERATORS[type(binary_operator)](*operands)
        case ast.Call(ast.Name(function), [argument], []) if function in EXPRESSION_FUNCTIONS:
            return EXPRESSION_FUNCTIONS[function](_evaluate_node(argument, variables))
    raise ValueError("The expression has an unknown name or an unsupported operation.")


def _compute_degree(node: ast.expr) -> float:
    """Return 0 if `node` is constant, 1 if it is linear in the parameters, and otherwise more."""
    match node:
        case ast.Name():
            return 1
        case ast.UnaryOp(_, operand):
            return _compute_degree(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return max(_compute_degree(left), _compute_degree(right))
        case ast.BinOp(left, ast.Mult(), right):
            return _compute_degree(left) + _compute_degree(right)
        case ast.BinOp(left, ast.Div(), right):
            return math.inf if _compute_degree(right) else _compute_degree(left)
        case ast.BinOp(left, _, right):
            return math.inf if _compute_degree(left) or _compute_degree(right) else 0
        case ast.Call(_, [argument]):
            return math.inf if _compute_degree(argument) else 0
    return 0
