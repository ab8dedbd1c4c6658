"""The solver for a lasso and bounds. `pivoting.py` or a kernel searches, and JAX verifies."""

from typing import Any

import jax
from jax import Array, lax

from ..._arrays import double_precision
from ..._autodiff import attach_derivatives, define_derivative
from ..._model.penalty import Penalty
from ..._model.problem import Problem
from ..._model.solution import Solution, SolveOptions
from . import fused, wide
from .targets import SolutionAndInverse


def solve_active_set(
    problem: Problem, penalty: Penalty, rtol: float | None = None, path: Array | None = None
) -> Solution:
    """Solve differentiably. A `path` of lasso factors, best descending, adds a leading axis."""

    def compute_primal(invert: bool, *args: Any) -> SolutionAndInverse:
        return _solve_primal(*args, options=SolveOptions.from_dtype(problem.dtype, rtol, invert))  # type: ignore[misc]

    def solve_jvp(problem: Problem, penalty: Penalty, path: Array | None) -> Solution:
        primal = compute_primal(True, *lax.stop_gradient((problem, penalty, path)))
        if path is None:
            return attach_derivatives(problem.cast(), *primal, penalty)
        return jax.vmap(
            lambda primal, factor: attach_derivatives(
                problem.cast(), *primal, penalty.scale_by(1, factor)
            )  # type: ignore[call-arg]
        )(primal, path)

    return define_derivative(lambda *args: compute_primal(False, *args)[0], solve_jvp)(
        problem, penalty, path
    )


@double_precision()
def _solve_primal(
    problem: Problem, penalty: Penalty, path: Array | None, options: SolveOptions
) -> SolutionAndInverse:
    def solve_batch_element(args: tuple[Problem, Penalty, Array | None]) -> SolutionAndInverse:
        problem, penalty, path = args
        if problem.is_wide:
            return wide.solve_wide_active_set(problem, penalty, options, path)
        return fused.solve_tall(problem, penalty, path, options=options)

    return problem.tile_batches(solve_batch_element)((problem, penalty, path))
