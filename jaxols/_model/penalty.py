"""Penalties and bounds: validity, scaling, and the ridge term of a Gram matrix."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import get_real_dtype, to_float64
from .._linalg.small import identity_like

_MAX_SCALED_RIDGE = 1e300  # Shrinks any coefficient to zero, yet sums of it do not overflow.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalty:
    """The penalties and bounds of a fit. No code is compiled for a field that is `None`.

    Each array has shape (), (p,) for one value per column, or (1, k) or (p, k) if targets differ.
    """

    ridge: Any = None
    lasso: Any = None
    lower: Any = None
    upper: Any = None
    standardize: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_nonsmooth(self) -> bool:
        """Whether a lasso or a bound makes the objective non-differentiable."""
        return any(a is not None for a in (self.lasso, self.lower, self.upper))

    @property
    def has_ridge_per_target(self) -> bool:
        return self.ridge is not None and self.ridge.ndim == 2

    @property
    def is_ridge_only(self) -> bool:
        """Whether the penalty is at most a ridge that a `Problem` can hold."""
        return not (self.is_nonsmooth or self.has_ridge_per_target or self.standardize)

    @property
    def is_valid(self) -> Array:
        if not self.is_nonsmooth:
            return is_valid_penalty(self.ridge)
        _, lasso, lower, upper = self.to_matrices()
        is_feasible = (lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf)
        return is_valid_penalty(self.ridge) & (lasso >= 0).all() & is_feasible.all()

    @property
    def target_axes(self) -> Penalty:
        """The `in_axes` for `vmap` over targets. `squeeze_target_axis` then restores the shapes."""
        return jax.tree.map(lambda a: 1 if a.ndim == 2 else None, self)

    def squeeze_target_axis(self) -> Penalty:
        return jax.tree.map(lambda a: a.reshape(()) if a.size == 1 else a, self)

    def cast(self, dtype: Any) -> Penalty:
        """Return the penalty in the precision of `dtype`, and with no infinite lasso."""
        cast = jax.tree.map(lambda a: jnp.asarray(a).astype(get_real_dtype(dtype)), self)
        return cast.pin_infinite_lasso()

    def to_matrices(self) -> list[Array]:
        """Return `[ridge, lasso, lower, upper]` as matrices that broadcast against `coef`."""
        dtype = jax.tree.leaves(self)[0].dtype
        fields = ((self.ridge, 0), (self.lasso, 0), (self.lower, -jnp.inf), (self.upper, jnp.inf))
        return [
            to_matrix(jnp.full((), default, dtype) if a is None else a) for a, default in fields
        ]

    def pin_infinite_lasso(self) -> Penalty:
        """Replace each infinite lasso by equal bounds, at the feasible value nearest to zero."""
        if self.lasso is None:
            return self
        _, lasso, lower, upper = self.to_matrices()
        is_pinned, nearest = (lasso == jnp.inf) & (lower <= upper), jnp.clip(0, lower, upper)
        lower, upper = (jnp.where(is_pinned, nearest, bound) for bound in (lower, upper))
        finite_lasso = jnp.where(self.lasso == jnp.inf, 0, self.lasso)
        if lower.shape[1] == 1:
            lower, upper = (
                bound[:, 0] if len(bound) > 1 else bound[0, 0] for bound in (lower, upper)
            )
        return dataclasses.replace(self, lasso=finite_lasso, lower=lower, upper=upper)

    def to_user_units(self, deviations: Array) -> Penalty:
        """Convert a penalty on standardised columns, given their standard `deviations` (p,)."""

        def scale_rows(a: Any) -> Any:
            return a if a is None else a * (deviations[:, None] if a.ndim == 2 else deviations)

        return Penalty(
            scale_rows(scale_rows(self.ridge)), scale_rows(self.lasso), self.lower, self.upper
        )

    def scale_by(self, ridge: Any, lasso: Any) -> Penalty:
        """Return the penalty with its ridge and lasso multiplied by `ridge` and `lasso`."""
        ridge = None if self.ridge is None else self.ridge * ridge
        lasso = None if self.lasso is None else self.lasso * lasso
        return dataclasses.replace(self, ridge=ridge, lasso=lasso)


def to_matrix(a: Array) -> Array:
    return a if a.ndim == 2 else a.reshape(-1, 1)


def is_valid_penalty(ridge: Array | None) -> Array:
    return jnp.array(True) if ridge is None else ~jnp.isnan(replace_invalid_with_nan(ridge)).any()


def replace_invalid_with_nan(ridge: Array) -> Array:
    return jnp.where((ridge >= 0) & (ridge < jnp.inf), ridge, jnp.nan)


def scale_ridge(ridge: Array | None, units: Array | None) -> Array | None:
    """Return the float64 ridge that has the same effect on columns multiplied by `units`."""
    if ridge is None or units is None:
        return to_float64(ridge)
    return jnp.minimum(to_float64(ridge) * units * units, _MAX_SCALED_RIDGE)


def add_ridge(gram: Array, ridge: Array | None) -> Array:
    """Return `gram + diag(ridge)`. Batch axes, if any, come last."""
    return gram if ridge is None else gram + identity_like(gram) * ridge[None]
