"""The dual equations `(M + ridge) u = targets`, and their eigenvectors.

`M` is `K` centred and weighted on both sides, and the coefficients are `root * u`. `K` must come
from `symmetrize_kernel`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    compute_unit_scale,
    divide,
    double_precision,
    get_epsilon,
    matmul,
    to_precision,
)
from .._autodiff import attach_tangents, define_derivative
from .._execution.batches import run_in_float64
from .._linalg.small import get_diagonal, sum_in_loop
from .._model.dual import DualSpace
from .._model.problem import Problem, compute_weighted_mean
from .._ops.blocks import compute_sqrt_weights, weight_rows
from .._solvers.spectral.decompose import compute_eigenpairs
from .._solvers.spectral.kernel import KernelSpectrum
from .._solvers.spectral.tangents import extract_tangent

# The largest error, as a fraction of `tss`, from rounding coefficients or dropping directions.
MAX_LOSS = 1e-3


class KernelSystem(NamedTuple):
    matrix: Array  # (n, n): `M * unit`, plus the projector onto the complement of `space`.
    targets: Array  # (n, k)
    sqrt_weights: Array  # (n,): the square roots of the weights.
    space: DualSpace
    unit: Array  # The power of two that brings the mean of the weighted diagonal of `K` near one.
    noise: Array  # (n,): each row's contribution to an eigenvalue's rounding error, times `unit`.
    mean: Array  # (n,): the weighted mean of the rows of `K`.
    shift_y: Array
    mean_y: Array

    @staticmethod
    def from_problem(problem: Problem, precision: Any = None) -> KernelSystem:
        """Build the system, differentiably, in `precision` or by default in the data's dtype."""
        n = problem.row_count
        K, y, weights = to_precision(
            (problem.X, problem.y, problem.weights), precision or problem.dtype
        )
        root, shift_y = (
            compute_sqrt_weights(weights, y),
            to_precision(problem.select_shifts()[1], y.dtype),
        )
        space = DualSpace.from_problem(problem, root)
        constant = space.constant
        mean = (K * (constant * constant)).sum(1).conj() if problem.intercept else 0 * K[0]
        weighted_diagonal = lax.stop_gradient(jnp.abs(get_diagonal(K)) * root * root)
        unit = compute_unit_scale(weighted_diagonal.sum() / jnp.maximum(problem.row_mask.sum(), 1))
        centred = K - mean - (mean.conj() - (mean * constant * constant).sum().real)[:, None]
        matrix = centred * (root * unit) * root[:, None] + space.complement
        mean_y = compute_weighted_mean(weights, y - shift_y) * problem.intercept
        targets = weight_rows(weights, y - shift_y - mean_y)
        noise = 4 * get_epsilon(problem.X.dtype) * n**0.5 * weighted_diagonal * unit
        return KernelSystem(matrix, targets, root, space, unit, noise, mean, shift_y, mean_y)


def decompose_kernel(problem: Problem) -> tuple[KernelSpectrum, Array]:
    """Return the float64 `KernelSpectrum`, and the eigenvectors before centring."""
    system = KernelSystem.from_problem(problem, jnp.float64)
    eigenvalues, vectors = compute_eigenpairs(system.matrix)
    row_count = jnp.maximum(problem.row_mask.sum(), 1)
    eigenvalue_error = 2 * jnp.maximum(-eigenvalues[-1], 0)
    eigenvalue_error = jnp.maximum(eigenvalue_error, 8 * UNIT_ROUNDOFF * eigenvalues[0])
    noise = jnp.maximum(system.noise.sum() / row_count, eigenvalue_error)
    centred = system.space.project(vectors)
    rank = jnp.round((abs2(centred).sum(0) * (eigenvalues > noise)).sum()).astype(jnp.int32)
    effects = jnp.where(
        jnp.isfinite(system.matrix).all(), adjoint_matmul(vectors, system.targets), jnp.nan
    )
    # For a ridge below `floor`, noise-level directions give coefficients too large to round.
    loads = _project_loads(problem, system.sqrt_weights, system.unit, centred) * (
        eigenvalues <= noise
    )
    losses = divide(adjoint_matmul(loads[:, None], abs2(effects))[0], abs2(effects).sum(0))
    floor = jnp.fmax(
        jnp.maximum(eigenvalue_error, get_epsilon(problem.dtype)),
        2 * jnp.sqrt(losses.max() / MAX_LOSS),
    )
    fields = (
        jnp.zeros_like(vectors),
        system.sqrt_weights,
        system.unit,
        noise,
        floor,
        rank,
        *system[-3:],
    )
    return KernelSpectrum(eigenvalues, effects, centred, *fields), vectors


