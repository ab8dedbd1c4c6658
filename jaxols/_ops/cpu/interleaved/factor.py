"""Elimination in order, and what it takes to apply and to measure its factor."""

import math

from ..compiler import LANES, compile_routine, inline
from ..outputs import FACTOR
from ..simd import (
    absolute,
    broadcast,
    fill,
    fma,
    is_greater,
    load,
    mask,
    select,
    square_root,
    store,
)
from ..solve import describe_columns
from ..structs import Pointer
from ..task import Task
from . import layout
from .layout import ROW_GROUP, get_matrices, get_row


@inline
def eliminate_column(rows: Pointer, step: int, pivot_row: Pointer, start: int, end: int) -> None:
    """From entry `end` of four `rows`, subtract their products with `pivot_row[start:end]`."""
    a, b = load(rows, end), load(rows, step + end)
    c, d = load(rows, 2 * step + end), load(rows, 3 * step + end)
    for j in range(start, end, LANES):
        factor = -load(pivot_row, j)
        a, b = fma(factor, load(rows, j), a), fma(factor, load(rows, step + j), b)
        c, d = fma(factor, load(rows, 2 * step + j), c), fma(factor, load(rows, 3 * step + j), d)
    store(rows, end, a)
    store(rows, step + end, b)
    store(rows, 2 * step + end, c)
    store(rows, 3 * step + end, d)


@compile_routine
def factor_lanes(task: Task) -> None:
    """Overwrite the Gram matrix with its Cholesky factor, and write the upper triangle of `W`.

    A column under its floor gets a zero column of `W`, and its combination goes to `NULL`.
    """
    m, step, zero, one = task.m, task.m * LANES, broadcast(0.0), broadcast(1.0)
    (lower, upper, _), facts, scalars = get_matrices(task), get_row(task, 0), task.worker_scratch
    weight, floors, null = load(lower, 0), get_row(task, layout.FLOOR), get_row(task, layout.NULL)
    for i in range(m):
        column, diagonal = facts + i * LANES, i * (step + LANES)
        own, ridge = load(lower, diagonal), load(column, layout.RIDGE * step)
        total, shift = load(lower, i * step), load(column, layout.SHIFT * step)
        mean, spread, _, tolerance = describe_columns(
            task, weight, total, own, shift, ridge, broadcast(i)
        )
        norm = square_root(own + ridge)
        store(lower, diagonal, own + ridge)
        store(column, layout.MEAN * step, mean)
        store(column, layout.SPREAD * step, spread)
        store(column, layout.NORM * step, norm)
        store(column, layout.TOLERANCE * step, tolerance)
        store(floors, i * LANES, square_root(tolerance) * norm)

    fill(null, step, 0.0)
    rank = dependence_count = norm_sum = dependent_pivot = dependent_norm = mix = zero
    for i in range(m):
        index, pivot_row = i * LANES, lower + i * step
        for row in range(i, m, ROW_GROUP):
            eliminate_column(lower + row * step, step, pivot_row, 0, index)
        for row in range(i + ROW_GROUP):
            store(upper, row * step + index, zero)
        for row in range(0, i, ROW_GROUP):
            eliminate_column(upper + row * step, step, pivot_row, row * LANES, index)
        store(upper, i * step + index, one)
        norm, pivot, floor = load(facts, layout.NORM * step + index), load(pivot_row, index), zero
        for row in range(i + 1):
            value = load(upper, row * step + index)
            floor = fma(load(floors, row * LANES) * value, value, floor)
        independent = is_greater(pivot, floor)
        dependent = mask(norm, one - independent)
        share = mask(independent, one / square_root(pivot))
        for row in range(i + 1, m):
            store(lower, row * step + index, share * load(lower, row * step + index))
        for row in range(i + 1):
            value = load(upper, row * step + index)
            store(null, row * LANES, select(dependent, value, load(null, row * LANES)))
            store(upper, row * step + index, share * value)
        store(facts, layout.INDEPENDENT * step + index, independent)
        rank, norm_sum = rank + mask(broadcast(i), independent), norm_sum + norm
        dependence_count = dependence_count + dependent
        dependent_pivot = select(dependent, pivot, dependent_pivot)
        dependent_norm = select(dependent, norm, dependent_norm)
        mix = select(dependent, broadcast(math.sqrt(i + 2.0)), mix)
    store(scalars, FACTOR.rank * LANES, rank)
    store(scalars, FACTOR.dependence_count * LANES, dependence_count)
    store(scalars, FACTOR.norm_sum * LANES, norm_sum)
    store(scalars, layout.PIVOT, dependent_pivot)
    store(scalars, layout.DEPENDENT_NORM, dependent_norm)
    store(scalars, layout.MIX, mask(dependent_norm, mix / dependent_norm))


@compile_routine
def subtract_gram_product(task: Task, x: Pointer) -> None:
    """Subtract the penalised Gram matrix times `x` from `GRADIENT`."""
    step, lower, gradient = task.m * LANES, get_matrices(task)[0], get_row(task, layout.GRADIENT)
    ridge = get_row(task, layout.RIDGE)
    for i in range(0, step, LANES):
        row, own = lower + i * task.m, load(x, i)
        total = (load(row, i) + load(ridge, i)) * own
        for j in range(0, i, LANES):
            total = fma(load(row, j), load(x, j), total)
            store(gradient, j, fma(-load(row, j), own, load(gradient, j)))
        store(gradient, i, load(gradient, i) - total)


@compile_routine
def apply_inverse_lanes(task: Task) -> None:
    """Set `CHANGE` to `W @ W.T @ GRADIENT`, and `ENERGY` to its product with `GRADIENT`."""
    m, step, upper, zero = task.m, task.m * LANES, get_matrices(task)[1], broadcast(0.0)
    gradient, whitened = get_row(task, layout.GRADIENT), get_row(task, layout.WHITENED)
    energy, change = zero, get_row(task, layout.CHANGE)
    for i in range(m):
        value = zero
        for row in range(i + 1 if task.is_triangular else m):
            value = fma(load(upper, row * step + i * LANES), load(gradient, row * LANES), value)
        store(whitened, i * LANES, value)
        energy = fma(value, value, energy)
    for row in range(m):
        value = zero
        for j in range(row * LANES if task.is_triangular else 0, step, LANES):
            value = fma(load(upper, row * step + j), load(whitened, j), value)
        store(change, row * LANES, value)
    store(task.worker_scratch, layout.ENERGY, energy)


@compile_routine
def measure_factor_lanes(task: Task) -> None:
    """Write the rest of the `FactorNorms`."""
    m, step, upper, facts = task.m, task.m * LANES, get_matrices(task)[1], get_row(task, 0)
    growth = coef_squares = intercept_squares = zero = broadcast(0.0)
    for i in range(m):
        amplified = offset = zero
        for row in range(i + 1 if task.is_triangular else m):
            value, column = load(upper, row * step + i * LANES), facts + row * LANES
            amplified = fma(load(column, layout.NORM * step), absolute(value), amplified)
            offset = fma(load(column, layout.MEAN * step), value, offset)
            coef_squares = fma(load(column, layout.SPREAD * step) * value, value, coef_squares)
        growth = fma(amplified, amplified, growth)
        intercept_squares = fma(offset, offset, intercept_squares)
    scalars, ones_norm = task.worker_scratch, load(facts, layout.NORM * step)
    store(scalars, FACTOR.growth * LANES, square_root(growth))
    store(scalars, FACTOR.coef_sensitivity * LANES, square_root(coef_squares))
    store(scalars, FACTOR.intercept_sensitivity * LANES, ones_norm * square_root(intercept_squares))
