"""A fit for each group of rows: by the fused kernel, or from `group_summaries.py`."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._arrays import (
    is_double,
    standard_promotion,
)
from .._execution.fallbacks import defer_fallbacks, fall_back_if_any
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .._model.alignment import ColumnNames, RowLabels
from .._model.inputs import Data, check_data, check_flag
from .._model.penalty import Penalty
from .._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty
from .._model.problem import Problem
from .._model.result import Fit, report_status
from .._model.solution import Solution
from .._ops.primitive import Operation
from . import fused
from .gradient import Solved
from .group_labels import check_labels
from .group_summaries import GroupedRows, SortedRows, summarise_groups_differentiably
from .subsets import (
    SubsetProblem,
    SummarySolver,
    describe_batch,
    fit_subsets,
    has_failed_fits,
    mark_invalid,
    to_fits,
)


def grouped(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    num_groups: int | None = None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = NO_PENALTY,
    lasso: ArrayLike = NO_PENALTY,
    bounds: Bounds = None,
    standardize: bool = False,
) -> Fit:
    """Fit each group of rows separately. Entry `g` of the result is the fit of label `g`.

    Labels that are not whole numbers, such as text or dates, are indexed in sorted order, as
    `np.unique` lists them. Groups may be in any order and of any size. An empty group gets zeros.

    Args:
        X: (n, p), or (n,) for one column.
        y: (n,), or (n, k) for k targets.
        groups: (n,) integers from 0 to `num_groups - 1` or, unless traced, labels of any kind.
        num_groups: By default, one more than the largest label. Needed, and static, under `jit`.
        intercept: Whether to fit an intercept for each group.
        weights: (n,), as for `fit`.
        ridge, lasso, bounds, standardize: As for `fit`. Each group is standardised by its own rows.

    Raises:
        ValueError: As `fit` does, and for a label out of range. Under `jit`, such a label makes
            every group `INVALID_INPUT`, since its row could belong to any of them.

    Example:
        >>> import jaxols
        >>> print(jaxols.grouped([0, 0, 1, 1], [1, 5, 3, 4], groups=[0, 1, 0, 1]).coef[:, 0])
        [ 2. -1.]
    """
    data, names = check_data(X, y, weights), ColumnNames.from_tables(X, y)
    penalty = check_penalty(data, names, ridge, lasso, bounds, standardize)
    groups = RowLabels.find(X=X, y=y, weights=weights).align_rows("groups", groups)
    labels, count = check_labels(groups, num_groups, data)
    arguments = data, penalty, labels, count, check_flag("intercept", intercept)
    fits = defer_fallbacks(_fit_grouped, has_failed_fits)(*arguments)
    report_status(fits, data, penalty=penalty)
    return names.attach_to(fits)


@cached_jit(static_argnums=(3, 4))
@standard_promotion()
def _fit_grouped(data: Data, penalty: Penalty, labels: Array, count: int, intercept: bool) -> Fit:
    def fit_groups(devices: int, data: Data, penalty: Penalty, labels: Array) -> Fit:
        problem, groups = data.to_problem(intercept, devices), max(count, 1)
        labels = jnp.where((labels >= 0) & (labels < count), labels, groups).astype(jnp.int32)
        labels = jnp.pad(labels, (0, problem.row_count - len(labels)))
        solve = functools.partial(_solve_groups, groups)

        def differentiate(elements: SubsetProblem, labels: Array) -> Solution:
            summaries = summarise_groups_differentiably(
                groups, elements.problem.scale_by(elements.units), labels
            )
            return elements.attach_derivatives(elements.run_in_float64(solve, labels), summaries)

        solution = fit_subsets(solve, differentiate, groups, problem, penalty, labels)
        return to_fits(solution, data, count)

    return run_on_mesh(fit_groups, data, penalty, labels)


def _attempt_by_reference(
    problem: Problem, units: Any, penalty: Penalty, labels: Array, *, groups: int, options: Any
) -> Solved:
    task = SummarySolver(units, penalty, problem.intercept, options)
    return GroupedRows(problem, labels, groups, task).solve_in_float64()


def _attempt_by_kernel(
    problem: Problem, penalty: Penalty, labels: Array, groups: int, options: Any, **_: Any
) -> Solved:
    order, starts = SortedRows.from_labels(labels, groups)
    rows = problem.take_rows(order, None).rows
    return fused.solve_segments(Problem(*rows, penalty.ridge, problem.intercept), starts, options)


_attempt_groups = Operation(
    "groups",
    _attempt_by_reference,
    lambda problem, options, groups, **_: describe_batch(problem, options, groups),
    _attempt_by_kernel,
)


def _solve_groups(
    groups: int, problem: Problem, invalid: Array, task: SummarySolver, labels: Array
) -> Solved:
    """Fit every group, and repeat the failures of float64 data in double-double."""
    is_unassigned = (labels == groups) & (invalid | (problem.weights != 0))
    invalid = jnp.zeros(groups, bool).at[labels].max(invalid, mode="drop")
    invalid |= is_unassigned.any() | ~task.penalty.is_valid
    attempt: Callable = _attempt_groups if task.penalty.is_ridge_only else _attempt_by_reference
    solved = attempt(problem, task.units, task.penalty, labels, groups=groups, options=task.options)
    pending = (solved[0].status != 0) & ~invalid

    def repair_pending() -> Solved:
        return GroupedRows(problem, labels, groups, task).solve_precisely(pending, solved)

    if is_double(problem.dtype):
        solved = fall_back_if_any(pending.any(), repair_pending, solved)
    return mark_invalid(solved, invalid)
