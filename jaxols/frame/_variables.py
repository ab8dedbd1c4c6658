"""Resolves the names in a formula, and chooses the dtype in which a factor receives a column."""

import ast
import dataclasses
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from . import _columns
from ._columns import TableSource
from ._evaluate import NAMESPACE, is_stateful
from ._usage import (
    OWN_SCOPE,
    Usage,
    collect_usages,
    find_names,
    format_code,
    get_callee_name,
    make_variable,
    map_children,
)
from ._values import has_rows

# The arguments of these calls, other than the data argument, are lookup tables.
_LOOKUP_METHODS = {"map", "isin", "replace"}
_LOOKUP_FUNCTIONS = {"C", "cut", "qcut", "digitize", "interp", "polyval", "bs", "cr", "cc", "cs"}


@dataclasses.dataclass
class Variables:
    """A formula's names, and expressions of the caller's variables such as `other.x`."""

    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # With a value for each row.
    context: dict[str, Any] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # Modules do not pickle.
    outside: list[str] = dataclasses.field(default_factory=list)  # Columns that data lacks.


def resolve_variables(
    trees: list[ast.expr], source: TableSource, scope: Mapping[str, Any]
) -> Variables:
    """Resolve each name in `trees` to a column of `source` or, failing that, a value in `scope`."""
    variables, caller_values = Variables(), {}
    for name, usage in collect_usages(trees).items():
        value: Any = scope.get(name)
        if usage.value and name in source.names:
            variables.columns[name] = source.column(name, "The formula")
        elif usage.is_whole_factor and not has_rows(value, source.rows):
            raise source.build_missing_error(name, "The formula")
        elif name not in scope:
            if usage.value and name not in NAMESPACE:
                raise source.build_missing_error(name, "The formula")
            if name == "exp10":  # formulaic's exp10 computes x**10.
                variables.context[name] = functools.partial(np.power, 10.0)
        elif value is TRANSFORMS.get(name, ...):
            continue
        elif isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            variables.modules[name] = value.__name__
        elif callable(value):
            variables.context[name] = value
        elif usage.value:
            # A caller's number or matrix named `C` or `I` does not shadow the transform.
            caller_values[name] = value
    namespace = (
        NAMESPACE
        | variables.context
        | {name: scope[name] for name in variables.modules}
        | caller_values
    )
    reader = _CallersData(variables, source, namespace, caller_values)
    for tree in trees:
        reader.read(tree, lookup=False)
    for name, usage in collect_usages(
        bind_variables(tree, {*variables.columns}) for tree in trees
    ).items():
        if isinstance(variables.columns.get(name), pd.Series):
            _check_column(name, variables.columns[name], usage)
    return variables


def bind_variables(node: ast.expr, bound_names: set[str]) -> ast.expr:
    """Replace each expression that `resolve_variables` evaluated by its key in `bound_names`."""
    if (
        isinstance(node, ast.Attribute | ast.Subscript | ast.Call)
        and _get_variable_key(node) in bound_names
    ):
        return make_variable(_get_variable_key(node), format_code(node))
    return map_children(node, lambda part: bind_variables(part, bound_names))


def _get_variable_key(node: ast.expr) -> str:
    """Return the key of `node`. Braces distinguish `other.x` from a column of that name."""
    return node.id if isinstance(node, ast.Name) else f"{{{format_code(node)}}}"


