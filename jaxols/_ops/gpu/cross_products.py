"""The kernels of `compute_cross_products`. They widen the rows to float64 in registers.

Both write the upper triangle of the Gram matrix of the `M = 1 + P + K` weighted columns
`[1, X - shift, y - shift]`, for one split of the rows. The lower triangle is left uninitialised.
"""

import itertools

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, lax

from ..records import Rows
from .configs import choose_gram_config
from .launch import get_batch_size, launch_kernel, to_kernel_layout
from .rows import advance_rows, apply_weights, describe_rows, load_weights


@triton.jit
def narrow_gram_kernel(
    rows: tl.tuple,
    Shifts: tl.tensor,  # (P + K, batch_size)
    batch_size: tl.tensor,
    row_count: tl.tensor,
    split_rows: tl.tensor,
    Gram: tl.tensor,  # (splits, M, M, batch_size)
    P: tl.constexpr,
    K: tl.constexpr,
    BATCHED: tl.constexpr,
    ELEMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each thread keeps one accumulator for each entry, for one of `ELEMENTS` batch elements."""
    M: tl.constexpr = 1 + P + K
    program, group_count = tl.program_id(0).to(tl.int64), (batch_size + ELEMENTS - 1) // ELEMENTS
    split = program // group_count
    element = program % group_count * ELEMENTS + tl.arange(0, ELEMENTS)[:, None]
    in_batch = element < batch_size
    X, Y, Weights = advance_rows(rows, element, split * split_rows, row_count, P, K, BATCHED)
    stop = tl.minimum(row_count - split * split_rows, split_rows).to(tl.int32)

    shifts: tl.tuple = ()
    sums: tl.tuple = ()
    for _ in tl.static_range(P + K):
        shifts += (tl.load(Shifts + element, in_batch, 0),)
        Shifts += batch_size
    for _ in tl.static_range(M * (M + 1) // 2):
        sums += (tl.zeros((ELEMENTS, ROWS), tl.float64),)

    for start in tl.range(0, stop, ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[None, :]
        in_bounds = in_batch & (row < stop)
        _weights, sqrt_weights, is_present = load_weights(Weights, row, in_bounds, BATCHED)
        columns: tl.tuple = (sqrt_weights,)
        for j in tl.static_range(P + K):
            address = X + row * P + j if j < P else Y + row * K + (j - P)
            values = tl.load(address, in_bounds, 0).to(tl.float64) - shifts[j]
            columns += (apply_weights(values, sqrt_weights, is_present, BATCHED),)
        updated: tl.tuple = ()
        for j in tl.static_range(M):
            for i in tl.static_range(j + 1):
                updated += (sums[j * (j + 1) // 2 + i] + columns[i] * columns[j],)
        sums = updated

    for j in tl.static_range(M):
        for i in tl.static_range(j + 1):
            total = tl.sum(sums[j * (j + 1) // 2 + i], 1, keep_dims=True)
            tl.store(Gram + ((split * M + i) * M + j) * batch_size + element, total, in_batch)


@triton.jit
def load_panel(
    X: tl.tensor,
    Y: tl.tensor,
    row: tl.tensor,
    in_bounds: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    P: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Return columns `START` to `STOP` of `[X y]` in float64, padded with zeros."""
    column = tl.arange(START, STOP)[None, :]
    if STOP <= P:
        values = tl.load(X + row * P + column, in_bounds, 0)
    else:
        is_target = (column >= P) & (column < P + K)
        values = tl.load(Y + row * K + (column - P), in_bounds & is_target, 0)
        if START < P:
            features = tl.load(X + row * P + column, in_bounds & (column < P), 0)
            values = tl.where(column < P, features, values)
    values = values.to(tl.float64)
    if X.dtype.element_ty.primitive_bitwidth < 32:
        # This sum of one term stops Triton from laying out the products for 16-bit operands.
        values = tl.sum(values[None, :, :], 0)
    return values


@triton.jit
def panel_gram_kernel(
    rows: tl.tuple,
    Shifts: tl.tensor,  # (batch_size, P + K)
    batch_size: tl.tensor,
    row_count: tl.tensor,
    split_rows: tl.tensor,
    Gram: tl.tensor,  # (splits, batch_size, M, M)
    P: tl.constexpr,
    K: tl.constexpr,
    BATCHED: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Multiplies the panels of columns between `EDGES`, on tensor cores where the card has them.

    The panels cover `[X y 1]`: with the ones last, the loads of `X` stay aligned.
    """
    M: tl.constexpr = 1 + P + K
    PANELS: tl.constexpr = len(EDGES) - 1
    program = tl.program_id(0).to(tl.int64)
    split, element = program // batch_size, program % batch_size
    X, Y, Weights = advance_rows(rows, element, split * split_rows, row_count, P, K, BATCHED)
    stop = tl.minimum(row_count - split * split_rows, split_rows).to(tl.int32)

    shifts: tl.tuple = ()
    sums: tl.tuple = ()
    for j in tl.static_range(PANELS):
        column = tl.arange(EDGES[j], EDGES[j + 1])[None, :]
        shift = tl.load(Shifts + element * (P + K) + column, column < P + K, 0)
        shifts += (tl.where(column == P + K, -1, shift),)  # This turns padding into the ones.
        for i in tl.static_range(j + 1):
            sums += (tl.zeros((EDGES[i + 1] - EDGES[i], EDGES[j + 1] - EDGES[j]), tl.float64),)

    for start in tl.range(0, stop, ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        _weights, sqrt_weights, is_present = load_weights(Weights, row, row < stop, BATCHED)
        panels: tl.tuple = ()
        for j in tl.static_range(PANELS):
            values = load_panel(X, Y, row, row < stop, EDGES[j], EDGES[j + 1], P, K) - shifts[j]
            panels += (apply_weights(values, sqrt_weights, is_present, BATCHED),)
        updated: tl.tuple = ()
        for j in tl.static_range(PANELS):
            for i in tl.static_range(j + 1):
                total = sums[j * (j + 1) // 2 + i]
                updated += (tl.dot(tl.trans(panels[i]), panels[j], total, out_dtype=tl.float64),)
        sums = updated

    Gram += program * (M * M)
    for j in tl.static_range(PANELS):
        for i in tl.static_range(j + 1):
            left = tl.arange(EDGES[i], EDGES[i + 1])[:, None]
            right = tl.arange(EDGES[j], EDGES[j + 1])[None, :]
            offset = tl.where(right == M - 1, (left + 1) % M, (left + 1) * M + right + 1)
            tl.store(Gram + offset, sums[j * (j + 1) // 2 + i], (left <= right) & (right < M))


def compute_upper_gram(rows: Rows, shifts: Array) -> Array:
    """Return (batch_size, M, M), for operands as `call_with_batch_axis` passes them."""
    batch_size, n, size = get_batch_size(rows, shifts), rows.X.shape[1], 1 + shifts.shape[1]
    config, (pointers, constants) = choose_gram_config(batch_size, n, size), describe_rows(rows)
    shifts = to_kernel_layout(shifts, batch_size, config.is_narrow)
    if config.is_narrow:
        kernel, shape = narrow_gram_kernel, (size, size, batch_size)
        constants["ELEMENTS"] = config.elements
    else:
        kernel, shape = panel_gram_kernel, (batch_size, size, size)
        constants["EDGES"] = 0, *itertools.accumulate(config.panel_widths)
    group_count, splits_per_group = config.split_counts
    (partial_sums,) = launch_kernel(
        kernel,
        *(pointers, shifts, batch_size, n, config.split_rows),
        output_shapes=[(group_count, splits_per_group, *shape)],
        program_count=group_count * splits_per_group * triton.cdiv(batch_size, config.elements),
        warp_count=config.warp_count,
        ROWS=config.block_rows,
        STAGES=config.stage_count,
        **constants,
    )
    # The barrier stops XLA from merging the two sums into one of unknown order.
    group_sums = jnp.sum(partial_sums, 1)
    gram = jnp.sum(lax.optimization_barrier(group_sums) if group_count > 1 else group_sums, 0)
    return jnp.moveaxis(gram, -1, 0) if config.is_narrow else gram
