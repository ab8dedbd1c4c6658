"""The objective of the iterative solvers: a quadratic in standardised coefficients.

    value(x) = |A x - b|^2 + sum(penalty |x|^2),   gradient(x) = G x - A^H b,

where `A` and `b` are the centred, weighted and scaled `X` and `y`, `G = A^H A + diag(penalty)`,
and the gradient is that of half the value. It is float64 for every input dtype, because products
with `G` lose twice the digits that those with `A` do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._arrays import (
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    is_double,
    matmul,
    to_precision,
)
from ..._linalg.small import multiply_trailing_batch, sum_first_axis, vectorize_trailing_batch
from ..._model.design import Design
from ..._model.problem import Problem
from ..._model.solution import Estimates
from ..._ops.blocks import Block

GramOperator = Callable[[Array], Array]


def dot_columns(a: Array, b: Array) -> Array:
    return sum_first_axis((a.conj() * b).real)


def compute_column_norms(a: Array) -> Array:
    return jnp.sqrt(sum_first_axis(abs2(a)))


class Scaling(NamedTuple):
    """A standardised column is `(column - shift - mean_offset) * scale`. Each is (p,) or (k,)."""

    shift: Array
    mean_offset: Array
    scale: Array


class StandardisedSystem(NamedTuple):
    """The quadratic in `x`. Methods without a `problem` parameter allow trailing batch axes."""

    x: Scaling
    y: Scaling
    weight: Array  # (): the total weight of the rows.
    varying: Array  # (p,): whether a column varies by more than its rounding noise.
    noise: Array  # (p,): the squared rounding noise of each column.
    penalty: Array  # (p,)
    gram: Array | None  # (p, p): `G`, if it is stored.
    rhs: Array  # (p, k): `A^H b`.
    tss: Array  # (k,): `|b|^2`.
    is_wide: Array  # (): whether too few rows have nonzero weight to determine the coefficients.
    valid: Array  # ()

    @property
    def to_coef(self) -> Array:
        """(p, 1): the factor from a standardised coefficient to that of a column of `X`."""
        return (self.x.scale * self.varying)[:, None]

    @property
    def units(self) -> Array:
        """`to_coef` divided by its largest entry."""
        return divide(self.to_coef, self.to_coef.max(0))

    def centre_block(self, problem: Problem, X: Array, y: Array, weights: Array | None) -> Block:
        """Centre and weight a block of rows, which gives rows of `A` and `b` before scaling."""
        design = Design(problem, self.x.mean_offset, self.y.mean_offset)
        return design.transform_rows(X - self.x.shift, y - self.y.shift, weights)

    def call_with_gram[T](
        self, problem: Problem, function: Callable[..., T], *args: Any, uses_float32: bool = False
    ) -> T:
        """Return `function(gram, *args)`, where `gram` multiplies by `G`.

        Batch axes may come last. `uses_float32` allows products with the rows in single precision.
        """
        if self.gram is None:
            return function(partial(self._multiply_from_rows, problem, uses_float32), *args)
        return vectorize_trailing_batch(
            lambda G, args: function(partial(multiply_trailing_batch, G), *args)
        )(self.gram, args)

    def _multiply_from_rows(self, problem: Problem, uses_float32: bool, v: Array) -> Array:
        system = to_precision(self, jnp.float32) if uses_float32 else self
        unit = compute_unit_scale(jnp.abs(v).max(0)) if uses_float32 else 1
        coef = (v * unit * self.to_coef).astype(system.x.shift.dtype)

        def multiply_block(*rows: Any) -> Array:
            x = system.centre_block(problem, *rows).x
            return adjoint_matmul(matmul(x, coef), x)

        # XLA's product is slower if it is transposed within the loop.
        products = problem.reduce(
            multiply_block, copies=1 if uses_float32 else 2, square=False
        ).mT.conj()
        return products * self.to_coef / unit + self.penalty[:, None] * v

    def evaluate(
        self, problem: Problem, point: Array, uses_float32: bool = False
    ) -> tuple[Array, Array]:
        """Return the value (m,) and gradient at `point` (p, m). `b` is zero after column `k`."""

        def evaluate_at(
            gram: GramOperator, point: Array, rhs: Array, tss: Array
        ) -> tuple[Array, Array]:
            gradient = gram(point) - rhs
            return tss + dot_columns(point, gradient - rhs), gradient

        rhs, tss = _pad_columns(self.rhs, point), _pad_columns(self.tss, point)
        return self.call_with_gram(problem, evaluate_at, point, rhs, tss, uses_float32=uses_float32)

    def is_gram_sufficient(self, problem: Problem) -> bool:
        """Return whether `G` is stored, with twice the precision of the data."""
        return self.gram is not None and not is_double(problem.dtype)

    def measure(self, problem: Problem, point: Array) -> tuple[Array, Array]:
        """Return the value and gradient like `evaluate`, but to the full precision of the data."""
        if self.is_gram_sufficient(problem):
            return self.evaluate(problem, point)

        def evaluate_block(*rows: Any) -> tuple[Array, Array]:
            x, y, _ = self.centre_block(problem, *rows)
            A = x * self.to_coef.T
            residual = matmul(A, point) - _pad_columns(y * self.y.scale, point)
            return abs2(residual).sum(0), adjoint_matmul(residual, A)

        rss, gradient = problem.reduce(evaluate_block, copies=2, square=False)
        return rss + self.compute_penalty(point), gradient.mT.conj() + self.penalty[:, None] * point

    def compute_penalty(self, point: Array) -> Array:
        return sum_first_axis(self.penalty[:, None] * abs2(point))

    def to_estimates(self, point: Array, value: Array) -> Estimates:
        """Convert `point` (p, k) and its `value` (k,) to `Estimates` in the units of the data."""
        x, y, coef = self.x, self.y, point * self.to_coef
        shift, mean_offset = (
            sum_first_axis(part[:, None] * coef) / y.scale for part in (x.shift, x.mean_offset)
        )
        intercept = (y.shift - shift) + (y.mean_offset - mean_offset)
        rss = jnp.maximum(value - self.compute_penalty(point), 0)
        return Estimates.from_scaled(coef, intercept, rss, self.tss, y.scale)._replace(
            intercept=intercept
        )


def _pad_columns(a: Array, point: Array) -> Array:
    """Pad the last axis of `a` with zeros to the column count of `point`."""
    return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, point.shape[1] - a.shape[-1])])
