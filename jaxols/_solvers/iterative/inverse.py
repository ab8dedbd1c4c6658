"""Inverts the Gram operator by conjugate gradients, for the derivative rule."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import double_precision, matmul, to_float64, to_precision
from ..._execution.batches import compute_if_any
from ..._linalg.skinny import multiply_adjoint_skinny
from ..._model.design import Design
from ..._model.dual import DualPenalty
from ..._model.problem import Problem, static_field
from .conjugate import Conjugate
from .loop import DescentState, has_stagnated, run_descent
from .settings import Limits
from .stopping import ErrorEstimate
from .system import GramOperator, StandardisedSystem, compute_column_norms

_RTOL_FRACTION = 0.1  # The fraction of the default `rtol` per solve: a derivative chains several.
# A projection's tolerance is relative to at least this fraction of the norm of its input.
_MIN_NORM_FRACTION = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IterativeInverse:
    """An `Inverse` that builds its float64 operators, and uses the norm that descent minimises."""

    shift: Array
    mean_offset: Array
    scale: Array
    metric: Array
    problem: Problem
    system: StandardisedSystem
    error_estimate: ErrorEstimate
    dual: bool = static_field()

    @staticmethod
    def from_system(
        problem: Problem, system: StandardisedSystem, estimate: ErrorEstimate
    ) -> IterativeInverse:
        shift, mean_offset, scale = system.x
        is_regular = (
            estimate.regular & (problem.penalty > 0 if problem.is_wide else system.varying).all()
        )
        if problem.is_wide:
            # With this scale, the dual has the eigenvalues that `estimate` describes.
            scale = jnp.where((problem.penalty > 0).all(), scale.min(), scale.max())
        metric = jnp.where(is_regular, 0, jnp.ones_like(scale))
        shift, mean_offset, scale, metric = to_precision(
            (shift, mean_offset, scale, metric), problem.dtype
        )
        estimate = estimate._replace(regular=is_regular)
        return IterativeInverse(
            shift, mean_offset, scale, metric, problem, system, estimate, problem.is_wide
        )

    def solve(self, gram: GramOperator, v: Array) -> Array:
        return self._apply(_Operators.solve_min_norm, v)

    def solve_in_null_space(self, gram: GramOperator, v: Array) -> Array:
        return self._apply(_Operators.solve_in_null_space, v)

    @double_precision()
    def _apply(self, function: Callable[[_Operators, Array], Array], v: Array) -> Array:
        limits, dual = Limits.from_options(v.dtype), self.dual

        def apply_function(
            gram: GramOperator,
            estimate: ErrorEstimate,
            v: Array,
            metric: GramOperator | None = None,
        ) -> Array:
            return function(
                _Operators(gram, metric, estimate.inverse_norm, estimate.regular, limits), v
            )

        def solve_batch_element(
            args: tuple[Problem, StandardisedSystem, ErrorEstimate, Array, Array],
        ) -> Array:
            problem, system, estimate, scale, v = args
            if not dual:
                return system.call_with_gram(
                    problem, apply_function, estimate, to_float64(v)
                ).astype(v.dtype)
            gram, metric = _build_dual_operators(problem, to_float64(scale))
            return apply_function(gram, estimate, to_float64(v), metric).astype(v.dtype)

        return self.problem.tile_batches(solve_batch_element)(
            (self.problem, self.system, self.error_estimate, self.scale, v)
        )


class _Operators(NamedTuple):
    gram: GramOperator  # `G`
    metric: GramOperator | None  # The operator of the norm, minus the identity.
    inverse_norm: Array
    regular: Array
    limits: Limits

    def solve(self, rhs: Array, size: Array | float = 0.0) -> Array:
        """Return the minimum-norm `x` with `gram(x) = rhs`, to a tolerance on `max(|x|, size)`."""

        def get_deadline(state: DescentState) -> Array:
            error = compute_column_norms(state.gradient) * jnp.maximum(
                self.inverse_norm, state.time
            )
            is_active = error > _RTOL_FRACTION * self.limits.target_rtol * jnp.maximum(
                compute_column_norms(state.change), size
            )
            return jnp.where(is_active & (self.regular | ~has_stagnated(-rhs, state)), jnp.inf, 0)

        return run_descent(
            self.gram, Conjugate(), -rhs, jnp.int32(self.limits.steps), get_deadline
        )[0].change

    def project_onto_range(self, v: Array) -> Array:
        """Return `v` minus its component in the null space of `gram`."""

        def project_v() -> Array:
            return jnp.where(
                self.regular,
                v,
                self.solve(self.gram(v), _MIN_NORM_FRACTION * compute_column_norms(v)),
            )

        result = jax.eval_shape(project_v)
        return compute_if_any(~self.regular.all(), project_v, jnp.broadcast_to(v, result.shape))

    def solve_min_norm(self, v: Array) -> Array:
        return self.solve(self.project_onto_range(v))

    def solve_in_null_space(self, v: Array) -> Array:
        def project_onto_null_space(v: Array) -> Array:
            return v - self.project_onto_range(v)

        if (metric := self.metric) is None:
            return project_onto_null_space(v)
        # Adding the identity outside the null space makes the operator nonsingular.
        return self._replace(
            gram=lambda r: r + project_onto_null_space(metric(project_onto_null_space(r))),
            inverse_norm=jnp.ones(()),
            regular=jnp.array(True),
        ).solve(project_onto_null_space(v))


def _build_dual_operators(
    problem: Problem, scale: Array
) -> tuple[GramOperator, GramOperator | None]:
    """Return the operators `G` and `H - I`, as `DualPenalty` defines them."""
    rows = Design.from_problem(problem).centre_rows()[0].x
    g, h, rho = DualPenalty.from_ridge(to_float64(problem.ridge), scale.dtype)

    def multiply_dual_gram(factors: Array, u: Array) -> Array:
        return matmul(rows, multiply_adjoint_skinny(rows, u) * factors[..., None])

    return (
        lambda u: multiply_dual_gram(g * scale, u * scale) + rho * scale * scale * u,
        None if h is None else lambda r: multiply_dual_gram(h, r),
    )
