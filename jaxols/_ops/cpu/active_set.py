"""The kernel that searches one target's active set, for each factor on its lasso.

It keeps the `Tableau` of `_solvers/active_set/pivoting.py`, and takes the steps of Lawson and
Hanson (1974), "Solving Least Squares Problems", chapter 23. It stops at a nearly dependent column.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, is_double
from ..._linalg.cross import Sums
from ..records import ActiveSetSearch, Rows, SearchLimits, SearchMode, Transform
from .compiler import LANES, compile_routine, inline
from .cross_products import plan_gram, plan_sums
from .elimination import load_gram
from .launch import Output, Scratch, Stage, count_pieces, launch
from .memory import get_address
from .outputs import SEARCH
from .residual_products import multiply_residuals
from .row_passes import plan_row_passes
from .rows import plan_rows, prepare_transform
from .simd import add_scaled, broadcast, copy_scaled, dot, fill, fma, load, pad_to_lanes, store
from .task import Task
from .threads import run_in_parallel

_CORRECT, _SOLVE = SearchMode.CORRECT.value, SearchMode.SOLVE.value
_VECTOR_COUNT = SEARCH.rss
_ITEM_ROWS = 128
_MIN_PARALLEL_ROWS = 384


@compile_routine
def sweep_rows(task: Task, item: int, worker: int) -> None:
    """Subtract multiples of the pivot's row, in `work`, from `_ITEM_ROWS` rows of the tableau."""
    stride, pivot, row = task.stride, task.update_start, task.work
    for i in range(item * _ITEM_ROWS, min((item + 1) * _ITEM_ROWS, task.m)):
        output, factor = task.tableau + i * stride, -row[i] * task.pivot_reciprocal
        add_scaled(output, factor, row, stride)
        output[pivot] = factor * row[pivot]


