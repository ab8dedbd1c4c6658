"""The fused kernel of `solve_normal_equations`. An element's Gram matrix never leaves the cache."""

import math

from .compiler import LANES, compile_routine, inline
from .cross_products import accumulate_gram, accumulate_piece
from .double_double import accumulate, add_product
from .elimination import apply_inverse, eliminate_columns, get_combination, load_gram, store_basis
from .least_norm import drop_traces, project_off_null, refine_null_vectors
from .memory import get_address
from .outputs import CHECKS, FACTOR, INTERCEPT, NORM_COUNT, STEP, TSS
from .residual_products import load_unknowns, multiply_residuals
from .row_gap import bound_rows
from .rows import prepare_transform
from .simd import (
    Vector,
    absolute,
    add_scaled,
    broadcast,
    copy_scaled,
    dot,
    fill,
    fma,
    load,
    mask,
    square_root,
    store,
    sum_lanes,
)
from .task import Task
from .widen import FLOAT64


@compile_routine
def load_sums(task: Task) -> None:
    """Put the cross-products in `gram`: from the operands, or else from the rows."""
    k, stride, cross = task.k, task.stride, task.gram + task.cross_offset
    prepare_transform(task)
    if get_address(task.input_gram) == 0:
        accumulate_gram(task, get_address(accumulate_piece))
    else:
        load_gram(task)
        for target in range(k):
            task.gram[task.squares_offset + target] = task.input_squares[target]
            for j in range(task.m):
                cross[target * stride + j] = task.input_cross[j * k + target]
    if not task.has_intercept:
        fill(task.gram, stride, 0.0)
        for target in range(k):
            cross[target * stride] = 0.0
    for j in range(task.m - 1 if get_address(task.input_ridge) != 0 else 0):
        task.ridge[j + 1] = task.input_ridge[j * task.ridge_step]


@inline
def describe_columns(
    task: Task,
    weight: Vector,
    total: Vector,
    own: Vector,
    shift: Vector,
    ridge: Vector,
    is_column: Vector,
) -> tuple[Vector, Vector, Vector, Vector]:
    """`mean`, `spread`, `noise` and `pivot_tolerance`, from sums `total` and squares `own`."""
    rest = mask(weight, total / weight)
    mean = mask(is_column, shift + rest)
    offset_noise = broadcast(task.offset_noise) * weight * mean * mean
    noise = mask(is_column, fma(broadcast(task.spread_noise), own, offset_noise))
    spread = absolute(own - weight * rest * rest)
    return mean, spread, noise, fma(broadcast(task.rounding), own + ridge, noise)


@compile_routine
def prepare_columns(task: Task) -> None:
    gram, diagonal = task.gram, task.work
    fill(diagonal, task.stride, 0.0)
    for j in range(task.m):
        diagonal[j] = gram[j * task.stride + j]
    for j in range(0, task.stride, LANES):
        own, ridge = load(diagonal, j), load(task.ridge, j)
        mean, spread, noise, tolerance = describe_columns(
            task,
            broadcast(gram[0]),
            load(gram, j),
            own,
            load(task.shift, j),
            ridge,
            load(task.scale, j),
        )
        norm = square_root(own + ridge)
        store(task.mean, j, mean)
        store(task.spread, j, spread)
        store(task.squares, j, own + ridge)
        store(task.norm, j, norm)
        store(task.reciprocal, j, mask(norm, broadcast(1.0) / norm))
        store(task.noise, j, noise)
        store(task.tolerance, j, tolerance)


@compile_routine
def measure_factor(task: Task) -> None:
    """Write the `FactorNorms`."""
    growth = intercept_squares = rank = norm_sum = 0.0
    coef_squares = broadcast(0.0)
    for i in range(task.m):
        norm_sum += task.norm[i]
        if task.independent[i] == 0:
            continue
        combination = get_combination(task, i)
        amplified = offset = broadcast(0.0)
        for j in range(0, i + 1 if task.is_triangular else task.stride, LANES):
            values = load(combination, j)
            amplified = fma(load(task.norm, j), absolute(values), amplified)
            offset = fma(load(task.mean, j), values, offset)
            coef_squares = coef_squares + load(task.spread, j) * values * values
        growth += sum_lanes(amplified) ** 2
        intercept_squares += sum_lanes(offset) ** 2
        rank += i > 0
    norms = task.output_norms
    norms[FACTOR.growth] = math.sqrt(growth)
    norms[FACTOR.coef_sensitivity] = math.sqrt(sum_lanes(coef_squares))
    norms[FACTOR.intercept_sensitivity] = task.norm[0] * math.sqrt(intercept_squares)
    norms[FACTOR.rank], norms[FACTOR.dependence_count] = rank, task.pending_count
    norms[FACTOR.norm_sum] = norm_sum


