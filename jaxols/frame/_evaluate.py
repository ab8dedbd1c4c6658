"""Evaluates a formula's factors so that new rows get the values they would have had in the fit.

Code runs on the rows that are not dropped. A call that depends on other rows records an entry in a
`Memory` dict, keyed by its source text:

- a transform such as `center(x)` records its state, as it does in formulaic;
- a statistic such as `x.mean()` records its value;
- a window such as `lag(x)` records a flag, and is evaluated on the dropped rows too;
- any other call, such as `x.rank()`, records a digest of its input rows, and raises for other rows.
"""

import ast
import builtins
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from . import _usage
from ._dependence import RowDependence, classify_dependence, hash_inputs, is_window
from ._usage import find_names, format_code, get_callee_name, make_variable, map_children
from ._values import (
    find_undefined_rows,
    has_rows,
    is_scalar,
    make_category,
    take_rows,
    unwrap_factor,
)

Memory = dict[str, dict[str, Any]]

STATISTIC, WINDOW, POOL, SEQUENCE = "__statistic__", "__window__", "__pool__", "__sequence__"
NAMESPACE = vars(builtins) | TRANSFORMS | {"C": make_category}

_WINDOW_FUNCTIONS = _usage.READS_NEIGHBOURS | {"diff", "pct_change"}
_QUANTILE_FUNCTIONS = {"quantile", "percentile", "nanquantile", "nanpercentile"}


class OtherRowsError(ValueError):
    """New rows cannot have the values that they would have had in the fit."""

    def __init__(self, code: str) -> None:
        super().__init__(
            f"{code} depends on the other rows, so on rows other than the fitted ones it would "
            "mean something else. Compute it as a column of data and fit again, or use a transform "
            "that remembers the fit, such as center, scale, poly or bs."
        )


def is_stateful(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False) is True


