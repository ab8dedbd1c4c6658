"""Builds the matrices for a formula and a table, and applies the fitted encoding to new rows."""

import ast
import contextlib
import dataclasses
import importlib
import numbers
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._adapters import round_up_row_count, stack_columns
from .._execution.padding import pad_array
from ._categories import apply_fitted_categories, locate_levels
from ._columns import TableSource, is_numeric, normalise_series
from ._encode import encode_side
from ._evaluate import Memory
from ._formula import Side, get_column_names, get_factor_trees
from ._table import EvaluatedFactors, FactorTable
from ._usage import collect_usages, find_names
from ._values import Category, has_encoder
from ._variables import Variables, bind_variables


class Matrices(NamedTuple):
    """Encoded columns by name, at the rows in the mask `row_mask`. `X` omits the intercept."""

    X: dict[str, np.ndarray]
    y: dict[str, np.ndarray]
    row_mask: np.ndarray
    missing: dict[str, np.ndarray]  # The mask of missing values for each data column.

    @property
    def rows(self) -> int:
        return int(np.count_nonzero(self.row_mask))

    def arrays(self, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `X`, `y` and `weights` at the `row_mask` rows, padded with rows of weight zero."""
        rows = round_up_row_count(self.rows, len(self.X))
        X, y = (stack_columns([*side.values()], self.rows, rows) for side in (self.X, self.y))
        weights = np.broadcast_to(1.0, self.rows) if weights is None else weights[self.row_mask]
        return X, y[:, 0] if len(self.y) == 1 else y, pad_array(weights, (rows,), np.float64)


@dataclasses.dataclass(frozen=True)
class FormulaDesign:
    """A fitted encoding. It holds no rows. Stored results may lack the fields with a default."""

    lhs: Side
    rhs: Side
    memory: Memory  # The state that `Evaluation` recorded in the fit.
    numeric: dict[str, bool]  # For each column that the formula uses.
    context: dict[str, Any]  # The caller's variables that the formula uses.
    modules: dict[str, str] | None = None
    outside: tuple[str, ...] = ()  # The columns that came from the caller's variables.
    booleans: tuple[str, ...] | None = None
    categoricals: dict[str, pd.CategoricalDtype] | None = None  # Of columns used in Python code.
    weightless: dict[str, list[Any]] | None = None  # By factor, levels with only zero weights.

    @property
    def intercept(self) -> bool:
        return self.rhs.has_intercept

    @property
    def names(self) -> list[str]:
        return get_column_names(self.rhs)

    @property
    def responses(self) -> list[str]:
        return get_column_names(self.lhs)

    def apply(
        self,
        source: TableSource,
        response: bool,
        missing: dict[str, np.ndarray],
        skipped: Any = False,
    ) -> Matrices:
        """Encode `source` as in the fit, except rows that are `skipped`, `missing` or undefined.

        The result's `y` is encoded only if `response` is true.
        """
        sides = [self.lhs] * response + [self.rhs]
        trees = _bind_factor_trees(sides, {*self.numeric, *self.context})
        usages = collect_usages(trees.values())
        names = [name for name in usages if name in self.numeric and usages[name].value]
        was_category = self.lhs.is_category | self.rhs.is_category
        columns = {name: self._read_column(source, name, trees) for name in names}
        context = _merge_modules(self.context, self.modules or {})
        table = FactorTable(trees, columns, context, was_category, self.booleans is not None)
        missing = table.missing() | missing
        evaluated = table.evaluate(
            _find_complete_rows(missing, source.rows) & ~np.asarray(skipped), self.memory
        )
        for factor, levels in (self.weightless or {}).items():
            if evaluated.row_mask.any():
                evaluated = evaluated.drop_rows(
                    locate_levels(evaluated.values[factor].labels, levels)[0] >= 0
                )
        if not (row_count := int(np.count_nonzero(evaluated.row_mask))):
            empty = self.names[self.intercept :], self.responses
            X, y = ({name: np.empty(0) for name in side} for side in empty)
            return Matrices(X, y, evaluated.row_mask, missing)
        X = encode_side(self.rhs, trees, evaluated.values, row_count)[0]
        y = encode_side(self.lhs, trees, evaluated.values, row_count)[0] if response else {}
        return Matrices(X, y, evaluated.row_mask, missing)

    def _read_column(self, source: TableSource, name: str, trees: dict[str, ast.expr]) -> pd.Series:
        """Return column `name` of `source`, with the kind of dtype that it had in the fit."""
        if name in self.outside and name not in source.names:
            raise ValueError(
                f"The formula uses {name!r}, but data has no such column. It was a variable with a "
                "value for each fitted row, which a result does not keep. Make it a column of data."
            )
        values = source.column(name, "The formula")
        if name in (self.categoricals or {}):
            return apply_fitted_categories(name, values, (self.categoricals or {})[name])
        if not self.numeric[name] and not values.notna().any():
            return values if values.dtype.kind in "mM" else values.astype(object)
        if self.numeric[name] and values.dtype == "category":
            values = normalise_series(values.astype(object))
        if is_numeric(values) != self.numeric[name] and not self._has_numeric_levels(name, trees):
            raise TypeError(
                f"Column {name!r} held {'' if self.numeric[name] else 'no '}numbers when the "
                f"model was fitted, but here it has dtype {values.dtype}."
            )
        if self.booleans is None or (values.dtype.kind == "b") == (name in self.booleans):
            return values
        if values.dtype.kind == "b":
            return values.astype("Int64")
        return values.astype("boolean") if values.dropna().isin([0, 1]).all() else values

    def _has_numeric_levels(self, name: str, trees: dict[str, ast.expr]) -> bool:
        """Return whether column `name` was not numeric in the fit, but had numbers as levels."""
        factors = (factor for factor, tree in trees.items() if name in find_names(tree))
        levels = (level for factor in factors for level in self.rhs.levels.get(factor, ()))
        return not self.numeric[name] and any(isinstance(a, numbers.Number) for a in levels)


Design = FormulaDesign  # Format 1 pickles refer to the class by this name, in this module.


def fit_design(
    sides: tuple[Side, Side],
    variables: Variables,
    missing: dict[str, np.ndarray],
    weightless: np.ndarray,
) -> tuple[FormulaDesign, Matrices]:
    """Fit the encoding of `sides`, and return it with the encoded matrices.

    Rows that are `missing`, `weightless` or undefined are dropped before the encoding is fitted.
    """
    columns = variables.columns
    trees = _bind_factor_trees([*sides], {*columns, *variables.context})
    table = FactorTable(trees, columns, _merge_modules(variables.context, variables.modules))
    missing = table.missing() | missing
    complete = _find_complete_rows(missing, len(weightless))
    evaluated, memory = table.learn(complete & ~weightless)
    if not (row_count := int(np.count_nonzero(evaluated.row_mask))):
        note = describe_missing(missing, complete & weightless)
        weight_clause = " and has a weight above zero" * bool(weightless.any())
        raise ValueError(f"No row is complete{weight_clause}. {note}".strip())
    for factor in get_factor_trees(sides[0]):
        if isinstance(evaluated.values[factor], Category) or has_encoder(evaluated.values[factor]):
            raise TypeError(
                f"The response {factor!r} holds text or categories, but must be numbers. For the "
                "probability of one category, compare with it: I(column == 'value') ~ ..."
            )
    (y, lhs), (X, rhs) = (encode_side(s, trees, evaluated.values, row_count) for s in sides)
    if not rhs.columns or not y:
        raise ValueError("The formula leaves nothing to estimate.")
    if len(set(names := get_column_names(rhs))) < len(names):
        raise ValueError(f"Two of {names} have the same name. Rename one.")
    usages = collect_usages(trees.values())
    series = {name: values for name, values in columns.items() if isinstance(values, pd.Series)}
    design = FormulaDesign(
        lhs,
        rhs,
        memory,
        {name: name not in series or is_numeric(series[name]) for name in columns},
        variables.context,
        variables.modules,
        tuple(variables.outside),
        tuple(name for name, values in series.items() if values.dtype.kind == "b"),
        {
            name: values.dtype
            for name, values in series.items()
            if values.dtype == "category" and usages[name].code and not _is_label_only(name, trees)
        },
        _find_unfitted_levels(complete & weightless, table, evaluated, rhs, memory),
    )
    return design, Matrices(X, y, evaluated.row_mask, missing)


def describe_missing(missing: dict[str, np.ndarray], row_mask: np.ndarray) -> str:
    if row_mask.all():
        return ""
    causes = [f"{name}: {mask.sum()}" for name, mask in missing.items() if mask.any()]
    if undefined := np.count_nonzero(~np.logical_or.reduce([row_mask, *missing.values()])):
        causes.append(f"a term is NaN: {undefined}")
    dropped = np.count_nonzero(~row_mask)
    return f"Dropped {dropped} of {len(row_mask)} rows for missing values ({', '.join(causes)})."


def _bind_factor_trees(sides: list[Side], bound_names: set[str]) -> dict[str, ast.expr]:
    return {
        name: bind_variables(tree, bound_names) for name, tree in get_factor_trees(*sides).items()
    }


def _merge_modules(context: dict[str, Any], modules: dict[str, str]) -> dict[str, Any]:
    return context | {name: importlib.import_module(module) for name, module in modules.items()}


def _find_complete_rows(missing: dict[str, np.ndarray], rows: int) -> np.ndarray:
    return ~np.logical_or.reduce([np.zeros(rows, bool), *missing.values()])


def _is_label_only(name: str, trees: dict[str, ast.expr]) -> bool:
    """Return whether every factor that uses column `name` is `name` or `C(name)`."""

    def unwrap_category_call(tree: ast.expr) -> ast.expr:
        match tree:
            case ast.Call(func=ast.Name(id="C"), args=[first, *_]):
                return first
        return tree

    operands = (unwrap_category_call(tree) for tree in trees.values() if name in find_names(tree))
    return all(isinstance(operand, ast.Name) for operand in operands)


def _find_unfitted_levels(
    rows: np.ndarray, table: FactorTable, fitted: EvaluatedFactors, side: Side, memory: Memory
) -> dict[str, list[Any]]:
    """Return, by factor, the levels that occur in the mask `rows` but have no parameter."""
    unfitted_levels = {}
    for factor, value in fitted.values.items():
        if isinstance(value, Category) and rows.any():
            single_factor_table = dataclasses.replace(table, trees={factor: table.trees[factor]})
            # A term need not be defined at rows that the fit did not use.
            with contextlib.suppress(ValueError, KeyError, AttributeError):
                labels = single_factor_table.evaluate(rows, memory).values[factor].labels
                unfitted_levels[factor] = locate_levels(labels, side.levels.get(factor, ()))[1]
    return {factor: levels for factor, levels in unfitted_levels.items() if levels}
