"""Validates the user's penalties and bounds, and builds a `Penalty`."""

import numbers
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._execution.jit_cache import reshape
from .alignment import ColumnNames, align_to_columns, get_row_index, has_member, select_columns
from .conversion import as_numbers, format_entry, is_readable, is_traced, unwrap_array
from .inputs import Data, check_flag
from .penalty import Penalty


class _DefaultPenalty(float):
    """The type of the default penalty: a zero for which no code is compiled."""


NO_PENALTY = _DefaultPenalty()
Bounds = tuple[ArrayLike | None, ArrayLike | None] | None


def check_penalty(
    data: Data,
    names: ColumnNames,
    ridge: Any = NO_PENALTY,
    lasso: Any = NO_PENALTY,
    bounds: Any = None,
    standardize: Any = False,
) -> Penalty:
    """Build a `Penalty`, or raise for wrong shapes and types. The rows of `data` are unused."""
    lower, upper = (None, None) if bounds is None else _unpack_bounds(bounds)
    arguments = {"ridge": ridge, "lasso": lasso, "bounds[0]": lower, "bounds[1]": upper}
    is_absent = (
        ridge is NO_PENALTY,
        _is_number(lasso, 0),
        lower is None or _is_number(lower, -np.inf),
        upper is None or _is_number(upper, np.inf),
    )
    ridge, lasso, lower, upper = [
        None if skip else _align_and_reshape(name, value, data, names)
        for (name, value), skip in zip(arguments.items(), is_absent, strict=True)
    ]
    should_standardize = check_flag("standardize", standardize) and not all(is_absent[:2])
    penalty = Penalty(ridge, lasso, lower, upper, should_standardize)
    if penalty.is_nonsmooth and data.dtype.kind == "c":
        raise TypeError(
            "lasso and bounds need real data, but X or y is complex. For real coefficients, stack "
            "the real and imaginary parts as rows."
        )
    return penalty if data.columns and 0 not in data.y.shape[1:] else Penalty()


def _is_number(value: Any, number: float) -> bool:
    return isinstance(value, numbers.Real) and value == number


def _unpack_bounds(bounds: Any) -> tuple[Any, Any]:
    bounds = unwrap_array(bounds)
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair and getattr(bounds, "shape", ())[:1] != (2,):
        raise TypeError(
            "bounds must be a pair (lower, upper), such as (0, None). Each end is None, a number "
            "or an array. For a list of pairs, one for each column, pass tuple(zip(*pairs))."
        )
    ends = bounds.iloc if has_member(bounds, "iloc") else bounds
    return ends[0], ends[1]


def _align_and_reshape(name: str, value: Any, data: Data, names: ColumnNames) -> Any:
    """Align `value` by label and convert it to one of the shapes that a `Penalty` holds."""
    p, k = data.columns, (*data.y.shape[1:], 1)[0]
    value = unwrap_array(value)
    is_by_column = get_row_index(value) is not None and names.X not in (None, names.y)
    if getattr(value, "ndim", 0) == 2:
        value = select_columns(name, value, names.y if value.shape[1] > 1 else None)
    if getattr(value, "ndim", 0) != 2 or len(value) > 1:
        value = align_to_columns(name, value, names.X)
    if name.startswith("bounds") and isinstance(value, list | tuple):
        value = [(np.inf if "1" in name else -np.inf) if a is None else a for a in value]
    array = as_numbers(name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, but has dtype {array.dtype}.")
    if array.shape == (p,) and p == k > 1 and not is_by_column and not _is_constant(array):
        raise ValueError(
            f"{name} has shape ({p},), and there are {p} columns and {k} targets. Pass "
            f"{name}[:, None] for one value for each column, or {name}[None, :] for each target."
        )
    if array.shape in ((), (p,)):
        return array
    if array.ndim == 2 and array.shape[0] in (1, p) and array.shape[1] in (1, k):
        return array if array.shape[1] != 1 else reshape(array, () if len(array) == 1 else (p,))
    shape = "(n, " + str(data.X.shape[1:])[1:].replace(",", "") if data.X.ndim > 1 else "(n,)"
    raise ValueError(
        f"{name} must be a scalar, have shape ({p},) with one for each column, or be 2-D and "
        f"broadcast against ({p}, {k}), but has shape {array.shape} and X has shape "
        f"{data.X.shape if len(data.X) else shape}. For one for each target, pass shape (1, {k}), "
        f"as in {name}[None, :]. To try several penalties, use ridge_path, lasso_path or vmap."
    )


def _is_constant(vector: Any) -> bool:
    return is_readable(vector) and len(np.unique(vector)) == 1


def raise_for_invalid_penalty(penalty: Penalty, dtype: np.dtype) -> None:
    """Raise for the first invalid ridge or lasso, or the first infeasible pair of bounds."""
    leaves = jax.tree.leaves(penalty)
    if not all(is_traced(a) or is_readable(a) for a in leaves):
        return
    host_penalty = jax.tree.map(
        lambda a: np.asarray(jax.lax.stop_gradient(a) if is_traced(a) else a, np.float64), penalty
    )
    max_value = float(np.finfo(dtype).max)
    rules = (
        (
            "ridge",
            host_penalty.ridge,
            max_value,
            f"finite and non-negative, and within the range of {dtype}",
        ),
        ("lasso", host_penalty.lasso, np.inf, "non-negative"),
    )
    for name, a, limit, rule in rules:
        for index in [] if a is None else np.argwhere(~((a >= 0) & (a <= limit))):
            entry = format_entry(name, tuple(index))
            raise ValueError(f"{entry} is {a[tuple(index)]}. It must be {rule}.")
    ends = (host_penalty.lower, -np.inf), (host_penalty.upper, np.inf)
    lower, upper = np.broadcast_arrays(*(np.transpose(b if a is None else a) for a, b in ends))
    for index in np.argwhere(~((lower <= upper) & (lower <= max_value) & (upper >= -max_value))):
        raise ValueError(
            f"The bounds of {format_entry('coef', tuple(index[::-1]))} are ({lower[tuple(index)]}, "
            f"{upper[tuple(index)]}), which is infeasible. The lower must not exceed the upper; "
            "use None or infinity for an open end."
        )