class Evaluation:
    """The evaluator of one factor on one table. It writes to `memory` only if `learning`."""

    def __init__(
        self,
        columns: Mapping[str, Any],
        context: Mapping[str, Any],
        row_mask: np.ndarray,
        memory: Memory,
        learning: bool,
    ) -> None:
        self._columns, self._context = dict(columns), NAMESPACE | dict(context)
        self._memory, self._learning = memory, learning
        self._all = np.arange(len(row_mask))
        self._kept = self._all if row_mask.all() else np.flatnonzero(row_mask)
        self._kept_columns: dict[str, Any] = {}
        self._only_arithmetic = True
        self._without_neighbours = np.zeros(len(self._kept), bool)

    def of(self, tree: ast.expr) -> tuple[Any, np.ndarray]:
        """Return `tree` evaluated at the kept rows, and a mask of where a window is undefined."""
        value = self._evaluate_node(self._rewrite_node(tree, is_factor=True), self._kept)
        fills_missing = bool(_usage.find_callee_names(tree) & _usage.FILLS_MISSING)
        return value, self._without_neighbours & (not fills_missing)

    def _rewrite_node(
        self, node: ast.expr, is_factor: bool = False, setting: bool = False
    ) -> ast.expr:
        """Rewrite `node` so that it depends only on the current row or on the set of kept rows.

        `setting` is true in an argument such as `knots`, which has no per-row value.
        """
        if isinstance(node, ast.Name) or not self._reads_columns(node):
            return node
        key = format_code(node)
        if STATISTIC in self._memory.get(key, {}):
            return self._bind_constant(key, self._memory[key][STATISTIC])
        function = self._evaluate_callee(node)
        if isinstance(node, ast.Call) and (is_stateful(function) or function is make_category):
            node = self._rewrite_arguments(node)
            if function is not make_category:
                node.func = self._bind_constant(f"{key} function", self._bind_state(key, function))
            return node
        if not isinstance(node, _usage.OWN_SCOPE):
            node = map_children(node, functools.partial(self._rewrite_node, setting=setting))
        elementwise = isinstance(function, np.ufunc) or function is TRANSFORMS["I"]
        if isinstance(node, ast.Call | ast.Subscript) and not elementwise:
            self._only_arithmetic = False
            return self._resolve_row_dependence(key, node, setting)
        self._only_arithmetic &= elementwise or _is_arithmetic(node)
        # A subexpression with no per-row value, such as `len(x)`, is detected only at factor level.
        needs_check = is_factor and not self._only_arithmetic
        return self._resolve_row_dependence(key, node, setting) if needs_check else node

    def _resolve_row_dependence(self, key: str, node: ast.expr, setting: bool) -> ast.expr:
        entry = self._memory.get(key, {})
        if get_callee_name(node) == "len" or _is_shape(node) or (setting and not self._learning):
            return node
        if not self._learning and (WINDOW in entry or SEQUENCE in entry):
            return self._materialise_column(key, node)
        if POOL in entry and not self._learning:
            return self._register_pool(key, node)
        try:
            # This also fits the state of nested transforms to the kept rows.
            value = self._evaluate_node(node, self._kept)
        except Exception:
            # Code that supplies its own per-row data works only on the whole table.
            if self._kept is self._all or not self._has_all_rows(node):
                raise
            return self._materialise_column(key, node)
        if is_scalar(value) or (
            get_callee_name(node) in _QUANTILE_FUNCTIONS and self._has_fixed_shape(node)
        ):
            if not self._learning:
                raise OtherRowsError(key)
            self._memory[key] = {STATISTIC: value}
            return self._bind_constant(key, value)
        if setting or not has_rows(value, len(self._kept)):
            return node
        if get_callee_name(node) in _WINDOW_FUNCTIONS:
            return self._materialise_column(key, node)
        evaluate = functools.partial(self._evaluate_node, node)
        dependence = classify_dependence(
            evaluate, self._kept, value, self._select_inputs(node, self._kept).values()
        )
        if dependence is RowDependence.SEQUENCE:
            return self._materialise_column(key, node)
        return self._register_pool(key, node) if dependence is RowDependence.POOL else node

    def _register_pool(self, key: str, node: ast.expr) -> ast.expr:
        self._require_fitted_rows(key, POOL, self._select_inputs(node, self._kept))
        return node

    def _materialise_column(self, key: str, node: ast.expr) -> ast.expr:
        """Evaluate `node` on all rows as the new column `key`, and return a reference to it."""
        value = _restore_row_order(key, self._evaluate_node(node, self._all))
        entry = self._memory.get(key, {})
        evaluate = functools.partial(self._evaluate_node, node)
        is_known_window = WINDOW in entry or get_callee_name(node) in _WINDOW_FUNCTIONS
        if is_known_window or (SEQUENCE not in entry and is_window(evaluate, self._all, value)):
            if self._learning:
                self._memory[key] = {WINDOW: True}
        else:
            self._require_fitted_rows(key, SEQUENCE, self._select_inputs(node, self._all))
        # A later ffill or the like may fill the missing values of an inner window.
        is_undefined = find_undefined_rows(value, len(self._all))[self._kept]
        refills = get_callee_name(node) in ("ffill", "bfill", "interpolate")
        self._without_neighbours = (
            is_undefined if refills else self._without_neighbours | is_undefined
        )
        self._columns[key] = value
        return make_variable(key)

    def _require_fitted_rows(self, key: str, kind: str, inputs: dict[str, Any]) -> None:
        entry = {kind: hash_inputs(inputs.values())}
        if self._learning:
            self._memory[key] = entry
        elif self._memory.get(key) != entry:
            raise OtherRowsError(key)

    def _bind_state(self, key: str, transform: Callable) -> Callable:
        """Bind `transform` to the state under `key`, which all identical calls share."""
        state = (
            self._memory.setdefault(key, {}) if self._learning else {**self._memory.get(key, {})}
        )

        def apply_transform(data: Any, *args: Any, **kwargs: Any) -> Any:
            is_unfitted = not state
            if is_unfitted and getattr(data, "dtype", None) == np.float64:
                finite = np.isfinite(np.asarray(data)).reshape(len(data), -1).all(1)
                if finite.any() and not finite.all():
                    transform(
                        take_rows(data, np.flatnonzero(finite)), *args, _state=state, **kwargs
                    )
            value = transform(data, *args, _state=state, **kwargs)
            if is_unfitted and state and not self._learning:
                raise OtherRowsError(key)
            return value

        return apply_transform

    def _rewrite_arguments(self, call: ast.Call) -> Any:
        data = call.args[0] if call.args else None
        return map_children(
            call,
            lambda arg: self._rewrite_node(arg, is_factor=arg is data, setting=arg is not data),
        )

    def _evaluate_callee(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and not self._reads_columns(node.func):
            return self._evaluate_node(node.func, self._kept)
        return None

    def _has_fixed_shape(self, node: ast.expr) -> bool:
        one_row_shape, two_row_shape = (
            np.shape(self._evaluate_node(node, self._kept[[0] * count])) for count in (1, 2)
        )
        return one_row_shape == two_row_shape

    def _has_all_rows(self, node: ast.expr) -> bool:
        return has_rows(self._evaluate_node(node, self._all), len(self._all))

    def _reads_columns(self, node: ast.expr) -> bool:
        return any(name in self._columns for name in find_names(node))

    def _bind_constant(self, key: str, value: Any) -> ast.expr:
        self._context[key] = value
        return make_variable(key)

    def _select_inputs(self, node: ast.expr, rows: np.ndarray) -> dict[str, Any]:
        inputs = self._kept_columns if rows is self._kept else {}
        names = [name for name in find_names(node) if name in self._columns]
        for name in names:
            if name not in inputs:
                column = self._columns[name]
                inputs[name] = _convert_nullable(
                    column if rows is self._all else take_rows(column, rows)
                )
        return {name: inputs[name] for name in names}

    def _evaluate_node(self, node: ast.expr, rows: np.ndarray) -> Any:
        variables = self._context | self._select_inputs(node, rows)
        if isinstance(node, ast.Name) and node.id in variables:
            return variables[node.id]
        code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
        return eval(code, variables)


def _is_shape(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "shape"


def _is_arithmetic(node: ast.expr) -> bool:
    operation = isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare)
    return operation and not isinstance(getattr(node, "op", None), ast.MatMult)


def _convert_nullable(values: Any) -> Any:
    """Cast complete nullable `values` to a NumPy dtype, so that dropped rows have no effect."""
    nullable = isinstance(values, pd.Series) and hasattr(values.dtype, "numpy_dtype")
    if nullable and values.dtype.kind in "iub" and not values.hasnans:
        return values.astype(values.dtype.numpy_dtype)
    return values


def _restore_row_order(key: str, value: Any) -> Any:
    """Return `value` in the table's row order, if the code sorted or grouped the rows."""
    data = unwrap_factor(value)
    if not isinstance(data, pd.Series | pd.DataFrame):
        return value
    expected_index = pd.RangeIndex(len(data))
    if data.index.equals(expected_index):
        return value
    if data.index.nlevels > 1 or not data.index.sort_values().equals(expected_index):
        raise ValueError(f"The index of {key} does not match the rows. Make it a column of data.")
    return take_rows(value, data.index.argsort())
