"""Summaries of rows in twice the precision of the data."""

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import is_double
from .._linalg.extended import DoubleDouble
from .._model.design import Design
from .._model.problem import Problem
from .._model.summary import CentredSummary, ColumnScales, centre_sums
from .._model.typical import compute_typical_scales


def summarise_short_chunk(problem: Problem) -> CentredSummary:
    """Summarise a few rows in float64, in two passes: centring them first avoids cancellation."""
    return Design.from_means(problem).summarise_centred()


def summarise_differentiably(problem: Problem) -> CentredSummary:
    """Summarise the rows in the data's dtype, with differentiable operations."""
    return Design.from_problem_differentiably(problem).summarise_centred()


def summarise_in_double_double(problem: Problem) -> CentredSummary:
    design = Design.from_problem(problem)
    shift_x, shift_y = tree.map(DoubleDouble.from_array, (design.shift_x, design.shift_y))
    return centre_sums(design.sum_rows_precisely(), shift_x, shift_y, intercept=True)


def summarise_precisely(problem: Problem) -> tuple[CentredSummary, ColumnScales, Array]:
    """Return `(summary, scales, is_valid)`, with the summary in twice the precision of the data."""

    def summarise_float32(args: tuple[Problem]) -> tuple[CentredSummary, ColumnScales, Array]:
        s = Design.from_problem(args[0]).summarise_centred()
        ones = ColumnScales(*(jnp.ones(len(shift)) for shift in (s.shift_x, s.shift_y)))
        return s, ones, jnp.isfinite(s.squares_x.sum() + s.yy.sum())

    def summarise_float64(args: tuple[Problem]) -> tuple[CentredSummary, ColumnScales, Array]:
        units = compute_typical_scales(args[0])
        invalid_count = args[0].reduce(
            lambda *block: Problem(*block).find_invalid_rows().sum(dtype=jnp.int32)
        )
        return summarise_in_double_double(args[0].scale_by(units)), units, invalid_count == 0

    return problem.tile_batches(
        summarise_float64 if is_double(problem.dtype) else summarise_float32
    )((problem,))
