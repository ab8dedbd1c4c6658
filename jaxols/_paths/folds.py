"""Cross-validation folds, and block-wise iteration over the rows of one fold."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree

from .._arrays import abs2, get_real_dtype, mask_rows, matmul
from .._execution import control
from .._model import labels
from .._model.conversion import is_traced, unwrap_array
from .._model.inputs import Data
from .._model.options import check_count
from .._model.problem import Problem, static_field
from .._ops.blocks import compute_sqrt_weights
from .._solvers.spectral.leave_one_out import map_over_grid

# The approximate total number of blocks, so that a copy of one stays small.
_TARGET_BLOCK_COUNT = 32
_MIN_BLOCK_LENGTH = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folds:
    """The fold index of each row or, if `codes` is `None`, `limit` contiguous ranges of rows."""

    codes: Array | None
    limit: int = static_field()  # An upper bound on the number of folds.

    @staticmethod
    def from_argument(folds: Any, shape: tuple[int, ...]) -> Folds:
        folds = unwrap_array(folds)
        if isinstance(folds, numbers.Number) or getattr(folds, "ndim", None) == 0:
            folds = folds if is_traced(folds) or not hasattr(folds, "item") else folds.item()
            check_count("folds", folds, minimum=2)
            if folds > shape[0]:
                raise ValueError(f"folds is {folds}, but X has only {shape[0]} rows.")
            return Folds(None, folds)
        if not hasattr(folds, "__len__") or isinstance(folds, str):
            raise TypeError(
                f"folds must be None, a number of folds or a label for each row, but is {folds!r}."
            )
        codes = labels.encode_user_labels("folds", folds).codes
        labels.check_length("folds", codes, shape)
        max_fold_count = len(codes) if is_traced(codes) else int(codes.max(initial=1)) + 1
        # Round a large count up to a power of two, so that new labels reuse the compiled code.
        max_fold_count = (
            max_fold_count
            if max_fold_count <= _TARGET_BLOCK_COUNT
            else 2 ** max_fold_count.bit_length()
        )
        return Folds(codes, min(max_fold_count, len(codes)))

    def assign(self, present: Array) -> Array:
        """Return each row's fold. Ranges divide the `present` rows; the first get the remainder."""
        if self.codes is not None:
            return jnp.pad(self.codes, (0, len(present) - len(self.codes)))
        # Without weights `present` is a constant, which XLA would take seconds to constant-fold.
        position = jnp.cumsum(lax.optimization_barrier(present), dtype=jnp.int32) - 1
        length, remainder = jnp.divmod(position[-1] + 1, self.limit)
        return jnp.maximum(
            position // (length + 1), (position - remainder) // jnp.maximum(length, 1)
        )

    def are_valid(self, present: Array) -> Array:
        min_fold_count = self.limit if self.codes is None else 2
        return labels.count_groups(self.assign(present), present) >= min_fold_count


def can_validate(problem: Problem, folds: Folds | None) -> Array:
    return problem.row_mask.sum() > 1 if folds is None else folds.are_valid(problem.row_mask)


def raise_for_too_few_rows(data: Data, folds: Folds | None) -> None:
    weights = labels.read_weights_on_host(data.weights)
    row_count = len(data.X) if weights is None else np.count_nonzero(weights)
    min_row_count = folds.limit if folds is not None and folds.codes is None else 2
    if row_count < min_row_count:
        raise ValueError(
            f"Cross-validation needs at least {min_row_count} rows of non-zero weight, one for "
            f"each fold, but there are {row_count}."
        )
    if folds is not None and folds.codes is not None:
        labels.raise_for_groups("folds", folds.codes, weights, "fold")


def sum_by_loop[T](term: Callable[[Array], T], count: Array, limit: int, zero: T) -> T:
    return control.fori_loop(jnp.int32(0), count, lambda i, a: tree.map(jnp.add, a, term(i)), zero)


