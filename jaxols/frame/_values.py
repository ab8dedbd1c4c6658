"""The types that a factor can evaluate to, and the operations common to all of them."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor

from ._columns import is_numeric, normalise_series, to_float_series, to_series


@dataclasses.dataclass(frozen=True)
class Category:
    """A label for each row, with the arguments of formulaic's `C`."""

    labels: pd.Series
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def make_category(
    data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True
) -> Category:
    """Return `data` as a `Category`. This implements `C` in a formula."""
    is_category = data.labels if isinstance(data, Category) else to_series(unwrap_factor(data))
    return Category(normalise_series(is_category), contrasts, levels, spans_intercept)


def unwrap_factor(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, FactorValues) else value


def has_encoder(value: Any) -> bool:
    """Return whether `value` is a categorical factor with a custom encoder, as from `hashed`."""
    return isinstance(value, FactorValues) and value.__formulaic_metadata__.encoder is not None


def is_scalar(value: Any) -> bool:
    value = unwrap_factor(value)
    return value.shape == () if hasattr(value, "shape") else pd.api.types.is_scalar(value)


def has_rows(value: Any, rows: int) -> bool:
    value = value.labels if isinstance(value, Category) else unwrap_factor(value)
    if isinstance(value, dict):
        return bool(value) and all(has_rows(column, rows) for column in value.values())
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None)
    if shape is None and hasattr(value, "to_pylist"):
        shape = (len(value),)
    return isinstance(shape, tuple) and shape[:1] == (rows,)


def take_rows(value: Any, rows: np.ndarray) -> Any:
    """Return the rows of `value` at the indices `rows`, reindexed from zero."""
    if isinstance(value, FactorValues):
        return FactorValues(
            take_rows(value.__wrapped__, rows), metadata=value.__formulaic_metadata__
        )
    if isinstance(value, Category):
        return dataclasses.replace(value, labels=take_rows(value.labels, rows))
    if isinstance(value, dict):
        return {name: take_rows(column, rows) for name, column in value.items()}
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.take(rows).reset_index(drop=True)
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def split_columns(value: Any) -> list[pd.Series]:
    value = value.labels if isinstance(value, Category) else unwrap_factor(value)
    if isinstance(value, dict | pd.DataFrame):
        return [part for _, column in value.items() for part in split_columns(column)]
    if not isinstance(value, list) and np.ndim(value) > 1:
        return [*map(pd.Series, np.asarray(value).reshape(len(value), -1).T)]
    return [to_series(value)]


def find_undefined_rows(value: Any, rows: int) -> np.ndarray:
    """Return a mask, (rows,), that is true where any column of `value` is missing."""
    missing_masks = (column.isna().to_numpy() for column in split_columns(value))
    return np.logical_or.reduce([np.zeros(rows, bool), *missing_masks])


def to_factor(value: Any, rows: int, was_category: bool | None) -> Any:
    """Convert `value` to a `Category` or to float64 numbers.

    `was_category` is whether the factor was categorical in the fit, or `None` while fitting.
    """
    if isinstance(value, Category) or has_encoder(value):
        return value
    metadata, data = getattr(value, "__formulaic_metadata__", None), unwrap_factor(value)
    if is_scalar(data):
        data = np.full(rows, data)
    if isinstance(data, dict | pd.DataFrame):
        data = {
            name: _to_float_array(to_series(unwrap_factor(column))) for name, column in data.items()
        }
    elif np.ndim(data) > 1:
        data = np.asarray(data).astype(np.float64, casting="same_kind", copy=False)
    else:
        series = normalise_series(to_series(data))
        is_declared_category = metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL
        is_declared_category |= isinstance(data, pd.Series) and data.dtype == object
        is_category = is_declared_category or not (is_numeric(series) or series.dtype.kind in "mM")
        if is_category if was_category is None else was_category:
            return Category(series)
        data = _to_float_array(series)
    return FactorValues(data, metadata=metadata, kind="numerical")


def _to_float_array(values: pd.Series) -> np.ndarray:
    if values.dtype.kind in "mM":
        raise TypeError("It holds dates or durations. Convert them to numbers, such as days.")
    return to_float_series(values).to_numpy()