@dataclasses.dataclass
class _CallersData:
    """A visitor that splits the caller's data into per-row columns and constants to store."""

    variables: Variables
    source: TableSource
    namespace: dict[str, Any]
    callers: dict[str, Any]

    def read(self, node: ast.expr, lookup: bool) -> None:
        names = [name for name in find_names(node) if name in self.callers]
        if not names:
            return
        if isinstance(node, OWN_SCOPE):
            for name in names:
                self._add_variable(name, self.callers[name], lookup=True)
        elif isinstance(node, ast.Name):
            self._add_variable(node.id, self.callers[node.id], lookup)
        elif self._is_self_contained(node, lookup):
            code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
            try:
                value = eval(code, dict(self.namespace))
            except Exception as error:
                raise ValueError(f"Unable to evaluate {format_code(node)}: {error!r}") from error
            self._add_variable(_get_variable_key(node), value, lookup)
        else:
            for part, is_table in _get_operands(node):
                self.read(part, lookup or is_table)

    def _is_self_contained(self, node: ast.expr, lookup: bool) -> bool:
        """Return whether `node` can be evaluated once: it uses no column and no transform."""

        def needs_row_data(name: str) -> bool:
            value = self.namespace.get(name)
            if name in self.callers:
                return not lookup and self._is_vector(value)
            return name in self.variables.columns or name in ("C", "lag") or is_stateful(value)

        is_access = isinstance(node, ast.Attribute | ast.Subscript | ast.Call)
        return is_access and not any(map(needs_row_data, find_names(node)))

    def _is_vector(self, value: Any) -> bool:
        per_row = not isinstance(value, dict) and has_rows(value, self.source.rows)
        return per_row and np.ndim(value) == 1

    def _add_variable(self, key: str, value: Any, lookup: bool) -> None:
        per_row = not lookup and not isinstance(value, dict) and has_rows(value, self.source.rows)
        if not per_row and not lookup and isinstance(value, pd.Series | pd.DataFrame):
            raise ValueError(
                f"{key} has {len(value)} rows and data has {self.source.rows}, so they cannot be "
                "matched. Make it a column of data."
            )
        if not per_row:
            self.variables.context[key] = value
            return
        if self._is_vector(value):
            value = self.source.vector(value, key)
        elif isinstance(value, pd.DataFrame):
            value = self.source.align_rows(key, value).reset_index(drop=True)
        elif not nw.dependencies.is_into_dataframe(value):
            value = np.asarray(value)
        self.variables.columns[key] = value
        self.variables.outside.append(key)


def _get_operands(node: ast.expr) -> list[tuple[ast.expr, bool]]:
    """Return the direct subexpressions of `node`, each with whether it is a lookup table."""
    if isinstance(node, ast.Subscript):
        by_column = isinstance(node.slice, ast.Name | ast.Call)
        return [(node.value, by_column), (node.slice, False)]
    if not isinstance(node, ast.Call):
        return [(part, False) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    name, receiver = get_callee_name(node), getattr(node.func, "value", node.func)
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    is_lookup_method = name in _LOOKUP_METHODS and len(node.args) < 2
    data_index = 1 if name == "polyval" else None if is_lookup_method else 0
    is_lookup_call = name in _LOOKUP_METHODS | _LOOKUP_FUNCTIONS
    return [
        (receiver, False),
        *((arg, is_lookup_call and i != data_index) for i, arg in enumerate(arguments)),
    ]


def _check_column(name: str, values: pd.Series, usage: Usage) -> None:
    if usage.is_whole_factor or usage.arithmetic:
        _columns.reject_numeric_strings(name, values)
    if usage.is_whole_factor and values.dtype.kind in "mM":
        raise TypeError(
            f"Column {name!r} holds dates or durations. Convert them to numbers, such as days, "
            f"or write C({_columns.quote_name(name)}) for a parameter for each."
        )
    if usage.is_whole_factor:
        _columns.check_text_labels(name, values, f"write C({_columns.quote_name(name)})")
    # Checking a sample first avoids the full uniqueness check for most columns.
    is_long_text = usage.is_whole_factor and _columns.is_text(values) and values.count() > 100
    if is_long_text and _columns.sample_values(values).is_unique and values.dropna().is_unique:
        raise ValueError(
            f"Column {name!r} has a different text in every row, so each row would get its own "
            "parameter. Leave it out of the formula."
        )


def prepare_column(values: Any, usage: Usage, adds_booleans: bool) -> Any:
    """Cast `values` for a factor with this `usage`. Only labels stay integers, which overflow."""
    if not isinstance(values, pd.Series) or not _columns.is_numeric(values):
        return values
    if values.dtype.kind == "b":
        is_operand = usage.arithmetic and (adds_booleans or values.dtype != bool)
        as_number = is_operand or (not usage.required and values.hasnans and not usage.category)
        return _columns.to_float_series(values) if as_number and not usage.logical else values
    is_label = usage.category or (not usage.measured and _columns.has_large_integers(values))
    if not is_label or values.dtype.kind in "fc":
        return _columns.to_float_series(values)
    if values.dtype.kind in "iu" and values.dtype.itemsize < 8:
        return values.astype("Int64" if values.hasnans else np.int64)
    return values
