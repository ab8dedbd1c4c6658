"""The centred, weighted design matrix `A` of a wide problem, and the operations on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, tree

from .._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    mask_rows,
    matmul,
    norm,
    to_float64,
)
from .._execution.columns import get_max_sum_depth, map_columns, reduce_columns
from .._linalg.extended import (
    SlicedMatrix,
    add_trees,
    round_to_float64,
    scale_exactly,
    to_twice_precision,
)
from .._linalg.orthogonal import compute_r_factor
from .._linalg.skinny import multiply_adjoint_skinny
from .._ops.blocks import compute_sqrt_weights
from .._ops.cross_products import compute_gram
from .problem import Problem, compute_weighted_mean


def centre_columns(
    problem: Problem, data: Array, shift: Array, mean_offset: Array | None = None
) -> tuple:
    """Return `data` centred in twice its precision, and its column means minus `shift`."""
    if mean_offset is None:
        mean_offset = (
            compute_weighted_mean(to_float64(problem.weights), data - shift) * problem.intercept
        )
    rows = to_twice_precision(data, problem.dtype) - shift - mean_offset
    return tree.map(lambda a: mask_rows(problem.weights, a), rows), mean_offset


class WideTargets(NamedTuple):
    """The centred targets and their means, times `unit`, in twice the precision of the data."""

    y: Any  # (n, k)
    mean: Any  # (k,)
    unit: Array  # (k,)

    @staticmethod
    def from_problem(problem: Problem, shift: Array) -> WideTargets:
        y, mean_offset = centre_columns(problem, problem.y, shift)
        unit = compute_unit_scale(jnp.abs(round_to_float64(y)).max(0))
        return WideTargets(
            scale_exactly(y, unit),
            scale_exactly(to_twice_precision(shift, problem.dtype) + mean_offset, unit),
            unit,
        )


@dataclasses.dataclass(frozen=True)
class WideDesign:
    """`A = sqrt_weights * (X - shift - mean_offset) * unit`, read in blocks of columns."""

    problem: Problem
    shift: Array  # (p,)
    mean_offset: Array  # (p,)
    unit: Array  # The power of two that brings the largest centred entry near one.
    sqrt_weights: Array  # (n, 1): the square roots of the weights, times `weight_unit`.
    weight_unit: Array  # The power of two that brings the largest of those roots near one.
    norms: Array  # (p,): the column norms of `A`.

    @staticmethod
    def from_problem(problem: Problem, shift: Array) -> WideDesign:
        root = compute_sqrt_weights(problem.weights, jnp.zeros((problem.row_count, 0)))[:, None]
        weight_unit = compute_unit_scale(root.max())
        root *= weight_unit

        def measure_columns(X: Array, shift: Array) -> tuple[Array, Array, Array]:
            rows, mean_offset = centre_columns(problem, X, shift)
            maxima = jnp.abs(round_to_float64(rows)).max(0)
            return (
                mean_offset,
                maxima,
                norm(round_to_float64(rows) * compute_unit_scale(maxima) * root),
            )

        mean_offset, maxima, norms = map_columns(
            measure_columns, problem.X, (shift,), problem.devices
        )
        unit = compute_unit_scale(maxima.max())
        norms *= unit / compute_unit_scale(maxima)
        return WideDesign(problem, shift, mean_offset, unit, root, weight_unit, norms)

    @property
    def mean(self) -> Any:
        """The column means (p,) times `unit`, in twice the precision of the data."""
        return scale_exactly(
            to_twice_precision(self.shift, self.problem.dtype) + self.mean_offset, self.unit
        )

    @property
    def rounding(self) -> float:
        """The error bound of a Gram matrix entry, relative to the norms of its two rows."""
        depth = get_max_sum_depth(self.problem.shape, self.problem.devices)
        return (depth + len(self.sqrt_weights)) * UNIT_ROUNDOFF

    def _centre_block(self, X: Array, shift: Array, mean_offset: Array) -> Any:
        return scale_exactly(centre_columns(self.problem, X, shift, mean_offset)[0], self.unit)

    def _reduce_blocks(self, summarise: Callable, v: Any, merge: Callable = add_trees) -> Any:
        """Merge `summarise(rows, v)` over blocks of the columns, and of the rows of `v`."""

        def summarise_block(X: Array, shift: Array, mean_offset: Array, v: Any) -> Any:
            return summarise(self._centre_block(X, shift, mean_offset), v)

        vectors = self.shift, self.mean_offset, v
        return reduce_columns(summarise_block, self.problem.X, vectors, self.problem.devices, merge)

    def sum_squares(self, v: Any) -> Array:
        """Return the weighted sum of squares of each column of `v` (n, k)."""
        return abs2(round_to_float64(v) * self.sqrt_weights).sum(0)

    def take_columns(self, index: Array) -> Array:
        """Return `A[:, index]` in float64."""
        X = self.problem.X[:, index]
        return (
            round_to_float64(self._centre_block(X, self.shift[index], self.mean_offset[index]))
            * self.sqrt_weights
        )

    def compute_gram(self, scale: Array, combinations: Array | None = None) -> Array:
        """Return `B B^H` for `B = A * scale`, or for `B = combinations^H (A * scale)`."""

        def summarise(rows: Any, scale: Array) -> Array:
            block = round_to_float64(rows) * self.sqrt_weights * scale
            block = block if combinations is None else adjoint_matmul(combinations, block)
            return compute_gram(block.mT.conj())

        return self._reduce_blocks(summarise, jnp.broadcast_to(scale, self.norms.shape))

    def compute_r_factor(self, scale: Array) -> Array:
        """Return `R` (n, n) with `R^H R = gram(scale)`, from a QR factorisation."""

        def summarise(rows: Any, scale: Array) -> Array:
            return compute_r_factor((round_to_float64(rows) * self.sqrt_weights * scale).mT.conj())

        return self._reduce_blocks(
            summarise, scale, lambda *a: compute_r_factor(jnp.concatenate(a))
        )

    def multiply(self, coef: Any) -> Any:
        """Return `A @ coef` without the weights, in twice the data's precision if `coef` is."""
        convert_rows = round_to_float64 if isinstance(coef, Array) else lambda rows: rows
        return self._reduce_blocks(
            lambda rows, v: SlicedMatrix(convert_rows(rows)).apply(matmul, v), coef
        )

    def multiply_adjoint(self, v: Any) -> Array:
        """Return `A^H v`, computed in twice the precision of the data."""
        v = (
            to_twice_precision(v, self.problem.dtype) if isinstance(v, Array) else v
        ) * self.sqrt_weights

        def multiply_block(*block: Array) -> Array:
            return round_to_float64(
                SlicedMatrix(self._centre_block(*block)).apply(multiply_adjoint_skinny, v)
            )

        vectors = self.shift, self.mean_offset
        return map_columns(multiply_block, self.problem.X, vectors, self.problem.devices)
