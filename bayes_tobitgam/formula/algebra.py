"""Expansion of a formula's right-hand side into terms, by Wilkinson and Rogers' algebra."""

from collections.abc import Iterable

from ..exceptions import FormulaError
from ..utils.validation import format_value
from .syntax import FormulaNode

MAX_FORMULA_TERMS = 1_000
_INTERCEPT_REMOVALS = ("0", "-1")

# The variables that one term multiplies. The empty product is the intercept.
TermProduct = tuple[FormulaNode, ...]


def expand_terms(node: FormulaNode) -> list[TermProduct]:
    """Return the distinct terms that `node` expands to, in order of first appearance."""
    if node.kind == "sum":
        return _expand_sum(node)
    if node.kind == "operator" and node.value in (":", "*", "/"):
        return _expand_interaction(node)
    if node.kind == "operator":
        return _expand_power(node)
    if node.kind in ("number", "negation"):
        if str(node) in _INTERCEPT_REMOVALS:
            raise FormulaError(f"The {node} must be a term of its own, as in 0 + C(month).")
        if node.value != "1":
            raise FormulaError(
                f"The number or negation {format_value(node)} is not a term. Put arithmetic "
                "inside I(), as in I(2 * x) or I(-x)."
            )
        return [()]
    return [(node,)]


def split_intercept(node: FormulaNode) -> tuple[FormulaNode, bool]:
    """Return the sum of the terms other than 0 and -1, and whether there is an intercept."""
    summands = node.arguments if node.kind == "sum" else (node,)
    terms = tuple(summand for summand in summands if str(summand) not in _INTERCEPT_REMOVALS)
    return FormulaNode("sum", "+", terms), len(terms) == len(summands)


def _expand_sum(node: FormulaNode) -> list[TermProduct]:
    """Return the terms of a sum, in which a negated summand removes earlier terms."""
    products: dict[frozenset[FormulaNode], TermProduct] = {}
    for summand in node.arguments:
        if summand.kind == "negation" and summand.arguments[0].kind != "number":
            for product in expand_terms(summand.arguments[0]):
                products.pop(frozenset(product), None)
        else:
            for product in expand_terms(summand):
                products.setdefault(frozenset(product), product)
        _check_term_count(len(products))
    return list(products.values())


def _expand_interaction(node: FormulaNode) -> list[TermProduct]:
    """Return the terms of `a:b`, of the crossing `a*b` or of the nesting `a/b`."""
    left, right = map(expand_terms, node.arguments)
    if node.value == "/":
        return _drop_duplicate_terms(left + _cross_terms([sum(left, ())], right))
    main_effects = left + right if node.value == "*" else []
    return _drop_duplicate_terms(main_effects + _cross_terms(left, right))


def _expand_power(node: FormulaNode) -> list[TermProduct]:
    """Return the terms of `(a + b + c)**n`: all interactions up to order n."""
    base, order = node.arguments
    # Other formula libraries silently read x**2 as x, which is never the intention.
    if node.value != "**" or base.kind != "sum" or order.value not in ("2", "3", "4"):
        raise FormulaError(f"Put arithmetic inside I(): write I({node}).")
    base_terms = expand_terms(base)
    products = base_terms
    for _ in range(int(order.value) - 1):
        products = _drop_duplicate_terms(products + _cross_terms(products, base_terms))
    return products


def _cross_terms(left: list[TermProduct], right: list[TermProduct]) -> list[TermProduct]:
    """Return the product of each term in `left` with each term in `right`."""
    # The divisor allows for duplicates, which the caller removes.
    _check_term_count(len(left) * len(right) // 4)
    return [tuple(dict.fromkeys(first + second)) for first in left for second in right]


def _drop_duplicate_terms(products: Iterable[TermProduct]) -> list[TermProduct]:
    """Return the first occurrence of each term, treating `a:b` and `b:a` as equal."""
    unique_products: dict[frozenset[FormulaNode], TermProduct] = {}
    for product in products:
        unique_products.setdefault(frozenset(product), product)
    _check_term_count(len(unique_products))
    return list(unique_products.values())


def _check_term_count(term_count: int) -> None:
    """Raise FormulaError if `term_count` exceeds `MAX_FORMULA_TERMS`."""
    if term_count > MAX_FORMULA_TERMS:
        raise FormulaError(
            f"The formula expands to more than {MAX_FORMULA_TERMS:,} terms. Use fewer interactions."
        )