@compile_routine
def sweep(task: Task, pivot: int) -> None:
    """Free the unknown `pivot` if it is fixed, and fix it if it is free."""
    row, was_free = task.tableau + pivot * task.stride, task.independent[pivot] != 0
    task.update_start, task.pivot_reciprocal = pivot, 1 / row[pivot]
    copy_scaled(task.work, 1.0, row, task.stride)
    fill(row, task.stride, 0.0)
    task.work[pivot], task.independent[pivot] = (1.0, 0.0) if was_free else (-1.0, 1.0)
    threads = task.thread_count if task.m >= _MIN_PARALLEL_ROWS else 1
    item_count = -(-task.m // _ITEM_ROWS)
    run_in_parallel(task.frame, threads, get_address(sweep_rows), get_address(task), item_count)


@inline
def get_segment(task: Task, j: int) -> tuple[float, float]:
    """Return the ends of the interval on which unknown `j` keeps its signed slope."""
    lower, upper, slope = task.input_lower[j], task.input_upper[j], task.slopes[j]
    return max(lower, 0.0) if slope > 0 else lower, min(upper, 0.0) if slope < 0 else upper


@compile_routine
def move_free_unknowns(task: Task) -> int:
    """Step towards their joint minimum. Return the index of one that reaches a kink, or -1."""
    point, values, length, blocking, kink = task.point, task.values, 1.0, -1, 0.0
    for j in range(task.m):
        if task.independent[j] != 0 and values[j] != 0:
            low, high = get_segment(task, j)
            end = high if values[j] > 0 else low
            if abs(end - point[j]) <= length * abs(values[j]):
                length, blocking, kink = abs((end - point[j]) / values[j]), j, end
    for j in range(task.m):
        if task.independent[j] != 0:
            low, high = get_segment(task, j)
            step = kink - point[j] if j == blocking else length * values[j]
            point[j] = kink if j == blocking else min(max(point[j] + step, low), high)
            task.change[j] += step
            values[j] -= step
    return blocking


@compile_routine
def select_entering(task: Task, factor: float, min_score: float) -> int:
    """Return a fixed unknown between kinks, else the one that decreases the loss most, or -1."""
    best = -1
    for j in range(task.m):
        if task.independent[j] != 0 or task.squares[j] == 0:
            continue
        z, slope = task.point[j], factor * task.input_slope[j]
        above, below = slope if z >= 0 else -slope, slope if z > 0 else -slope
        can_rise, can_fall = z < task.input_upper[j], z > task.input_lower[j]
        up_gain = task.values[j] - above if can_rise else 0.0
        down_gain = below - task.values[j] if can_fall else 0.0
        task.slopes[j] = above if up_gain >= down_gain else below
        if can_rise and can_fall and above == below:
            return j
        gain, curvature = max(up_gain, down_gain), abs(task.tableau[j * task.stride + j])
        if gain > 0 and gain * gain > min_score * (curvature + task.input_tolerance[j]):
            best, min_score = j, gain * gain / (curvature + task.input_tolerance[j])
    return best


@compile_routine
def search(task: Task, factor: float, is_extended: bool) -> bool:
    """Minimise from `high`, which has `gradient`. Return whether the search reached an optimum."""
    m, stride, point, values = task.m, task.stride, task.point, task.values
    copy_scaled(point, 1.0, task.high, stride)
    fill(task.change, stride, 0.0)
    fill(values, stride, 0.0)
    size = math.sqrt(task.input_squares[0])
    for j in range(m):
        size += task.norm[j] * abs(point[j])
        gradient, slope = task.gradient[j] - task.ridge[j] * point[j], factor * task.input_slope[j]
        if task.independent[j] == 0:
            values[j] += gradient
        else:
            is_positive = point[j] > 0 or (point[j] == 0 and task.input_upper[j] > 0)
            task.slopes[j] = slope if is_positive else -slope
            add_scaled(values, task.slopes[j] - gradient, task.tableau + j * stride, stride)
    terms = math.sqrt(abs(task.residual_squares[0])) + task.rounding * size if is_extended else size
    for _ in range(task.max_step_count):
        pivot = move_free_unknowns(task)
        is_leaving = pivot >= 0
        if not is_leaving:
            pivot = select_entering(task, factor, (4 * UNIT_ROUNDOFF * terms) ** 2)
            if pivot < 0:
                return True
        row, slope = task.tableau + pivot * stride, task.slopes[pivot]
        if is_leaving and not -row[pivot] * task.squares[pivot] <= task.max_growth:
            break
        if not is_leaving and not row[pivot] > task.input_tolerance[pivot]:
            break
        remainder = (values[pivot] - (0.0 if is_leaving else slope)) / row[pivot]
        add_scaled(values, -remainder, row, stride)
        values[pivot] = slope - remainder if is_leaving else remainder
        sweep(task, pivot)
    return False


@compile_routine
def compute_gradient(task: Task) -> None:
    """Set `gradient` and `residual_squares` at `high`, from the float64 sums."""
    stride, z, explained = task.stride, task.high, 0.0
    fill(task.gradient, stride, 0.0)
    for j in range(task.m):
        task.gradient[j] = task.input_cross[j]
        explained += z[j] * task.input_cross[j]
    for j in range(task.m):
        add_scaled(task.gradient, -z[j], task.gram + j * stride, stride if z[j] != 0 else 0)
    task.residual_squares[0] = task.input_squares[0] - explained - dot(z, task.gradient, stride)


@compile_routine
def store_search(task: Task, index: int, has_failed: bool) -> None:
    """Write the `ActiveSetSearch` of the factor at `index`."""
    m, stride, image, terms = task.m, task.stride, task.work, task.work + task.stride
    fill(image, stride, 0.0)
    copy_scaled(terms, 1.0, task.squares, stride)
    for j in range(m):
        row, change, squares = task.tableau + j * stride, task.change[j], task.squares[j]
        add_scaled(image, change, task.gram + j * stride, stride if change != 0 else 0)
        for i in range(0, stride if task.independent[j] != 0 else 0, LANES):
            store(terms, i, fma(broadcast(squares) * load(row, i), load(row, i), load(terms, i)))
        for i in range(m if get_address(task.output_matrix) != 0 else 0):
            task.output_matrix[(index * m + j) * m + i] = row[i]
    for j in range(m):
        output, change = task.output_columns + (index * _VECTOR_COUNT * m + j), task.change[j]
        output[SEARCH.start * m], output[SEARCH.gradient * m] = task.high[j], task.gradient[j]
        output[SEARCH.point * m], output[SEARCH.change * m] = task.point[j], change
        output[SEARCH.energies * m] = change * (image[j] + task.ridge[j] * change)
        output[SEARCH.values * m], output[SEARCH.free * m] = task.values[j], task.independent[j]
        output[SEARCH.pivots * m] = task.tableau[j * stride + j]
        output[SEARCH.term_squares * m] = terms[j]
    task.output_norms[2 * index] = task.residual_squares[0]
    task.output_norms[2 * index + 1] = has_failed


@compile_routine
def reset_tableau(task: Task) -> None:
    m, stride = task.m, task.stride
    prepare_transform(task)
    load_gram(task)
    copy_scaled(task.tableau, 1.0, task.gram, m * stride)
    fill(task.independent, stride, 0.0)
    fill(task.high, stride, 0.0)
    fill(task.low, stride, 0.0)
    for j in range(m):
        task.ridge[j] = task.input_ridge[j - 1] if j > 0 else 0.0
        task.tableau[j * stride + j] = task.squares[j] = task.gram[j * stride + j] + task.ridge[j]
        task.norm[j] = math.sqrt(task.squares[j])
        task.point[j] = min(max(0.0, task.input_lower[j]), task.input_upper[j])


def active_set(task: Task) -> None:
    m, is_reset, has_failed = task.m, False, False
    for index in range(task.factor_count):
        mode, factor = task.input_modes[index], task.input_factors[index]
        if mode != _CORRECT and mode != _SOLVE:
            continue
        if not is_reset:
            reset_tableau(task)
            is_reset = True
        start = task.input_starts + 3 * m * index
        for j in range(m):
            task.high[j] = start[j] if mode == _CORRECT else task.point[j]
            task.low[j] = start[m + j]
        # Fix unknowns before freeing others, so that the free columns stay independent.
        for step in range(2 * m if mode == _CORRECT else 0):
            j, becomes_free = step % m, step // m
            if start[2 * m + j] == becomes_free and task.independent[j] != becomes_free:
                sweep(task, j)
        if mode == _SOLVE and not has_failed:
            compute_gradient(task)
            has_failed = search(task, factor, False) == 0
            copy_scaled(task.high, 1.0, task.point, task.stride)
        if task.is_double and not has_failed:
            multiply_residuals(task, task.high, task.low, 1, 1)
        else:
            compute_gradient(task)
        has_failed = has_failed or search(task, factor, task.is_double) == 0
        store_search(task, index, has_failed)


def search_active_sets(
    rows: Rows,
    transform: Transform,
    sums: Sums,
    ridge: Array,
    nonsmooth: Any,
    limits: SearchLimits,
    factors: Array,
    modes: Array,
    starts: Array,
    invert: bool,
) -> ActiveSetSearch:
    """Search once from an accurate gradient for each of `factors` (L,), along a leading axis.

    Args:
        rows: With one target. They give that gradient if they are float64, unless `sums` holds
            `DoubleDouble`s. Otherwise they may be empty.
        ridge: (p,)
        nonsmooth: The `slope`, `lower` and `upper` (m,) of a `NonsmoothPenalty`.
        modes: (L,): each factor's `SearchMode`.
        starts: (L, 3, m): the high and low parts of each start, and its mask of free unknowns.
        invert: Whether to return each tableau's `matrix`.
    """
    n, m, count = len(rows.X), rows.X.shape[1] + 1, len(factors)
    stride = pad_to_lanes(m)
    vectors = "ridge", "squares", "norm", "independent", "high", "low", "change"
    fields: dict[str, Any] = {
        "output_columns": Output((count, _VECTOR_COUNT, m)),
        "output_norms": Output((count, 2)),
        "output_matrix": Output((count, m, m)) if invert else None,
        **{f"input_{name}": value for name, value in nonsmooth._asdict().items()},
        **dict(input_factors=factors, input_modes=modes, input_starts=starts, factor_count=count),
        **dict(input_ridge=ridge, ridge_step=1, input_tolerance=limits.min_pivots),
        **dict(rounding=limits.rounding, max_growth=limits.max_cancellation),
        **dict(max_step_count=limits.max_step_count, is_double=is_double(rows.y.dtype)),
        **dict.fromkeys((*vectors, "point", "values", "slopes"), Scratch(stride)),
        **dict(work=Scratch(2 * stride), tableau=Scratch(m * stride)),
    }
    stage = plan_rows(rows, transform, False) | plan_gram(m, 1) | plan_sums(sums)
    stage |= plan_row_passes(n, m, 1)
    cycles, piece_count = (m + 4 * count) * m * (m + 40) // 4, count_pieces(m / _ITEM_ROWS)
    outputs = launch(active_set, stage | Stage(fields, cycles, piece_count=piece_count))
    rss, has_failed = jnp.unstack(outputs["output_norms"], axis=1)
    columns = jnp.unstack(outputs["output_columns"], axis=1)
    search = ActiveSetSearch._make([*columns, rss, has_failed != 0, outputs.get("output_matrix")])
    return search._replace(free=search.free != 0)
