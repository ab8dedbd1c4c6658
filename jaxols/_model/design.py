"""The shifted, weighted design matrix `A` of a problem, and the reductions over its rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, tree

from .._arrays import (
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    get_epsilon,
    is_double,
    matmul,
    to_float64,
)
from .._execution import control
from .._execution.batches import any_in_batch
from .._execution.rows import bound_reference_summation_error
from .._linalg.cross import Sums, concatenate_columns, sum_block_products, sum_products_separately
from .._linalg.orthogonal import compute_r_factor
from .._linalg.skinny import multiply_adjoint_skinny
from .._linalg.small import get_diagonal
from .._ops.blocks import Block, build_block, weight_rows
from .._ops.cross_products import compute_cross_products, compute_gram
from .._ops.extended_products import compute_extended_products
from .._ops.records import Residual, Transform
from .._ops.residual_products import compute_residual_products
from .._ops.row_gap import measure_row_gap
from .problem import Problem, compute_weighted_mean, static_field
from .summary import CentredSummary, ColumnScales, Summary, centre_sums

_MIN_SUM_OF_SQUARES = 1e-120


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Design:
    """The columns `X * units.x - shift_x` and `y * units.y - shift_y`, in the shifts' dtype.

    `A` (n, m) is the weighted matrix `[1 x]`, with `m = p + 1`. Reductions process one block of
    rows at a time, or all rows at once if `differentiable`.
    """

    problem: Problem
    shift_x: Array
    shift_y: Array
    units: ColumnScales | None = None
    differentiable: bool = static_field(False)

    @staticmethod
    def from_problem(problem: Problem, units: ColumnScales | None = None) -> Design:
        """Return a float64 design, in which products of float32 values are exact."""
        x, y = problem.select_shifts(jnp.float64)
        return (
            Design(problem, x, y)
            if units is None
            else Design(problem, x * units.x, y * units.y, units)
        )

    @staticmethod
    def from_means(problem: Problem) -> Design:
        """Return a float64 design whose shifts are the means, which take one more pass."""
        pairs = zip((problem.X, problem.y), problem.select_shifts(jnp.float64), strict=True)
        weights = to_float64(problem.weights)
        x, y = (shift + compute_weighted_mean(weights, a - shift) for a, shift in pairs)
        return Design(problem, x, y)

    @staticmethod
    def from_problem_differentiably(problem: Problem) -> Design:
        """Return a design in the dtype of `problem` that uses only differentiable operations."""
        x, y = problem.select_shifts()
        return Design(problem, x, y, differentiable=True)

    @property
    def rounding(self) -> float:
        """The error bound of a sum over the rows, relative to the norms of its two columns."""
        return bound_reference_summation_error(*self.problem.shape)

    @property
    def transform(self) -> Transform:
        shifts = self.shift_x, self.shift_y
        if self.units is None:
            return Transform(*shifts)
        scales = (jnp.broadcast_to(a, b.shape) for a, b in zip(self.units, shifts, strict=True))
        return Transform(*shifts, *scales)

    def transform_rows(self, X: Array, y: Array, weights: Array | None) -> Block:
        return build_block(self.transform, X, y, weights)

    def build_full_block(self) -> Block:
        return self.transform_rows(self.problem.X, self.problem.y, self.problem.weights)

    def centre_rows(self) -> tuple[Block, Array, Array]:
        """Return all rows centred, and the means of `X` (p,) and `y` (k,) minus the shifts."""
        x, y, sqrt_weights = self.build_full_block()
        mean_weights = (
            sqrt_weights * divide(self.problem.intercept, (sqrt_weights * sqrt_weights).sum())
        )[None].astype(x.dtype)
        offset_x, offset_y = matmul(mean_weights, x), matmul(mean_weights, y)
        return (
            Block(
                x - sqrt_weights[:, None] * offset_x,
                y - sqrt_weights[:, None] * offset_y,
                sqrt_weights,
            ),
            offset_x[0],
            offset_y[0],
        )

    def reduce[T](self, summarise: Callable[[Block], T], copies: int = 4, **options: Any) -> T:
        """Merge `summarise(block)` over blocks of rows. See `reduce_rows` for the options."""
        if self.differentiable:
            return summarise(self.build_full_block())
        return self.problem.reduce(
            lambda *a: summarise(self.transform_rows(*a)), copies=copies, **options
        )

    def sum_block(self, block: Block) -> Sums:
        return (sum_products_separately if self.differentiable else sum_block_products)(*block)

    def multiply_self(self, rows: Array) -> Array:
        """Return `rows^H rows`, for a block that was computed from this design's rows."""
        return adjoint_matmul(rows, rows) if self.differentiable else compute_gram(rows)

    def centre(self, sums: Sums) -> CentredSummary:
        return centre_sums(sums, self.shift_x, self.shift_y, self.problem.intercept)

    def sum_rows(self) -> Sums:
        if self.differentiable:
            return self.sum_block(self.build_full_block())
        rows, devices = self.problem.rows, self.problem.devices
        return compute_cross_products(rows, self.transform, intercept=True, devices=devices).sums

    def sum_rows_precisely(self, is_split: bool = False) -> Sums:
        """Return the `Sums` of float64 rows as `DoubleDouble`s. Split sums have fewer digits."""
        rows, devices = self.problem.rows, self.problem.devices
        return compute_extended_products(rows, self.transform, devices=devices, is_split=is_split)

    def sum_columns(self) -> tuple[Sums, Array]:
        """Return `Sums` whose `gram` is only its first row, and the squares (p,) of the columns."""

        def sum_block(block: Block) -> tuple[Sums, Array]:
            x, y, sqrt_weights = block
            left = concatenate_columns(sqrt_weights, y)
            products = jnp.concatenate([adjoint_matmul(left, a) for a in (left[:, :1], x)], 1)
            return Sums(products[:1], products[1:].mT.conj(), abs2(y).sum(0)), abs2(x).sum(0)

        return self.reduce(sum_block, copies=2, square=False)

    def summarise_centred(self) -> CentredSummary:
        return self.centre(self.sum_rows())

    def _build_columns(self, block: Block) -> Array:
        """Return `A` for `block`: the intercept column (zero without an intercept), then `x`."""
        return concatenate_columns(block.sqrt_weights * self.problem.intercept, block.x)

    def compute_gram(self, combinations: Array) -> Array:
        """Return the Gram matrix of `A @ combinations`."""
        return self.reduce(
            lambda block: compute_gram(matmul(self._build_columns(block), combinations))
        )

    def multiply_gram(self, z: Array) -> Array:
        """Return `A^H A z`."""

        def summarise(block: Block) -> Array:
            return multiply_adjoint_skinny(
                self._build_columns(block), matmul(self._build_columns(block), z)
            )

        return self.reduce(summarise, copies=2, square=False)

    def compute_r_factor(self) -> Array:
        """Return `R` (m, m) with `R^H R = A^H A`, from the QR factors of blocks of rows.

        See Demmel, Grigori, Hoemmen and Langou (2012), "Communication-optimal parallel and
        sequential QR and LU factorizations".
        """

        def factor_block(block: Block) -> Array:
            # Multiplying by the identity stops XLA from copying all of X to column-major layout.
            return compute_r_factor(
                matmul(self._build_columns(block), jnp.eye(len(self.shift_x) + 1))
            )

        return self.reduce(
            factor_block, merge=lambda *a: compute_r_factor(jnp.concatenate(a)), copies=8
        )

    def compute_residual(self, column_squares: Array, z: Any) -> Residual:
        """Compute the products of the residual `y - A z` in one pass over the rows.

        `column_squares` (m,) is the diagonal of `A^H A`. The residual is computed in float64, or
        with at least 33 more bits if `z` is a `DoubleDouble`.
        """
        return compute_residual_products(
            self.problem.rows, self.transform, z, column_squares, devices=self.problem.devices
        )

    def measure_row_gap(self, direction: Array, reciprocals: Array) -> Array:
        """Return a positive value if the rows vary along `direction` (m,) beyond their margins.

        Each row's margin is half of its significant digits. A few rows with huge values or weights
        raise the rounding noise of every column, so this tests whether a direction below that noise
        is also absent from the other rows. `reciprocals` (m,) holds the reciprocal column norms.
        """
        problem = self.problem
        margins = get_row_margin(problem.dtype) * (jnp.abs(direction) + reciprocals)
        operands = problem.X, problem.weights, self.transform.scale_x, direction[1:], margins[1:]
        return measure_row_gap(*operands, intercept=problem.intercept, devices=problem.devices)


