"""Detects whether a factor's value at one row depends on other rows, by evaluating row subsets."""

import enum
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ._columns import has_large_integers, is_numeric, normalise_series, to_float_series
from ._values import has_rows, split_columns, take_rows

RowEvaluator = Callable[[np.ndarray], Any]  # Evaluates the code on only these row indices.

_MAX_SUBSET_SIZE = 256


class RowDependence(enum.Enum):
    OWN_ROW = enum.auto()
    POOL = enum.auto()  # Depends on all rows but not on their order, like a rank.
    SEQUENCE = enum.auto()  # Depends on other rows by position, like a lag.


def classify_dependence(
    evaluate: RowEvaluator, rows: np.ndarray, value: Any, inputs: Iterable[Any]
) -> RowDependence:
    """Return which rows the code that `evaluate` runs depends on.

    `value` is `evaluate(rows)`, and `inputs` are the code's variables at `rows`.
    """
    subsets = _generate_probe_subsets(len(rows), inputs)
    if all(_matches_rows(evaluate, rows[subset], take_rows(value, subset)) for subset in subsets):
        return RowDependence.OWN_ROW
    permutation = np.r_[1 : len(rows) : 2, 0 : len(rows) : 2]
    return (
        RowDependence.POOL
        if _matches_rows(evaluate, rows[permutation], take_rows(value, permutation))
        else RowDependence.SEQUENCE
    )


def is_window(evaluate: RowEvaluator, rows: np.ndarray, value: Any) -> bool:
    """Return whether contiguous blocks of `rows` reproduce `value`, allowing NaN at the edges."""
    blocks = np.array_split(np.arange(len(rows)), min(len(rows), 3))
    return all(
        _matches_rows(evaluate, rows[block], take_rows(value, block), or_nan=True)
        for block in blocks
    )


def hash_inputs(inputs: Iterable[Any]) -> str:
    """Return a digest of `inputs`, which identifies the fitted rows without storing them."""
    hasher = hashlib.sha256()
    for column in (normalise_series(column) for value in inputs for column in split_columns(value)):
        if is_numeric(column) and not has_large_integers(column):
            hasher.update(np.nan_to_num(to_float_series(column).to_numpy(), nan=np.inf).tobytes())
        else:
            hasher.update(repr(column.astype(object).where(column.notna(), None).tolist()).encode())
    return hasher.hexdigest()


def _generate_probe_subsets(count: int, inputs: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yield indices of the head, the tail, and single rows that clipping or filling alters."""
    if count < 2:
        return
    size = min(count // 2, _MAX_SUBSET_SIZE)
    yield from (np.arange(size), np.arange(count - size, count))
    single_rows = {0, count // 2, count - 1}
    for column in (column for value in inputs for column in split_columns(value)[:1]):
        is_missing = column.isna().to_numpy()
        single_rows.add(int(is_missing.argmax()))
        if column.dtype.kind in "iuf" and not is_missing.all():
            single_rows |= {int(column.argmin()), int(column.argmax())}
    # Duplicate each row, because code that squeezes its result turns one row into a scalar.
    yield from (np.array([row, row]) for row in sorted(single_rows))


def _matches_rows(
    evaluate: RowEvaluator, rows: np.ndarray, expected: Any, or_nan: bool = False
) -> bool:
    try:
        with np.errstate(all="ignore"):
            actual = evaluate(rows)
    except Exception:
        return False
    if not has_rows(actual, len(rows)):
        return False
    actual_columns, expected_columns = split_columns(actual), split_columns(expected)
    return len(actual_columns) == len(expected_columns) and all(
        (_compare_elements(a, b) | (or_nan & a.isna().to_numpy())).all()
        for a, b in zip(actual_columns, expected_columns, strict=True)
    )


def _compare_elements(actual: pd.Series, expected: pd.Series) -> np.ndarray:
    if actual.dtype.kind == expected.dtype.kind == "f":
        a, b = to_float_series(actual).to_numpy(), to_float_series(expected).to_numpy()
        # Sums round differently in another order.
        tolerance = 1e-11 if expected.dtype.itemsize >= 8 else 1e-5
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.isclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
    a, b = (c.astype(object).where(c.notna(), None).to_numpy() for c in (actual, expected))
    return a == b
