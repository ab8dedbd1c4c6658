"""The conjugate gradient solver, for problems with many columns."""

import dataclasses

import jax

from ..._arrays import is_double
from ..._model.problem import Problem, static_field
from ..._stored import stored_as
from .conjugate import Conjugate
from .driver import IterativeResult, IterativeSolver, minimise_with_restarts, to_iterative_solution
from .settings import Limits, check_limits
from .standardise import standardise_problem

# Above this `X.size`, a first run in float32 saves more time than it takes to compile.
_FLOAT32_SIZE = 2**20


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConjugateGradient(IterativeSolver):
    """Conjugate gradients on the standardised columns, for large `p`.

    Each step multiplies by `X` and by its adjoint. No `p` by `p` matrix is ever formed.

    Args:
        rtol: The relative error of the coefficients to reach. `None` means 1e-4 in float32 and
            1e-8 in float64.
        max_steps: `None` means 10,000 in float32 and 100,000 in float64.

    Example:
        >>> import jaxols
        >>> X, y = [[2, 0], [1, 1], [0, 2]], [1, 3, 1]
        >>> fit = jaxols.fit(X, y, intercept=False, solver=jaxols.ConjugateGradient())
        >>> print(f"{fit.coef[0]:.3f} {fit.coef[1]:.3f}")
        0.833 0.833
    """

    rtol: float | None = static_field(None)
    max_steps: int | None = static_field(None)

    def __post_init__(self) -> None:
        check_limits(self.rtol, self.max_steps)

    def _solve(self, problem: Problem, invert: bool) -> IterativeResult:
        limits = Limits.from_options(problem.dtype, self.rtol, self.max_steps)
        system = standardise_problem(problem, stores_gram=False)
        uses_float32 = problem.size > _FLOAT32_SIZE and not (
            problem.is_wide or is_double(problem.dtype)
        )
        outcome = minimise_with_restarts(
            problem, system, Conjugate(), limits, uses_float32=uses_float32
        )
        return to_iterative_solution(problem, system, outcome, limits.accepted_rtol), (
            system,
            outcome.error_estimate,
        )
