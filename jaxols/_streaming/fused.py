"""The first attempt at the fits of windows and groups, by the CPU's fused kernel.

It serves penalties that are only a ridge. A float64 fit that one Gram matrix cannot resolve gets
the status `INACCURATE`, and its caller then repeats it from a `DoubleDouble` summary.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, tree

from .._arrays import is_double
from .._execution.fallbacks import fall_back_if_any
from .._execution.tuning import CPU
from .._model.problem import Problem
from .._model.solution import Solution, SolveOptions
from .._model.status import Status
from .._model.typical import is_outlier_artifact
from .._ops.primitive import Batching
from .._ops.records import CrossProducts, Rows
from .._solvers.direct import fused
from .._solvers.direct.attempt import get_tolerances
from .subsets import count_summary_bytes, map_in_tiles, sample_window
lazy from .._ops.cpu import normal_equations, windows

_MIN_CHUNK_LENGTH = 64
_MAX_CHUNK_LENGTH = 128  # Unless the window is very long.


def _bind_kernel(problem: Problem, rows: Rows, products: Any, segment: Any = None) -> Callable:
    return partial(
        normal_equations.solve_normal_equations,
        *(rows, products, problem.checked_ridge),
        intercept=problem.intercept,
        tolerances=get_tolerances(problem.dtype, problem.column_count),
        batching=Batching({"rows": True}, False),
        segment=segment,
    )


def _are_zeros_exact(problem: Problem) -> Any:
    """Return whether no sum of squares can underflow. Those of float32 data never do."""
    return not is_double(problem.dtype) or ~problem.may_underflow


def _finish_fit(solution: Solution, is_resolved: Any, is_empty: Array) -> Solution:
    # A failed attempt's NaN would trigger `jax_debug_nans`.
    solution = tree.map(lambda a: jnp.where(is_resolved | (a == a), a, 0), solution)
    status = jnp.where(is_resolved, solution.status, Status.INACCURATE.value)
    return solution._replace(status=status).clear_r2_where(is_empty)


def solve_segments(problem: Problem, starts: Array, options: SolveOptions) -> tuple[Solution, Any]:
    """Fit the rows from each of `starts` up to the next. The results have a trailing batch axis."""
    zeros_are_exact = _are_zeros_exact(problem)
    counts = jnp.pad(jnp.cumsum(problem.row_mask, dtype=jnp.int32), (1, 0))[starts]

    def solve_segment(start: Array, end: Array, row_count: Array) -> tuple[Solution, Any]:
        solve = _bind_kernel(problem, problem.rows, None, (start, end))
        (solution, inverse), is_resolved, _ = fused.solve_and_correct(
            solve, options, zeros_are_exact
        )
        return _finish_fit(solution, is_resolved, row_count == 0), inverse

    return jax.vmap(solve_segment, out_axes=-1)(starts[:-1], starts[1:], jnp.diff(counts))


def _choose_chunk_length(problem: Problem, span: int) -> int:
    """Return the rows in a chunk, whose summaries are held at once, for windows of `span` rows."""
    if span * count_summary_bytes(problem) <= CPU.summary_tile_bytes // 8:
        return span
    # Each chunk has one record, and merges about `span / length` others.
    length = max(min(2 * problem.column_count, _MAX_CHUNK_LENGTH), _MIN_CHUNK_LENGTH)
    return span // max(span // max(length, math.isqrt(span)), 1)


def solve_windows(problem: Problem, window: int | None, options: SolveOptions) -> Solution:
    """Fit the window that ends at each row, along a trailing axis. Ignore partial windows."""
    n, span = problem.row_count, window or problem.row_count
    length = _choose_chunk_length(problem, span)
    rows = problem.rows._replace(weights=jnp.asarray(problem.weights, problem.dtype))
    records = windows.summarise_chunks(rows, length) if length < span else None
    zeros_are_exact = _are_zeros_exact(problem)

    def solve_window(products: CrossProducts, last_row: Array) -> Solution:
        solve = _bind_kernel(problem, problem.drop_rows().rows, products)
        is_full = (last_row >= (window or 1) - 1) & (last_row < n)
        (solution, _), is_resolved, bounds = fused.solve_and_correct(solve, options, True, is_full)

        def is_dependence_spurious() -> Array:
            basis, shift, totals, squares = solve(None, None, invert=True).inverse
            means, typical = jnp.pad(shift, (1, 0)), sample_window(problem, window, last_row)
            squares = squares.at[0].set(0) + totals[0] * means**2
            return is_outlier_artifact(
                basis.null, means, squares, typical.typical_squares, problem.dtype
            )

        is_deficient = bounds.deficient & is_full
        is_spurious = fall_back_if_any(is_deficient, is_dependence_spurious, is_deficient)
        is_empty = products.sums.gram.high[0, 0] == 0  # type: ignore[attr-defined]
        solution = solution.flag_inaccurate(is_spurious)
        return _finish_fit(solution, is_resolved & zeros_are_exact, is_empty)

    def solve_chunks(chunks: Array) -> Solution:
        sum_chunk = partial(
            windows.sum_windows, window=window, length=length, intercept=problem.intercept
        )
        products = jax.vmap(sum_chunk, (None, None, 0))(rows, records, chunks)
        last_rows = chunks[:, None] * length + jnp.arange(length, dtype=jnp.int32)
        operands = tree.map(lambda a: a.reshape(-1, *a.shape[2:]), (products, last_rows))
        return jax.vmap(solve_window, out_axes=-1)(*operands)

    solution = map_in_tiles(
        solve_chunks, -(-n // length), 2 * length * count_summary_bytes(problem)
    )
    return tree.map(lambda a: a[..., :n], solution)
