"""Validates user input and builds a `Problem`. Errors name the argument and the remedy."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import get_real_dtype, standard_promotion
from .._execution.padding import is_on_host, pad_array
from .alignment import align_rows
from .conversion import as_numbers, as_real, format_entry, is_readable, is_traced
from .narrowing import can_lose_digits, check_narrowing, to_float
from .problem import Problem

_MAX_ROWS = 2_000_000_000  # Row indices, including those of padding rows, must fit in int32.
# Up to this many entries, padding with zero-weight rows costs less than compiling another shape.
_MAX_PADDED_ENTRIES = 2**17
_MIN_PADDED_ROWS = 256


@functools.cache
def _promote_dtypes(input_dtypes: tuple, x64: bool) -> np.dtype:
    dtypes = [dtype if dtype.itemsize > 1 else np.dtype(bool) for dtype in input_dtypes]
    if any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1 for dtype in input_dtypes):
        dtypes.append(np.dtype(np.float32))
    with standard_promotion():
        dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes))
        if jnp.issubdtype(dtype, jnp.inexact):
            return jnp.promote_types(dtype, np.float32)
        return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def get_working_dtype(*arrays: Any) -> np.dtype:
    """Return JAX's promotion of the dtypes of `arrays`, but at least float32."""
    return _promote_dtypes(tuple(a.dtype for a in arrays), jax.enable_x64.value)


