"""Interleaves the elements' sums, solves, and writes each element's results."""

from ..compiler import LANES, compile_routine
from ..memory import get_address
from ..outputs import CHECKS, FACTOR, INTERCEPT, STEP, TARGET_ROW_COUNT, TSS
from ..simd import (
    absolute,
    broadcast,
    copy_scaled,
    fill,
    fma,
    load,
    mask,
    maximum,
    select,
    square_root,
    store,
    sum_lanes,
)
from ..solve import clear_checks, load_sums, measure_probe_gap, solve_from_sums, store_inverse_parts
from ..task import Task
from . import layout
from .factor import apply_inverse_lanes, factor_lanes, measure_factor_lanes, subtract_gram_product
from .layout import get_lane_task, get_matrices, get_row, get_target_rows
from .least_norm import complete_dependence, project_lanes

_FACTOR_NORM_COUNT = len(FACTOR)


@compile_routine
def gather_lanes(task: Task) -> None:
    """Each target's intercept starts as its shift."""
    m, k, stride, step = task.m, task.k, task.stride, task.m * LANES
    lower, _, targets = get_matrices(task)
    shifts, ridges = get_row(task, layout.SHIFT), get_row(task, layout.RIDGE)
    for lane in range(LANES):
        element = get_lane_task(task, lane)
        gram, shift, ridge = element.gram, element.shift, element.ridge
        for j in range(m):
            index = j * LANES + lane
            shifts[index], ridges[index] = shift[j], ridge[j]
            for i in range(j, m):
                lower[i * step + index] = gram[j * stride + i]
        for target in range(k):
            cross, output = get_target_rows(task, target)[0], targets + (target * LANES + lane)
            for j in range(m):
                cross[j * LANES + lane] = gram[task.cross_offset + target * stride + j]
            output[STEP.target_squares * k * LANES] = gram[task.squares_offset + target]
            output[INTERCEPT * k * LANES] = element.shift_y[target]


@compile_routine
def take_step_lanes(task: Task, target: int, is_first: bool) -> None:
    """`take_step` from the sums. After the first, only lanes with a dependence take one."""
    step, field, zero, facts = task.m * LANES, task.k * LANES, broadcast(0.0), get_row(task, 0)
    (cross, z), output = get_target_rows(task, target), get_matrices(task)[2] + target * LANES
    is_active, squares = broadcast(1.0), load(output, STEP.target_squares * field)
    copy_scaled(get_row(task, layout.GRADIENT), 1.0, cross, step)
    if is_first:
        fill(z, step, 0.0)
    else:
        is_active = load(task.worker_scratch, FACTOR.dependence_count * LANES)
        subtract_gram_product(task, z)
    apply_inverse_lanes(task)
    intercept, energy = load(output, INTERCEPT * field), load(task.worker_scratch, layout.ENERGY)
    explained = gained = terms = changed_terms = size = zero
    for j in range(0, step, LANES):
        column, previous = facts + j, load(z, j)
        change = mask(is_active, load(column, layout.CHANGE * step))
        norm = load(column, layout.NORM * step)
        ridge = load(column, layout.RIDGE * step)
        value = previous + change
        gradient = fma(ridge, previous, load(column, layout.GRADIENT * step))
        store(z, j, value)
        explained = fma(previous, load(cross, j) + gradient, explained)
        gained = fma(change, fma(ridge, change, gradient + gradient), gained)
        terms = fma(norm, absolute(value), terms)
        changed_terms = fma(norm, absolute(change), changed_terms)
        size = fma(load(column, layout.SPREAD * step) * value, value, size)
        intercept = fma(-load(column, layout.SHIFT * step), change, intercept)
    residual, ones_norm = squares - explained, load(facts, layout.NORM * step)
    rss = maximum(zero, residual - (gained - energy))
    changed_terms = changed_terms + square_root(absolute(residual))
    for row, value in (
        (STEP.correction, square_root(energy)),
        (STEP.rss, rss),
        (STEP.changed_terms, changed_terms),
    ):
        store(output, row * field, select(is_active, value, load(output, row * field)))
    along_ones = mask(ones_norm, load(cross, 0) / ones_norm)
    store(output, STEP.terms * field, terms + square_root(squares))
    store(output, STEP.size * field, square_root(size))
    store(output, STEP.intercept_size * field, ones_norm * absolute(intercept))
    store(output, INTERCEPT * field, intercept)
    store(output, TSS * field, maximum(zero, squares - along_ones * along_ones))


@compile_routine
def scatter_lane(task: Task, lane: int) -> None:
    """Write an element's results."""
    m, k, step, element = task.m, task.k, task.m * LANES, get_lane_task(task, lane)
    _, upper, targets = get_matrices(task)
    scalars = task.worker_scratch
    facts = get_row(task, 0) + lane
    for i in range(_FACTOR_NORM_COUNT):
        element.output_norms[i] = scalars[i * LANES + lane]
    for i in range(TARGET_ROW_COUNT * k):
        element.output_targets[i] = targets[i * LANES + lane]
    for target in range(k):
        z = get_target_rows(task, target)[1]
        for j in range(m):
            element.output_high[j * k + target] = z[j * LANES + lane]
    clear_checks(element)
    element.pending_count = int(scalars[FACTOR.dependence_count * LANES + lane])
    element.needs_pivoting = (
        element.pending_count > 0 and scalars[layout.NEEDS_PIVOTING + lane] != 0
    )
    for j in range(m if element.pending_count > 0 else 0):
        norm = facts[layout.NORM * step + j * LANES]
        element.probe[j] = facts[layout.PROBE * step + j * LANES]
        element.reciprocal[j] = 1 / norm if norm != 0 else 0.0
    if get_address(element.output_matrix) == 0:
        return
    store_inverse_parts(element)
    for i in range(m):
        element.output_columns[i] = facts[layout.INDEPENDENT * step + i * LANES]
        for j in range(m):
            value = upper[j * step + i * LANES + lane] if j <= i or not task.is_triangular else 0.0
            if element.output_columns[i] == 0:
                is_zero = facts[layout.NORM * step + i * LANES] == 0
                value = 1.0 * (i == j) if is_zero else facts[layout.NULL * step + j * LANES]
            element.output_matrix[i * m + j] = value


def interleaved_normal_equations(task: Task) -> None:
    for lane in range(task.element_count):
        load_sums(get_lane_task(task, lane))
    gather_lanes(task)
    factor_lanes(task)
    task.is_triangular = True
    has_dependence = sum_lanes(load(task.worker_scratch, FACTOR.dependence_count * LANES)) > 0
    if has_dependence:
        gather_lanes(task)  # The factor has overwritten the Gram matrix.
        complete_dependence(task)
        project_lanes(task)
    measure_factor_lanes(task)
    for target in range(task.k):
        for step in range(2 if has_dependence else 1):
            take_step_lanes(task, target, step == 0)
    for lane in range(task.element_count):
        scatter_lane(task, lane)
    # These overwrite the interleaved arrays, so they come last.
    for lane in range(task.element_count if has_dependence else 0):
        element = get_lane_task(task, lane)
        if element.needs_pivoting:
            solve_from_sums(element)
        elif element.pending_count > 0:
            element.output_norms[CHECKS.gap] = measure_probe_gap(element)
