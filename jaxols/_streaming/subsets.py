"""Fits of many overlapping or disjoint subsets of rows, shared by `rolling` and `grouped`.

Every array here has one trailing batch axis. A first attempt, by `fused.py` or from float64
summaries, suffices for float32 data. Fits of float64 data that fail the accuracy test are repeated
from `DoubleDouble` summaries.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree

from .._arrays import UNIT_ROUNDOFF, double_precision, is_double, to_float64
from .._autodiff import define_derivative
from .._execution import batches
from .._execution.tiles import Tiles, choose_tile_length
from .._execution.tuning import dispatch_by_platform
from .._model.inputs import Data
from .._model.penalty import Penalty
from .._model.problem import Problem
from .._model.result import Fit, to_fit
from .._model.solution import Solution, SolveOptions
from .._model.status import Status
from .._model.summary import CentredSummary, ColumnScales
from .._model.typical import SizeSums, compute_typical_scales, sum_sizes
from .._solvers.direct import summaries
from .._solvers.direct.fused import describe_result
from .gradient import Solved, attach_summary_derivatives
from .summarise import summarise_in_double_double, summarise_short_chunk

# The roundings of a term outside its chunk's sum: in forming it, and in merges by doubling.
_MERGE_ROUNDINGS = 32
_SAMPLE_SIZE = 16  # The rows sampled from a subset to estimate its typical size.


class SummarySolver(NamedTuple):
    """A solver for a batch of summaries, with the settings that they share."""

    units: ColumnScales | None  # The scales of the columns in the summaries.
    penalty: Penalty
    intercept: bool
    options: SolveOptions

    # Maps the index of a subset to the `SizeSums` of a sample of its rows.
    sample_sizes: Callable[[Array], SizeSums] | None = None

    def solve_in_float64(self, s: CentredSummary, elements: Array, length: int) -> Solved:
        """Solve from float64 summaries `s`, merged from chunks of at most `length` rows."""
        solution, inverse = self._solve(s, elements, (length + _MERGE_ROUNDINGS) * UNIT_ROUNDOFF)
        if is_double(self.options.dtype):
            # A failed attempt's NaN would trigger `jax_debug_nans`.
            solution = tree.map(
                lambda a: jnp.where(solution.status != 0, jnp.nan_to_num(a), a), solution
            )
        return solution, inverse

    def solve_precisely(self, s: CentredSummary, elements: Array) -> Solved:
        """Solve from `DoubleDouble` summaries `s` of the subsets at the indices `elements`."""
        solution, inverse = self._solve(s, elements, UNIT_ROUNDOFF)
        return solution._replace(steps=jnp.maximum(solution.steps, 1)), inverse

    def _solve(self, batch: CentredSummary, elements: Array, error: float) -> Solved:
        def get_typical_squares(element: Array) -> Array:
            assert self.sample_sizes is not None
            return to_float64(self.sample_sizes(element)).typical_squares

        options = self.penalty, self.units, self.intercept, self.options
        return summaries.solve_summary(batch, *options, error, get_typical_squares, elements)


def has_failed_fits(status: np.ndarray) -> Any:
    """Return whether any fit needs the fallbacks. Invalid rows are found without them."""
    return np.isin(status, (Status.INACCURATE.value, Status.NOT_CONVERGED.value)).any()


def count_summary_bytes(problem: Problem) -> int:
    p, k = problem.column_count, problem.target_count
    return (p + 2) * (p + k + 1) * 8


def gather_rows(problem: Problem, index: Array, present: Array) -> Any:
    """Return `X`, `y` and the weights at the row indices `index`, with zeros unless `present`."""
    return problem.take_rows(index, present).clear_ignored_rows().rows


def sample_range(problem: Problem, get_rows: Callable[[Array], Array], length: Array) -> SizeSums:
    """Sample a subset at evenly spaced rows. `get_rows` maps `0 .. length - 1` to row indices."""
    stride = jnp.maximum(-(-length // _SAMPLE_SIZE), 1)
    offsets = stride * jnp.arange(_SAMPLE_SIZE, dtype=jnp.int32)
    X, _, weights = gather_rows(problem, get_rows(offsets), offsets < length)
    return sum_sizes(X, weights, stride.astype(X.real.dtype))


def sample_window(problem: Problem, window: int | None, last_row: Array) -> SizeSums:
    length = last_row + 1 if window is None else jnp.minimum(last_row + 1, window)
    return to_float64(sample_range(problem, lambda offsets: last_row - offsets, length))


def describe_batch(problem: Problem, options: SolveOptions, count: int) -> Any:
    """Return the shapes of a `Solved` for `count` subsets, if the penalty is only a ridge."""
    element = describe_result(problem, options)
    return tree.map(lambda a: jax.ShapeDtypeStruct((*a.shape, count), a.dtype), element)


def summarise_chunks(rows: tuple[Array, Array, Array], extended: bool) -> CentredSummary:
    """Summarise each chunk on the leading axis of `rows`. That axis is last in the result."""

    def summarise(X: Array, y: Array, weights: Array) -> CentredSummary:
        chunk = Problem(X, y, weights)
        return summarise_in_double_double(chunk) if extended else summarise_short_chunk(chunk)

    return jax.vmap(summarise, out_axes=-1)(*rows)


def take_elements[T](arrays: T, elements: Array) -> T:
    """Return the batch elements at the indices `elements`. Shared arrays are repeated."""
    return tree.map(lambda a: a.at[..., elements].get(mode="clip"), arrays)


def map_in_tiles[T](compute: Callable[[Array], T], count: int, size: int) -> T:
    """Map `compute(indices)` over `count` elements of `size` bytes each, a tile at a time."""

    def map_tiles(length: int) -> T:
        offsets = jnp.arange(length, dtype=jnp.int32)
        return Tiles(count, length).map(lambda start: compute(start + offsets), axis=-1)

    return dispatch_by_platform(
        lambda tuning: choose_tile_length(count, tuning.summary_tile_bytes // size), map_tiles
    )


def replace_pending[T](pending: Array, compute: Callable[[Array], T], results: T, size: int) -> T:
    """Replace the `pending` elements of `results`, of `size` bytes each, by `compute(indices)`."""

    def update(elements: Array, results: T) -> T:
        return tree.map(lambda a, b: a.at[..., elements].set(b), results, compute(elements))

    return dispatch_by_platform(
        lambda tuning: min(max(tuning.recompute_bytes // size, 1), len(pending)),
        lambda group: batches.update_in_groups(pending, group, update, results),
    )


def mark_invalid(solved: Solved, invalid: Array) -> Solved:
    solution = solved[0].invalidate_where(invalid)
    return solution._replace(rank=jnp.where(invalid, 0, solution.rank)), solved[1]  # type: ignore[arg-type]


class SubsetProblem:
    """A problem whose rows are fitted in `count` subsets. Invalid rows get zero weight."""

    def __init__(self, original: Problem, penalty: Penalty, count: int, invert: bool) -> None:
        self.penalty = penalty
        self.invalid = original.find_invalid_rows()
        weights = (
            ~self.invalid
            if original.weights is None
            else jnp.where(self.invalid, 0, original.weights)
        )
        self.problem = dataclasses.replace(original, weights=weights)
        self.units = compute_typical_scales(self.problem)
        self.options = SolveOptions.from_dtype(original.dtype, invert=invert)
        self.size = max(original.size * 8, count * count_summary_bytes(original))
        # Squares of float32 numbers are always within float64's range, so they need no scaling.
        units = self.units if is_double(original.dtype) else None
        self._fixed = lax.stop_gradient((self.problem, self.invalid, units, penalty))

    @double_precision()
    def run_in_float64[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(problem, invalid_rows, solver, *args)` in float64, without derivatives."""

        def solve_batch_element(args: tuple) -> T:
            problem, invalid, units, penalty, *extra_args = args
            task = SummarySolver(units, penalty, problem.intercept, self.options)
            return function(problem, invalid, task, *extra_args)

        batchable: Callable = batches.tile_batches(
            solve_batch_element,
            size=self.size,
            shared=lambda _: False,
            devices=self.problem.devices,
        )
        return batchable((*self._fixed, *args))

    def attach_derivatives(self, primal: Solved, summaries: CentredSummary) -> Solution:
        """Return the `primal` solutions with derivatives in `summaries` (scaled by `units`)."""
        shared = self.penalty, self.units, self.problem.intercept
        return jax.vmap(lambda a, s: attach_summary_derivatives(a, s, *shared), -1, -1)(
            primal, summaries
        )