@inline
def clear_checks(task: Task) -> None:
    """Write the `RowChecks` of float32 columns that are all independent."""
    for i in range(CHECKS.gap, NORM_COUNT):
        task.output_norms[i] = math.inf if i == CHECKS.min_squares else 0.0


@compile_routine
def measure_probe_gap(task: Task) -> float:
    """`Design.measure_row_gap` along `probe`, the mix of the dependences."""
    direction, margins = task.work, task.work + task.stride
    fill(direction, 2 * task.stride, 0.0)
    for j in range(task.m):
        direction[j] = task.probe[j]
        margins[j] = task.row_margin * (abs(task.probe[j]) + task.reciprocal[j])
    return bound_rows(task, task.origin, direction, margins, task.has_intercept)


@compile_routine
def check_rows(task: Task) -> None:
    """Make the norm least where columns are dependent, and write the `RowChecks`."""
    m, stride, checks = task.m, task.stride, task.output_norms
    direction, margins = task.probe, task.work + 2 * stride
    clear_checks(task)
    if task.pending_count > 0:
        if task.is_double and task.pending_count <= task.null_capacity:
            refine_null_vectors(task)
        drop_traces(task, task.noise if task.is_double else task.tolerance)
        project_off_null(task)
        checks[CHECKS.gap] = measure_probe_gap(task)

    smallest, largest, has_zeros = math.inf, 0.0, False
    fill(margins, stride, 0.0)
    for j in range(1, m if task.is_double else 0):
        own = task.gram[j * task.stride + j]
        smallest = min(smallest, own) if own != 0 else smallest
        largest = max(largest, own + task.gram[0] * task.mean[j] ** 2)
        margins[j], has_zeros = -1.0 if own == 0 else 0.0, has_zeros or own == 0
    if has_zeros:  # Either the column is constant, or its squares have underflowed.
        fill(direction, stride, 0.0)
        smallest = 0.0 if bound_rows(task, task.shift, direction, margins, False) > 0 else smallest
    checks[CHECKS.min_squares], checks[CHECKS.max_squares] = smallest, largest


@compile_routine
def compute_gradient_from_sums(task: Task, is_start: bool) -> None:
    """`multiply_residuals` as far as the sums tell. If `is_start`, the unknowns are zero."""
    stride, cross = task.stride, task.gram + task.cross_offset
    copy_scaled(task.gradient, 1.0, cross, task.k * stride)
    for target in range(task.k):
        z, gradient = task.high + target * stride, task.gradient + target * stride
        squares = task.gram[task.squares_offset + target]
        if not is_start:
            for j in range(task.m):
                add_scaled(gradient, -z[j], task.gram + j * task.stride, stride)
            squares -= dot(z, cross + target * stride, stride) + dot(z, gradient, stride)
        task.residual_squares[target] = squares


