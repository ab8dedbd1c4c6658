"""`cpu/least_norm.py` for one dependence in each lane. It leaves the other lanes unchanged."""

from ..compiler import LANES, compile_routine
from ..outputs import FACTOR
from ..simd import (
    broadcast,
    fill,
    fma,
    is_greater,
    load,
    mask,
    maximum,
    minimum,
    square_root,
    store,
)
from ..task import Task
from . import layout
from .factor import apply_inverse_lanes, subtract_gram_product
from .layout import get_matrices, get_row


@compile_routine
def complete_dependence(task: Task) -> None:
    """Eliminate later columns from `NULL`, set `NEEDS_PIVOTING` and `PROBE`, and drop traces."""
    m, step, upper, zero = task.m, task.m * LANES, get_matrices(task)[1], broadcast(0.0)
    scalars = task.worker_scratch
    null = get_row(task, layout.NULL)
    norms = get_row(task, layout.NORM)
    tolerances, inflation = get_row(task, layout.TOLERANCE), get_row(task, layout.WHITENED)
    fill(get_row(task, layout.GRADIENT), step, 0.0)
    subtract_gram_product(task, null)
    apply_inverse_lanes(task)
    variance = size = total_inflation = zero
    for j in range(0, step, LANES):
        value, squares = load(null, j) + load(get_row(task, layout.CHANGE), j), zero
        store(null, j, value)
        store(get_row(task, layout.PROBE), j, load(scalars, layout.MIX) * value)
        variance = fma(load(tolerances, j) * value, value, variance)
        size = fma(load(norms, j) * value, load(norms, j) * value, size)
        for i in range(j, step, LANES):
            scaled = load(norms, j) * load(upper, j * m + i)
            squares = fma(scaled, scaled, squares)
        store(inflation, j, squares)
        total_inflation = total_inflation + squares

    one, count = broadcast(1.0), load(scalars, FACTOR.dependence_count * LANES)
    norm = load(scalars, layout.DEPENDENT_NORM)
    is_null = is_greater(variance, load(scalars, layout.PIVOT))
    is_short = is_greater(broadcast(task.max_growth * m) * norm * norm, size)
    is_complete = is_null * is_short * is_greater(broadcast(2.0), count)
    store(scalars, layout.NEEDS_PIVOTING, mask(count, one - is_complete))
    for j in range(0, step, LANES):
        squares, value = load(norms, j) * load(norms, j), load(null, j)
        clearance = squares / load(tolerances, j)
        harmless = broadcast(task.projection_error**2) * clearance / total_inflation
        cap = minimum(maximum(harmless, one), square_root(square_root(clearance)))
        limit = mask(
            load(get_row(task, layout.INDEPENDENT), j), minimum(load(inflation, j), cap) / squares
        )
        store(null, j, mask(one - is_greater(limit * variance, value * value), value))


@compile_routine
def project_lanes(task: Task) -> None:
    """Normalise `NULL`, and make `W` orthogonal to it, twice. The norm leaves out the intercept."""
    m, step, upper, zero = task.m, task.m * LANES, get_matrices(task)[1], broadcast(0.0)
    null, squares = get_row(task, layout.NULL), zero
    for row in range(m):
        fill(upper + row * step, row * LANES, 0.0)
    task.is_triangular = False
    for j in range(LANES, step, LANES):
        squares = fma(load(null, j), load(null, j), squares)
    scale = mask(squares, broadcast(1.0) / square_root(squares))
    for j in range(0, step, LANES):
        store(null, j, scale * load(null, j))
    for _ in range(2):
        for i in range(0, step, LANES):
            overlap = zero
            for j in range(LANES, step, LANES):
                overlap = fma(load(null, j), load(upper, j * m + i), overlap)
            for j in range(0, step, LANES):
                store(upper, j * m + i, fma(-overlap, load(null, j), load(upper, j * m + i)))
