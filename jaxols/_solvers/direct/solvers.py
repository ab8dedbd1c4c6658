"""The public closed-form solvers. They differ only in their `FactorMethod`."""

import dataclasses
from typing import Any

import jax

from ..._model.options import check_rtol
from ..._model.problem import Problem
from ..._model.solution import Solution, SolveOptions
from ..._stored import stored_as
from . import tall, wide
from .factor import FactorMethod
from .fused import solve_tall
from .fused_wide import solve_wide


def _solve_directly(
    problem: Problem, options: SolveOptions, method: FactorMethod
) -> tuple[Solution, Any]:
    if method is FactorMethod.GRAM:
        return (solve_wide if problem.is_wide else solve_tall)(problem, options=options)

    def solve(args: tuple[Problem]) -> tuple[Solution, Any]:
        if problem.is_wide:
            return wide.solve_wide_problem(args[0], options, method)
        return tall.solve_tall_problem(args[0], options, method)[:2]

    return problem.tile_batches(solve)((problem,))


@stored_as("jaxols")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NormalEquations:
    """Solve `(X^H W X + ridge) coef = X^H W y` in float64, and refine until it is accurate.

    Args:
        rtol: The relative error to reach, with the columns scaled. `None` means 1e-5 in float32
            and 1e-12 in float64. A larger value saves passes over the rows. Zero refines until the
            solution stops changing.

    Example:
        >>> import jaxols
        >>> solver = jaxols.NormalEquations(rtol=0)
        >>> print(jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solver=solver).coef)
        [0.8]
    """

    rtol: float | None = None

    def __post_init__(self) -> None:
        check_rtol(self.rtol)

    def solve(self, problem: Problem, invert: bool) -> tuple[Solution, Any]:
        return _solve_directly(
            problem, SolveOptions.from_dtype(problem.dtype, self.rtol, invert), FactorMethod.GRAM
        )


@stored_as("jaxols")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class QR:
    """Householder QR, built block by block in float64, and then refinement.

    Example:
        >>> import jaxols
        >>> print(jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solver=jaxols.QR()).coef)
        [0.8]
    """

    def solve(self, problem: Problem, invert: bool) -> tuple[Solution, Any]:
        return _solve_directly(
            problem, SolveOptions.from_dtype(problem.dtype, None, invert), FactorMethod.QR
        )


@stored_as("jaxols")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SVD:
    """Blocked Householder QR, with the rank decided by the singular values of the R factor.

    Example:
        >>> import jaxols
        >>> print(jaxols.fit([[1, 2], [2, 4], [3, 6]], [1, 3, 2], solver=jaxols.SVD()).rank)
        1
    """

    def solve(self, problem: Problem, invert: bool) -> tuple[Solution, Any]:
        return _solve_directly(
            problem, SolveOptions.from_dtype(problem.dtype, None, invert), FactorMethod.SVD
        )
