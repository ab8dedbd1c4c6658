"""The solver interface: options, results and protocols."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._arrays import divide, get_epsilon, is_double, to_precision
from .._execution.xla_hints import fuse_outputs
from .problem import Problem
from .status import Status


def get_default_rtol(dtype: DTypeLike) -> float:
    return 1e-12 if is_double(dtype) else 1e-5


class SolveOptions(NamedTuple):
    dtype: DTypeLike  # The dtype of the user's data.
    rtol: float
    invert: bool = False  # Whether derivatives will use the factor, which must then be accurate.

    @staticmethod
    def from_dtype(
        dtype: DTypeLike, rtol: float | None = None, invert: bool = False
    ) -> SolveOptions:
        return SolveOptions(dtype, get_default_rtol(dtype) if rtol is None else rtol, invert)

    def compute_tolerance(self, size: Array, data_size: Any = 0) -> Array:
        """Return the largest error of an `OK` fit whose scaled coefficients have the norm `size`.

        That is `rtol`, but at least the default, plus one rounding of terms of norm `data_size`.
        """
        rtol = max(self.rtol, get_default_rtol(self.dtype))
        return rtol * size + get_epsilon(self.dtype) / 2 * data_size


class Estimates(NamedTuple):
    """The differentiable outputs of a fit. Batch axes, if any, come last."""

    coef: Array  # (p, k)
    intercept: Array  # (k,)
    rss: Array  # (k,)
    r2: Array  # (k,)
    tss: Array  # (k,)

    @staticmethod
    def from_scaled(
        coef: Array, intercept: Array, rss: Array, tss: Array, scale_y: Any = 1
    ) -> Estimates:
        """Unscale the estimates of a fit to `y * scale_y`. A constant `y` gets `r2 == 1`."""
        squares = rss / scale_y / scale_y, 1 - divide(rss, tss), tss / scale_y / scale_y
        return Estimates(coef / scale_y, intercept / scale_y, *squares)


class Solution(NamedTuple):
    """A solver's result, before `to_fit` gives it the shapes of the user's arguments."""

    estimates: Estimates
    rank: Array | None
    status: Array
    steps: Array
    error: Array | None = None
    stable_step: Array | None = None

    def round_to(self, dtype: DTypeLike) -> Solution:
        """Round to the precision of `dtype`. Mark as `INACCURATE` if a coefficient overflows."""
        solution = to_precision(self, dtype)
        coef, intercept = solution.estimates[:2]
        overflowed = ~(jnp.isfinite(coef) & jnp.isfinite(intercept)).all((0, 1)) & (
            self.status == 0
        )
        status = jnp.where(overflowed, Status.INACCURATE.value, self.status)
        return fuse_outputs(solution._replace(status=status))

    def flag_underflow(self, effects: Array, tss: Array, dtype: DTypeLike) -> Solution:
        """Mark as `INACCURATE` if a non-negligible coefficient underflows in `dtype`.

        `effects` (p, k) bounds the norm of each term of `X @ coef`, in the units of `tss` (k,).
        """
        underflows = jnp.abs(self.estimates.coef) < jnp.finfo(dtype).tiny
        max_effect = jnp.where(underflows, effects, 0).max(0, initial=0)
        is_significant = (max_effect > get_default_rtol(dtype) * jnp.sqrt(tss)) & (tss > 0)
        return self.flag_inaccurate(is_significant.any())

    def flag_inaccurate(self, is_inaccurate: Array) -> Solution:
        return self._replace(status=jnp.maximum(self.status, to_status(~is_inaccurate)))

    def clear_r2_where(self, is_empty: Any) -> Solution:
        """Set `r2` to NaN where `is_empty`: it is undefined without rows."""
        r2 = jnp.where(is_empty, jnp.nan, self.estimates.r2)
        return self._replace(estimates=self.estimates._replace(r2=r2))

    def invalidate_where(self, invalid: Array) -> Solution:
        estimates = Estimates._make(jnp.where(invalid, jnp.nan, a) for a in self.estimates)
        status = jnp.where(invalid, Status.INVALID_INPUT.value, self.status)
        return self._replace(estimates=estimates, status=status)

    def concatenate_targets(self) -> Solution:
        """Concatenate solutions for groups of targets, stacked on axis 0. Keep the worst status."""
        coef, *others = self.estimates
        coef = jnp.moveaxis(coef, 0, 1).reshape(coef.shape[1], -1, *coef.shape[3:])
        estimates = Estimates(coef, *(a.reshape(-1, *a.shape[2:]) for a in others))
        status, steps, error = jax.tree.map(
            lambda a: a.max(0), (self.status, self.steps, self.error)
        )
        rank, stable_step = jax.tree.map(lambda a: a.min(0), (self.rank, self.stable_step))
        combined = Solution(estimates, rank, status, steps, error, stable_step)
        return combined.invalidate_where(status == Status.INVALID_INPUT.value)


def to_status(ok: Array, failure: Status = Status.INACCURATE) -> Array:
    return jnp.where(ok, jnp.int32(Status.OK), jnp.int32(failure))


class Inverse(Protocol):
    """The inverse of a Gram operator `G`, which a solver provides for the derivative rule.

    With `A` the centred design times `scale`, `G` is `A^H A`, or `A A^H` if `dual`.
    """

    shift: Array
    mean_offset: Array  # The column means minus `shift`. Unused if `dual`.
    scale: Array
    metric: Array  # Each scaled coefficient's weight in the squared norm; zeros if `G` is regular.
    dual: bool

    def solve(self, gram: Callable[[Array], Array], v: Array) -> Array:
        """Return the minimum-norm solution of `G x = v`."""

    def solve_in_null_space(self, gram: Callable[[Array], Array], v: Array) -> Array:
        """Apply to `v` the inverse of the norm's operator, restricted to the null space of `G`."""


class Solver(Protocol):
    def solve(self, problem: Problem, invert: bool) -> tuple[Solution, Any]:
        """Return the solution and, if `invert`, an `Inverse`."""
