"""The data set that a solver receives, and weighted sums over its rows."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import abs2, divide, get_real_dtype, mask_rows, to_float64
from .._execution import batches
from .._execution.rows import reduce_rows
from .._ops.blocks import select_shifts
from .._ops.records import Rows
from . import penalty


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Return a dataclass field that is part of the pytree structure, not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One data set, with `X` (n, p) and `y` (n, k) of the same dtype and no empty axis.

    Only the direct solvers accept a half-precision `X`, which they cast one block at a time.
    """

    X: Array
    y: Array
    weights: Array | None = None  # (n,)
    ridge: Array | None = None  # () or (p,)
    intercept: bool = static_field(True)
    devices: int = static_field(1)

    @property
    def dtype(self) -> Any:
        return self.y.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `X`."""
        return self.X.shape

    @property
    def size(self) -> int:
        """The number of entries of `X`."""
        return self.X.size

    @property
    def row_count(self) -> int:
        return len(self.X)

    @property
    def column_count(self) -> int:
        return self.X.shape[1]

    @property
    def target_count(self) -> int:
        return self.y.shape[1]

    @property
    def shares_rows(self) -> bool:
        """For a `Problem` of `vmap` flags: whether the whole batch has one Gram matrix."""
        return not (self.X or self.weights)

    @property
    def rows(self) -> Rows:
        return Rows(self.X, self.y, self.weights)

    def cast(self) -> Problem:
        """Return the problem with `X` cast to the dtype of `y`."""
        return dataclasses.replace(self, X=self.X.astype(self.dtype))

    @property
    def is_wide(self) -> bool:
        n, p = self.X.shape
        return n - self.intercept < p

    @property
    def row_mask(self) -> Array:
        """The mask (n,) of rows with nonzero weight."""
        return jnp.ones(len(self.X), bool) if self.weights is None else self.weights != 0

    @property
    def is_empty(self) -> Any:
        """Whether every row has a weight of zero."""
        # Comparing first would store a mask as large as the whole batch of weights.
        return self.weights is not None and self.weights.max(initial=0) == 0

    @property
    def weight(self) -> Array:
        """The total weight of all rows."""
        return jnp.asarray(len(self.X)) if self.weights is None else self.weights.sum()

    @property
    def ridges(self) -> Array | None:
        """The ridge of each column (p,), or `None`."""
        return None if self.ridge is None else jnp.broadcast_to(self.ridge, self.X.shape[1:])

    @property
    def penalty(self) -> Array:
        """The ridge of each column (p,), or zeros if `ridge` is `None`."""
        ridges = self.ridges
        return jnp.zeros(self.X.shape[1], get_real_dtype(self.dtype)) if ridges is None else ridges

    @property
    def checked_ridge(self) -> Array | None:
        """`ridge` in float64, with NaN in place of invalid entries."""
        if self.ridge is None:
            return None
        return to_float64(penalty.replace_invalid_with_nan(self.ridge))

    @property
    def ridge_is_valid(self) -> Array:
        return penalty.is_valid_penalty(self.ridge)

    @property
    def may_underflow(self) -> Array:
        """Whether a weighted sum of squared differences of float64 entries could round to zero."""
        limits = zip(self.rows, (1e-100, 1e-100, 1e-60), strict=True)
        flags = (((a != 0) & (jnp.abs(a) < limit)).any() for a, limit in limits if a is not None)
        return functools.reduce(operator.or_, flags)

    def scale_by(self, units: Any) -> Problem:
        """Multiply the columns of `X` and `y` by the `ColumnScales` in `units`, if any."""
        if units is None:
            return self
        return dataclasses.replace(self, X=self.X * units.x, y=self.y * units.y)

    def take_rows(self, indices: Array, is_present: Array | None) -> Problem:
        """Return the rows at `indices`, clipped to range. They have weight only if `is_present`."""
        X, y, weights = jax.tree.map(
            lambda a: a.at[indices].get(mode="clip", wrap_negative_indices=False), self.rows
        )
        if is_present is not None:
            weights = is_present if weights is None else jnp.where(is_present, weights, False)
        return Problem(X, y, weights)

    def drop_rows(self) -> Problem:
        """Return the problem with no rows, for a kernel that is given their sums."""
        return Problem(self.X[:0], self.y[:0], intercept=self.intercept)

    def take_columns(self, indices: Array) -> Problem:
        return dataclasses.replace(self, X=self.X[:, indices], ridge=None)

    def clear_ignored_rows(self) -> Problem:
        """Replace each row of weight zero, which may hold NaN, by zeros."""
        X, y = (mask_rows(self.weights, a) for a in (self.X, self.y))
        return dataclasses.replace(self, X=X, y=y)

    def pad_to_tall(self) -> Problem:
        """Pad with zero-weight rows, so that a solver factorises the columns and not the rows."""
        if not self.is_wide:
            return self
        n, p = self.shape
        weights = jnp.ones(n, self.dtype) if self.weights is None else self.weights
        X, y = (jnp.pad(a, ((0, p + 1 - n), (0, 0))) for a in (self.X, self.y))
        return dataclasses.replace(self, X=X, y=y, weights=jnp.pad(weights, (0, p + 1 - n)))

    def append_ones_column(self) -> Problem:
        """Turn the intercept, if any, into the coefficient of a last column of ones."""
        if not self.intercept:
            return self
        X = jnp.pad(self.X, ((0, 0), (0, 1)), constant_values=1)
        ridge = None if self.ridge is None else jnp.pad(self.penalty, (0, 1))
        return dataclasses.replace(self, X=X, ridge=ridge, intercept=False)

    def shift_columns(self, *shifts: Array) -> Array:
        """Return `X` minus each of `shifts` (p,) in turn, and zeros in rows of weight zero."""
        return mask_rows(self.weights, functools.reduce(operator.sub, shifts, self.X))

    def find_invalid_rows(self) -> Array:
        """Return the mask (n,) of rows with a nonzero weight and an invalid value or weight."""
        is_nonfinite = ~(jnp.isfinite(self.X).all(1) & jnp.isfinite(self.y).all(1))
        if self.weights is None:
            return is_nonfinite
        return self.row_mask & (is_nonfinite | ~((self.weights > 0) & (self.weights < jnp.inf)))

    def reduce[T](self, summarise: Callable[[Array, Array, Any], T], **options: Any) -> T:
        """Merge `summarise(X, y, weights)` over blocks of rows."""
        return reduce_rows(summarise, (self.X, self.y), self.weights, self.devices, **options)

    def tile_batches(self, function: Callable) -> Callable:
        """Apply `tile_batches` to a `function` of a tuple whose first item is this problem."""
        return batches.tile_batches(
            function,
            size=(self.X.size + self.y.size) * 8,
            shared=lambda batched: batched[0].shares_rows,
            devices=self.devices,
        )

    def select_shifts(self, dtype: Any = None) -> tuple[Array, Array]:
        """Return the shifts of `X` (p,) and `y` (k,) in `dtype`, by default the problem's."""
        return select_shifts(self.rows, self.intercept, self.devices, dtype or self.dtype)


def compute_weighted_sum(weights: Array | None, rows: Array) -> Array:
    return (
        rows.sum(0)
        if weights is None
        else (mask_rows(weights, rows) * mask_rows(weights, weights[:, None])).sum(0)
    )


def compute_weighted_mean(weights: Array | None, rows: Array) -> Array:
    if weights is None:
        return rows.mean(0)
    return divide(compute_weighted_sum(weights, rows), mask_rows(weights, weights[:, None]).sum())


def sum_weighted_squares(a: Array, weights: Array | None) -> Array:
    """Return the weighted sum of squares of each column of `a`."""
    return compute_weighted_sum(weights, abs2(mask_rows(weights, a)))
