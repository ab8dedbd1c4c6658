"""The kernel of `factor_gram`: the elimination of `_linalg/elimination.py`, on one matrix.

Row `i` of the tableau holds its Schur complement in the first `stride` entries, and its combination
of the columns in the next `stride`. In the pass in order, the part that can be nonzero is therefore
one contiguous range: from column `i` of the first half to column `i` of the second.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._linalg.elimination import MAX_GROWTH, Basis
from .compiler import LANES, compile_routine, inline
from .cross_products import plan_gram
from .launch import Output, Scratch, Stage, count_pieces, launch
from .memory import get_address
from .simd import (
    add_scaled,
    copy_scaled,
    dot,
    fill,
    load,
    pad_to_lanes,
    square_root,
    store,
    sum_weighted_squares,
)
from .structs import Pointer
from .task import Task
from .threads import run_in_parallel
from .tile import TILE_COLUMNS, TILE_ROWS, multiply_tile

# After this many pivots, all later rows are updated. A power of two.
_PANEL_ROWS = 64
_MIN_PARALLEL_ROWS = 128


def count_ordered_roundings(m: int) -> int:
    """The longest sum in a pass in order and in `apply_inverse`. With pivoting, it is `m`.

    A term goes through a panel, at most 16 smaller updates and the sum of the panels; or else
    through one lane of a dot product.
    """
    return min(m, _PANEL_ROWS + 16 + m // LANES)


def plan_elimination(m: int) -> Stage:
    stride = pad_to_lanes(m)
    # An odd number of cache lines in a row spreads a column over all of the cache's sets.
    tableau_stride = 2 * stride if m < 32 else (2 * stride // 8 | 1) * 8
    vectors = "ridge", "squares", "tolerance", "pivot_floor", "independent", "pending"
    fields = dict(m=m, stride=stride, tableau_stride=tableau_stride, max_growth=MAX_GROWTH)
    scratch = dict.fromkeys(vectors, Scratch(stride))
    scratch["tableau"] = Scratch((m + TILE_ROWS) * tableau_stride)
    piece_count = count_pieces(m / _MIN_PARALLEL_ROWS)
    return Stage(fields | scratch, m**3 // 16 + 100 * m, piece_count=piece_count)


@inline
def get_combination(task: Task, index: int) -> Pointer:
    return task.tableau + (index * task.tableau_stride + task.stride)


@compile_routine
def update_columns(task: Task, item: int, worker: int) -> None:
    """Apply the pivots from `update_start` to `update_end` to one tile's width of later rows."""
    start, end, step = task.update_start, task.update_end, task.tableau_stride
    column = end - end % LANES + item * TILE_COLUMNS
    pivots, width = task.tableau + start * step, task.stride + end - column
    for row in range(end, task.update_row_end, TILE_ROWS):
        if row < column + TILE_COLUMNS:  # Otherwise the tile is below the diagonal.
            output = task.tableau + (row * step + column)
            multiply_tile(
                output,
                step,
                pivots + row,
                pivots + column,
                step,
                (end - start) // 2,
                width,
                -1.0,
                get_address(output),
                0,
            )


@compile_routine
def reset_row(task: Task, index: int) -> None:
    """Make a row of the tableau that of the penalised Gram matrix, beside a unit vector."""
    row, source = task.tableau + index * task.tableau_stride, task.gram + index * task.stride
    copy_scaled(row, 1.0, source, task.stride)
    fill(row + task.stride, task.stride, 0.0)
    row[index], row[task.stride + index] = task.squares[index], 1.0