class Data(NamedTuple):
    """Arguments with validated shapes, before any device transfer or cast to the working dtype."""

    X: Any
    y: Any
    weights: Any
    ridge: Any

    @property
    def columns(self) -> int:
        return self.X.shape[1] if self.X.ndim == 2 else 1

    @property
    def dtype(self) -> np.dtype:
        """The working dtype of the fit."""
        return get_working_dtype(self.X, self.y)

    def pad_rows(self) -> Data:
        """Pad small host arrays to a power-of-four row count, so that sizes share a program."""
        row_count = max(4 ** -(-(len(self.X) - 1).bit_length() // 2), _MIN_PADDED_ROWS)
        entry_count = row_count * (self.X.size + self.y.size) // len(self.X)
        if entry_count > _MAX_PADDED_ENTRIES or not all(map(is_on_host, self[:3])):
            return self
        weights = np.ones(len(self.X), bool) if self.weights is None else self.weights
        arrays = map(np.asarray, (self.X, self.y, weights))
        padded = [pad_array(a, (row_count, *a.shape[1:]), a.dtype) for a in arrays]
        return Data._make([*padded, self.ridge])

    def drop_rows(self) -> Data:
        """Return zero-row shape structs of `X` and `y`, which can be a static argument."""
        X, y = (jax.ShapeDtypeStruct((0, *a.shape[1:]), self.dtype) for a in self[:2])
        return Data(X, y, None, None)

    def to_arrays(self, narrow: bool = False) -> tuple[Array, Array, Array | None, Array | None]:
        """Return `X` (n, p), `y` (n, k), `weights` and `ridge` in the working precision.

        If `narrow`, a half-precision `X` keeps its dtype.
        """
        dtype = self.dtype
        weights, ridge = (
            None if a is None else jnp.asarray(a).astype(get_real_dtype(dtype)) for a in self[2:]
        )
        X, y = (to_float(a[:, None] if a.ndim == 1 else a, dtype, weights) for a in self[:2])
        keep_half = narrow and self.X.dtype in (jnp.float16, jnp.bfloat16) and dtype.kind == "f"
        return jnp.reshape(self.X, X.shape) if keep_half else X, y, weights, ridge

    def to_problem(self, intercept: bool, devices: int = 1, narrow: bool = False) -> Problem:
        """Build a `Problem`. An empty axis is padded with one entry that has no effect."""
        X, y, weights, ridge = self.to_arrays(narrow)
        if len(X) == 0:
            X, y = jnp.pad(X, ((0, 1), (0, 0))), jnp.pad(y, ((0, 1), (0, 0)))
            weights = jnp.zeros(1, get_real_dtype(y.dtype))
        if X.shape[1] == 0:
            X, ridge = jnp.pad(X, ((0, 0), (0, 1))), None
        if y.shape[1] == 0:
            y = jnp.pad(y, ((0, 0), (0, 1)))
        return Problem(X, y, weights, ridge, intercept, devices)

    def select_targets(self, a: Array) -> Array:
        """Reshape the last axis of `a`, the problem's targets, to match `y.shape[1:]`."""
        return a[..., 0] if self.y.ndim == 1 else a[..., : self.y.shape[1]]


def check_data(X: Any, y: Any, weights: Any = None, names: tuple[str, str] = ("X", "y")) -> Data:
    """Raise for wrong shapes and types, and for values that the working dtype cannot hold."""
    x_name, y_name = names
    X, y, weights = align_rows(**{x_name: X, y_name: y}, weights=weights)
    X, y = as_numbers(x_name, X), as_numbers(y_name, y)
    if X.ndim not in (1, 2):
        raise ValueError(
            f"{x_name} must have shape (n, p) or (n,), but has shape {X.shape}; {y_name} has "
            f"shape {y.shape}. If the leading axes all count rows, as batch and time do, pass "
            f"{x_name}.reshape(-1, {x_name}.shape[-1]) and reshape {y_name} alike. For a separate "
            "fit along the first axis, use jax.vmap."
        )
    if len(X) > _MAX_ROWS:
        raise ValueError(
            f"{x_name} has {len(X):,} rows, but one call takes at most {_MAX_ROWS:,}. Pass them "
            "to fit_stream in chunks, or merge the Moments of their parts."
        )
    if y.ndim not in (1, 2) or len(y) != len(X):
        raise ValueError(
            f"{y_name} must have shape ({len(X)},) or ({len(X)}, k), one row for each row of "
            f"{x_name}, but {y_name} has shape {y.shape} and {x_name} has shape {X.shape}."
        )
    if weights is not None:
        weights = as_real("weights", weights)
        if weights.shape != (len(X),):
            raise ValueError(
                f"weights must have shape ({len(X)},), one for each row of {x_name}, but has "
                f"shape {weights.shape} and {x_name} has shape {X.shape}."
            )
    data = Data(X, y, weights, None)
    for name, array in ((x_name, X), (y_name, y), ("weights", weights)):
        check_resolution(name, array, data.dtype, weights)
    return data


def check_resolution(name: str, array: Any, dtype: np.dtype, weights: Any) -> None:
    """Raise if a cast to `dtype` would erase a column of `array`. Skip rows of weight zero."""
    if array is None or not can_lose_digits(array.dtype, dtype) or not is_readable(array):
        return
    # A GPU array is not copied to the host. `to_float` checks its integers on the device.
    if not isinstance(array, Array) or all(device.platform == "cpu" for device in array.devices()):
        weights = weights if is_readable(weights) else None
        check_narrowing(name, array, dtype, weights, variation=name != "weights")


def check_flag(name: str, flag: Any) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(
            f"{name} must be True or False, but is {flag!r}. Under jit, make it a static argument."
        )
    return bool(flag)


def raise_for_invalid(data: Data, names: tuple[str, ...] = ("X", "y", "weights", "ridge")) -> None:
    """Raise for the first non-finite value, negative weight or negative ridge in `data`."""
    dtype = data.dtype
    X, y, weights, ridge = (
        None if a is None else np.asarray(jax.lax.stop_gradient(a) if is_traced(a) else a)
        for a in data
    )
    max_value = np.finfo(dtype).max
    for name, values in ((names[2], weights), (names[3], ridge), (names[0], X), (names[1], y)):
        if values is None:
            continue
        values = values.astype(np.result_type(dtype, np.float64))
        is_invalid = ~(np.abs(values) <= max_value)
        remedy = "It must be finite and non-negative."
        if name in names[2:]:
            is_invalid |= values.real < 0
        else:
            remedy = "Replace it, drop its row, or give its row a weight of zero."
            if weights is not None:
                is_invalid[weights == 0] = False
        if is_invalid.any():
            index = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
            value = values[index] if values[index].imag else values[index].real
            if np.isfinite(value) and abs(value) > max_value:
                remedy = f"That overflows {dtype}: rescale it, or turn on jax_enable_x64."
            raise ValueError(f"{format_entry(name, index)} is {value}. {remedy}")
