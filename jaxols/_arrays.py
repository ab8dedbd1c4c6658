"""Matrix products at the highest precision, and small helpers for arrays and dtypes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

UNIT_ROUNDOFF = 2.0**-53  # The largest relative error of one operation in float64.


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Trace library code the same way whatever promotion rules the user has set."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def double_precision() -> Iterator[None]:
    """Enable float64 and standard promotion within this context only."""
    with standard_promotion(), jax.enable_x64(True):
        yield


def einsum(subscripts: str, *operands: ArrayLike) -> Array:
    """Call `jnp.einsum` at the highest precision. A GPU defaults to TF32: three decimal digits."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def matmul(a: Array, b: Array) -> Array:
    return einsum("...ij,...jk->...ik", a, b)


def adjoint_matmul(a: Array, b: Array) -> Array:
    """Return `a^H @ b`."""
    return einsum("...ni,...nj->...ij", a.conj(), b)


def abs2(a: Array) -> Array:
    """Return the squared magnitude of `a`, which is differentiable at zero."""
    return (a * a.conj()).real


def norm(a: Array, axis: int | None = 0) -> Array:
    return jnp.sqrt(abs2(a).sum(axis))


def divide(a: ArrayLike, b: Array) -> Array:
    """Return `a / b`, or zero with a zero gradient where `b` is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def sqrt(a: Array) -> Array:
    """Return the square root of `a`, with a zero gradient at zero."""
    return jnp.where(a == 0, 0, jnp.sqrt(jnp.where(a == 0, 1, a)))


def argmax(a: Array) -> Array:
    """Return the argmax of a vector. `jnp.argmax` fails to lower for float64 without global x64."""
    return jnp.where(a == a.max(), jnp.arange(len(a), dtype=jnp.int32), len(a) - 1).min()


def compute_unit_scale(size: Array) -> Array:
    """Return the power of two that scales `size` into [1, 2); one if it is zero or not finite."""
    info = jnp.finfo(size.dtype)
    int_dtype = np.dtype(f"int{info.bits}")
    limit = info.maxexp - 4
    clipped = jnp.where((size > 0) & (size < jnp.inf), jnp.clip(size, 2.0**-limit, 2.0**limit), 1)
    exponent = lax.bitcast_convert_type(lax.stop_gradient(clipped), int_dtype) >> info.nmant
    return lax.bitcast_convert_type((2 * (info.maxexp - 1) - exponent) << info.nmant, size.dtype)


def get_epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def get_real_dtype(dtype: DTypeLike) -> np.dtype:
    return jnp.finfo(dtype).dtype


def is_double(dtype: DTypeLike) -> bool:
    return jnp.finfo(dtype).bits == 64


def to_precision(tree: Any, dtype: DTypeLike) -> Any:
    """Cast the inexact leaves of `tree` to the precision of `dtype`. Real leaves stay real."""
    real = get_real_dtype(dtype)

    def convert(a: Array) -> Array:
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            return a
        return a.astype(np.result_type(real, np.complex64) if jnp.iscomplexobj(a) else real)

    return jax.tree.map(convert, tree)


def to_float64(tree: Any) -> Any:
    return to_precision(tree, np.float64)


def map_complex_parts(function: Callable[[Array], Array], a: Array) -> Array:
    """Apply `function` separately to the real and imaginary parts of `a`."""
    return lax.complex(function(a.real), function(a.imag)) if jnp.iscomplexobj(a) else function(a)


def round_to_dtype(dtype: DTypeLike, a: Array) -> Array:
    """Round `a` to the precision of `dtype`. Unlike a pair of casts, XLA cannot elide this."""
    info = jnp.finfo(dtype)
    return map_complex_parts(lambda v: lax.reduce_precision(v, info.nexp, info.nmant), a)


def mask_rows(weights: Array | None, rows: Array) -> Array:
    """Return `rows` with zeros wherever `weights` is zero, even in rows that hold NaN."""
    return rows if weights is None else jnp.where(weights[..., None] != 0, rows, 0)


def select[T](condition: Array, chosen: T, other: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def split_shift(dtype: DTypeLike, shift: Array, mean_offset: Array) -> tuple[Array, Array]:
    """Return `(shift, rest)` with the same sum and a `shift` exactly representable in `dtype`."""
    rounded_shift = round_to_dtype(dtype, shift)
    return rounded_shift, shift - rounded_shift + mean_offset
