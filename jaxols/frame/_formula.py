"""Parses a formula, and rejects those whose operators would be mistaken for arithmetic."""

import ast
import dataclasses
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from ._usage import find_names, parse_factor, to_identifier

_NUMBER_PATTERN = r"\d[\d.]*"


@dataclasses.dataclass(frozen=True)
class Side:
    """One side of a formula in built-in types, so that a pickle references no formulaic class."""

    terms: list  # For each term, the text and the evaluation method of each factor.
    columns: list = dataclasses.field(default_factory=list)  # Column names, set by encoding.
    is_category: dict[str, bool] = dataclasses.field(default_factory=dict)  # By factor.
    levels: dict[str, list] = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_terms(terms: Iterable[Term]) -> Side:
        return Side([[(f.expr, f.eval_method.value) for f in term.factors] for term in terms])

    def build_terms(self) -> list[Term]:
        return [
            Term(Factor(text, eval_method=method) for text, method in term) for term in self.terms
        ]

    @property
    def has_intercept(self) -> bool:
        return any(term.degree == 0 for term in self.build_terms())


def parse_formula(formula: Any, columns: list[str]) -> tuple[Side, Side]:
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text such as 'y ~ x', but is a {type(formula).__name__}.")
    text = _requote_names(formula, columns)
    try:
        tree = DefaultFormulaParser().get_ast(text)
        _reject_self_interactions(tree)
        _reject_arithmetic_in_response(tree)
        lhs = _parse_sides(text, columns)[0]
        # formulaic's dot misses a response that is inside a transform, a method call or Q.
        responses = {name for code in get_factor_trees(lhs).values() for name in find_names(code)}
        lhs, rhs = _parse_sides(text, [name for name in columns if name not in responses])
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(
            f"The formula {formula!r} cannot be read: {cause} A column whose name is not a Python "
            "name goes in backticks, or in Q('...'). Python code goes in I(...)."
        ) from error
    terms = [*map(_get_term_key, rhs.build_terms())]
    if shared_terms := [
        term for term in lhs.build_terms() if term.degree and _get_term_key(term) in terms
    ]:
        raise ValueError(
            f"The response {shared_terms[0]} is also a term of {formula!r}, so it would explain "
            "itself. Take it off the right side."
        )
    return lhs, rhs


def get_factor_trees(*sides: Side) -> dict[str, ast.expr]:
    """Return the syntax tree of each factor that is not a literal number, keyed by its text."""
    return {
        factor.expr: parse_factor(factor)
        for side in sides
        for term in side.build_terms()
        for factor in term.factors
        if factor.eval_method is not Factor.EvalMethod.LITERAL
    }


def get_column_names(side: Side) -> list[str]:
    """Return `side.columns` without the backticks that distinguish numeric names from literals."""
    return [
        re.sub(rf"(^|:)`({_NUMBER_PATTERN})`(?=$|[:\[])", r"\1\2", name) for name in side.columns
    ]


def _get_term_key(term: Term) -> set[str]:
    """Return a comparison key for `term` that does not depend on how its columns are quoted."""
    return {ast.dump(parse_factor(factor)) for factor in term.factors}


def _parse_sides(text: str, columns: list[str]) -> tuple[Side, Side]:
    quoted_numeric_names = {
        name: f"`{name}`" for name in columns if re.fullmatch(_NUMBER_PATTERN, name)
    }
    available = {
        "__formulaic_variables_available__": [quoted_numeric_names.get(n, n) for n in columns]
    }
    parsed: Any = Formula.from_spec(text, context=available)
    if not all(isinstance(getattr(parsed, side, None), SimpleFormula) for side in ("lhs", "rhs")):
        raise ValueError(f"formula must have the form 'response ~ terms', but is {text!r}.")
    for term in (*parsed.lhs, *parsed.rhs):
        for factor in term.factors:
            if factor.expr in quoted_numeric_names.values():
                factor.eval_method = Factor.EvalMethod.PYTHON
    return Side.from_terms(parsed.lhs), Side.from_terms(parsed.rhs)


def _requote_names(formula: str, columns: list[str]) -> str:
    """Return `formula` with different quoting for the backticked names that formulaic misparses.

    In code, formulaic converts such a name to an identifier, which fails for a keyword and collides
    for columns that differ only in punctuation. Elsewhere it reads column `1` as the intercept.
    """
    counts = Counter(map(to_identifier, columns))

    def requote_match(match: re.Match) -> str:
        prefix, name = re.sub("`[^`]+`", "", formula[: match.start()]), match[1]
        if not _ends_in_code(prefix):
            return f"{{{match[0]}}}" if re.fullmatch(_NUMBER_PATTERN, name) else match[0]
        needs_q_call = keyword.iskeyword(name) or counts[to_identifier(name)] > 1
        return f"Q({name!r})" if needs_q_call else match[0]

    return re.sub("`([^`]+)`", requote_match, formula)


def _ends_in_code(text: str) -> bool:
    """Return whether `text` ends inside a call or braces. Term-grouping brackets do not count."""
    is_code: list[bool] = []
    for name, bracket in re.findall(r"(\w?)([(){}\[\]])", text):
        if bracket in "([{":
            is_code.append(bool(name) or bracket == "{")
        elif is_code:
            is_code.pop()
    return any(is_code)


def _walk_nodes(node: Any) -> Iterator[ASTNode]:
    if isinstance(node, ASTNode):
        yield node
        for argument in node.args:
            yield from _walk_nodes(argument)


def _get_single_term_factors(node: Any) -> list[str]:
    """Return the factors of `node` if it is a single term, and otherwise an empty list."""
    if any(part.operator.symbol in (".", "~", "|") for part in _walk_nodes(node)):
        return []
    terms = [term for term in node.to_terms() if term.degree]
    return [factor.expr for factor in terms[0].factors] if len(terms) == 1 else []


def _reject_arithmetic_in_response(tree: Any) -> None:
    if isinstance(tree, ASTNode) and tree.operator.symbol == "~" and tree.operator.arity == 2:
        for node in _walk_nodes(next(iter(tree.args))):
            left = [*node.args][:1]
            is_term_removal = (
                node.operator.symbol == "-" and left and not _get_single_term_factors(left[0])
            )
            if (symbol := node.operator.symbol) in ("-", "*", "/") and not is_term_removal:
                raise ValueError(
                    f"In a formula, {symbol} combines terms and does no arithmetic. For such a "
                    f"response, write I(a {symbol} b)."
                )


def _reject_self_interactions(tree: Any) -> None:
    """Raise if `tree` multiplies a term by itself, which in a formula equals that term."""
    for node in _walk_nodes(tree):
        symbol = node.operator.symbol
        if symbol not in ("**", "^", ":", "*"):
            continue
        left, right = node.args
        if not (base := _get_single_term_factors(left)):
            continue
        if symbol in ("**", "^"):
            power = str(right)
            repeated = base * (power != "1")
        else:
            power, other = "2", _get_single_term_factors(right)
            repeated = [name for name in base if name in other and (symbol == ":" or base == other)]
        if repeated:
            code = repeated[0] if len(repeated) == 1 else f"({' * '.join(repeated)})"
            raise ValueError(
                f"In a formula, {symbol} makes interactions, and that of {code} with itself is "
                f"just {code}. For a power, write I({code}**{power})."
            )
