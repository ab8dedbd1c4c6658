"""The fused kernel of `solve_dual`, for more columns than rows.

Here the matrix is the `n` by `n` dual, so `task.m` is `n`. The passes take blocks of columns.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF
from ..._linalg.elimination import Basis
from ..primitive import Batching
from ..records import DualAttempt, DualNorms, DualStepNorms, Rows, Tolerances
from .compiler import LANES, compile_routine
from .cross_products import (
    PANEL_SIZE,
    accumulate_gram,
    bound_summation_error,
    multiply_panels,
    plan_panels,
    split_item,
)
from .elimination import (
    apply_inverse,
    eliminate_columns,
    get_combination,
    plan_elimination,
    store_basis,
)
from .launch import Output, Scratch, Stage, count_pieces, launch
from .memory import get_address
from .outputs import DUAL, DUAL_STEP
from .rows import BLOCK_ROWS, load_target, load_weights, plan_rows
from .simd import (
    absolute,
    add_scaled,
    broadcast,
    copy_scaled,
    dot,
    fill,
    fma,
    load,
    mask,
    pad_to_lanes,
    square_root,
    store,
    sum_lanes,
    sum_weighted_squares,
)
from .structs import Pointer
from .task import Task
from .threads import run_in_parallel
from .tile import TILE_COLUMNS
from .widen import load_clipped, widen_vectors

_BLOCK_COLUMNS = BLOCK_ROWS
_STEP = _BLOCK_COLUMNS + 8  # Between the rows of a block. It spreads a column over the cache.
# A block begins with these rows, and then has those of `A`.
_SHIFT, _MEAN, _SQUARES, _COEF, _FIRST_ROW = range(0, 5 * _STEP, _STEP)


@compile_routine
def load_columns(task: Task, start: int, count: int, block: Pointer) -> None:
    """Write `count` centred and weighted columns, with their means and their sums of squares."""
    rows, whole, zero = block + _FIRST_ROW, count - count % LANES, broadcast(0.0)
    for i in range(task.n):
        row, index = rows + i * _STEP, i * task.column_count + start
        if task.roots[i] == 0:
            fill(row, count, 0.0)
            continue
        widen_vectors(
            row, LANES, task.X, task.X_dtype, index, LANES, whole // LANES, broadcast(1.0), zero
        )
        if whole < count:
            store(row, whole, load_clipped(task.X, task.X_dtype, index + whole, index + count))
    copy_scaled(block + _SHIFT, task.has_intercept, rows + task.shift_row * _STEP, count)
    fill(block + _MEAN, 2 * _STEP, 0.0)
    for i in range(task.n):
        row, share = rows + i * _STEP, broadcast(task.constant[i] ** 2)
        for j in range(0, count, LANES):
            value = load(row, j) - load(block, _SHIFT + j)
            store(row, j, value)
            store(block, _MEAN + j, fma(share, value, load(block, _MEAN + j)))
    for i in range(task.n):
        row, root = rows + i * _STEP, broadcast(task.roots[i])
        for j in range(0, count, LANES):
            value = root * (load(row, j) - load(block, _MEAN + j))
            store(row, j, value)
            store(block, _SQUARES + j, fma(value, value, load(block, _SQUARES + j)))
    add_scaled(block + _MEAN, 1.0, block + _SHIFT, count)


@compile_routine
def accumulate_dual_piece(task: Task, item: int, worker: int) -> None:
    """Add one piece of the columns to `A @ A.T`, and to the squared norm of the means after it."""
    piece, group, first, end = split_item(task, item, task.column_count)
    sums = task.gram + piece * task.gram_size
    block = task.worker_scratch + worker * task.worker_size
    packed = block + (_FIRST_ROW + task.n * _STEP)
    for start in range(first, end, _BLOCK_COLUMNS):
        count = min(_BLOCK_COLUMNS, end - start)
        load_columns(task, start, count, block)
        for i in range(task.n):
            row = block + (_FIRST_ROW + i * _STEP)
            column = packed + (i // TILE_COLUMNS * PANEL_SIZE + i % TILE_COLUMNS)
            for j in range(count + count % 2):
                column[j * TILE_COLUMNS] = row[j]
        multiply_panels(task, sums, packed, count, group, task.X)
        if group == 0:
            sums[task.squares_offset] += dot(block + _MEAN, block + _MEAN, count)


@compile_routine
def expand_piece(task: Task, piece: int, worker: int) -> None:
    """Write one piece of `coef = A.T @ u`, and sum its products.

    A target's sums are `A @ coef`, `mean @ coef`, the squared size of `coef`, and a column's
    largest sum of squares.
    """
    k, stride, p = task.k, task.stride, task.column_count
    block = task.worker_scratch + worker * task.worker_size
    partials, coef = task.pass_partials + piece * task.pass_partial_size, block + _COEF
    fill(partials, task.pass_partial_size, 0.0)
    end = (piece + 1) * p // task.pass_piece_count
    for start in range(piece * p // task.pass_piece_count, end, _BLOCK_COLUMNS):
        count = min(_BLOCK_COLUMNS, end - start)
        load_columns(task, start, count, block)
        for j in range(count):
            partials[stride + 2] = max(partials[stride + 2], block[_SQUARES + j])
        for target in range(k):
            sums, u = partials + target * (stride + LANES), task.high + target * stride
            fill(coef, count, 0.0)
            for i in range(task.n):
                add_scaled(coef, u[i], block + (_FIRST_ROW + i * _STEP), count)
            for i in range(task.n):
                sums[i] += dot(block + (_FIRST_ROW + i * _STEP), coef, count)
            sums[stride] += dot(block + _MEAN, coef, count)
            sums[stride + 1] += sum_weighted_squares(block + _SQUARES, coef, count)
            for j in range(count):
                task.output_high[(start + j) * k + target] = coef[j]


@compile_routine
def factor_dual(task: Task, weights: Pointer, weight: float, ridge: float) -> None:
    """Eliminate the matrix of `eliminate_dual`, and write the first three `DualNorms`."""
    n, stride, gram, constant, lift = task.n, task.stride, task.gram, task.constant, task.probe
    trace = 0.0
    for i in range(n):
        trace += gram[i * stride + i]
    shared_spread = trace / weight if task.has_intercept else 0.0
    per_weight = task.spread_noise * shared_spread + task.offset_noise * gram[task.squares_offset]
    for i in range(n):
        task.tolerance[i] = task.spread_noise * gram[i * stride + i] + per_weight * weights[i]
        gram[i * stride + i] += ridge if weights[i] != 0 else 0.0
        lift[i] = abs(gram[i * stride + i] - ridge * constant[i] ** 2) * constant[i]
    overlap = dot(lift, constant, stride)
    for i in range(n):
        add_scaled(gram + i * stride, -ridge * constant[i], constant, stride)
        add_scaled(gram + i * stride, lift[i] / overlap if overlap != 0 else 0.0, lift, stride)
        task.squares[i] = gram[i * stride + i]
        task.tolerance[i] += task.rounding * task.squares[i]
    eliminate_columns(task)

    for j in range(0, stride, LANES):
        store(task.norm, j, square_root(load(task.squares, j)))
    growth = independent_count = row_count = 0.0
    for i in range(n):
        amplified = broadcast(0.0)
        for j in range(0, stride if task.independent[i] != 0 else 0, LANES):
            amplified = fma(
                load(task.norm, j), absolute(load(get_combination(task, i), j)), amplified
            )
        growth += sum_lanes(amplified) ** 2
        independent_count += task.independent[i]
        row_count += weights[i] != 0
    norms = task.output_norms
    norms[DUAL.growth], norms[DUAL.row_count] = math.sqrt(growth), row_count
    norms[DUAL.independent_count] = independent_count


def dual(task: Task) -> None:
    n, k, stride, weights, outputs = task.n, task.k, task.stride, task.work, task.output_targets
    load_weights(task, 0, n, weights, task.roots)
    weight, task.shift_row = dot(task.roots, task.roots, stride), 0
    for i in range(n):
        task.shift_row = i if weights[i] > weights[task.shift_row] else task.shift_row
    copy_scaled(task.constant, task.has_intercept / math.sqrt(weight), task.roots, stride)
    ridge = task.input_ridge[0] if get_address(task.input_ridge) != 0 else 0.0
    accumulate_gram(task, get_address(accumulate_dual_piece))
    factor_dual(task, weights, weight, ridge)

    for target in range(k):
        b = task.low + target * stride
        load_target(task, target, 0, n, b)
        shift = b[task.shift_row] if task.has_intercept else 0.0
        for j in range(0, stride, LANES):
            root = load(task.roots, j)
            store(b, j, mask(root, root * (load(b, j) - broadcast(shift))))
        along = dot(b, task.constant, stride)
        add_scaled(b, -along, task.constant, stride)
        outputs[DUAL_STEP.intercept * k + target] = shift + along / math.sqrt(weight)
        outputs[DUAL_STEP.tss * k + target] = dot(b, b, stride)
    copy_scaled(task.gradient, 1.0, task.low, k * stride)
    apply_inverse(task, k)
    for target in range(k):
        u = task.high + target * stride
        copy_scaled(u, 1.0, task.change + target * stride, stride)
        add_scaled(u, -dot(u, task.constant, stride), task.constant, stride)
        terms = 0.0
        for i in range(n):
            terms += task.norm[i] * abs(u[i])
        outputs[DUAL_STEP.solution_norm * k + target] = math.sqrt(task.energy[target])
        outputs[DUAL_STEP.terms * k + target] = terms
        outputs[DUAL_STEP.rss * k + target] = ridge * ridge * dot(u, u, stride)

    function = get_address(expand_piece)
    piece_count = task.pass_piece_count
    sums = task.pass_partials
    run_in_parallel(task.frame, task.thread_count, function, get_address(task), piece_count)
    largest = sums[stride + 2]
    for piece in range(1, piece_count):
        largest = max(largest, sums[piece * task.pass_partial_size + stride + 2])
        add_scaled(sums, 1.0, sums + piece * task.pass_partial_size, task.pass_partial_size)
    for target in range(k):
        gap, products = task.gradient + target * stride, sums + target * (stride + LANES)
        add_scaled(gap, -1.0, products, stride)
        add_scaled(gap, -ridge, task.high + target * stride, stride)
        outputs[DUAL_STEP.size * k + target] = math.sqrt(products[stride + 1])
        outputs[DUAL_STEP.intercept * k + target] -= products[stride]
    apply_inverse(task, k)
    for target in range(k):
        outputs[DUAL_STEP.correction * k + target] = math.sqrt(task.energy[target])
    task.output_norms[DUAL.max_norm] = math.sqrt(largest)
    task.output_norms[DUAL.offset_norm] = math.sqrt(weight * task.gram[task.squares_offset])
    if get_address(task.output_matrix) != 0:
        for i in range(n):
            combination = get_combination(task, i)
            add_scaled(combination, -dot(combination, task.constant, stride), task.constant, stride)
        store_basis(task)


def solve_dual(
    rows: Rows,
    ridge: Array | None,
    *,
    intercept: bool,
    tolerances: Tolerances,
    invert: bool,
    batching: Batching,
) -> DualAttempt:
    (n, p), k = rows.X.shape, rows.y.shape[1]
    stride, rounding = pad_to_lanes(n), bound_summation_error(p, n) + 2 * n * UNIT_ROUNDOFF
    panels = plan_panels(p, n, 1)
    partial_size = max(k, 1) * (stride + LANES)
    piece_count = count_pieces(min(p / _BLOCK_COLUMNS, p / (12 * max(k, 1))))
    fields: dict[str, Any] = {
        "output_high": Output((p, k)),
        "output_targets": Output((len(DUAL_STEP), k)),
        "output_norms": Output((len(DUAL),)),
        "output_matrix": Output((n, n)) if invert else None,
        "output_columns": Output((n,)) if invert else None,
        **tolerances._asdict(),
        **dict(column_count=p, rounding=rounding, has_intercept=intercept, input_ridge=ridge),
        **dict(pass_piece_count=piece_count, pass_partial_size=partial_size),
        **dict(pass_partials=Scratch(piece_count * partial_size), energy=Scratch(k)),
        **dict.fromkeys(("work", "roots", "constant", "probe", "norm"), Scratch(stride + LANES)),
        **dict.fromkeys(("high", "low", "gradient"), Scratch(k * stride + LANES)),
        "change": Scratch(2 * k * stride),
    }
    worker_size = _FIRST_ROW + n * _STEP + panels.worker_size
    stage = plan_rows(rows, None, batching.is_transposed) | panels | plan_elimination(n)
    outputs = launch(dual, stage | Stage(fields, n * p * (k + 4), worker_size, piece_count))
    whitener = None
    if invert:
        whitener = Basis(outputs["output_matrix"].T, outputs["output_columns"] != 0).whitener
    return DualAttempt(
        outputs["output_high"],
        DualStepNorms(*jnp.unstack(outputs["output_targets"])),
        DualNorms(*jnp.unstack(outputs["output_norms"])),
        jnp.asarray(rounding),
        whitener,
    )