def fit_subsets(
    solve: Callable[..., Solved],
    differentiate: Callable[..., Solution],
    count: int,
    problem: Problem,
    penalty: Penalty,
    *layout: Array,
) -> Solution:
    """Fit `count` subsets of the rows of `problem`, which the `layout` arrays describe.

    `SubsetProblem.run_in_float64(solve, *layout)` computes the values. For differentiation,
    `differentiate(subset_problem, *layout)` computes them with their derivatives.
    """

    def solve_primal(problem: Problem, penalty: Penalty, *layout: Array) -> Solution:
        return SubsetProblem(problem, penalty, count, False).run_in_float64(solve, *layout)[0]

    def solve_with_derivatives(problem: Problem, penalty: Penalty, *layout: Array) -> Solution:
        return differentiate(SubsetProblem(problem, penalty, count, True), *layout)

    def solve_target(y: Array, penalty: Penalty) -> Solution:
        target_problem = dataclasses.replace(problem, y=y[:, None])
        return fit(target_problem, penalty.squeeze_target_axis(), *layout)

    fit = define_derivative(solve_primal, solve_with_derivatives)
    penalty = penalty.cast(problem.dtype)
    if penalty.is_nonsmooth or not penalty.has_ridge_per_target:
        return fit(problem, penalty, *layout)
    return jax.vmap(solve_target, (1, penalty.target_axes))(
        problem.y, penalty
    ).concatenate_targets()


def to_fits(solution: Solution, data: Data, count: int) -> Fit:
    """Convert the first `count` elements of `solution` to a `Fit` with a leading batch axis."""
    elements = tree.map(lambda a: a[..., :count], solution)
    return jax.vmap(lambda element: to_fit(element, data), -1)(elements)
