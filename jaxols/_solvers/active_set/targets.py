"""Multiple targets, each with a separate active set, and warm starts along a lasso path."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, tree

from ..._execution import control
from ..._execution.batches import tile_batches
from ..._linalg.cross import Sums
from ..._model.penalty import Penalty
from ..._model.solution import Solution
from ..._model.summary import ColumnScales, Summary

SolutionAndInverse = tuple[Solution, Any]  # With an `ActiveSetInverse` if derivatives are needed.


def scan_lasso_path[State](
    solve: Callable[[State, Any], tuple[State, SolutionAndInverse]], start: State, path: Any
) -> SolutionAndInverse:
    """Scan `solve(state, factor)` over the lasso factors in `path`. `None` means one factor, 1."""
    return solve(start, 1)[1] if path is None else control.scan(solve, start, path)[1]


def map_targets(
    solve: Callable[..., SolutionAndInverse],
    target_bytes: int,
    summary: Summary,
    y: Any,
    penalty: Penalty,
    rows: Any,
    path: Array | None,
) -> SolutionAndInverse:
    """Join `solve(summary, y, penalty, rows, path)` over the targets, a tile of them at a time.

    Each call gets one target, which keeps an axis of length one. `rows` and `path` are shared.
    """

    def solve_target(args: tuple) -> SolutionAndInverse:
        return solve(*args[:2], args[2].squeeze_target_axis(), *args[3:])

    if len(summary.shifts[1]) == 1:
        results = solve_target((summary, y, penalty, rows, path))
        return join_targets(tree.map(lambda a: a[None], results), path)

    def add_axis(a: Any) -> Any:
        return tree.map(lambda a: a[..., None], a)

    sums, (shift_x, shift_y), units, error = summary
    units = units and ColumnScales(units.x, add_axis(units.y))
    split = Summary(
        Sums(sums.gram, *add_axis(sums[1:])), (shift_x, add_axis(shift_y)), units, error
    )
    axes = Summary(Sums(None, 1, 0), (None, 0), units and ColumnScales(None, 0), None)  # type: ignore[arg-type]
    solve_tiled = tile_batches(solve_target, size=target_bytes, shared=lambda _: False, devices=1)
    solve_all = jax.vmap(solve_tiled, [(axes, 1, penalty.target_axes, None, None)])
    return join_targets(solve_all((split, add_axis(y), penalty, rows, path)), path)


def join_targets(results: SolutionAndInverse, path: Array | None) -> SolutionAndInverse:
    """Merge `results` along their target axis. The rank is the largest count of free columns."""

    def join_results(results: SolutionAndInverse) -> SolutionAndInverse:
        solution, inverses = results
        return solution.concatenate_targets()._replace(rank=jnp.max(solution.rank, 0)), inverses  # type: ignore[arg-type]

    return join_results(results) if path is None else jax.vmap(join_results, 1)(results)
