"""Elimination in the order of the columns, as in `_linalg/elimination.py`, on a tile in registers.

Tiles have the axes (element, row, column). Before step `k`, a row `i >= k` holds its combination of
the first `k` columns, and from column `i` on its Schur complement. Earlier rows are not used again.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from .configs import choose_elimination_config
from .launch import get_batch_size, launch_kernel, to_kernel_layout


@triton.jit
def get_tile_indices(ELEMENTS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    element = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    index = tl.arange(0, TILE)
    return element[:, None, None], index[None, :, None], index[None, None, :]


@triton.jit
def compute_offset(
    element: tl.tensor,
    batch_size: tl.tensor,
    index: tl.tensor,
    SIZE: tl.constexpr,
    BATCH_LAST: tl.constexpr,
) -> tl.tensor:
    """Return the offset of `index` in a (batch_size, SIZE) array, or in its transpose."""
    offset = index.to(tl.int64) * batch_size + element if BATCH_LAST else element * SIZE + index
    if index.numel > 1:
        # Vector accesses would give each array its own distribution over the threads.
        offset = tl.multiple_of(offset, (1, 1, 1))
    return offset


@triton.jit
def sum_columns(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 2, keep_dims=True)


@triton.jit
def select_row(matrix: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    """Adding -0.0 changes no number, so the compiler drops the sum if the mask is constant."""
    return tl.sum(tl.where(is_selected, matrix, -0.0), 1, keep_dims=True)


@triton.jit
def select_column(matrix: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    return sum_columns(tl.where(is_selected, matrix, -0.0))


@triton.jit
def eliminate_column(
    matrix: tl.tensor, pivot_floor: tl.tensor, k: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tuple:
    """Return the updated `matrix`, row `k` with 1 in place of its pivot, and `1 / pivot`.

    The last is zero, and the column is skipped, unless the pivot exceeds the sum of `pivot_floor`
    weighted by the squares of the row's combination.
    """
    pivot_row = select_row(matrix, row == k)
    pivot = select_column(pivot_row, column == k)
    pivot_row = tl.where(column == k, 1, pivot_row)
    threshold = sum_columns(tl.where(column <= k, pivot_floor * pivot_row * pivot_row, 0))
    reciprocal = tl.where(pivot > threshold, 1 / pivot, 0)
    # By symmetry, the later entries of the row are also those of the column.
    update = tl.trans(pivot_row, 0, 2, 1) * (pivot_row * reciprocal)
    return tl.where(column == k, 0, matrix) - update, pivot_row, reciprocal


@triton.jit
def compute_pivot_floor(tolerance: tl.tensor, norm: tl.tensor) -> tl.tensor:
    """Without a search for pivots, a column needs half of its digits above its `tolerance`."""
    return tl.sqrt(tolerance) * norm


@triton.jit
def store_basis_row(
    Basis: tl.tensor,
    values: tl.tensor,
    k: tl.tensor,
    indices: tl.tuple,
    batch_size: tl.tensor,
    M: tl.constexpr,
    BATCH_LAST: tl.constexpr,
) -> None:
    """`Basis` is (M + 1, M): one combination in each row, and then the independent flags."""
    element, _row, column = indices
    offset = compute_offset(element, batch_size, k * M + column, (M + 1) * M, BATCH_LAST)
    tl.store(Basis + offset, values, (element < batch_size) & (column < M))


@triton.jit
def normalize_combination(combination: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Scale an independent combination to unit length, and leave any other as it is."""
    return combination * tl.where(reciprocal > 0, tl.sqrt(reciprocal), 1)


@triton.jit
def factor_kernel(
    Gram: tl.tensor,  # (M, M)
    Tolerance: tl.tensor,  # (M,)
    batch_size: tl.tensor,
    Basis: tl.tensor,
    M: tl.constexpr,
    BATCH_LAST: tl.constexpr,
    ELEMENTS: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    indices = get_tile_indices(ELEMENTS, TILE)
    element, row, column = indices
    in_bounds = (element < batch_size) & (column < M)
    offset = compute_offset(element, batch_size, row * M + column, M * M, BATCH_LAST)
    matrix = tl.load(Gram + offset, in_bounds & (row <= column), 0)
    offset = compute_offset(element, batch_size, column, M, BATCH_LAST)
    norm = tl.sqrt(select_row(matrix, row == column))
    pivot_floor = compute_pivot_floor(tl.load(Tolerance + offset, in_bounds, 0), norm)
    independent = tl.zeros_like(norm)
    for k in tl.range(0, M, loop_unroll_factor=UNROLL):
        matrix, pivot_row, reciprocal = eliminate_column(matrix, pivot_floor, k, row, column)
        combination = normalize_combination(tl.where(column <= k, pivot_row, 0), reciprocal)
        store_basis_row(Basis, combination, k, indices, batch_size, M, BATCH_LAST)
        independent = tl.where((column == k) & (reciprocal > 0), 1, independent)
    store_basis_row(Basis, independent, M, indices, batch_size, M, BATCH_LAST)


def launch_elimination(
    kernel: Any,
    arrays: tuple[Array, ...],
    *scalars: float,
    step_count: int,
    output_shapes: list[tuple[int, ...]],
    **constants: Any,
) -> list[Array]:
    """Run `kernel(*arrays, batch_size, *scalars, *outputs)`, where `arrays[0]` is the matrix.

    `output_shapes` are those of one element. Arrays and results have a leading batch axis.
    """
    batch_size = get_batch_size(arrays)
    config = choose_elimination_config(batch_size, arrays[0].shape[1])
    is_batch_last = config.is_batch_last
    outputs = launch_kernel(
        kernel,
        *(to_kernel_layout(a, batch_size, is_batch_last) for a in arrays),
        *(batch_size, *scalars),
        output_shapes=[
            (*shape, batch_size) if is_batch_last else (batch_size, *shape)
            for shape in output_shapes
        ],
        program_count=triton.cdiv(batch_size, config.elements),
        warp_count=config.warp_count,
        BATCH_LAST=is_batch_last,
        ELEMENTS=config.elements,
        TILE=config.tile_size,
        UNROLL=step_count if is_batch_last else 1,
        **constants,
    )
    return [jnp.moveaxis(a, -1, 0) if is_batch_last else a for a in outputs]


def factor_in_order(gram: Array, tolerance: Array) -> Array:
    """Return (batch_size, m + 1, m), as in `store_basis_row`."""
    m = gram.shape[1]
    return launch_elimination(
        factor_kernel, (gram, tolerance), step_count=m, output_shapes=[(m + 1, m)], M=m
    )[0]
