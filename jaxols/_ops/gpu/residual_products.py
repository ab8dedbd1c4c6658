"""The kernel of `compute_residual_products`, in double-double arithmetic.

To be summed, terms are rounded to the grid of an offset that is four times a bound on their sum.
Those heads add up exactly in any order, and the remainders are small. See Rump, Ogita and Oishi
(2008), "Accurate floating-point summation part I: faithful rounding".
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from ..records import Rows
from .configs import choose_residual_config
from .launch import get_batch_size, launch_kernel, to_kernel_layout
from .rows import advance_rows, describe_rows, load_weights


@triton.jit
def two_sum(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


@triton.jit
def accumulate_product(
    total: tl.tuple, a: tl.tensor, a_low: tl.tensor, b: tl.tensor, b_low: tl.tensor
) -> tl.tuple:
    """Return `total + (a + a_low) * (b + b_low)`, as a pair like `total`."""
    product = a * b
    high, error = two_sum(total[0], product)
    return high, total[1] + (error + tl.fma(a, b_low, tl.fma(a_low, b, tl.fma(a, b, -product))))


@triton.jit
def sum_rows(high: tl.tensor, low: tl.tensor) -> tl.tuple:
    """Return the double-double sum over axis 0."""
    offset = 4 * tl.sum(tl.abs(high), 0, keep_dims=True)
    head = (high + offset) - offset
    return tl.sum(head, 0, keep_dims=True), tl.sum((high - head) + low, 0, keep_dims=True)


@triton.jit
def residual_kernel(
    rows: tl.tuple,
    Transform: tl.tensor,  # (batch_size, 2, P + K): the shifts, and the scales.
    Z: tl.tensor,  # (batch_size, K, 2, 1 + P): the high parts, and the low parts.
    batch_size: tl.tensor,
    row_count: tl.tensor,
    split_rows: tl.tensor,
    Sums: tl.tensor,  # (splits, batch_size, K, 2, 2 + P): both parts of `A.T @ r`, then `r @ r`.
    P: tl.constexpr,
    K: tl.constexpr,
    BATCHED: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program takes one target on one split of the rows, for `r = y - A @ z`."""
    program = tl.program_id(0).to(tl.int64)
    split, element, target = program // K // batch_size, program // K % batch_size, program % K
    X, Y, Weights = advance_rows(rows, element, split * split_rows, row_count, P, K, BATCHED)
    stop = tl.minimum(row_count - split * split_rows, split_rows).to(tl.int32)
    column = tl.arange(0, TILE)[None, :]
    is_feature = column < P
    Transform += element * (2 * (P + K))
    shift = tl.load(Transform + column, is_feature, 0)
    scale = tl.load(Transform + (P + K) + column, is_feature, 0)
    shift_y, scale_y = tl.load(Transform + P + target), tl.load(Transform + (2 * P + K) + target)
    Z += (element * K + target) * (2 * (1 + P))
    z, z_low = tl.load(Z + 1 + column, is_feature, 0), tl.load(Z + (2 + P) + column, is_feature, 0)
    origin, origin_low = two_sum(shift_y, tl.load(Z))
    origin_low += tl.load(Z + (1 + P))

    gradient = tl.zeros((ROWS, TILE), tl.float64), tl.zeros((ROWS, TILE), tl.float64)
    squares = tl.zeros((ROWS, 1), tl.float64)
    total, total_low = squares, squares
    for start in tl.range(0, stop, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        weights, _sqrt_weights, is_present = load_weights(Weights, row, row < stop, BATCHED)
        x = tl.load(X + row * P + column, (row < stop) & is_feature, 0).to(tl.float64)
        x, x_low = two_sum(tl.where(is_present, x * scale, shift), -shift)
        offset = 4 * tl.sum(tl.abs(x * z), 1, keep_dims=True)
        head = tl.fma(x, z, offset) - offset
        tail = tl.fma(x, z_low, tl.fma(x_low, z, tl.fma(x, z, -head)))

        y = tl.load(Y + row * K + target, row < stop, 0).to(tl.float64)
        y, y_low = two_sum(tl.where(is_present, y * scale_y, 0), -origin)
        r, r_low = two_sum(y, -tl.sum(head, 1, keep_dims=True))
        r, r_low = two_sum(r, r_low + ((y_low - origin_low) - tl.sum(tail, 1, keep_dims=True)))
        weighted = weights * r
        weighted_low = tl.fma(weights, r_low, tl.fma(weights, r, -weighted))

        gradient = accumulate_product(gradient, x, x_low, weighted, weighted_low)
        total, error = two_sum(total, weighted)
        total_low += error + weighted_low
        squares = tl.fma(weighted, r, squares)

    features, ones = sum_rows(gradient[0], gradient[1]), sum_rows(total, total_low)
    residuals = sum_rows(squares, tl.zeros_like(squares))
    Sums += program * (2 * (2 + P)) + tl.zeros((1, 1), tl.int64)
    for part in tl.static_range(2):
        tl.store(Sums + part * (2 + P), ones[part])
        tl.store(Sums + part * (2 + P) + 1 + column, features[part], is_feature)
        tl.store(Sums + part * (2 + P) + 1 + P, residuals[part])


@triton.jit
def sum_splits_kernel(
    Parts: tl.tensor,  # (split_count, vector_count, 2, SIZE)
    split_count: tl.tensor,
    vector_count: tl.tensor,
    Sums: tl.tensor,  # (vector_count, SIZE)
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Each program sums one entry over the splits, and rounds it to float64."""
    program, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS).to(tl.int64)
    Parts += (split * vector_count + program // SIZE) * (2 * SIZE) + program % SIZE
    in_bounds = split < split_count
    high, low = sum_rows(tl.load(Parts, in_bounds, 0), tl.load(Parts + SIZE, in_bounds, 0))
    tl.store(Sums + program + tl.arange(0, 1), high + low)


def multiply_residuals(rows: Rows, transform: Array, z: Array) -> Array:
    """Return (batch_size, k, m + 1): for each target, `A.T @ r` and then `r @ r`.

    `transform` and `z` have the shapes that `residual_kernel` states.
    """
    batch_size, n, (k, _, m) = get_batch_size(rows, transform, z), rows.X.shape[1], z.shape[1:]
    config = choose_residual_config(batch_size * k, n, m - 1)
    pointers, constants = describe_rows(rows)
    transform, z = (to_kernel_layout(a, batch_size, False) for a in (transform, z))
    split_count = triton.cdiv(n, config.split_rows)
    (parts,) = launch_kernel(
        residual_kernel,
        *(pointers, transform, z, batch_size, n, config.split_rows),
        output_shapes=[(split_count, batch_size, k, 2, m + 1)],
        program_count=split_count * batch_size * k,
        warp_count=config.warp_count,
        fuse_multiply_add=False,
        TILE=config.tile_size,
        ROWS=config.block_rows,
        **constants,
    )
    if split_count == 1:
        return jnp.sum(parts[0], 2)
    (sums,) = launch_kernel(
        sum_splits_kernel,
        *(parts, split_count, batch_size * k),
        output_shapes=[(batch_size, k, m + 1)],
        program_count=batch_size * k * (m + 1),
        warp_count=4,
        fuse_multiply_add=False,
        SIZE=m + 1,
        SPLITS=max(triton.next_power_of_2(split_count), 128),
    )
    return sums
