"""The closed-form driver: factor the normal equations, solve, bound the error, and correct it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, is_double
from ..._execution import control
from ..._execution.batches import any_in_batch, compute_if_any
from ..._execution.fallbacks import skips_fallbacks
from ..._execution.tuning import dispatch_by_platform
from ..._linalg.extended import round_to_float64
from ..._linalg.orthogonal import make_gram_function, truncate_singular_values
from ..._model.solution import Solution, SolveOptions, to_status
from .data_access import DataAccess
from .equations import Equations
from .factor import (
    Factor,
    FactorMethod,
    factor_by_elimination,
    factor_by_whitening,
    factor_if_regular,
)
from .refinement import (
    RefinementState,
    ResidualSource,
    apply_correction,
    bound_row_rounding,
    count_corrections,
    is_accurate,
    refine_solution,
)
from .result import FactoredInverse, build_inverse_from_factor, round_result, to_solution


class Outcome(NamedTuple):
    """The result of `solve_equations`. XLA drops the fields that a caller does not use."""

    solution: Solution  # In the precision of the data.
    inverse: Any  # In the precision of the data, or None unless `options.invert`.
    equations: Equations
    factor: Factor
    final_state: RefinementState
    is_ok: Array

    def build_solution(self, options: SolveOptions) -> Solution:
        """Return the solution in float64."""
        state = self.final_state._replace(steps=count_corrections(options, self.final_state))
        status = to_status(self.is_ok)
        return to_solution(self.equations, self.factor.bounds, state, status, options)

    def build_inverse(self) -> FactoredInverse:
        """Return the inverse in float64."""
        return build_inverse_from_factor(self.equations, self.factor)


def solve_equations(
    equations: Equations,
    access: DataAccess,
    options: SolveOptions,
    method: FactorMethod = FactorMethod.GRAM,
) -> Outcome:
    """Solve `equations` to the tolerance of `options`, with the rows or the summary in `access`."""

    @jax.jit(inline=True)  # Traced once for all platforms.
    def solve_fully() -> Outcome:
        factor = compute_factor(equations, access, options, method)
        state = refine_solution(
            equations, factor, options, access.residuals, access.prefers_extended
        )
        if skips_fallbacks() and method is FactorMethod.GRAM and is_double(options.dtype):
            has_failed = ~factor.bounds.is_resolved(options)  # The columns were not whitened.
        else:
            is_spurious = partial(access.is_dependence_spurious, factor.probe, factor.null)
            has_failed = compute_if_any(factor.bounds.deficient, is_spurious, np.False_)
        return build_outcome(equations, access, options, factor, state, has_failed)

    def solve_without_branches_first() -> Outcome:
        factor, start = factor_if_regular(equations), RefinementState.from_zero(equations, options)
        residual = equations.compute_residual(start.z)
        state = apply_correction(
            equations, factor, options, start, residual, ResidualSource.SUMS.value
        )
        # XLA fuses a select with its operands here, but would launch a kernel for `|`.
        is_pending = jnp.where(factor.bounds.deficient, True, state.unfinished.any())
        if skips_fallbacks():
            return build_outcome(equations, access, options, factor, state, is_pending)
        outcome = build_outcome(equations, access, options, factor, state)
        return control.cond(any_in_batch(is_pending), solve_fully, lambda: outcome)

    # For float64 input the a priori bound rarely meets `rtol`, so skip the Gram-only path.
    may_skip_branches = method is FactorMethod.GRAM and not is_double(options.dtype)
    return dispatch_by_platform(
        lambda tuning: may_skip_branches and tuning.branch_syncs_host,
        lambda skips_branches: solve_without_branches_first() if skips_branches else solve_fully(),
    )


def compute_factor(
    equations: Equations, access: DataAccess, options: SolveOptions, method: FactorMethod
) -> Factor:
    """Factor the Gram matrix, and for float64 data whiten the columns until it resolves them."""
    if method is not FactorMethod.GRAM:
        assert access.compute_r_factor is not None
        root = access.compute_r_factor()
        root = (
            truncate_singular_values(root, equations.columns.noise)
            if method is FactorMethod.SVD
            else root
        )
        rounding = len(root) * UNIT_ROUNDOFF
        return factor_by_whitening(
            equations, options, make_gram_function(root), rounding, reuse=False
        )
    if access.compute_gram is None or not is_double(options.dtype) or skips_fallbacks():
        return factor_by_elimination(equations)
    return factor_by_whitening(
        equations, options, access.compute_gram, access.gram_rounding, reuse=True
    )


def build_outcome(
    equations: Equations,
    access: DataAccess,
    options: SolveOptions,
    factor: Factor,
    state: RefinementState,
    has_failed: Any = np.False_,
) -> Outcome:
    """Compute the status of the final `state`, and round. It is not `OK` if `has_failed`."""
    checked, bounds, is_ok = state, factor.bounds, ~has_failed
    if access.summary_roundoff is not None and is_double(options.dtype):
        is_ok &= equations.is_in_range
        if access.compute_gram is None:  # Float64 sums of float64 data rely on the a priori bound.
            is_ok &= ~state.unfinished.any() & bounds.is_resolved(options)
        else:  # No correction detects the summary's rounding error, which the factor amplifies.
            terms = (equations.columns.norm[:, None] * jnp.abs(round_to_float64(state.z))).sum(0)
            terms += equations.targets.norm
            error = bound_row_rounding(access.summary_roundoff, bounds, terms, state.rss)
            checked = state._replace(error=state.error + bounds.growth * error)
    is_ok &= is_accurate(bounds, options, checked, equations.column_count, equations.targets.tss)
    outcome = Outcome(None, None, equations, factor, state, is_ok)  # type: ignore[arg-type]
    inverse = outcome.build_inverse() if options.invert else None
    solution, inverse = round_result(outcome.build_solution(options), inverse, options)
    return outcome._replace(solution=solution, inverse=inverse)
