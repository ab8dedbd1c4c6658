"""Converts the arrays, tables and lists of any library to JAX or NumPy arrays of numbers."""

import datetime
import reprlib
import sys
from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._execution.batches import SYMBOLIC_SIZE_MESSAGE
from .alignment import get_column_labels, has_member
from .narrowing import avoid_integer_wraparound

_DOWNCASTS: dict[type, type] = {np.longdouble: np.float64, np.clongdouble: np.complex128}
_TEMPORAL_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_readable(value: Any) -> bool:
    """Return whether NumPy can read `value`: it is neither traced nor partly on another host."""
    return not is_traced(value) and (not isinstance(value, jax.Array) or value.is_fully_addressable)


def unwrap_array(value: Any) -> Any:
    """Return the JAX or NumPy array inside a tensor or a wrapper, or else `value` itself."""
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
        if value.dtype == torch.bfloat16:
            return value.view(torch.int16).numpy(force=True).view(jnp.bfloat16)
        is_float8 = value.is_floating_point() and value.itemsize == 1
        return (value.float() if is_float8 else value).numpy(force=True)
    if has_member(value, "__jax_array__") and not isinstance(value, jax.Array):
        return value.__jax_array__()
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def as_numbers(name: str, value: Any) -> Any:
    """Return a JAX or NumPy array of numbers, with NaN for every kind of missing value."""
    if not isinstance(value, jax.Array):
        value = unwrap_array(value)
    if isinstance(value, jax.Array):
        if is_traced(value) and any(map(jax.export.is_symbolic_dim, value.shape)):
            raise TypeError(
                SYMBOLIC_SIZE_MESSAGE.format(f"{name} has the symbolic shape {value.shape}")
            )
        return value
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, as_numbers(name, value.data))
    if not isinstance(value, np.ndarray):
        _require_array_like(name, value)
        if labels := get_column_labels(value):
            value = _read_table(name, value, labels)
        elif isinstance(value, list | tuple) and value and has_member(value[0], "shape"):
            value = [*map(unwrap_array, value)]
    try:
        array = unwrap_array(np.asarray(value))
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not rectangular. Pad its rows to one length; to fit data sets of "
            "different lengths, give the padding a weight of zero."
        ) from error
    array = _convert_entries(name, array)
    return avoid_integer_wraparound(name, array) if array.dtype.kind in "iu" else array


def _require_array_like(name: str, value: Any) -> None:
    if has_member(value, "todense") or has_member(value, "to_dense"):
        raise TypeError(f"{name} is sparse, which is not supported. Pass a dense array.")
    if value is None:
        raise TypeError(f"{name} must be an array of numbers, but is None.")
    if isinstance(value, Mapping | Set):
        raise TypeError(
            f"{name} must be an array of numbers, but is a {type(value).__name__}. Put its columns "
            "in a dataframe, or stack them with np.column_stack."
        )
    if callable(value) and not has_member(value, "__array__"):
        raise TypeError(
            f"{name} must be an array of numbers, but is the callable {reprlib.repr(value)}. Call "
            "it and pass its result. For a linear operator, that is its dense matrix."
        )


def _read_table(name: str, table: Any, labels: tuple[str, ...]) -> np.ndarray:
    """Convert `table` to a numeric matrix, column by column if its dtypes differ.

    Converting mixed columns together would give dtype `object`, or turn dates into numbers.
    """
    is_pandas = has_member(table, "iloc")
    dtype, *other_dtypes = {*(table.dtypes if has_member(table, "dtypes") else table.schema.types)}
    if not other_dtypes and (not is_pandas or isinstance(dtype, np.dtype)):
        return _convert_entries(name, np.asarray(table), labels)
    series = (
        (column for _, column in table.items()) if is_pandas else map(table.__getitem__, labels)
    )
    columns = [
        _convert_entries(name, np.asarray(column)[:, None], labels, j)[:, 0]
        for j, column in enumerate(series)
    ]
    return np.stack(columns).T


def _convert_entries(
    name: str, array: np.ndarray, labels: tuple[str, ...] | None = None, first_column: int = 0
) -> np.ndarray:
    """Convert `array` to a numeric dtype, or raise for its first non-numeric entry.

    If `array` is part of a table with these `labels`, it starts at column `first_column`.
    """
    if array.dtype.kind in "iubfc" or jnp.issubdtype(array.dtype, jnp.floating):
        return (
            array.astype(_DOWNCASTS[array.dtype.type]) if array.dtype.type in _DOWNCASTS else array
        )
    entries = list(array.flat[:1] if array.dtype.kind in "mMSU" else array.flat)
    types = {*map(type, entries)}
    missing_types = {cls for cls in types if cls.__name__ in ("NoneType", "NAType")}
    invalid_types = {
        cls
        for cls in types - missing_types
        if issubclass(cls, (str, bytes, *_TEMPORAL_TYPES)) or not hasattr(cls, "__abs__")
    }
    if invalid_types:
        position = next(i for i, entry in enumerate(entries) if type(entry) in invalid_types)
        entry, index = entries[position], np.unravel_index(position, array.shape)
        column = ""
        if labels is not None:
            index = index[0], index[1] + first_column
            column = f" (column {labels[index[1]]!r})"
        text = reprlib.repr(str(entry) if isinstance(entry, str) else entry)
        if isinstance(entry, _TEMPORAL_TYPES):
            raise TypeError(
                f"{name}{column} holds dates or durations. Convert them to numbers, such as days."
            )
        raise TypeError(
            f"{name} must hold numbers, but {format_entry(name, index)}{column} is {text}, not a "
            "number. Convert it, encode it as a category, or leave it out."
        )
    if missing_types:
        entries = [np.nan if type(entry) in missing_types else entry for entry in entries]
    numbers = np.array(entries, np.complex128).reshape(array.shape)
    return numbers if numbers.imag.any() else numbers.real


def format_entry(name: str, index: tuple) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def as_real(name: str, value: Any) -> Any:
    array = as_numbers(name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real and non-negative, but has dtype {array.dtype}.")
    return array
