"""The kernel of `measure_row_gap`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..records import Rows, Transform
from .compiler import LANES, compile_routine
from .launch import Output, Scratch, Stage, launch
from .memory import get_address
from .row_passes import ROW_SUMS_SIZE, ROW_VECTOR_SIZE, plan_row_passes
from .rows import load_weights, pack_rows, plan_rows, prepare_transform
from .simd import (
    absolute,
    broadcast,
    fma,
    load,
    maximum,
    pad_to_lanes,
    select,
    store,
    sum_each_vector,
)
from .structs import Pointer
from .task import Task
from .threads import run_in_parallel


@compile_routine
def bound_piece(task: Task, piece: int, worker: int) -> None:
    stride, direction, margins = task.stride, task.pass_first, task.pass_second
    weights = task.worker_scratch + worker * task.worker_size
    roots, lower_ends = weights + ROW_VECTOR_SIZE, weights + 2 * ROW_VECTOR_SIZE
    upper_ends, rows = lower_ends + ROW_SUMS_SIZE, lower_ends + 2 * ROW_SUMS_SIZE
    greatest = least = broadcast(-math.inf)  # The second is negated.
    end = (piece + 1) * task.n // task.pass_piece_count
    for start in range(piece * task.n // task.pass_piece_count, end, task.pass_block_rows):
        count = min(task.pass_block_rows, end - start)
        load_weights(task, start, count, weights, roots)
        pack_rows(task, start, count, task.pass_shift, rows, stride)
        for row in range(count):
            along = margin = broadcast(0.0)
            for column in range(0, stride, LANES):
                values = load(rows, row * stride + column)
                along = fma(values, load(direction, column), along)
                margin = fma(absolute(values), load(margins, column), margin)
            store(lower_ends, row * LANES, along - margin)
            store(upper_ends, row * LANES, along + margin)
        for row in range(0, count, LANES):
            weight, index = load(weights, row), row * LANES
            greatest = select(
                weight, maximum(sum_each_vector(lower_ends + index), greatest), greatest
            )
            least = select(weight, maximum(-sum_each_vector(upper_ends + index), least), least)
    store(lower_ends, 0, greatest)
    store(upper_ends, 0, least)
    partial = task.pass_partials + piece * task.pass_partial_size
    partial[0] = partial[1] = -math.inf
    for lane in range(LANES):
        partial[0], partial[1] = (
            max(partial[0], lower_ends[lane]),
            max(partial[1], upper_ends[lane]),
        )


@compile_routine
def bound_rows(
    task: Task, shift: Pointer, direction: Pointer, margins: Pointer, is_two_sided: bool
) -> float:
    """Return the gap of the rows less `shift`: between their intervals, or else from zero."""
    direction[0] = margins[0] = 0.0
    task.pass_shift, task.pass_first, task.pass_second = shift, direction, margins
    function, piece_count = get_address(bound_piece), task.pass_piece_count
    run_in_parallel(task.frame, task.thread_count, function, get_address(task), piece_count)
    lower_end = upper_end = -math.inf
    for piece in range(piece_count):
        partial = task.pass_partials + piece * task.pass_partial_size
        lower_end, upper_end = max(lower_end, partial[0]), max(upper_end, partial[1])
    return lower_end + upper_end if is_two_sided else max(lower_end, upper_end)


def row_gap(task: Task) -> None:
    prepare_transform(task)
    for j in range(1, task.m):
        task.high[j], task.low[j] = task.input_direction[j - 1], task.input_margins[j - 1]
    task.output_norms[0] = bound_rows(task, task.origin, task.high, task.low, task.has_intercept)


def measure_row_gap(
    X: Array,
    weights: Array | None,
    scale_x: Array | None,
    direction: Array,
    margins: Array,
    intercept: bool,
    **_: Any,
) -> Array:
    (n, p), no_targets = X.shape, jnp.zeros(0)
    transform = Transform(jnp.zeros(p), no_targets, scale_x, no_targets)
    stage = plan_rows(Rows(X, jnp.zeros((n, 0)), weights), transform, False)
    row = Scratch(pad_to_lanes(p + 1))
    fields = dict(input_direction=direction, input_margins=margins, high=row, low=row)
    stage |= plan_row_passes(n, p + 1, 1) | Stage(fields)
    stage |= Stage(dict(has_intercept=intercept, output_norms=Output(())))
    return launch(row_gap, stage)["output_norms"]