@compile_routine
def eliminate_in_order(task: Task) -> None:
    """One pass that leaves a zero row for each column whose pivot is under its `pivot_floor`."""
    m, stride, step = task.m, task.stride, task.tableau_stride
    for i in range(m):
        reset_row(task, i)
    for i in range(m):
        row, first, done = task.tableau + i * step, i - i % LANES, i + 1
        length = stride + done - first
        if row[i] > sum_weighted_squares(task.pivot_floor, row + stride, done):
            task.independent[i] = 1.0
            copy_scaled(row + first, 1 / math.sqrt(row[i]), row + first, length)
        else:
            task.independent[i] = 0.0
            fill(row + first, length, 0.0)
        # The last `span` pivots update the next `span` rows, as in a recursive factorisation.
        span = min(done & -done, _PANEL_ROWS)
        row_end = m if span == _PANEL_ROWS else min(done + span, m)
        if span < TILE_ROWS:
            for later in range(done, row_end):
                for j in range(done - span, done):
                    output, pivot = task.tableau + later * step, task.tableau + j * step
                    add_scaled(output + first, -pivot[later], pivot + first, length)
        elif done < m:
            task.update_start, task.update_end, task.update_row_end = done - span, done, row_end
            item_count = -(-(stride + done % LANES) // TILE_COLUMNS)
            threads = task.thread_count if row_end - done >= _MIN_PARALLEL_ROWS else 1
            function = get_address(update_columns)
            run_in_parallel(task.frame, threads, function, get_address(task), item_count)


@compile_routine
def update_pending(task: Task, pivot_index: int) -> None:
    """Eliminate one independent column from the pending ones, whose rows are complete."""
    step = task.tableau_stride
    pivot = task.tableau + pivot_index * step
    for i in range(task.pending_count):
        index = task.pending[i]
        pivot[index] = task.tableau[index * step + pivot_index] * pivot[task.stride + pivot_index]
    for i in range(task.pending_count):
        index = task.pending[i]
        add_scaled(task.tableau + index * step, -pivot[index], pivot, 2 * task.stride)


@compile_routine
def collect_pending(task: Task) -> None:
    """List the nonzero columns that are not independent, and reset the rows of all such columns."""
    task.pending_count = 0
    for i in range(task.m):
        if task.independent[i] == 0:
            reset_row(task, i)
            if task.squares[i] > 0:
                task.pending[task.pending_count] = i
                task.pending_count += 1


@compile_routine
def eliminate_with_pivoting(task: Task) -> bool:
    """Eliminate the pending column that is furthest above its tolerance, until none is above it.

    Return whether a dependence has grown so large that it may hide a direction.
    """
    stride, step = task.stride, task.tableau_stride
    while True:
        best, best_ratio, has_grown = -1, 1.0, False
        for i in range(task.pending_count):
            index = task.pending[i]
            row = task.tableau + index * step
            ratio = row[index] / sum_weighted_squares(task.tolerance, row + stride, stride)
            ratio *= 2 if index == 0 and ratio > 1 else 1
            if ratio > best_ratio:
                best, best_ratio = i, ratio
        if best < 0:
            break
        index = task.pending[best]
        task.pending_count -= 1
        for i in range(best, task.pending_count):
            task.pending[i] = task.pending[i + 1]
        row, task.independent[index] = task.tableau + index * step, 1.0
        copy_scaled(row, 1 / math.sqrt(row[index]), row, 2 * stride)
        update_pending(task, index)
    for i in range(task.pending_count):
        index = task.pending[i]
        size = sum_weighted_squares(task.squares, get_combination(task, index), stride)
        has_grown |= size > task.max_growth * task.m * task.squares[index]
    return has_grown


@compile_routine
def eliminate_columns(task: Task) -> None:
    """Factor the upper triangle of `gram`, with `squares` on its diagonal, for `tolerance`.

    Only a column that has half of its digits above the tolerance is taken without a search.
    """
    m, gram, stride = task.m, task.gram, task.stride
    for j in range(0, m, LANES):
        floor = square_root(load(task.tolerance, j)) * square_root(load(task.squares, j))
        store(task.pivot_floor, j, floor)
    eliminate_in_order(task)
    collect_pending(task)
    task.is_triangular = task.pending_count == 0
    if task.is_triangular:
        return
    for i in range(m):
        for j in range(i):
            gram[i * stride + j] = gram[j * stride + i]
    collect_pending(task)
    for i in range(m):
        if task.independent[i] != 0:
            update_pending(task, i)
    if eliminate_with_pivoting(task):
        fill(task.independent, m, 0.0)
        collect_pending(task)
        eliminate_with_pivoting(task)


@compile_routine
def apply_inverse(task: Task, vector_count: int) -> None:
    """For each row `g` of `gradient`, set `change` to `W @ W.T @ g` and `energy` to its dot `g`."""
    stride, size = task.stride, vector_count * task.stride
    fill(task.energy, vector_count, 0.0)
    for start in range(0, task.m, _PANEL_ROWS):
        sums = task.change + (size if start else 0)  # A panel at a time, to keep the sums short.
        fill(sums, size, 0.0)
        for j in range(start, min(start + _PANEL_ROWS, task.m)):
            combination, length = get_combination(task, j), j + 1 if task.is_triangular else stride
            for i in range(vector_count if task.independent[j] != 0 else 0):
                whitened = dot(combination, task.gradient + i * stride, length)
                task.energy[i] += whitened * whitened
                add_scaled(sums + i * stride, whitened, combination, length)
        add_scaled(task.change, 1.0, sums, size if start else 0)


@compile_routine
def load_gram(task: Task) -> None:
    for i in range(task.m):
        for j in range(task.m):
            task.gram[i * task.stride + j] = task.input_gram[i * task.m + j]


@compile_routine
def store_basis(task: Task) -> None:
    """Write each combination as a row of `output_matrix`, and the `independent` flags."""
    for i in range(task.m):
        task.output_columns[i], combination = task.independent[i], get_combination(task, i)
        for j in range(task.m):
            task.output_matrix[i * task.m + j] = combination[j]


def factor(task: Task) -> None:
    load_gram(task)
    for i in range(task.m):
        task.squares[i] = task.input_gram[i * task.m + i]
        task.tolerance[i] = task.input_tolerance[i]
    eliminate_columns(task)
    store_basis(task)


def factor_gram(gram: Array, noise: Array, **_: Any) -> Basis:
    m = len(gram)
    fields = dict(input_gram=gram, input_tolerance=noise)
    outputs = dict(output_matrix=Output((m, m)), output_columns=Output((m,)))
    stage = plan_gram(m, 0) | plan_elimination(m) | Stage(fields | outputs)
    combinations, independent = launch(factor, stage).values()
    return Basis(combinations.T, independent != 0)


def inverse_cholesky(gram: Array, **_: Any) -> Array:
    basis = factor_gram(gram, jnp.zeros(len(gram)))
    return jnp.where(basis.independent.all(), basis.columns, jnp.nan)