@compile_routine
def take_step(task: Task) -> None:
    """Correct the unknowns from `gradient`, and write each target's `StepNorms` and intercept."""
    k, stride, zero = task.k, task.stride, broadcast(0.0)
    for target in range(k):
        for j in range(0, stride, LANES):
            index = target * stride + j
            penalty = load(task.ridge, j) * load(task.high, index)
            store(task.gradient, index, load(task.gradient, index) - penalty)
    apply_inverse(task, k)
    for target in range(k):
        high, low = task.high + target * stride, task.low + target * stride
        gained = terms = changed_terms = size = offsets = zero
        for j in range(0, stride, LANES):
            change, ridge = load(task.change, target * stride + j), load(task.ridge, j)
            gradient = fma(ridge, load(high, j), load(task.gradient, target * stride + j))
            gained = fma(change, fma(ridge, change, gradient + gradient), gained)
            accumulate(high, low, j, change, zero)
            z = load(high, j)
            terms = fma(load(task.norm, j), absolute(z), terms)
            changed_terms = fma(load(task.norm, j), absolute(change), changed_terms)
            size = fma(load(task.spread, j) * z, z, size)
            offsets = fma(absolute(load(task.shift, j)), absolute(z), offsets)
        # `shift[0]` is -1, so the intercept is `shift_y - shift @ z`, summed in double-double.
        total = offset = broadcast(4 * sum_lanes(offsets))
        error = zero
        for j in range(0, stride, LANES):
            total, error = add_product(
                total, error, load(task.shift, j), zero, load(high, j), load(low, j)
            )
        intercept = (task.shift_y[target] - sum_lanes(total - offset)) - sum_lanes(error)

        squares, residual = task.gram[task.squares_offset + target], task.residual_squares[target]
        weight, energy, output = task.gram[0], task.energy[target], task.output_targets + target
        rss = residual - (sum_lanes(gained) - energy)
        total_y = task.gram[task.cross_offset + target * stride]
        tss = squares - total_y**2 / weight if weight != 0 else squares
        output[STEP.correction * k] = math.sqrt(energy)
        output[STEP.rss * k] = 0.0 if rss < 0 else rss
        output[STEP.terms * k] = sum_lanes(terms) + math.sqrt(squares)
        output[STEP.changed_terms * k] = sum_lanes(changed_terms) + math.sqrt(abs(residual))
        output[STEP.size * k] = math.sqrt(sum_lanes(size))
        output[STEP.intercept_size * k] = task.norm[0] * abs(intercept)
        output[STEP.target_squares * k], output[INTERCEPT * k] = squares, intercept
        output[TSS * k] = 0.0 if tss < 0 else tss


@compile_routine
def store_inverse_parts(task: Task) -> None:
    for j in range(task.m):
        task.output_columns[task.m + j] = task.shift[j]
        task.output_columns[2 * task.m + j] = task.gram[j]
        task.output_columns[3 * task.m + j] = task.gram[j * task.stride + j]


@compile_routine
def solve_from_sums(task: Task) -> None:
    m, k, stride, has_start = task.m, task.k, task.stride, get_address(task.input_high) != 0
    prepare_columns(task)
    eliminate_columns(task)
    check_rows(task)
    measure_factor(task)

    # Nothing is proved of a factor with dependent columns, so a second step measures its error.
    step_count = 2 if task.pending_count > 0 else 1
    fill(task.high, k * stride, 0.0)
    fill(task.low, k * stride, 0.0)
    if has_start:
        load_unknowns(task)
        step_count = 1
    else:
        for step in range(1 if task.is_double else step_count):
            compute_gradient_from_sums(task, step == 0)
            take_step(task)
    for _ in range(step_count if has_start or task.is_double else 0):
        multiply_residuals(task, task.high, task.low, k, 1)
        take_step(task)

    for j in range(m):
        for target in range(k):
            task.output_high[j * k + target] = task.high[target * stride + j]
            if task.is_double:
                task.output_low[j * k + target] = task.low[target * stride + j]
    if get_address(task.output_is_triangular) != 0:
        task.output_is_triangular[0] = task.is_triangular
    if get_address(task.output_matrix) != 0:
        store_basis(task)
        store_inverse_parts(task)


@inline
def select_segment(task: Task) -> None:
    """Restrict the rows to `input_segment`: the first, their count, their pieces and `rounding`."""
    start, task.n = int(task.input_segment[0]), int(task.input_segment[1])
    task.piece_count, task.rounding = int(task.input_segment[2]), task.input_segment[3]
    task.X += start * task.row_bytes
    task.y += start * task.y_row_step * task.y_itemsize
    task.weights += start * (8 if task.weights_dtype == FLOAT64 else 4)


def normal_equations(task: Task) -> None:
    is_active = get_address(task.input_active) == 0
    for target in range(0 if is_active else task.k):
        is_active |= task.input_active[target] != 0
    if is_active:
        if get_address(task.input_segment) != 0:
            select_segment(task)
        load_sums(task)
        solve_from_sums(task)
