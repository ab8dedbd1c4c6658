"""How kernels address and load `X`, `y` and the weights.

Kernels take the tuple `rows = (X, Y, Weights)`, and the constant `BATCHED`, which holds for each of
them 1 if it has a batch axis, 0 if the batch shares it, or None if it is absent.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl

from ..records import Rows


def describe_rows(rows: Rows) -> tuple[tuple, dict[str, Any]]:
    """Return the `rows` operand, and the constants `P`, `K` and `BATCHED`."""
    X, y, weights = rows
    batched = tuple(None if a is None else int(len(a) > 1) for a in rows)
    if weights is not None and weights.dtype != jnp.float64:
        weights = weights.astype(jnp.float32)
    # A tuple operand cannot hold None, so `y` fills the slot that is never read.
    pointers = X, y, y if weights is None else weights
    return pointers, dict(P=X.shape[2], K=y.shape[2], BATCHED=batched)


@triton.jit
def advance_rows(
    rows: tl.tuple,
    element: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    P: tl.constexpr,
    K: tl.constexpr,
    BATCHED: tl.constexpr,
) -> tl.tuple:
    """Return the pointers to `first_row` of a batch `element`. Both indices are 64-bit."""
    X, Y, Weights = rows
    X += (element * BATCHED[0] * row_count + first_row) * P
    Y += (element * BATCHED[1] * row_count + first_row) * K
    if BATCHED[2] is not None:
        Weights += element * BATCHED[2] * row_count + first_row
    return X, Y, Weights


@triton.jit
def load_weights(
    Weights: tl.tensor, row: tl.tensor, in_bounds: tl.tensor, BATCHED: tl.constexpr
) -> tl.tuple:
    """Return the float64 weights, their square roots, and whether each weight is nonzero."""
    if BATCHED[2] is None:
        weights, is_present = in_bounds.to(tl.float64), in_bounds
        sqrt_weights = weights
    else:
        weights = tl.load(Weights + row, in_bounds, 0).to(tl.float64)
        sqrt_weights, is_present = tl.sqrt(weights), weights != 0
    return weights, sqrt_weights, is_present


@triton.jit
def apply_weights(
    values: tl.tensor, factors: tl.tensor, is_present: tl.tensor, BATCHED: tl.constexpr
) -> tl.tensor:
    """Return `values * factors`, with zeros for absent rows, which may hold NaN."""
    if BATCHED[2] is not None:
        values *= factors
    return tl.where(is_present, values, 0)
