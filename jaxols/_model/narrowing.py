"""Detects a cast to float that would erase a column's variation, as float32 does to timestamps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import argmax, mask_rows

# The largest allowed rounding error of a column, as a fraction of its standard deviation.
MAX_ROUNDING_RATIO = 1e-3
SAMPLE_SIZE = 32


@functools.cache
def can_lose_digits(source: np.dtype, target: np.dtype) -> bool:
    bits = jnp.finfo(target).bits
    if source.kind in "iu":
        return source.itemsize * 8 >= bits
    return source.kind in "fc" and jnp.finfo(source).bits > bits


def avoid_integer_wraparound(name: str, integers: np.ndarray) -> np.ndarray:
    """Convert `integers` to float64 if JAX would truncate them to 32 bits, with x64 off."""
    dtype = jax.dtypes.canonicalize_dtype(integers.dtype)
    if dtype == integers.dtype or not integers.size:
        return integers
    minimum, maximum = int(integers.min()), int(integers.max())
    if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
        return integers
    if max(-minimum, maximum) > 2**53 and integers.ndim:  # Check before float64 rounds them.
        check_narrowing(name, integers, np.dtype(np.float32), None, variation=True)
    return integers.astype(np.float64)


def check_narrowing(name: str, array: Any, dtype: np.dtype, weights: Any, variation: bool) -> None:
    """Raise if casting a concrete `array` to `dtype` underflows a column.

    If `variation`, also raise if the cast erases a column's variation. Rows whose `weights` are
    zero are ignored.
    """
    if not array.size or not can_lose_digits(array.dtype, dtype):
        return
    columns = np.asarray(array).reshape(len(array), -1)
    rows = slice(None) if weights is None else np.flatnonzero(np.asarray(weights))
    step = -(-len(columns) // SAMPLE_SIZE)
    sample = columns[::step] if weights is None else columns[rows[::step]]  # type: ignore[index]
    if not len(sample):
        return
    # A sample of rows proves almost every column safe, which avoids a full pass over large arrays.
    sample = sample.astype(np.result_type(sample, np.float64), copy=False)
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        spread = np.abs(sample - sample[0]).max(0)
        is_safe = spread > np.maximum(
            np.abs(sample[0]) * (8 * info.eps / MAX_ROUNDING_RATIO), 1e-30
        )
        for j in np.flatnonzero(~is_safe):
            column = columns[rows, j]
            if _is_erased_by_cast(column, dtype, variation):
                location = f"Column {j} of {name}" if array.ndim == 2 else name
                raise ValueError(
                    f"{location} runs from {column.min()} to {column.max()}, which {dtype} cannot "
                    "resolve. Subtract an offset (such as its first value) or rescale it first, "
                    "or compute in float64 by turning on jax_enable_x64 and passing float64 data."
                )


def _is_erased_by_cast(column: np.ndarray, dtype: np.dtype, variation: bool) -> bool:
    size = np.abs(column).max()
    info = np.finfo(dtype)
    if not 0 < size < info.max:
        return False  # A non-finite or overflowing column is reported later, as invalid input.
    if size < info.tiny / info.eps:
        return True
    cast = column.astype(dtype).astype(np.result_type(dtype, np.float64))
    if column.dtype.kind in "iu":
        cast_error = (cast.real.astype(column.dtype) - column).astype(np.int64)
        spread = column - column.min()
        return variation and cast_error.std() > MAX_ROUNDING_RATIO * spread.std()
    spread = column.std()
    return (
        variation and spread > 1e-14 * size and (cast - column).std() > MAX_ROUNDING_RATIO * spread
    )


def to_float(matrix: Any, dtype: np.dtype, weights: Array | None) -> Array:
    """Cast `matrix` to `dtype`. An integer column whose variation is erased becomes NaN."""
    matrix = jnp.asarray(matrix)
    cast = matrix.astype(dtype)
    if matrix.dtype.kind not in "iu" or not len(matrix) or not can_lose_digits(matrix.dtype, dtype):
        return cast
    weights = jax.lax.stop_gradient(weights)
    reference_row = 0 if weights is None else argmax(weights)
    signed_dtype = np.dtype(f"int{matrix.dtype.itemsize * 8}")
    cast_error = (
        (cast.real.astype(matrix.dtype) - matrix).astype(signed_dtype).astype(cast.real.dtype)
    )
    cast_error, cast_spread = (
        jnp.abs(mask_rows(weights, a - a[reference_row])).max(0) for a in (cast_error, cast)
    )
    return jnp.where(cast_error > 16 * MAX_ROUNDING_RATIO * cast_spread, jnp.nan, cast)