def get_row_margin(dtype: Any) -> float:
    return get_epsilon(dtype) ** 0.5


def is_in_range(squares: Array) -> Array:
    """Return whether these sums of `squares` keep the solvers' products within float64's range."""
    return (squares > _MIN_SUM_OF_SQUARES) & (squares < 1 / _MIN_SUM_OF_SQUARES)


def summarise_rows(problem: Problem, sum_rows: Callable[[Design], Sums] | None = None) -> Summary:
    """Compute the cross-products of `problem`, rescaling if a square overflows or underflows.

    Only float64 data can need rescaling. `sum_rows` replaces the float64 sums, if it is given.
    """

    def summarise(units: ColumnScales | None) -> Summary:
        error = bound_reference_summation_error(*problem.shape)
        if sum_rows is not None:
            design = Design.from_problem(problem, units)
            return Summary(sum_rows(design), (design.shift_x, design.shift_y), units, error)
        transform = units and Design.from_problem(problem, units).transform
        sums, *shifts = compute_cross_products(
            problem.rows, transform, intercept=problem.intercept, devices=problem.devices
        )
        return Summary(sums, tuple(shifts), units, error)

    unscaled = summarise(None)
    if not is_double(problem.dtype):
        return unscaled
    unscaled = unscaled._replace(
        units=ColumnScales(*(jnp.ones(len(shift)) for shift in unscaled.shifts))
    )
    sums = unscaled.round_sums().sums
    squares = jnp.concatenate([get_diagonal(sums.gram)[1:], sums.squares])
    in_range = is_in_range(squares).all()
    # The whole batch takes one branch, so an unbatched `X` stays unbatched.
    summary = control.cond(
        any_in_batch(~in_range), lambda: summarise(compute_column_scales(problem)), lambda: unscaled
    )
    return summary._replace(error=unscaled.error)


def compute_column_scales(problem: Problem) -> ColumnScales:
    """Return the powers of two that bring each column's largest weighted entry near one."""

    def compute_column_maxima(X: Array, y: Array, weights: Array | None) -> ColumnScales:
        return ColumnScales(*(jnp.abs(weight_rows(weights, to_float64(a))).max(0) for a in (X, y)))

    maxima = problem.reduce(
        compute_column_maxima, merge=lambda a, b: tree.map(jnp.maximum, a, b), square=False
    )
    return tree.map(compute_unit_scale, maxima)
