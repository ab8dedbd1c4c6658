"""A decomposition together with its rows, for the estimators that score by leave-one-out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._model.compiled import compile_method
from .._model.design import Design
from .._model.problem import Problem
from .._solvers.spectral.decompose import Decomposition, decompose_in_float64
from .._solvers.spectral.leave_one_out import (
    UnpenalisedBlock,
    compute_held_out_residuals,
    compute_unpenalised_block,
)


class RidgeFactor(NamedTuple):
    """A decomposition and its rows, for results that a `RidgePath` lacks. Results are float64."""

    problem: Problem
    decomposition: Decomposition

    @compile_method
    def compute_parameters(self, ridges: Array) -> tuple[Array, Array]:
        """Return `coef`, (p, k), and the intercept, (k,), for `ridges`, one per target."""
        return self.decomposition.spectrum.compute_parameters(ridges)[:2]

    def iter_held_out_residuals(self, ridges: np.ndarray) -> Iterator[Array]:
        """Yield the leave-one-out residuals times `sqrt(weights)`, (n, k), for each ridge."""
        block = self._compute_block()
        return (self._compute_held_out(ridge, block) for ridge in ridges)

    @compile_method
    def _compute_block(self) -> UnpenalisedBlock:
        s = self.decomposition.spectrum
        return compute_unpenalised_block(
            *self, *Design(self.problem, s.shift, s.shift_y).build_full_block()
        )

    @compile_method
    def _compute_held_out(self, ridge: Array, block: UnpenalisedBlock) -> Array:
        return compute_held_out_residuals(self.decomposition.spectrum, ridge[None], block)[:, 0]


def compute_ridge_factor(X: Any, y: Any, weights: Any, intercept: bool) -> RidgeFactor:
    """Decompose finite `X`, (n, p), and `y`, (n, k), of one dtype. Needs x64; no derivatives."""
    X, y, weights = jax.device_put((X, y, weights))
    problem = Problem(X, y, weights, intercept=bool(intercept))
    return RidgeFactor(problem, _decompose_compiled(problem))


_decompose_compiled = compile_method(decompose_in_float64)
