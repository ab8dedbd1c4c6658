"""The kernel of `compute_residual_products`.

Residuals are always in double-double arithmetic. A sum starts from an offset that is four times a
bound on its terms, so every partial sum differs from the last by an exactly representable amount,
and one more fused multiply-add recovers each rounding error. See Rump, Ogita and Oishi (2008),
"Accurate floating-point summation part I: faithful rounding".
"""

from typing import Any

from ..._linalg.extended import DoubleDouble
from ..primitive import Batching
from ..records import Residual, Rows, Transform
from .compiler import LANES, compile_routine
from .double_double import accumulate, add, add_product
from .launch import Output, Scratch, Stage, launch
from .memory import get_address
from .row_passes import ROW_SUMS_SIZE, ROW_VECTOR_COUNT, ROW_VECTOR_SIZE, plan_row_passes
from .rows import load_target, load_weights, pack_rows, plan_rows, prepare_transform
from .simd import (
    absolute,
    broadcast,
    fill,
    fma,
    load,
    mask,
    maximum,
    pad_to_lanes,
    store,
    sum_each_vector,
    sum_lanes,
    two_sum,
)
from .structs import Pointer
from .task import Task
from .threads import run_in_parallel
from .widen import FLOAT64, load_clipped


@compile_routine
def accumulate_residual_piece(task: Task, piece: int, worker: int) -> None:
    """For each vector, sum the gradient's high part, its low part and the squares of one piece."""
    stride, block_rows, zero = task.stride, task.pass_block_rows, broadcast(0.0)
    weights = task.worker_scratch + worker * task.worker_size
    roots, offsets = weights + ROW_VECTOR_SIZE, weights + 2 * ROW_VECTOR_SIZE
    targets, high = weights + 3 * ROW_VECTOR_SIZE, weights + 4 * ROW_VECTOR_SIZE
    low, largest = weights + 5 * ROW_VECTOR_SIZE, weights + ROW_VECTOR_COUNT * ROW_VECTOR_SIZE
    rows, rows_low = largest + stride, largest + (block_rows + 1) * stride
    fitted = rows_low + block_rows * stride
    fitted_low = fitted + ROW_SUMS_SIZE
    partials = task.pass_partials + piece * task.pass_partial_size
    has_flags = task.pass_has_targets and get_address(task.input_active) != 0
    fill(partials, task.pass_vector_count * (2 * stride + LANES), 0.0)
    end = (piece + 1) * task.n // task.pass_piece_count
    for start in range(piece * task.n // task.pass_piece_count, end, block_rows):
        count = min(block_rows, end - start)
        load_weights(task, start, count, weights, roots)
        pack_rows(task, start, count, task.origin, rows, stride)
        for column in range(0, stride, LANES):
            # The ones are in `rows` already, and `shift[0]` would add them again.
            shift, bound = load(task.origin, column) - load(task.shift, column), zero
            for row in range(count):
                index, root = row * stride + column, broadcast(roots[row])
                value, error = two_sum(mask(root, load(rows, index)), shift)
                store(rows, index, value)
                store(rows_low, index, error)
                bound = maximum(root * absolute(value), bound)
            store(largest, column, broadcast(4.0) * bound)

        for vector in range(task.pass_vector_count):
            if has_flags and task.input_active[vector] == 0:
                continue
            z, z_low = task.pass_first + vector * stride, task.pass_second + vector * stride
            bound = zero
            for column in range(0, stride, LANES):
                bound = fma(load(largest, column), absolute(load(z, column)), bound)
            bound = broadcast(sum_lanes(bound))
            for row in range(0, count, LANES):
                store(offsets, row, bound / load(roots, row))
            for row in range(count):
                total = offset = broadcast(offsets[row])
                error, entries, entries_low = zero, rows + row * stride, rows_low + row * stride
                for column in range(0, stride, LANES):
                    a, a_low = load(entries, column), load(entries_low, column)
                    total, error = add_product(
                        total, error, a, a_low, load(z, column), load(z_low, column)
                    )
                store(fitted, row * LANES, total - offset)
                store(fitted_low, row * LANES, error)

            scale = shift = squares = magnitude = zero
            if task.pass_has_targets:
                load_target(task, vector, start, count, targets)
                scale, shift = broadcast(task.scale_y[vector]), broadcast(task.shift_y[vector])
            for row in range(0, count, LANES):
                weight = load(weights, row)
                target, target_low = two_sum(mask(scale, scale * load(targets, row)), -shift)
                value, error = two_sum(target, -sum_each_vector(fitted + row * LANES))
                value, error = two_sum(
                    value, error + (target_low - sum_each_vector(fitted_low + row * LANES))
                )
                value, error = mask(weight, value), mask(weight, error)
                product = weight * value
                store(high, row, product)
                store(low, row, fma(weight, error, fma(weight, value, -product)))
                squares = fma(product, value, squares)
                magnitude = fma(load(roots, row), absolute(value), magnitude)

            sums = partials + vector * (2 * stride + LANES)
            magnitude = broadcast(sum_lanes(magnitude))
            sums[2 * stride] += sum_lanes(squares)
            for column in range(0, stride, LANES):
                total = offset = magnitude * load(largest, column)
                error = zero
                for row in range(count):
                    a = load(rows, row * stride + column)
                    a_low = load(rows_low, row * stride + column)
                    total, error = add_product(
                        total, error, a, a_low, broadcast(high[row]), broadcast(low[row])
                    )
                accumulate(sums, sums + stride, column, total - offset, error)


@compile_routine
def multiply_extended_sums(task: Task, vector: int) -> None:
    """Compute one vector's results of `multiply_residuals` from double-double sums."""
    m, k, stride, has_targets = task.m, task.k, task.stride, task.pass_has_targets
    z, z_low = task.pass_first + vector * stride, task.pass_second + vector * stride
    gram, gram_low = get_address(task.input_gram), get_address(task.input_gram_low)
    totals, totals_low = task.pass_partials, task.pass_partials + stride
    bound = terms = zero = broadcast(0.0)
    fill(totals, 2 * stride, 0.0)
    for j in range(m if has_targets else 0):
        totals[j] = task.input_cross[j * k + vector]
        totals_low[j] = task.input_cross_low[j * k + vector]
    for j in range(0, stride, LANES):
        terms = fma(load(task.norm, j), absolute(load(z, j)), terms)
    for j in range(0, stride, LANES):
        total = offset = broadcast(4 * sum_lanes(terms)) * load(task.norm, j)
        error = zero
        for i in range(m):
            a = load_clipped(gram, FLOAT64, i * m + j, (i + 1) * m)
            a_low = load_clipped(gram_low, FLOAT64, i * m + j, (i + 1) * m)
            total, error = add_product(total, error, a, a_low, broadcast(z[i]), broadcast(z_low[i]))
        gradient, gradient_low = add(load(totals, j), load(totals_low, j), offset - total, -error)
        store(task.gradient, vector * stride + j, gradient)
        accumulate(totals, totals_low, j, gradient, gradient_low)
        bound = fma(absolute(load(totals, j)), absolute(load(z, j)), bound)
    total = offset = broadcast(4 * sum_lanes(bound))
    error = zero
    for j in range(0, stride, LANES):
        a, a_low = load(totals, j), load(totals_low, j)
        total, error = add_product(total, error, a, a_low, load(z, j), load(z_low, j))
    squares = task.input_squares[vector] if has_targets else 0.0
    squares_low = task.input_squares_low[vector] if has_targets else 0.0
    explained, explained_low = sum_lanes(total - offset), sum_lanes(error)
    task.residual_squares[vector] = (squares - explained) + (squares_low - explained_low)


@compile_routine
def multiply_residuals(
    task: Task, high: Pointer, low: Pointer, vector_count: int, has_targets: int
) -> None:
    """Set `gradient` to `A.T @ r` and `residual_squares` to `r @ r`, for `r = y - A @ z`.

    Each row of `high + low` is one `z`. Unless `has_targets`, `y` is zero. Targets that are not
    `input_active` get zeros.
    """
    task.pass_first, task.pass_second = high, low
    task.pass_vector_count, task.pass_has_targets = vector_count, has_targets
    if get_address(task.input_gram_low) != 0:
        for vector in range(vector_count):
            multiply_extended_sums(task, vector)
        return
    function, stride = get_address(accumulate_residual_piece), task.stride
    run_in_parallel(
        task.frame, task.thread_count, function, get_address(task), task.pass_piece_count
    )
    for vector in range(vector_count):
        sums = task.pass_partials + vector * (2 * stride + LANES)
        for piece in range(1, task.pass_piece_count):
            part = sums + piece * task.pass_partial_size
            sums[2 * stride] += part[2 * stride]
            for j in range(0, stride, LANES):
                accumulate(sums, sums + stride, j, load(part, j), load(part, stride + j))
        task.residual_squares[vector] = sums[2 * stride]
        for j in range(0, stride, LANES):
            store(task.gradient, vector * stride + j, load(sums, j))


@compile_routine
def load_unknowns(task: Task) -> None:
    """Transpose the operands `input_high` and `input_low` into `high` and `low`."""
    has_low = get_address(task.input_low) != 0
    for target in range(task.k):
        for j in range(task.m):
            index = j * task.k + target
            task.high[target * task.stride + j] = task.input_high[index]
            task.low[target * task.stride + j] = task.input_low[index] if has_low else 0.0


def residual_products(task: Task) -> None:
    prepare_transform(task)
    load_unknowns(task)
    multiply_residuals(task, task.high, task.low, task.k, 1)
    for target in range(task.k):
        task.output_targets[target] = task.residual_squares[target]
        for j in range(task.m):
            task.output_high[j * task.k + target] = task.gradient[target * task.stride + j]


def plan_unknowns(m: int, k: int, z: Any) -> Stage:
    """For a `z` that is an array, a `DoubleDouble` or None."""
    high, low = (z.high, z.low) if isinstance(z, DoubleDouble) else (z, None)
    size = Scratch(k * pad_to_lanes(m))
    return Stage(dict(input_high=high, input_low=low, high=size, low=size))


def compute_residual_products(
    rows: Rows, transform: Transform, z: Any, batching: Batching, **_: Any
) -> Residual:
    n, m, k = len(rows.X), rows.X.shape[1] + 1, rows.y.shape[1]
    outputs = dict(output_high=Output((m, k)), output_targets=Output((k,)))
    stage = plan_rows(rows, transform, batching.is_transposed) | plan_row_passes(n, m, k)
    stage |= plan_unknowns(m, k, z) | Stage(outputs, cycles=2 * n * m * k)
    return Residual(*launch(residual_products, stage).values())
