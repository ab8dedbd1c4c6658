"""The closed-form fit of a problem with at least as many rows as unknowns."""

import jax

from ..._arrays import is_double
from ..._execution import control
from ..._execution.batches import any_in_batch
from ..._execution.tuning import dispatch_by_platform
from ..._model.design import summarise_rows
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from . import float32_factor
from .data_access import access_rows
from .equations import Equations
from .factor import FactorMethod
from .refinement import refine_solution
from .solve import Outcome, build_outcome, solve_equations


def solve_tall_problem(
    problem: Problem,
    options: SolveOptions,
    method: FactorMethod = FactorMethod.GRAM,
    tries_float32: bool = False,
) -> Outcome:
    """Summarise the rows of `problem` in float64, and solve their normal equations.

    If `tries_float32`, a GPU first tries a factor from float32 sums, for many float32 columns.
    """

    @jax.jit(inline=True)  # Traced once for all platforms.
    def solve_in_float64() -> Outcome:
        equations = Equations.from_summary(
            summarise_rows(problem), problem.ridge, problem.intercept, options
        )
        return solve_equations(equations, access_rows(problem, equations), options, method)

    def solve_in_float32_first() -> Outcome:
        equations, factor = float32_factor.factor_in_float32(problem, options)
        is_usable = factor.bounds.finite & factor.bounds.is_resolved(options)

        def correct_from_rows() -> Outcome:
            access = access_rows(problem, equations)
            state = refine_solution(equations, factor, options, access.residuals)
            return build_outcome(equations, access, options, factor, state)

        return control.cond(any_in_batch(~is_usable), solve_in_float64, correct_from_rows)

    tries_float32 &= method is FactorMethod.GRAM and not is_double(options.dtype)
    return dispatch_by_platform(
        lambda tuning: (
            tries_float32 and float32_factor.supports_float32_factor(problem, options, tuning)
        ),
        lambda is_chosen: solve_in_float32_first() if is_chosen else solve_in_float64(),
    )
