"""The error of casting 64-bit rows to 32 bits, accumulated over all merged rows.

One chunk is not enough to detect it: casting timestamps loses only the differences between rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import divide, get_epsilon, get_real_dtype
from .._exported import exported_as
from .._linalg.small import get_diagonal
from .._model.conversion import is_traced
from .._model.inputs import Data, get_working_dtype
from .._model.narrowing import MAX_ROUNDING_RATIO, SAMPLE_SIZE, can_lose_digits
from .packed import Packed

# Errors with a smaller standard deviation, in units of epsilon, come from a constant column.
_MIN_ERROR_DEVIATION = 1e-7


@exported_as("jaxols.Rounding")
class CastError(NamedTuple):
    """For each column of `[X y]`, statistics of the relative error, in units of epsilon."""

    mean: Array
    variance: Array


def measure_cast_error(data: Data) -> CastError:
    """Estimate the cast error from a sample of the rows. It is zero except for NumPy arrays."""
    dtype = get_working_dtype(data.X, data.y)
    widths = [a.shape[1] if a.ndim == 2 else 1 for a in data[:2]]
    stats = [np.zeros((2, max(width, 1)), get_real_dtype(dtype)) for width in widths]
    for array, output in zip(data[:2], stats, strict=True):
        if isinstance(array, np.ndarray) and array.size and can_lose_digits(array.dtype, dtype):
            has_concrete_weights = data.weights is not None and not is_traced(data.weights)
            rows = (
                np.flatnonzero(np.asarray(data.weights))
                if has_concrete_weights
                else np.arange(len(array))
            )
            if len(rows):
                sample = array[rows[:: -(-len(rows) // SAMPLE_SIZE)]]
                errors = _compute_relative_errors(sample.reshape(len(sample), -1), dtype)
                output[:] = errors.mean(0), errors.var(0)
    return CastError(*np.concatenate(stats, 1))


def _compute_relative_errors(sample: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        exact = sample.real.astype(np.longdouble)
        errors = (exact - sample.real.astype(get_real_dtype(dtype))) / exact / get_epsilon(dtype)
    return np.where(np.abs(errors) <= 1, errors, 0)


def merge_cast_errors(a: CastError, b: CastError, weight_a: Array, weight_b: Array) -> CastError:
    fraction_b = lax.stop_gradient(divide(weight_b, weight_a + weight_b))
    mean_difference = b.mean - a.mean
    variance = (1 - fraction_b) * (
        a.variance + fraction_b * mean_difference * mean_difference
    ) + fraction_b * b.variance
    return CastError(a.mean + fraction_b * mean_difference, variance)


def find_unresolved_columns(rounding: CastError, packed: Packed) -> Array:
    """Return a mask of the columns of `[X y]` whose variation is lost in their cast error."""
    s = lax.stop_gradient(packed.words)
    means = jnp.abs(jnp.concatenate([s.shift_x[0], s.shift_y[0]]))
    deviations = jnp.sqrt(jnp.abs(jnp.concatenate([get_diagonal(s.xx[0]), s.yy[0]])))
    errors = jnp.sqrt(lax.stop_gradient(rounding.variance))
    return (errors > _MIN_ERROR_DEVIATION) & (
        errors * get_epsilon(packed.dtype) * means > MAX_ROUNDING_RATIO * deviations
    )


def raise_for_unresolved(is_unresolved: np.ndarray, columns: int, dtype: np.dtype) -> None:
    for j in np.flatnonzero(is_unresolved)[:1]:
        subject = f"Column {j} of X" if j < columns else "y"
        raise ValueError(
            f"{subject} varies by less than {dtype} can resolve. Subtract an offset (such as its "
            "first value) from every chunk, or compute in float64 by turning on jax_enable_x64 "
            "and passing float64 data."
        )
