"""What the fused solve does about dependent columns: the arithmetic of `direct/factor.py`."""

import math

from .compiler import LANES, compile_routine
from .elimination import apply_inverse, get_combination
from .outputs import CHECKS
from .residual_products import multiply_residuals
from .simd import add_scaled, copy_scaled, dot, fill, fma, load, store, sum_weighted_squares
from .structs import Pointer
from .task import Task


@compile_routine
def refine_null_vectors(task: Task) -> None:
    """Correct each dependence of float64 columns from the rows. Write its two `RowChecks`."""
    checks, refined, unrefined = task.output_norms, CHECKS.null_ratio, CHECKS.unrefined_null_ratio
    stride, count, vectors = task.stride, task.pending_count, task.null_vectors
    for i in range(count):
        copy_scaled(vectors + i * stride, 1.0, get_combination(task, task.pending[i]), stride)
    multiply_residuals(task, vectors, vectors + task.null_capacity * stride, count, 0)
    for i in range(count):
        for j in range(0, stride, LANES):
            index = i * stride + j
            penalty = -load(task.ridge, j)
            store(
                task.gradient, index, fma(penalty, load(vectors, index), load(task.gradient, index))
            )
    apply_inverse(task, count)
    for i in range(count):
        vector = get_combination(task, task.pending[i])
        squares = task.residual_squares[i] + sum_weighted_squares(task.ridge, vector, stride)
        noise = sum_weighted_squares(task.noise, vector, stride)
        checks[refined] = max(checks[refined], (squares - task.energy[i]) / noise)
        checks[unrefined] = max(checks[unrefined], squares / noise)
        add_scaled(vector, 1.0, task.change + i * stride, stride)


@compile_routine
def drop_traces(task: Task, noise: Pointer) -> None:
    """Mix all dependences into `probe`, and drop from each the terms that are within `noise`."""
    m, stride, limits = task.m, task.stride, task.work
    fill(limits, stride, 0.0)
    for i in range(m):
        combination = get_combination(task, i)
        for j in range(0, stride if task.independent[i] != 0 else 0, LANES):
            scaled = load(task.norm, j) * load(combination, j)
            store(limits, j, fma(scaled, scaled, load(limits, j)))
    total_inflation = 0.0
    for j in range(m):
        total_inflation += limits[j]
    for j in range(m):
        clearance = task.squares[j] / noise[j]
        harmless = task.projection_error**2 * clearance / total_inflation
        cap = min(max(harmless, 1.0), math.sqrt(math.sqrt(clearance)))
        limit = min(limits[j], cap) * task.reciprocal[j] ** 2
        limits[j] = limit if task.independent[j] != 0 else 0.0
    fill(task.probe, stride, 0.0)
    for i in range(task.pending_count):
        index = task.pending[i]
        vector = get_combination(task, index)
        add_scaled(task.probe, math.sqrt(index + 2.0) * task.reciprocal[index], vector, stride)
        variance = sum_weighted_squares(noise, vector, stride)
        for j in range(m):
            vector[j] = 0.0 if vector[j] ** 2 < limits[j] * variance else vector[j]


@compile_routine
def project_off_null(task: Task) -> None:
    """Make the dependences orthonormal, and all other combinations orthogonal to them.

    This is two rounds of modified Gram-Schmidt, longest first. The norm leaves out the intercept.
    """
    stride, pending, metric, dual = task.stride, task.pending, task.work, task.work + task.stride
    fill(metric, stride, 1.0)
    metric[0] = 0.0
    for _ in range(2):
        for done in range(task.pending_count):
            best, best_squares = done, -1.0
            for i in range(done, task.pending_count):
                squares = sum_weighted_squares(metric, get_combination(task, pending[i]), stride)
                if squares > best_squares:
                    best, best_squares = i, squares
            pending[done], pending[best] = pending[best], pending[done]
            vector = get_combination(task, pending[done])
            copy_scaled(vector, 1 / math.sqrt(best_squares), vector, stride)
            for j in range(0, stride, LANES):
                store(dual, j, load(metric, j) * load(vector, j))
            for i in range(task.m):
                if i != pending[done]:
                    other = get_combination(task, i)
                    add_scaled(other, -dot(dual, other, stride), vector, stride)