def sum_by_scan[T](term: Callable[[Array], T], count: Array, limit: int, zero: T) -> T:
    """Sum `term(i)` for `i < count` in `limit` steps: reverse mode needs a fixed trip count."""
    step = jax.checkpoint(lambda i: control.cond(i < count, term, lambda _: zero, i))
    indices = jnp.arange(limit, dtype="i4")
    return control.scan(lambda a, i: (tree.map(jnp.add, a, step(i)), None), zero, indices)[0]


@dataclasses.dataclass(frozen=True)
class FoldBlocks:
    """A problem's rows sorted by fold and split into blocks of `length` rows."""

    problem: Problem
    codes: Array
    order: Array
    length: int

    @staticmethod
    def from_folds(problem: Problem, folds: Folds) -> FoldBlocks:
        (n, p), codes = problem.shape, folds.assign(problem.row_mask)
        order = jnp.arange(n) if folds.codes is None else jnp.argsort(codes)
        fold_size = -(-n // min(folds.limit, _TARGET_BLOCK_COUNT))
        # A block with fewer than four rows for each column would cost more to merge than to sum.
        blocks_per_fold = max(
            min(_TARGET_BLOCK_COUNT // folds.limit, fold_size // (4 * p)),
            1 + (folds.codes is not None),
        )
        length = min(max(-(-fold_size // blocks_per_fold), _MIN_BLOCK_LENGTH), n)
        return FoldBlocks(problem, codes, order.astype(jnp.int32), length)

    @property
    def count(self) -> Array:
        return self.codes.max() + 1

    @property
    def weights(self) -> Array:
        input_weights, dtype = self.problem.weights, get_real_dtype(self.problem.dtype)
        return jnp.ones(len(self.codes), dtype) if input_weights is None else input_weights

    def exclude_fold(self, fold: Array) -> Problem:
        weights = jnp.where(self.codes == fold, 0, self.weights)
        return dataclasses.replace(self.problem, weights=weights)

    def split_fold(self, fold: Array) -> tuple[Array, Callable[[Array], Problem]]:
        """Return the block count of `fold`, and a function from a block's index to its rows."""
        start, end = ((self.codes < bound).sum(dtype=jnp.int32) for bound in (fold, fold + 1))

        def get_block(index: Array) -> Problem:
            positions = start + index * self.length + jnp.arange(self.length, dtype=jnp.int32)
            return self.problem.take_rows(
                self.order.at[positions].get(mode="clip"), positions < end
            )

        return -(-(end - start) // self.length), get_block

    def sum_errors(self, sum_terms: Callable, fold: Array, s: Any, ridges: Array) -> Array:
        """Return the weighted squared errors, (L, k), of the spectrum `s` on the rows of `fold`."""
        block_count, get_block = self.split_fold(fold)

        def compute_block_errors(index: Array) -> Array:
            rows = get_block(index)
            sqrt_weights = compute_sqrt_weights(rows.weights, s.shift_y)[:, None]
            loadings = s.compute_loadings(rows.shift_columns()) * sqrt_weights
            y = mask_rows(rows.weights, (rows.y - s.shift_y) - s.mean_y) * sqrt_weights

            def compute_error(ridge: Array, target: tuple) -> Array:
                predicted = matmul(s.compute_coordinates(ridge, target[1])[None], loadings.T)[0]
                return abs2(target[0] - predicted).sum()

            return map_over_grid(compute_error, ridges, (y.T, s.effects.T), max(loadings.shape))

        return sum_terms(
            compute_block_errors,
            block_count,
            -(-len(self.codes) // self.length),
            self._make_zero_errors(ridges),
        )

    def sum_fold_errors(
        self, sum_terms: Callable, limit: int, compute_spectrum: Callable, ridges: Array
    ) -> Array:
        """Sum the errors of all folds, each predicted from `compute_spectrum` of the other rows."""

        def compute_fold_errors(fold: Array) -> Array:
            return self.sum_errors(
                sum_terms, fold, compute_spectrum(self.exclude_fold(fold)), ridges
            )

        return sum_terms(compute_fold_errors, self.count, limit, self._make_zero_errors(ridges))

    def _make_zero_errors(self, ridges: Array) -> Array:
        return jnp.zeros((len(ridges), self.problem.target_count), ridges.dtype)