def compute_rounding_loads(problem: Problem, root: Array, unit: Array) -> Array:
    """Return `loads`, (n,): rounding adds about `loads * abs(u)**2` of squared prediction error."""
    weighted_kernel = problem.X.astype(problem.dtype) * (root * unit) * root[:, None]
    return get_epsilon(problem.dtype) ** 2 * sum_in_loop(abs2(weighted_kernel), 1)


def _project_loads(problem: Problem, root: Array, unit: Array, vectors: Array) -> Array:
    """Return `compute_rounding_loads` for the coordinate along each of `vectors`."""
    return (compute_rounding_loads(problem, root, unit)[:, None] * abs2(vectors)).sum(0)


def is_kernel_fit_accurate(problem: Problem, spectrum: KernelSpectrum, ridges: Array) -> Array:
    """Return whether the rounded coefficients predict as the exact ones do, up to `MAX_LOSS`.

    `ridges` is (L, 1) for a path, or (1, k) with one for each target. With a ridge of zero, the
    reference is the pseudoinverse solution.
    """
    problem, s, ridges = lax.stop_gradient((problem, spectrum, ridges))
    loads = _project_loads(problem, s.root, s.unit, s.vectors)
    scaled_ridges = ridges[..., None] * s.unit
    fitted_fractions = (scaled_ridges > 0) * divide(
        jnp.abs(s.eigenvalues), jnp.abs(s.eigenvalues) + scaled_ridges
    )
    is_dropped = s.find_dropped(ridges[..., None])
    gains = jnp.where(
        is_dropped, fitted_fractions**2, divide(loads, (s.eigenvalues + scaled_ridges) ** 2)
    )
    squares = abs2(s.effects)
    losses = matmul(gains[:, 0], squares) if ridges.shape[1] == 1 else (gains[0].T * squares).sum(0)
    # A few rows can be so large that most others fall below their rounding error and are dropped.
    weighted_diagonal = get_diagonal(problem.X) * s.root * s.root * s.unit
    is_near_noise = (weighted_diagonal > 0) & (
        weighted_diagonal < s.noise / get_epsilon(problem.dtype) ** 0.25
    )
    drops_most_rows = is_dropped.any() & (2 * is_near_noise.sum() > (weighted_diagonal > 0).sum())
    return (losses <= MAX_LOSS * squares.sum(0)).all() & ~drops_most_rows


@double_precision()
def _decompose_and_round(problem: Problem) -> tuple[KernelSpectrum, Array]:
    return to_precision(run_in_float64(decompose_kernel)(problem), problem.dtype)


def _differentiate_spectrum(problem: Problem) -> KernelSpectrum:
    primal, vectors = _decompose_and_round(lax.stop_gradient(problem))
    system = KernelSystem.from_problem(problem)
    differentiable = (
        system.space.project(vectors),
        adjoint_matmul(vectors, system.targets),
        system.sqrt_weights,
        system.mean,
        system.mean_y,
    )
    names = "vectors", "effects", "root", "mean", "mean_y"
    fields = {
        name: attach_tangents(getattr(primal, name), a)
        for name, a in zip(names, differentiable, strict=True)
    }
    coupling = adjoint_matmul(vectors, matmul(extract_tangent(system.matrix), vectors)) * (
        primal.unit / system.unit
    )
    return primal._replace(coupling=coupling, **fields)


compute_kernel_spectrum: Callable[[Problem], KernelSpectrum] = define_derivative(
    lambda a: _decompose_and_round(a)[0], _differentiate_spectrum
)
